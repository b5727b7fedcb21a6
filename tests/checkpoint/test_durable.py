"""Kills, full disks, damaged and held files, retention and signals."""

import errno
import os
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from pathlib import Path

import chainer
import chainer.links as L
import numpy as np
import pytest
from chainer.training import extensions, triggers

import chainer_mgpu as mgpu
from chainer_mgpu._runtime import files
from chainer_mgpu.checkpoint import checkpointer
from chainer_mgpu.checkpoint.storage import archive
from chainer_mgpu.errors import InputError, MgpuWarning, RunError

from .kills import kill_and_resume
from .scripts import (
    Script,
    assert_same,
    checkpointer_of,
    optimizer_of,
    saved_iterations,
    weights_of,
)

ROOT = Path(__file__).parents[2]
STOP_SIGNALS = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGBREAK") if hasattr(signal, n)]


def at(iteration, action):
    """A script that calls ``action(trainer)`` in the middle of one iteration."""

    def extend(trainer):
        def interfere(trainer):
            if trainer.updater.iteration == iteration:
                action(trainer)

        interfere.serialize = lambda serializer: None
        trainer.extend(interfere, priority=2000)

    return Script(extend=extend)


def damage(path):
    data = bytearray(path.read_bytes())
    data[data.rindex(b"\x93NUMPY") + 130] ^= 1
    path.write_bytes(data)


@pytest.mark.windows
def test_kills_at_random_moments(tmp_path):
    kill_and_resume(tmp_path, 1 if sys.platform == "win32" else 6)


def test_a_full_disk_stops_the_run_and_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    write = archive.write

    def fill_up(file, saved):
        if saved.header["iteration"] >= 6:
            file.write(b"PK")
            raise OSError(errno.ENOSPC, "No space left on device")
        write(file, saved)

    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"iter_6.*Free some space"):
        patch.setattr(archive, "write", fill_up)
        Script().run(tmp_path, save_every=3, keep=1)
    assert sorted(os.listdir(tmp_path)) == ["checkpoint.lock", "checkpoint_iter_3.ckpt"]
    assert_same(Script().run(tmp_path, seed=1), Script().run_without_checkpointer(tmp_path))


def test_a_failed_write_is_reported_beside_another_error(tmp_path):
    script = at(1, lambda t: (tmp_path / "checkpoint_iter_12.ckpt.partial").mkdir())
    with pytest.raises(RunError, match=r"iter_12.ckpt could not be written"):
        script.run(tmp_path)

    def fail_late(file, saved):
        time.sleep(0.3)
        raise OSError(errno.EIO, "Input/output error")

    with pytest.MonkeyPatch.context() as patch, pytest.warns(MgpuWarning, match="Input/output"):
        patch.setattr(archive, "write", fail_late)
        Script().run(tmp_path, save_every=2, crash_at=2)


@pytest.mark.windows
def test_an_unwritable_folder_is_refused_before_the_first_step(tmp_path):
    (tmp_path / "file").touch()
    script = at(1, lambda trainer: pytest.fail("it trained"))
    with pytest.raises(InputError, match=r"cannot be written to .*file"):
        script.run(tmp_path, path=tmp_path / "file" / "below")


@pytest.mark.windows
@pytest.mark.parametrize("harm", [damage, lambda path: path.write_bytes(b"")])
def test_a_damaged_newest_file_falls_back_and_is_kept(tmp_path, harm):
    Script().run(tmp_path, save_every=3, crash_at=9)
    harm(tmp_path / "checkpoint_iter_9.ckpt")
    with pytest.warns(MgpuWarning, match=r"iter_9.ckpt is damaged.*iteration 6"):
        trainer = Script().run(tmp_path, seed=1)
    assert_same(trainer, Script().run_without_checkpointer(tmp_path))
    assert saved_iterations(tmp_path / "checkpoint_unused_1") == [9]


def test_it_never_starts_from_zero_beside_checkpoints(tmp_path):
    Script().run(tmp_path, save_every=3, crash_at=6)
    forgetful = Script(extend=lambda trainer: trainer.extend(mgpu.Checkpointer()))
    with pytest.raises(InputError, match=r"up to iteration 6. Call checkpointer.maybe_load"):
        forgetful.run_without_checkpointer(tmp_path)
    for path in tmp_path.glob("*.ckpt"):
        damage(path)
    with pytest.raises(InputError, match=r"No checkpoint in .* is whole"):
        Script().run(tmp_path)
    assert saved_iterations(tmp_path) == [3, 6]


def test_saving_without_maybe_load_and_loading_without_saving(tmp_path):
    def shift(trainer):
        trainer.extend(extensions.ExponentialShift("lr", 0.5))

    saving = Script().build(tmp_path)
    saving.extend(mgpu.Checkpointer(), trigger=(5, "iteration"))
    Script(extend=shift).finish(saving, crash_at=5)
    loading = Script().build(tmp_path, seed=1)
    mgpu.Checkpointer().maybe_load(loading)
    Script(extend=shift).finish(loading)
    assert_same(loading, Script(extend=shift).run_without_checkpointer(tmp_path))
    assert saved_iterations(tmp_path) == [5]


