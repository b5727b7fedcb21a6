"""Errors, divergence, a deleted folder and changed data, against a run that had none of them."""

import io
import os
import shutil
import signal
import sys
from unittest import mock

import chainer
import numpy as np
import pytest
from chainer.training import extensions

import chainer_mgpu as mgpu
from chainer_mgpu.checkpoint.state import finite
from chainer_mgpu.errors import DivergenceError
from tests.checkpoint.scripts import (
    Net,
    Script,
    assert_same,
    checkpointer_of,
    examples,
    jitter,
    optimizer_of,
    saved_iterations,
)

WHERE = [-1, "cpu,cpu", pytest.param("0,1", marks=pytest.mark.gpu(2))]


def at(iteration, action, script=None, priority=chainer.training.PRIORITY_READER):
    def extend(trainer):
        if script is not None:
            script.extend(trainer)
        is_time = lambda trainer: trainer.updater.iteration == iteration  # noqa: E731
        trainer.extend(lambda trainer: action(trainer), "event", is_time, priority)

    return (script or Script()).but(extend=extend)


def fail(*_):
    raise OSError("broken")


def prefetch(data):
    return mgpu.PrefetchIterator(chainer.datasets.TransformDataset(data, jitter), 6, n_workers=0)


class FailingNet(Net):
    """It fails after BatchNorm and dropout have changed their state."""

    def forward(self, x):
        y = super().forward(x)
        return fail() if "BROKEN_NET" in os.environ else y


@pytest.mark.parametrize("where", WHERE)
@pytest.mark.parametrize("iterator", [Script.iterator, prefetch])
@pytest.mark.parametrize("iteration", [3, 5])  # the fourth batch crosses an epoch
def test_an_error_in_the_update_is_taken_back(tmp_path, where, iterator, iteration):
    script = Script(where, FailingNet, iterator=iterator)
    breaking = at(iteration, lambda _: os.environ.update(BROKEN_NET="1"), script)
    with mock.patch.dict(os.environ), pytest.raises(Exception, match="broken"):
        breaking.run(tmp_path)
    assert saved_iterations(tmp_path) == [iteration]
    assert_same(script.run(tmp_path, seed=1), script.run(tmp_path / "straight"))


@pytest.mark.parametrize("is_in_place", [False, True])
def test_a_failed_step_that_changed_the_users_state(tmp_path, is_in_place):
    class Counting(FailingNet):
        def __init__(self):
            super().__init__()
            self.calls = np.zeros((), "f") if is_in_place else 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x * (1 + 1 / self.calls))

    script = Script(model=Counting)
    with mock.patch.dict(os.environ), pytest.raises(OSError, match="broken"):
        at(5, lambda _: os.environ.update(BROKEN_NET="1"), script).run(tmp_path, save_every=4)
    assert saved_iterations(tmp_path) == ([4] if is_in_place else [4, 5])
    assert_same(script.run(tmp_path, seed=1), script.run(tmp_path / "straight"))


def test_a_killed_replica_process_costs_no_step(tmp_path):
    import psutil

    def updater(iterator, optimizer, device):
        return mgpu.ParallelUpdater(iterator, optimizer, devices="cpu,cpu", workers="process")

    def kill(trainer):
        for child in set(psutil.Process().children()) - others:
            child.kill()

    others = set(psutil.Process().children())
    with pytest.raises(mgpu.RunError):
        at(5, kill, Script(updater=updater)).run(tmp_path)
    assert saved_iterations(tmp_path) == [5]
    script = Script("cpu,cpu")
    assert_same(script.run(tmp_path, seed=1), script.run(tmp_path / "straight"))


@pytest.mark.parametrize("iteration", [1, 6, 12])
def test_after_an_error_in_an_extension_the_resumed_run_finishes_that_step(tmp_path, iteration):
    with pytest.raises(OSError, match="broken"):
        at(iteration, fail, priority=500).run(tmp_path)  # before LogReport, after Rates
    assert saved_iterations(tmp_path) == [iteration]
    called = []
    mended = at(iteration, lambda trainer: called.append(trainer.updater.iteration), priority=500)
    resumed = mended.run(tmp_path, seed=1)
    assert not checkpointer_of(resumed).already_finished
    assert_same(resumed, Script().run(tmp_path / "straight"))
    assert checkpointer_of(mended.run(tmp_path)).already_finished
    assert called == [iteration]


def test_a_step_that_has_changed_weights_is_not_saved(tmp_path, capsys):
    def fail_after_the_update(trainer):
        optimizer_of(trainer).add_hook(fail, "fail", timing="post")

    def fail_with_other_weights(trainer):
        param = next(optimizer_of(trainer).target.params())
        param.array = np.zeros_like(param.array)
        fail()

    for action in (fail_after_the_update, fail_with_other_weights):
        with pytest.raises(OSError, match="broken"):
            at(5, action).run(tmp_path, save_every=4)
        assert saved_iterations(tmp_path) == [4]
        assert "cannot be taken back" in capsys.readouterr().err


@pytest.mark.windows
def test_a_closed_pipe_saves_although_the_trainer_cannot_print_its_error(tmp_path, monkeypatch):
    reader, writer = os.pipe()
    pipe = io.TextIOWrapper(io.FileIO(writer, "w"), write_through=True)
    trainer = Script().build(tmp_path)
    trainer.extend(mgpu.Checkpointer())
    trainer.extend(lambda _: os.close(reader), trigger=lambda t: t.updater.iteration == 5)
    trainer.extend(lambda _: print("row", file=pipe), trigger=(1, "iteration"))
    monkeypatch.setattr(sys, "stderr", pipe)
    with pipe, pytest.raises(OSError):
        trainer.run()
    assert saved_iterations(tmp_path) == [5]


