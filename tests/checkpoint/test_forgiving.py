"""Resuming with a script that has changed, or from another place."""

import chainer
import numpy as np
import pytest
from chainer import optimizers
from chainer.training import extensions, triggers

import chainer_mgpu as mgpu
from chainer_mgpu.errors import InputError

from .scripts import (
    Net,
    Script,
    assert_same,
    checkpointer_of,
    optimizer_of,
    outcome,
    saved_iterations,
    weights_of,
)
from .test_exact import CASES, draws_nothing, every


def rates(trainer):
    return [values["lr"] for values, _ in outcome(trainer)["rates"]]


def shifts(*settings):
    def extend(trainer):
        for name, rate, period in settings:
            trainer.extend(extensions.ExponentialShift(name, rate), trigger=every(period))

    return Script(extend=extend)


def on_gpus(*values):
    return pytest.param(*values, marks=pytest.mark.gpu(3))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("cpu,cpu", "cpu,cpu,cpu"), ("cpu,cpu", -1), (-1, "cpu,cpu"),
        on_gpus("0,1", "2,1,0"), on_gpus("1,0", "cpu"), on_gpus(0, -1), on_gpus(-1, 0),
        on_gpus(0, "1,2"),
    ],
)  # fmt: skip
@pytest.mark.parametrize("case", ["Adam", "LSTM"])
def test_other_devices(tmp_path, case, before, after):
    script = CASES[case].but(model=draws_nothing) if case == "Adam" else CASES[case]
    script.but(where=before).run(tmp_path, save_every=4, crash_at=4)
    resumed = outcome(script.but(where=after).run(tmp_path, seed=1))
    straight = outcome(script.run_without_checkpointer(tmp_path))
    tolerance = 1e-5 if case == "Adam" else 0.1  # recurrent state starts afresh
    for key, expected in straight["weights"].items():
        np.testing.assert_allclose(resumed["weights"][key], expected, atol=tolerance)
    for row, expected in zip(resumed["log"], straight["log"], strict=True):
        assert row["main/loss"] == pytest.approx(expected["main/loss"], abs=tolerance)


def test_two_extensions_of_a_class_keep_their_state_when_reordered(tmp_path, capsys):
    a, b, c = ("lr", 0.5, 2), ("momentum", 0.9, 3), ("momentum", 0.8, 5)
    shifts(a, b, c).run(tmp_path, save_every=7, crash_at=7)
    assert_same(shifts(c, b, a).run(tmp_path), shifts(a, b, c).run_without_checkpointer(tmp_path))
    assert "another order" in capsys.readouterr().err


def test_an_added_and_a_removed_extension(tmp_path, capsys):
    shifts(("momentum", 0.5, 2)).run(tmp_path, save_every=7, crash_at=7)
    trainer = shifts(("lr", 0.5, 5)).run(tmp_path)
    assert rates(trainer) == [0.05] * 10 + [0.025] * 2
    assert optimizer_of(trainer).momentum == 0.9 * 0.5**3
    notes = capsys.readouterr().err
    assert '"ExponentialShift" is new' in notes
    assert '"ExponentialShift" is no longer' in notes


def test_a_newly_unfrozen_layer(tmp_path, capsys):
    frozen = Script(extend=lambda t: optimizer_of(t).target.predictor.norm.disable_update())
    before = weights_of(optimizer_of(frozen.run(tmp_path, save_every=4, crash_at=4)).target)
    after = weights_of(optimizer_of(Script().run(tmp_path)).target)
    assert (before["predictor/norm/gamma"] == 1).all()
    assert (after["predictor/norm/gamma"] != 1).all()
    assert "Newly unfrozen: /predictor/norm/beta, /predictor/norm/gamma" in capsys.readouterr().err


def deeper():
    net = Net()
    with net.init_scope():
        net.more = chainer.links.Scale(W_shape=(1,))
    return net


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": lambda: Net(width=6)}, r"hidden/b has shape \(5,\) in the file and \(6,\) here"),
        ({"model": deeper}, "only the model has predictor/more/W"),
        ({"dtype": np.float64}, "hidden/W is float32 in the file and float64 here"),
        ({"n_examples": 30}, "had 22 examples and now has 30"),
        ({"optimizer": optimizers.Adam}, "was MomentumSGD and is now Adam"),
    ],
)
def test_a_different_run_is_refused_with_both_values(tmp_path, changes, message):
    Script().run(tmp_path, save_every=4, crash_at=4)
    with pytest.raises(InputError, match=message):
        Script(**changes).run(tmp_path)
    assert saved_iterations(tmp_path) == [4]


def test_an_overridden_hyperparameter_is_named(tmp_path, capsys):
    script = shifts(("momentum", 0.5, 2))
    script.run(tmp_path, save_every=4, crash_at=4)
    script.run(tmp_path, save_every=4, crash_at=8)
    assert "overrides" not in capsys.readouterr().err
    trainer = script.but(optimizer=lambda: optimizers.MomentumSGD(0.2)).run(tmp_path)
    assert rates(trainer) == [0.05] * 12
    assert '"main": lr = 0.05 (the script says 0.2).' in capsys.readouterr().err


