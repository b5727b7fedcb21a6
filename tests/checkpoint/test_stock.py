"""Snapshots of stock ``extensions.snapshot()``."""

import chainer
import pytest
from chainer.training import extensions, triggers

from chainer_mgpu.errors import InputError, MgpuWarning

from .scripts import Script, assert_same, checkpointer_of, optimizer_of, outcome
from .test_exact import CASES, SHIFTS, draws_nothing, every, extending

SCHEDULES = {
    **{name: CASES[name] for name in (*SHIFTS, "ManualScheduleTrigger", "two shifts of lr")},
    "warm-up first": extending(
        SHIFTS["WarmupShift"],
        lambda t: (
            extensions.ExponentialShift("lr", 0.1, init=0.1),
            triggers.ManualScheduleTrigger([1.2, 2.5], "epoch"),
        ),
    ),
    "a first value from another shift": extending(SHIFTS["LinearShift"], SHIFTS["InverseShift"]),
}


def in_order(data):
    return chainer.iterators.SerialIterator(data, 6, shuffle=False)


def snapshots(script, out, **options):
    """Run with stock Chainer alone, saving at every second iteration."""
    trainer = script.build(out)
    trainer.extend(extensions.snapshot(**options), trigger=every(2))
    return script.finish(trainer)


@pytest.mark.parametrize("name", SCHEDULES)
def test_the_rate_is_right_where_stock_shifts_set_it(tmp_path, name):
    script = SCHEDULES[name].but(model=draws_nothing, iterator=in_order)
    straight = outcome(snapshots(script, tmp_path))
    for stop in (2, 6):
        source = tmp_path / f"snapshot_iter_{stop}"
        resumed = outcome(script.run(tmp_path / str(stop), seed=1, load={"source": source}))
        assert resumed["rates"] == straight["rates"][stop:]
        assert resumed["log"][-1] == straight["log"][-1]


@pytest.mark.parametrize("where", [-1, "cpu,cpu", pytest.param("0,1", marks=pytest.mark.gpu(2))])
def test_an_unknown_rate_gets_a_warning(tmp_path, where):
    frozen = Script(extend=lambda t: optimizer_of(t).target.predictor.norm.disable_update())
    snapshots(frozen, tmp_path)
    with pytest.warns(MgpuWarning, match="script's lr = 0.05"):
        trainer = Script(where).run(tmp_path, load={"source": tmp_path / "snapshot_iter_4"})
    assert len(outcome(trainer)["rates"]) == 8
    assert [row["iteration"] for row in outcome(trainer)["log"]] == [3, 6, 9, 12]


def test_a_snapshot_from_before_the_first_step(tmp_path):
    script = CASES["ExponentialShift"]
    trainer = script.build(tmp_path)
    trainer.extend(extensions.snapshot(), trigger=every(99), call_before_training=True)
    straight = script.finish(trainer)
    assert_same(script.run(tmp_path, load={"source": tmp_path / "snapshot_iter_0"}), straight)


def test_a_snapshot_of_a_finished_run_stays_finished(tmp_path):
    script = CASES["ExponentialShift"]
    chainer.serializers.save_npz(str(tmp_path / "end"), script.run_without_checkpointer(tmp_path))
    assert checkpointer_of(script.run(tmp_path, load={"source": tmp_path / "end"})).already_finished


def test_autoload_is_taken_over(tmp_path):
    script = CASES["WarmupShift"]
    snapshots(script.but(stop=lambda: every(4)), tmp_path, n_retains=1)

    def extend(trainer):
        script.extend(trainer)
        trainer.extend(extensions.snapshot(autoload=True), trigger=every(99))

    Script(extend=extend).run(tmp_path, save_every=8, crash_at=8)
    trainer = Script(extend=extend).run(tmp_path)
    assert checkpointer_of(trainer).resumed_from == 8
    assert [values["lr"] for values, _ in outcome(trainer)["rates"]] == pytest.approx([0.1] * 8)


def test_another_data_set_is_refused(tmp_path):
    snapshots(Script(), tmp_path)
    with pytest.raises(InputError, match="had 22 examples and now has 30"):
        Script(n_examples=30).run(tmp_path, load={"source": tmp_path / "snapshot_iter_4"})


def test_prefetch_iterator_takes_over_a_stock_iterators_position(tmp_path):
    script = CASES["ExponentialShift"]
    snapshots(script, tmp_path)
    script = script.but(iterator=CASES["PrefetchIterator"].iterator)
    trainer = script.run(tmp_path, load={"source": tmp_path / "snapshot_iter_6"})
    assert trainer.updater.epoch_detail == pytest.approx(12 * 6 / 22)
