"""What the user changes on purpose, in the script or in a notebook, holds after a resume."""

import contextlib
import signal
import threading

import chainer
import numpy as np
import pytest
from chainer import optimizers

import chainer_mgpu as mgpu
from chainer_mgpu._runtime.stop_signals import all_signals

from .scripts import Script, assert_same, checkpointer_of, optimizer_of, outcome
from .test_exact import CASES, SHIFTS, draws_nothing, mixed_precision, prefetching

RATE = {"script_wins": ["lr"]}


def rates(trainer, name="lr"):
    return [values[name] for values, _ in outcome(trainer)["rates"]]


def test_lr_names_adams_rate_and_not_rmsprops_smoothing(tmp_path):
    for kind, key, expected in [(optimizers.Adam, "a", 0.2), (optimizers.RMSprop, "b", 0.1)]:
        Script(optimizer=lambda: kind(alpha=0.1)).run(tmp_path / key, 4, 4)  # noqa: B023
        trainer = Script(optimizer=lambda: kind(alpha=0.2)).run(tmp_path / key, load=RATE)  # noqa: B023
        assert rates(trainer, "alpha") == [0.1] * 4 + [expected] * 8


def test_a_name_that_no_optimizer_has_is_refused(tmp_path):
    with pytest.raises(mgpu.InputError, match=r'no optimizer has "learning_rate".*lr, momentum'):
        Script().run(tmp_path, load={"script_wins": ["learning_rate"]})


@pytest.mark.parametrize("name", [*SHIFTS, "two shifts of lr"])
def test_a_shift_goes_on_from_the_scripts_new_rate(tmp_path, name):
    lower = CASES[name].but(optimizer=lambda: optimizers.MomentumSGD(0.001))
    CASES[name].run(tmp_path, save_every=5, crash_at=5)
    lower.run(tmp_path, save_every=7, crash_at=7, load=RATE)
    expected = rates(lower.run_without_checkpointer(tmp_path))
    assert rates(lower.run(tmp_path, load=RATE))[5:] == expected[5:]


class CtrlC:
    def __init__(self, iteration):
        self.iteration = iteration

    def __call__(self, trainer):
        if trainer.updater.iteration == self.iteration:
            signal.raise_signal(signal.SIGINT)


def interrupted(script, out):
    trainer = script.build(out)
    trainer.extend(mgpu.Checkpointer())
    checkpointer_of(trainer).maybe_load(trainer)
    trainer.extend(CtrlC(5), "stop")
    with pytest.raises(SystemExit):
        script.finish(trainer)
    return trainer


def edit(trainer):
    net = optimizer_of(trainer).target.predictor
    optimizer_of(trainer).lr = 0.3
    net.dropout = 0.5
    with chainer.using_device(net.device):
        net.out.W.array[...] = 0.25
    net.hidden.disable_update()


def edited_at_5(script):
    def extend(trainer):
        script.extend(trainer)
        trainer.extend(edit, trigger=lambda t: t.updater.iteration == 5, priority=-5)

    return script.but(extend=extend)


@pytest.mark.parametrize("where", [-1, "cpu,cpu", pytest.param("1,0", marks=pytest.mark.gpu(2))])
def test_edits_after_ctrl_c_hold_when_the_same_trainer_runs_on(tmp_path, where):
    script = CASES["ExponentialShift"].but(where=where)
    trainer = interrupted(script, tmp_path)
    edit(trainer)
    np.random.rand()  # as other cells do
    checkpointer_of(trainer).maybe_load(trainer, **RATE)
    trainer.run()
    assert_same(trainer, edited_at_5(script).run(tmp_path / "straight"))
    again = script.run(tmp_path, seed=1)  # the edits are in the checkpoint
    assert optimizer_of(again).target.predictor.dropout == 0.5


def test_weights_set_by_hand_are_not_undone_by_their_float32_masters(tmp_path):
    script = Script(dtype=chainer.mixed16, extend=mixed_precision)
    trainer = interrupted(script, tmp_path)
    bias = optimizer_of(trainer).target.predictor.out.b
    bias.array[...] = 100
    with chainer.using_config("dtype", chainer.mixed16):
        trainer.run()
    assert (bias.array > 99).all()


@pytest.mark.parametrize("case", ["MultithreadIterator", "MultiprocessIterator"])
def test_a_stock_iterator_that_prefetches_runs_on(tmp_path, case):
    trainer = interrupted(CASES[case], tmp_path)
    trainer.run()
    assert_same(trainer, CASES[case].run_without_checkpointer(tmp_path))


def test_an_order_that_is_drawn_after_the_last_save_is_no_edit(tmp_path):
    class PrefetchesOn(chainer.iterators.MultiprocessIterator):
        def finalize(self):
            for _ in range(12 if self._comm and self._prefetch_loop.thread else 0):
                self._comm.get()
            super().finalize()

    script = CASES["MultiprocessIterator"].but(iterator=prefetching(PrefetchesOn, True))
    trainer = interrupted(script, tmp_path)
    trainer.run()
    assert_same(trainer, script.run_without_checkpointer(tmp_path))


def test_state_that_is_still_in_memory_refuses_nothing(tmp_path):
    def extend(trainer):
        falling = (0.1 / i for i in range(1, 99))
        trainer.extend(lambda t: setattr(optimizer_of(t), "lr", next(falling)))

    with pytest.warns(mgpu.MgpuWarning, match=r"hold lambda\.falling,"):
        trainer = interrupted(Script(extend=extend), tmp_path)
        trainer.run()
    assert_same(trainer, Script(extend=extend).run_without_checkpointer(tmp_path))


def test_after_a_stop_inside_a_step_it_says_that_the_weights_go_back(tmp_path, capsys):
    trainer = Script().run(tmp_path, save_every=4, crash_at=6)
    del trainer._extensions["crash"]
    optimizer_of(trainer).lr = 0.3
    checkpointer_of(trainer).maybe_load(trainer, **RATE)
    trainer.run()
    assert "The weights and all other state go back" in capsys.readouterr().err
    assert rates(trainer) == [0.05] * 4 + [0.3] * 8


def process_state():
    return [signal.getsignal(number) for number in all_signals()], set(threading.enumerate())


@pytest.mark.windows
def test_a_loop_starts_again_after_an_error_in_its_cell(tmp_path):
    before = process_state()
    optimizer = optimizers.SGD().setup(draws_nothing())
    failed = mgpu.resumable_steps(5, tmp_path, optimizer, every=2)
    elsewhere = mgpu.resumable_steps(5, tmp_path / "other", optimizer)
    next(elsewhere)
    with contextlib.suppress(ZeroDivisionError):
        for step in failed:
            assert 1 / (step - 3)
    optimizer.lr = 0.5
    steps = mgpu.resumable_steps(5, tmp_path, optimizer, **RATE)
    assert next(steps) == 2
    elsewhere.close()
    assert list(steps) == [3, 4]
    assert optimizer.lr == 0.5
    with pytest.raises(mgpu.InputError, match="later loop of this process"):
        next(failed)
    assert process_state() == before


@pytest.mark.windows
def test_runs_in_one_process_leave_no_handler_thread_or_lock(tmp_path):
    before = process_state()
    interrupted(Script("cpu,cpu"), tmp_path)
    with pytest.raises(mgpu.InputError):
        Script(optimizer=optimizers.Adam).run(tmp_path)
    assert checkpointer_of(Script("cpu,cpu").run(tmp_path)).resumed_from == 5
    assert process_state() == before
    (tmp_path / "checkpoint.lock").unlink()  # which Windows refuses while it is open