def test_the_script_wins_on_request(tmp_path, capsys):
    Script().run(tmp_path, save_every=4, crash_at=4)
    script = Script(optimizer=lambda: optimizers.MomentumSGD(0.2))
    assert rates(script.run(tmp_path, load={"script_wins": ["lr"]})) == [0.05] * 4 + [0.2] * 8
    assert "overrides" not in capsys.readouterr().err


def test_initialize_runs_once_and_sees_the_restored_iteration(tmp_path):
    seen = []

    class Probe(chainer.training.Extension):
        def initialize(self, trainer):
            seen.append((trainer.updater.iteration, checkpointer_of(trainer).resumed_from))

        def __call__(self, trainer):
            pass

    script = Script(extend=lambda t: t.extend(Probe(), trigger=triggers.OnceTrigger()))
    script.resumed(tmp_path, 4)
    assert seen == [(0, None), (4, 4)]


def test_once_trigger_still_fires_on_resume_when_asked(tmp_path):
    def extend(trainer):
        trigger = triggers.OnceTrigger(call_on_resume=True)
        trainer.extend(extensions.ExponentialShift("lr", 0.5), trigger=trigger)

    assert rates(Script(extend=extend).resumed(tmp_path, 4)) == [0.05] + [0.025] * 4 + [0.0125] * 7


def test_an_optimizer_that_the_updater_does_not_have(tmp_path):
    def run(seed, crash_at):
        trainer = Script().build(tmp_path, seed)
        extra = optimizers.Adam().setup(chainer.links.Linear(2, 1))
        trainer.extend(
            lambda _: extra.update(lambda: extra.target(np.ones((1, 2), "f"))[0, 0]), "side"
        )
        if crash_at != "never saved":
            trainer.extend(mgpu.Checkpointer(), trigger=every(4))
            checkpointer_of(trainer).maybe_load(trainer, extra)
        Script().finish(trainer, 4 if crash_at == 4 else None)
        return weights_of(extra.target)

    run(0, 4)
    np.testing.assert_equal(run(1, None), run(0, "never saved"))


@pytest.mark.windows
@pytest.mark.parametrize("source", ["old 学習", "old 学習/checkpoint_iter_4.ckpt"])
def test_repeating_a_command_with_a_source_keeps_the_work_since(tmp_path, source):
    Script().run(tmp_path / "old 学習", save_every=4, crash_at=4)
    load = {"source": tmp_path / source}
    first = Script().run(tmp_path, save_every=4, crash_at=8, seed=1, load=load)
    second = Script().run(tmp_path, seed=2, load=load)
    assert [checkpointer_of(trainer).resumed_from for trainer in (first, second)] == [4, 8]
    assert_same(second, Script().run_without_checkpointer(tmp_path))


@pytest.mark.parametrize(
    ("source", "moved", "rewritten"),
    [
        ("old", "project", False),
        ("old", "source", False),
        ("old/checkpoint_iter_4.ckpt", None, True),
        ("old/checkpoint_iter_4.ckpt", "project", True),
    ],
)
def test_a_source_that_was_moved_or_rewritten_is_the_same(tmp_path, source, moved, rewritten):
    root = tmp_path / "project"
    Script().run(root / "old", save_every=4, crash_at=4)
    Script().run(root / "new", save_every=2, crash_at=8, load={"source": root / source})
    if rewritten:
        (root / source).write_bytes((root / "new/checkpoint_iter_6.ckpt").read_bytes())
    if moved == "project":
        root = root.rename(tmp_path / "renamed")
    elif moved == "source":
        source = (root / source).rename(root / "renamed").name
    trainer = Script().run(root / "new", load={"source": root / source})
    assert checkpointer_of(trainer).resumed_from == 8


def test_rolling_back_sets_newer_files_aside(tmp_path):
    Script().run(tmp_path, save_every=4)
    load = {"source": tmp_path / "checkpoint_iter_4.ckpt"}
    Script().run(tmp_path, save_every=5, crash_at=5, load=load, keep=1)
    assert saved_iterations(tmp_path) == [5]
    assert saved_iterations(tmp_path / "checkpoint_unused_1") == [8, 12]
    assert checkpointer_of(Script().run(tmp_path, load=load)).resumed_from == 5


def test_a_source_that_is_missing_or_holds_no_run(tmp_path):
    chainer.serializers.save_npz(str(tmp_path / "model.npz"), draws_nothing())
    (tmp_path / "empty").mkdir()
    for name, message in (
        ("typo", "typo does not exist"),
        ("empty", "empty holds no checkpoint"),
        ("model.npz", "holds weights, not a trainer"),
    ):
        with pytest.raises(InputError, match=message):
            Script().run(tmp_path, load={"source": tmp_path / name})


@pytest.mark.parametrize(
    "arguments", [{"name": "a/b"}, {"keep": 0}, {"best": "main/loss"}, {"path": object()}]
)
def test_bad_arguments(arguments):
    with pytest.raises(InputError, match=f"{next(iter(arguments))}="):
        mgpu.Checkpointer(**arguments)