class Picky(chainer.training.Extension):
    def __init__(self, size):
        self.count = 0
        self.sums = np.zeros(size)

    def __call__(self, trainer):
        self.count += 1

    def serialize(self, serializer):
        self.count = serializer("count", self.count)
        serializer("sums", self.sums)


def test_a_failed_load_changes_nothing_and_releases_everything(tmp_path):
    def script(size):
        return Script(extend=lambda trainer: trainer.extend(Picky(size)))

    def describe(trainer):
        values = chainer.serializers.DictionarySerializer()
        trainer._start_at = 0
        values.save(trainer)
        del values.target["_snapshot_elapsed_time"]
        values = {key: np.array(value) for key, value in values.target.items()}
        return values, np.random.get_state(), list(trainer.get_extension("rates").seen)

    script(2).run(tmp_path, save_every=4, crash_at=4)
    trainer = script(3).build(tmp_path, seed=1)
    trainer.extend(mgpu.Checkpointer())
    checkpointer_of(trainer).maybe_load(trainer)
    trainer.extend(Picky(3))
    finalized = []
    trainer.updater.get_iterator("main").finalize = lambda: finalized.append(True)
    before = describe(trainer)
    with pytest.raises(InputError, match=r'"Picky", sums has shape \(2,\) in the file and \(3,\)'):
        trainer.run()
    np.testing.assert_equal(describe(trainer), before)
    assert finalized
    assert checkpointer_of(script(2).run(tmp_path)).resumed_from == 4


@pytest.mark.windows
def test_retention_keeps_the_newest_and_the_best_and_touches_nothing_else(tmp_path):
    others = ["best_model.npz", "other_iter_1.ckpt", "checkpoint_iter_1.ckpt.bak", "x.partial"]
    for name in others:
        (tmp_path / name).touch()
    score = extensions.observe_value("score", lambda t: -abs(t.updater.iteration - 4))
    script = Script(extend=lambda trainer: trainer.extend(score, "score", (2, "iteration")))
    script.run(tmp_path, save_every=3, crash_at=7, keep=2, best=("score", "max"))
    assert saved_iterations(tmp_path) == [4, 6]
    script.run(tmp_path, save_every=3, keep=2, best=("score", "max"))
    assert saved_iterations(tmp_path) == [4, 9, 12]
    assert all((tmp_path / name).exists() for name in others)


def test_a_metric_that_is_never_reported(tmp_path):
    with pytest.warns(MgpuWarning, match='"typo" was never reported'):
        Script().run(tmp_path, best=("typo", "min"))


@pytest.mark.windows
def test_two_runs_in_one_folder_are_refused(tmp_path):
    def second_run(trainer):
        with pytest.raises(InputError, match="Another run"):
            Script().run(tmp_path)

    at(2, second_run).run(tmp_path, save_every=4)
    assert saved_iterations(tmp_path) == [4, 8, 12]


def test_a_slow_write_overlaps_training_and_no_save_is_skipped(tmp_path, monkeypatch):
    write, trained_on = archive.write, threading.Event()

    def slow(file, saved):
        assert trained_on.wait(30)
        write(file, saved)

    monkeypatch.setattr(archive, "write", slow)
    at(4, lambda trainer: trained_on.set()).run(tmp_path, save_every=2, keep=None)
    assert saved_iterations(tmp_path) == [2, 4, 6, 8, 10, 12]
    model = optimizer_of(Script().build(tmp_path)).target
    mgpu.load_weights(tmp_path / "checkpoint_iter_2.ckpt", model)
    short = Script(stop=lambda: (2, "iteration")).run_without_checkpointer(tmp_path)
    np.testing.assert_equal(weights_of(model), weights_of(optimizer_of(short).target))


def test_at_most_one_extra_copy_is_in_memory(tmp_path):
    def model():
        link = L.Linear(4, 3)
        link.add_persistent("ballast", np.ones(20_000_000, np.uint8))
        return link

    script = at(1, lambda trainer: tracemalloc.start()).but(
        model=model, stop=lambda: (4, "iteration")
    )
    try:
        script.run(tmp_path, save_every=1)
        assert 20e6 < tracemalloc.get_traced_memory()[1] < 22e6
    finally:
        tracemalloc.stop()


def test_the_default_trigger_counts_iterations_and_minutes(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpointer, "DEFAULT_ITERATIONS", 11)
    clock, real = [0.0], time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: real() + clock[0])

    def four_minutes(trainer):
        clock[0] += 240 if trainer.updater.iteration < 6 else 0

    four_minutes.serialize = lambda serializer: None
    Script(extend=lambda trainer: trainer.extend(four_minutes)).run(tmp_path, keep=None)
    assert saved_iterations(tmp_path) == [2, 4, 11, 12]  # a third step would end after 12 minutes


