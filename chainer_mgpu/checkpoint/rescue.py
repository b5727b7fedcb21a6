"""What is saved when an error ends a run.

An error in the update is taken back to the step's start. After an error in an extension, the
checkpoint lists the extensions that the resumed run must still call. A divergence saves nothing.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from chainer.training import Trainer

from chainer_mgpu._runtime.messages import note
from chainer_mgpu._runtime.ranks import Ranks
from chainer_mgpu.checkpoint.saver import Saver
from chainer_mgpu.checkpoint.state.step_start import StepStart
from chainer_mgpu.checkpoint.state.trainer import TrainerState
from chainer_mgpu.checkpoint.storage.archive import Unfinished
from chainer_mgpu.errors import DivergenceError


class Rescue:
    """Several ranks save nothing after an error, as one that fails cannot reach the others."""

    def __init__(self, state: TrainerState, saver: Saver, ranks: Ranks) -> None:
        self.has_saved = False
        self._state = state
        self._saver = saver
        self._is_alone = ranks.size == 1
        self._start: StepStart | None = None
        self._reached: str | None = None  # the extension whose trigger was asked last
        self._is_due = False
        self._stop_state: dict[str, Any] = {}
        self._is_in_step = False

    def begin_step(self, stop_state: dict[str, Any]) -> None:
        self._is_in_step = True
        self._stop_state = stop_state
        self._reached = None
        if self._is_alone and self._start is not None:
            self._start.mark()

    def end_step(self) -> None:
        self._is_in_step = False

    def ask(self, name: str, trigger: Callable[[Trainer], bool]) -> bool:
        """Ask an extension's trigger, which shows how far the step has come."""
        if self._reached is None:
            self._start = self._start or StepStart(self._state)
            self._start.mark_weights()
        self._reached, self._is_due = name, False
        self._is_due = bool(trigger(self._state.trainer))
        return self._is_due

    def after(self, error: Exception) -> None:
        """It raises nothing, which would hide ``error``."""
        if not self._is_alone:
            return
        try:
            if isinstance(error, DivergenceError):
                self._after_divergence()
            elif self._is_in_step:
                self._save()
        except Exception as failure:  # such as a device that no longer answers
            note(f"The run could not be saved after its error: {failure}")

    def _after_divergence(self) -> None:
        with contextlib.suppress(DivergenceError):  # a save in progress has found the same
            self._saver.writer.wait()
        if self._is_in_step and self._reached is None:
            self._saver.withdraw(self._state.updater.iteration)
        self._saver.say_where_to_go_on()

    def _save(self) -> None:
        state, start = self._state, self._start
        iteration = state.updater.iteration
        if start is None or iteration == self._saver.last_iteration:
            return
        unfinished: Unfinished | None = None
        if self._reached is None:
            is_whole, stop_state = start.take_back(), self._stop_state
        else:
            order = _calling_order(state.trainer)
            rest = order[order.index(self._reached) :]
            unfinished = {"extensions": rest, "is_first_due": self._is_due}
            is_whole, stop_state = start.has_same_weights(), state.members.stop_trigger.capture()
        if not is_whole:
            note("The step that failed cannot be taken back, so the last checkpoint stands.")
            return
        state.end_prefetch()
        self._saver.save(state, stop_state, False, None, unfinished)
        self._saver.flush()
        self.has_saved = True
        note(
            f"The run was saved at iteration {iteration}, and the same command goes on from there."
        )


def finish_step(trainer: Trainer, unfinished: Unfinished) -> None:
    """Call the extensions that a saved step still owes, if the script still has them."""
    owed = unfinished["extensions"]
    with trainer.reporter.scope(trainer.observation):
        for name in _calling_order(trainer):
            entry = trainer._extensions[name]
            has_fired = unfinished["is_first_due"] and name == owed[0]
            if has_fired or (name in owed and entry.trigger(trainer)):
                entry.extension(trainer)


def _calling_order(trainer: Trainer) -> list[str]:
    entries = trainer._extensions
    return sorted(entries, key=lambda name: entries[name].priority, reverse=True)
