import math
import shutil
from types import SimpleNamespace

import pytest

from chainer_mgpu import experiment
from tests.classification.pictures import train
from tests.experiment import events
from tests.experiment.scripts import assert_same_model, call_script, read_json


def schedule_of(flags, n_examples=1000, **recipe):
    parser = experiment.ArgumentParser()
    experiment.add_training_flags(parser, ["any"])
    args = parser.parse_args(flags.split())
    experiment.fill_defaults(args, batchsize=32, lr=1e-3, iteration=120_000)
    return experiment.Schedule.from_flags(args, n_examples, **recipe)


def firings(trigger, length):
    at = (SimpleNamespace(updater=SimpleNamespace(iteration=i)) for i in range(1, length + 1))
    return [trainer.updater.iteration for trainer in at if trigger(trainer)]


def test_the_voc_recipe_drops_after_80000_and_100000_steps():
    schedule = schedule_of("", step=(2 / 3, 5 / 6))
    rates = [schedule.lr_at(i) for i in (0, 79_999, 80_000, 99_999, 100_000)]
    assert rates == pytest.approx([1e-3, 1e-3, 1e-4, 1e-4, 1e-5])


@pytest.mark.parametrize(
    ("flags", "step"),
    [("", (400, 500)), ("--step 30 10", (10, 30)), ("--step 10,30", (10, 30)), ("--step", ())],
)
def test_drops_scale_with_the_length_unless_step_is_given(flags, step):
    assert schedule_of(f"--iteration 600 {flags}", step=(2 / 3, 5 / 6)).step == step


def test_warm_up_then_cosine():
    schedule = schedule_of("--iteration 104 --warmup 4 --lr 2")
    assert [schedule.lr_at(i) for i in (0, 1, 3, 4, 54, 104)] == pytest.approx([0.5, 1, 2, 2, 1, 0])


def test_epochs_validate_on_the_step_that_ends_each():
    schedule = schedule_of("--epoch 5")
    assert schedule.iteration == 157
    assert firings(schedule.is_time_to_validate, 157) == [32, 63, 94, 125, 157]


def test_the_last_iteration_is_always_validated_and_logged():
    schedule = schedule_of("--iteration 25 --val-interval 12")
    assert firings(schedule.is_time_to_validate, 25) == [12, 24, 25]
    assert firings(schedule.is_time_to_log, 25) == [10, 12, 20, 24, 25]


def epochs_and_rates(out):
    return [(row["epoch"], row["lr"]) for row in read_json(out / "log")]


@pytest.mark.usefixtures("quick")
@pytest.mark.parametrize(("first", "second"), [(3, 6), (12, 4)])
def test_epochs_and_the_cosine_go_on_after_another_batch_size(pictures, tmp_path, first, second):
    """Twelve pictures: the batch size changes after two of four epochs."""
    out, stop = tmp_path / "out", 24 // first
    flags = ["--epoch", 4, "--lr", 0.01, "--warmup", 0, "--log-interval", 1]
    with events.at(stop, events.press_ctrl_c):
        assert train(pictures, out, *flags, "--batchsize", first) == 130
    stopped = shutil.copytree(out, tmp_path / "stopped again")
    assert call_script("classifier/train.py", "--resume", out, "--batchsize", second) == 0
    seen = range(24, 48, second)
    assert epochs_and_rates(out)[stop:] == [
        ((n + second) // 12, pytest.approx(0.005 * (1 + math.cos(math.pi * n / 48)))) for n in seen
    ]
    scored = [row["epoch"] for row in read_json(out / "log") if "validation/main/loss" in row]
    assert scored == [1, 2, 3, 4]
    with events.at(stop + 1, events.press_ctrl_c):
        assert train(pictures, stopped, *flags, "--batchsize", second) == 130
    assert train(pictures, stopped, *flags, "--batchsize", second) == 0
    assert_same_model(out, stopped)


@pytest.mark.usefixtures("quick")
def test_a_remembered_drop_stays_at_its_epoch(pictures, tmp_path):
    out, flags = tmp_path / "out", ["--lr", 0.01, "--warmup", 0, "--log-interval", 1]
    assert train(pictures, out, *flags, "--epoch", 1, "--batchsize", 3, "--step", 8) == 0
    assert call_script("classifier/train.py", "-r", out, "--epoch", 3, "--batchsize", 12) == 0
    assert epochs_and_rates(out)[4:] == [(2, 0.01), (3, 0.001)]


@pytest.mark.usefixtures("quick")
def test_epochs_go_on_after_less_data(pictures, tmp_path):
    out, flags = tmp_path / "out", ["--batchsize", 2, "--log-interval", 1]
    assert train(pictures, out, *flags, "--epoch", 2) == 0
    for path in pictures.glob("train/*/[012].png"):
        path.unlink()
    assert train(pictures, out, *flags, "--epoch", 3) == 0
    assert [epoch for epoch, _ in epochs_and_rates(out)[12:]] == [2, 2, 3]