@pytest.mark.windows
@pytest.mark.parametrize("number", STOP_SIGNALS)
def test_a_signal_finishes_the_step_saves_and_exits(tmp_path, number):
    handler = signal.getsignal(number)
    with pytest.raises(SystemExit) as stopped:
        at(5, lambda trainer: signal.raise_signal(number)).run(tmp_path)
    assert stopped.value.code == 128 + number
    assert saved_iterations(tmp_path) == [5]
    assert signal.getsignal(number) == handler
    assert_same(Script().run(tmp_path, seed=1), Script().run_without_checkpointer(tmp_path))


def test_a_trainer_with_a_loop_of_its_own_is_refused(tmp_path):
    class OwnLoop(chainer.training.Trainer):
        def run(self):
            for entry in self._extensions.values():
                entry.extension.initialize(self)

    trainer = OwnLoop(Script().build(tmp_path).updater, (2, "iteration"), str(tmp_path))
    trainer.extend(mgpu.Checkpointer())
    with pytest.raises(InputError, match=r"OwnLoop.run has a loop of its own"):
        trainer.run()


def interrupt_twice(out):
    def interrupt(trainer):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        print("the step went on")

    at(5, interrupt).run(out)


def test_a_second_ctrl_c_exits_at_once(tmp_path):
    code = f"import sys, {__name__} as tests; tests.interrupt_twice(sys.argv[1])"
    command = [sys.executable, "-c", code, str(tmp_path)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, timeout=120)
    assert (result.returncode, result.stdout) == (130, b"")
    assert b"Ctrl-C again" in result.stderr


@pytest.mark.parametrize(
    "stop",
    [
        lambda n: (n, "iteration"),
        lambda n: (n * 6 / 22 - 0.01, "epoch"),
        lambda n: triggers.ManualScheduleTrigger(n, "iteration"),
        lambda n: triggers.EarlyStoppingTrigger(
            (2, "iteration"), patience=99, max_trigger=(n, "iteration")
        ),
        lambda n: lambda trainer: trainer.updater.iteration == n,
    ],
)
def test_a_finished_run_stays_finished_until_its_length_is_raised(tmp_path, capsys, stop):
    short, long = Script(stop=lambda: stop(5)), Script(stop=lambda: stop(9))
    first = short.run(tmp_path)
    assert not checkpointer_of(first).already_finished
    again = short.run(tmp_path, seed=1)
    assert checkpointer_of(again).already_finished
    assert "already finished, at iteration 5" in capsys.readouterr().err
    assert_same(again, first)
    assert_same(long.run(tmp_path, seed=2), long.run_without_checkpointer(tmp_path))


def test_a_lowered_length_stops_at_once(tmp_path):
    Script().run(tmp_path, save_every=7, crash_at=7)
    assert Script(stop=lambda: (4, "iteration")).run(tmp_path).updater.iteration == 7


def test_an_early_stop_stays_until_patience_is_raised(tmp_path):
    def script(patience):
        rising = extensions.observe_value("rising", lambda t: t.updater.iteration)
        return Script(
            stop=lambda: triggers.EarlyStoppingTrigger((2, "iteration"), "rising", patience),
            extend=lambda trainer: trainer.extend(rising, trigger=(1, "iteration")),
        )

    assert [script(n).run(tmp_path).updater.iteration for n in (2, 2, 3)] == [6, 6, 8]


@pytest.mark.windows
@pytest.mark.windows_only
class TestHeldOpen:
    """Python opens files as scanners do: nobody may rename or delete them meanwhile."""

    def hold_new_file(self, monkeypatch, iteration):
        held, write = [], archive.write

        def write_and_scan(file, saved):
            write(file, saved)
            if saved.header["iteration"] == iteration:
                held.append(open(file.name, "rb"))  # noqa: SIM115

        monkeypatch.setattr(archive, "write", write_and_scan)
        return held

    def test_a_short_scan_is_waited_out(self, tmp_path, monkeypatch):
        held = self.hold_new_file(monkeypatch, 6)
        monkeypatch.setattr(files.time, "sleep", lambda seconds: held[0].close())
        Script().run(tmp_path, save_every=6)
        assert held[0].closed
        assert saved_iterations(tmp_path) == [6, 12]

    def test_an_endless_scan_is_reported(self, tmp_path, monkeypatch):
        held = self.hold_new_file(monkeypatch, 6)
        monkeypatch.setattr(files, "RETRY_SECONDS", 0.2)
        with pytest.raises(RunError, match=r"iter_6.*holds the file open"):
            Script().run(tmp_path, save_every=3, keep=1)
        for file in held:  # one for each attempt
            file.close()
        assert_same(Script().run(tmp_path, seed=1), Script().run_without_checkpointer(tmp_path))
        assert not list(tmp_path.glob("*.partial"))

    def test_an_old_file_is_deleted_once_it_is_free(self, tmp_path):
        Script().run(tmp_path, save_every=3, crash_at=3)
        with (tmp_path / "checkpoint_iter_3.ckpt").open("rb"):
            Script().run(tmp_path, save_every=3, crash_at=6, keep=1)
        assert saved_iterations(tmp_path) == [3, 6]
        Script().run(tmp_path, keep=1)
        assert saved_iterations(tmp_path) == [12]
