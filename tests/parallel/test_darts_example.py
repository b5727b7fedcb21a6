import importlib

import chainer
import numpy as np
import pytest
from chainer.dataset import concat_examples

import chainer_mgpu as mgpu
from tests.experiment.scripts import EXAMPLES, assert_same_model, call_script, read_json

from .harness import TWO, assert_close, state_of


class OneDevice:
    """Plain Chainer in the place of Replicas."""

    def __init__(self, model):
        self.model = model

    def backward(self, batch):
        self.model.cleargrads()
        self.model.predictor.architecture.cleargrads()
        self.model(*concat_examples(batch)).backward()

    def timing(self, phase):
        return chainer.using_config("train", True)

    def close(self):
        pass


@pytest.mark.parametrize("devices", TWO)
@pytest.mark.parametrize("unrolled", [False, True])
def test_steps_equal_one_devices(devices, unrolled, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES / "darts")
    cells, search = map(importlib.import_module, ("cells", "search"))

    def run(make_replicas):
        np.random.seed(0)
        imgs = np.random.randint(256, size=(6, 3, 16, 16), dtype=np.uint8)
        data = [cells.with_chances((img, np.int32(i % 2))) for i, img in enumerate(imgs)]
        model = chainer.links.Classifier(cells.Network(2, width=4))
        architecture = model.predictor.architecture
        iterators = [
            chainer.iterators.SerialIterator(d, 3, shuffle=False) for d in (data[:3], data[3:])
        ]
        optimizers = [
            chainer.optimizers.MomentumSGD(0.02).setup(model),
            chainer.optimizers.SGD(1).setup(architecture),
        ]
        named = (
            dict(zip(("main", "architecture"), x, strict=True)) for x in (iterators, optimizers)
        )
        updater = search.SearchUpdater(*named, make_replicas(model), unrolled, 0.5, 2)
        for _ in range(2):
            updater.update()
        updater.finalize()
        assert model.predictor.drop_path_rate == 0.5
        return state_of(model) | state_of(architecture)

    expected = run(OneDevice)
    assert np.abs(expected["alpha"]).max() > 0.005
    assert_close(run(lambda model: mgpu.Replicas(model, devices)), expected, 1e-4)


@pytest.mark.parametrize("devices", TWO)
def test_runs_with_no_data_resumes_and_prints_the_cell(devices, tmp_path, capsys):
    def train(out, iteration):
        flags = ["--devices", devices, "--workers", "thread,0", "--size", 16, "--batchsize", 64]
        schedule = ["--iteration", iteration, "--step", 9, "--drop-path", 0]
        assert call_script("darts/train.py", "--out", tmp_path / out, *flags, *schedule) == 0

    train("straight", 2)
    printed = capsys.readouterr()
    assert "node 3 = " in printed.out
    assert "Bottleneck" in printed.err
    assert "validation/main/accuracy" in read_json(tmp_path / "straight/log")[-1]
    train("resumed", 1)
    train("resumed", 2)
    assert_same_model(tmp_path / "straight", tmp_path / "resumed")
