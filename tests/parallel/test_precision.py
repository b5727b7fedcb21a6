import warnings

import chainer
import numpy as np
import pytest
from chainer import optimizer_hooks as hooks

import chainer_mgpu as mgpu

from .harness import (
    TWO,
    Case,
    Net,
    assert_close,
    gpus,
    host,
    labelled,
    make_updater,
    state_of,
    train,
    with_batchnorm,
)


def halves():
    return [(x.astype(np.float16), t) for x, t in labelled()]


def regularise(model, optimizer):
    optimizer.add_hook(hooks.GradientClipping(0.3))
    optimizer.add_hook(hooks.WeightDecay(0.05))
    for parameter in model.params():
        parameter.update_rule.add_hook(hooks.WeightDecay(0.1))


class Dot(chainer.Link):
    """The gradient of ``w`` is the mean of the examples, times ``gain``."""

    def __init__(self, gain=1.0):
        super().__init__()
        self.gain = np.float32(gain)
        with self.init_scope():
            self.w = chainer.Parameter(np.zeros(1, np.float16))

    def forward(self, x):
        return chainer.functions.mean(chainer.functions.cast(self.w * x, "f")) * self.gain


def dot_updater(devices, values, gain=1.0, lr=1.0, **options):
    model, optimizer = Dot(gain), chainer.optimizers.SGD(lr)
    optimizer.use_fp32_update()
    data = [np.float16([value]) for value in values]
    return model, optimizer, make_updater(model, devices, data, 2, optimizer, **options)


@pytest.mark.parametrize("devices", ["cpu", *TWO, gpus("1")])
@pytest.mark.parametrize("scale", [128, None])
@pytest.mark.parametrize("options", [{"sync_batchnorm": True}, {"micro_batch": 2}])
def test_mixed16_learns_what_float32_learns(devices, scale, options, tmp_path):
    def prepare(model, optimizer):
        optimizer.use_fp32_update()
        optimizer.loss_scaling(scale=scale)
        regularise(model, optimizer)

    model = with_batchnorm if "sync_batchnorm" in options else Net
    expected, _ = train(Case(model, prepare=regularise), devices, tmp_path, stock=True)
    with chainer.using_config("dtype", chainer.mixed16):
        state, _ = train(Case(model, halves, prepare=prepare), devices, tmp_path, **options)
    assert np.dtype(np.float16) in {array.dtype for array in state.values()}
    assert_close(state, expected, 2e-3)


@pytest.mark.parametrize("devices", TWO)
def test_sums_are_float32(devices):
    # Each shard's scaled gradient is 40,000; their sum is past float16's 65,504.
    model, _, updater = dot_updater(devices, [80, 80], loss_scale=1000)
    updater.update()
    updater.finalize()
    assert host(model.w) == -80


@pytest.mark.parametrize("devices", TWO)
def test_gradients_too_small_for_float16_reach_the_weights(devices):
    model, _, updater = dot_updater(devices, [1, 1], gain=2**-30, lr=2**30, loss_scale=2**20)
    updater.update()
    updater.finalize()
    assert host(model.w) == -1


@pytest.mark.parametrize("devices", TWO)
def test_overflow_on_one_replica_skips_the_step_and_halves_a_dynamic_scale(devices):
    model, optimizer, updater = dot_updater(devices, [1, 1, 1, 1, 1, 60000, 1, 1])
    optimizer.loss_scaling()
    history = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        for _ in range(4):
            model.w.array[...] = 0
            updater.update()
            master = model.w.update_rule._fp32_param
            history.append((float(host(master)[0]), round(optimizer._loss_scale, 1)))
    updater.finalize()
    assert history == [(-1, 2), (-2, 4), (-2, 2), (-3, 2)]


@pytest.mark.parametrize("devices", TWO)
def test_overflow_skips_the_step_at_a_static_scale(devices):
    model, _, updater = dot_updater(devices, [1, 60000], loss_scale=128)
    with np.errstate(over="ignore"), pytest.warns(mgpu.MgpuWarning, match="loss scale 128"):
        updater.update()
    updater.finalize()
    assert state_of(model)["w"] == 0