@pytest.mark.skipif(sys.platform == "win32", reason="SIGHUP")
def test_a_closed_terminal_saves_unless_the_run_is_under_nohup(tmp_path):
    script = at(5, lambda _: [signal.raise_signal(signal.SIGHUP) for _ in range(2)])
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        with pytest.raises(SystemExit, match="129"):
            script.run(tmp_path)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        script.run(tmp_path / "nohup")
    finally:
        signal.signal(signal.SIGHUP, before)
    assert (saved_iterations(tmp_path), saved_iterations(tmp_path / "nohup")) == ([5], [12])


@pytest.mark.skipif(sys.platform == "win32", reason="Windows keeps a folder with an open file")
def test_a_deleted_folder_is_made_again_locked_and_saved_into_at_once(tmp_path):
    def second_run(trainer):
        with pytest.raises(mgpu.InputError, match="Another run"):
            Script().run(out)

    out = tmp_path / "out"
    at(7, second_run, at(5, lambda _: shutil.rmtree(out))).run(out)
    assert saved_iterations(out) == [5, 12]


def spoil(trainer):
    optimizer_of(trainer).target.predictor.norm.avg_var[0] = np.inf


@pytest.mark.parametrize("where", WHERE)
def test_statistics_that_are_not_finite_reach_no_checkpoint(tmp_path, where, capsys):
    script = Script(where)
    with pytest.raises(DivergenceError, match="predictor/norm/avg_var is not finite"):
        at(5, spoil, script).run(tmp_path, save_every=4, keep=1)
    assert saved_iterations(tmp_path) == [4]
    assert "checkpoint_iter_4.ckpt" in capsys.readouterr().err
    assert_same(script.run(tmp_path, seed=1), script.run(tmp_path / "straight"))


def test_a_checkpoint_that_no_step_can_follow_is_set_aside(tmp_path):
    def inflate(trainer):
        optimizer_of(trainer).target.predictor.out.W.array[:] = [[3e38], [-3e38], [3e38]]

    script = Script("cpu,cpu")
    with np.errstate(all="ignore"), pytest.raises(DivergenceError):
        at(8, inflate, script).run(tmp_path, save_every=4)
    assert saved_iterations(tmp_path) == [4]
    assert saved_iterations(tmp_path / "checkpoint_unused_1") == [8]


def test_a_diverged_checkpoint_of_an_earlier_release_is_passed_over(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(finite, "not_finite", lambda values: [])
        at(5, spoil).run(tmp_path, save_every=4, crash_at=8)
    with pytest.warns(mgpu.MgpuWarning, match="iter_8.ckpt is of a diverged run"):
        assert checkpointer_of(Script().run(tmp_path)).resumed_from == 4


def test_an_infinite_mask_is_no_divergence(tmp_path):
    def masked():
        net = Net()
        net.add_persistent("mask", np.float32([0, -np.inf]))
        return net

    Script(model=masked).assert_resumes_exactly(tmp_path, 4)


class Seen:
    def __init__(self, data, seen):
        self.data, self.seen = data, seen

    def __len__(self):
        return len(self.data)

    def __getitem__(self, i):
        self.seen.append(int(i))
        return self.data[i]


@pytest.mark.parametrize("size", [12, 36])
@pytest.mark.parametrize(
    "make",
    [chainer.iterators.SerialIterator, lambda *args: mgpu.PrefetchIterator(*args, n_workers=0)],
)
def test_changed_data_goes_on_only_on_request(tmp_path, capsys, make, size):
    seen = []
    script = Script(iterator=lambda data: make(Seen(data, seen), 6), n_examples=24)
    script.run(tmp_path, save_every=6, crash_at=6)  # in the middle of the second epoch
    script = script.but(n_examples=size, stop=lambda: (3, "epoch"))
    with pytest.raises(mgpu.InputError, match="data_may_change=True"):
        script.run(tmp_path)
    seen.clear()
    trainer = script.run(tmp_path, load={"data_may_change": True})
    assert f"had 24 examples and now has {size}" in capsys.readouterr().err
    assert checkpointer_of(trainer).data_has_changed
    assert len(set(seen[: size // 2])) == size // 2
    assert sorted(seen[size // 2 :]) == list(range(size))


@pytest.mark.parametrize("other", [examples(5), examples(5)[1:]], ids=["larger", "of one size"])
def test_scores_of_another_validation_set_do_not_compete(tmp_path, capsys, other):
    def script(validation, length):
        def extend(trainer):
            data = chainer.iterators.SerialIterator(validation, 4, False, False)
            evaluator = extensions.Evaluator(data, optimizer_of(trainer).target)
            trainer.extend(evaluator, trigger=(2, "iteration"))
            falling = extensions.observe_value("score", lambda t: -t.updater.iteration)
            trainer.extend(falling, trigger=(2, "iteration"))

        return Script(extend=extend, stop=lambda: (length, "iteration"))

    for data, length, kept in [
        (examples(4), 4, [2, 4]),
        (examples(4), 8, [2, 8]),
        (other, 12, [10, 12]),
    ]:
        script(data, length).run(tmp_path, keep=1, best=("score", "max"))
        assert saved_iterations(tmp_path) == kept
    assert capsys.readouterr().err.count("validation set has changed") == 1
    assert saved_iterations(tmp_path / "checkpoint_unused_1") == [2]
