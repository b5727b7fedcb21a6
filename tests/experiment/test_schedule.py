from types import SimpleNamespace

import pytest

from chainer_mgpu import experiment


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
