import time

import pytest
from chainer import training
from chainer.dataset import concat_examples

import chainer_mgpu as mgpu
from chainer_mgpu.parallel.step_times import name_bottleneck
from chainer_mgpu.parallel.workers import data_wait

from .harness import TWO, Net, labelled, make_updater


@pytest.mark.parametrize("devices", TWO)
def test_step_times_reach_the_log_and_end_in_one_line(devices, tmp_path, capsys):
    trainer = training.Trainer(make_updater(Net(), devices), (3, "iteration"), str(tmp_path))
    trainer.extend(mgpu.StepTimes())
    trainer.extend(log := training.extensions.LogReport(trigger=(3, "iteration")))
    trainer.run()
    phases = ["data", "convert", "reduce", "update"]
    phases += ["forward/0", "forward/1", "backward/0", "backward/1"]
    assert {key for key in log.log[0] if "time/" in key} == {f"time/{p}" for p in phases}
    assert capsys.readouterr().err.count("Bottleneck:") == 1


@pytest.mark.parametrize(
    ("seconds", "advice"),
    [
        ({"data": 5}, "loading data"),
        ({"convert": 5}, "Bottleneck: converting"),
        ({"iteration": 5}, "Bottleneck: extensions"),
        ({"data": 0.9, "iteration": 1}, "Bottleneck: computing; that is as it should be"),
        ({"reduce": 5}, "--batchsize"),
        ({"forward/1": 2}, "replica 1 on CPU; try --shares 2,1"),
        ({}, "--workers auto"),
    ],
)
def test_bottleneck_comes_with_its_flag(seconds, advice):
    replicas = mgpu.Replicas(Net(), "cpu,cpu", workers="thread")
    assert advice in name_bottleneck({"forward/0": 1, "forward/1": 1, **seconds}, replicas)


def test_the_slowest_extension_is_named():
    seconds = {"forward/0": 1, "iteration": 5}
    line = name_bottleneck(seconds, mgpu.Replicas(Net(), "cpu"), {"log": 0.5, "preview": 3.5})
    assert "extensions 80%" in line
    assert 'the slowest is "preview"' in line


def test_a_converters_time_is_not_taken_for_computing(tmp_path):
    def converter(batch, device):
        time.sleep(0.05)
        return concat_examples(batch, device)

    updater = make_updater(Net(), "cpu", converter=converter)
    trainer = training.Trainer(updater, (2, "iteration"), str(tmp_path))
    trainer.extend(mgpu.StepTimes())
    trainer.run()
    assert trainer.observation["time/convert"] >= 0.04


@pytest.mark.gpu
@pytest.mark.parametrize("is_slow", [False, True])
def test_a_run_whose_cards_wait_for_data_says_so(is_slow, monkeypatch, capsys):
    monkeypatch.setattr(data_wait, "_FIRST_STEP", 2)
    monkeypatch.setattr(data_wait, "_LAST_STEP", 4)

    class Slow(list):
        def __getitem__(self, index):
            updater.device.device.synchronize()
            time.sleep(0.02 * is_slow)
            return super().__getitem__(index)

    updater = make_updater(Net(), "0", Slow(labelled()))
    for _ in range(6):
        updater.update()
        time.sleep(0.05)
    updater.finalize()
    assert capsys.readouterr().err.count("The cards wait for data") == is_slow
