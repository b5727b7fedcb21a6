import chainer
import numpy as np
import pytest

onnxruntime = pytest.importorskip("onnxruntime")


class Model(chainer.Chain):
    """Calls ``compute`` with its inputs. ``links`` come first, in their order."""

    def __init__(self, compute, *links):
        super().__init__()
        self.compute = compute
        with self.init_scope():
            self.own = chainer.ChainList(*links)

    def forward(self, *inputs, **named):
        return self.compute(*self.own, *inputs, **named)


def noise(*shape, seed=0):
    return np.random.RandomState(seed).normal(size=shape).astype(np.float32)


def run_file(exported, inputs):
    session = onnxruntime.InferenceSession(exported.SerializeToString())
    names = [value.name for value in session.get_inputs()]
    return session.run(None, dict(zip(names, inputs, strict=True)))


def assert_agrees(exported, model, *inputs):
    found = run_file(exported, inputs)
    with chainer.using_config("train", False):
        expected = model(*map(chainer.Variable, inputs))
    expected = expected if isinstance(expected, (list, tuple)) else [expected]
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(ours, theirs.array, rtol=1e-4, atol=2e-5)
