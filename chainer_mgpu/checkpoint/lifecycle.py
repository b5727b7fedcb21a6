"""One run of a trainer under a checkpointer: the resume at its start, and the gaps between steps.

``Trainer.run`` calls ``after_initialize``, ``is_due`` and ``between_steps`` through the hooks of
``repairs/resuming.py``. The last comes after all extensions. That is the one moment at which the
state is whole, so saves and stops happen there.
"""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import chainer
from chainer.training import Trainer, triggers

from chainer_mgpu._runtime.messages import note, warn
from chainer_mgpu._runtime.ranks import Ranks
from chainer_mgpu._runtime.stop_signals import exit_code
from chainer_mgpu.checkpoint import signals, stock_snapshot
from chainer_mgpu.checkpoint.rescue import Rescue, finish_step
from chainer_mgpu.checkpoint.saver import Saver
from chainer_mgpu.checkpoint.state.finite import FiniteCheck
from chainer_mgpu.checkpoint.state.trainer import TrainerState
from chainer_mgpu.checkpoint.storage import discovery
from chainer_mgpu.checkpoint.storage.archive import Saved, Unfinished
from chainer_mgpu.checkpoint.storage.folder import Folder
from chainer_mgpu.errors import InputError, MgpuError


@dataclass
class Request:
    """The arguments of ``maybe_load``."""

    optimizer: chainer.Optimizer | None
    source: Path | None
    script_wins: Collection[str]
    data_may_change: bool = False


class _Vote(NamedTuple):
    """What one rank has to say between two steps."""

    finished: bool
    save: bool
    save_again: bool
    write_failed: bool
    signal: int
    best: float | None


class Lifecycle:
    """``saver`` is None if the checkpointer only loads."""

    def __init__(self, trainer: Trainer, folder: Folder, ranks: Ranks, saver: Saver | None) -> None:
        self.save_is_due = False
        self.resumed_from: int | None = None
        self.already_finished = self.has_begun = self.is_closed = False
        self.saver = saver
        self._trainer = trainer
        self._stop_trigger = trainer.stop_trigger
        self._folder = folder
        self._ranks = ranks
        self._signals = signals.StopSignals()
        self._choice = discovery.Choice()
        self._is_whole = False  # the run has ended at its last checkpoint, and not beyond it
        self._state: TrainerState | None = None
        self._resume: TrainerState | stock_snapshot.StockResume | None = None
        self._step_began: float | None = None
        self._is_last_save_stale = False
        self._unfinished: Unfinished | None = None
        self._rescue: Rescue | None = None

    @property
    def data_has_changed(self) -> bool:
        return self._state is not None and self._state.data_has_changed

    def begin(self, request: Request | None, earlier: Lifecycle | None) -> None:
        """Claim the folder and load. The extensions' ``initialize`` comes next.

        ``earlier`` is this checkpointer's last run. In a notebook it may be of the same trainer.
        """
        if self.saver is not None:
            self._ranks.together("a resume", self._folder.lock)
        left = earlier._state if earlier and earlier._trainer is self._trainer else None
        optimizer, script_wins = (request.optimizer, request.script_wins) if request else (None, ())
        self._state = TrainerState(self._trainer, optimizer, script_wins, left)
        models = {each.model_prefix: each.model for each in self._state.optimizers.values()}
        self._folder.find_not_finite = FiniteCheck(models).faults
        if request is None:
            self._ranks.together("a resume", self._refuse_to_start_over)
            return
        self._choice = discovery.choose(self._folder, request.source, self._ranks)
        snapshot = stock_snapshot.take_over_autoload(self._trainer)
        if self._ranks.size == 1 and self._choice.saved is None and snapshot is not None:
            self._choice = discovery.choose(self._folder, snapshot, self._ranks)
        saved = self._choice.saved
        if saved is None:
            if any(self._folder.path.glob("snapshot_iter_*")):
                self._ranks.note(
                    f"Starting from zero. To continue a stock snapshot in {self._folder.path}, "
                    "name it as maybe_load's source."
                )
            return
        if saved.extras is None:
            self._resume = stock_snapshot.StockResume(self._state)
            load = functools.partial(self._resume.load, saved)
        else:
            self._resume = self._state
            self._unfinished = saved.extras.get("unfinished")
            is_in_memory = left is not None and earlier is not None and earlier._has_left(saved)
            if left is not None and is_in_memory:
                left.put_edits_into(saved)
            elif left is not None and self._trainer.updater.iteration > 0:
                self._ranks.note("The weights and all other state go back to the checkpoint's.")
            load = functools.partial(self._state.load, saved, request.data_may_change, is_in_memory)
        notes = self._ranks.together("a resume", load)
        self.resumed_from = int(self._trainer.updater.iteration)
        if len(set(found := self._ranks.gather("a resume", self.resumed_from))) > 1:
            raise InputError(f"The ranks' sources are of different iterations: {found}.")
        for text in (f"Resuming from {saved.path} at iteration {self.resumed_from}.", *notes):
            self._ranks.note(text)

    def _has_left(self, saved: Saved) -> bool:
        """Whether the trainer, but for edits by hand, is in the state of this checkpoint."""
        return self._is_whole and saved.path == self._folder.file(self._trainer.updater.iteration)

    def _refuse_to_start_over(self) -> None:
        self._folder.check_rank_count()
        if found := self._folder.iterations():
            raise InputError(
                f"{self._folder.path} holds checkpoints up to iteration {found[-1]}. Call "
                "checkpointer.maybe_load(trainer) to continue that run, or use another folder."
            )

    def after_initialize(self) -> None:
        """Put back what ``initialize`` may have changed, and get ready to save."""
        assert self._state is not None
        self._state.mark_initialized()
        saved, resume = self._choice.saved, self._resume
        if saved is not None and resume is not None:
            for text in self._ranks.together("a resume", lambda: resume.finish_load(saved)):
                self._ranks.note(text)
        if self.saver is not None:
            self._ranks.together("a resume", self._tidy_folder)
            self._signals.listen()
            self._rescue = Rescue(self._state, self.saver, self._ranks)
        self._choice = discovery.Choice()  # frees the loaded arrays
        self._stop_trigger = self._trainer.stop_trigger
        self.has_begun = True

    def _tidy_folder(self) -> None:
        """Only now that the load has succeeded is anything in the folder touched."""
        assert self.saver is not None
        choice = self._choice
        if choice.unused:
            aside = self._folder.set_aside(choice.unused)
            note(f"Checkpoints that this run does not continue were moved to {aside}.")
        self._folder.remove_partial_files()
        self.saver.origin = choice.origin
        if choice.saved and choice.saved.header and self.resumed_from in self._folder.iterations():
            self.saver.continue_from(choice.saved.header)
        assert self._state is not None
        if any(self._ranks.gather("a resume", self._state.validation_has_changed)):
            self.saver.forget_best()

    def is_due(self, name: str, trigger: Callable[[Trainer], bool]) -> bool:
        """Ask the trigger of an extension."""
        if self._rescue is None:
            return trigger(self._trainer)
        return self._rescue.ask(name, trigger)

    def between_steps(self) -> bool:
        """Save if it is time, and return whether the run is over."""
        state, saver, trainer = self._state, self.saver, self._trainer
        assert state is not None
        iteration = trainer.updater.iteration
        if self._rescue is not None:
            self._rescue.end_step()
        has_stepped = self._step_began is not None
        just_resumed = not has_stepped and self.resumed_from is not None
        if self._unfinished is not None:
            unfinished, self._unfinished = self._unfinished, None
            finish_step(trainer, unfinished)
            self._is_last_save_stale = True
            has_stepped = True
        if saver is not None and self._folder.make_again():
            note(f"{self._folder.path} was deleted, and has been made again.")
            self._is_last_save_stale = True
        # The stop trigger is saved as it was before this call. A resumed run asks it again, and
        # so stays finished unless the script has raised the limit.
        stop_state = state.members.stop_trigger.capture() if saver is not None else {}
        finished = (just_resumed and self._is_past_the_end()) or bool(self._stop_trigger(trainer))
        vote = self._agree(
            _Vote(
                finished=finished,
                save=self.save_is_due,
                save_again=self._is_last_save_stale,
                write_failed=saver is not None and saver.writer.has_failed,
                signal=self._signals.received,
                best=saver.new_best(trainer.observation) if saver and has_stepped else None,
            )
        )
        self.save_is_due = self._is_last_save_stale = False

        if vote.signal:
            state.end_prefetch()
        if saver is not None:
            is_last = vote.finished or bool(vote.signal)
            is_due = vote.save or vote.best is not None or (is_last and has_stepped)
            if vote.save_again or (is_due and saver.last_iteration != iteration):
                saver.save(state, stop_state, vote.finished, vote.best)
            if is_last or vote.write_failed:
                saver.flush()
            if vote.finished and has_stepped and self._ranks.rank == 0:
                saver.check_metric()
        if vote.finished and just_resumed and not has_stepped:
            self.already_finished = True
            self._ranks.note(
                f"This run has already finished, at iteration {iteration}. Raise its length to "
                "train on. To start afresh, use another output folder, or delete "
                f"{self._folder.path / self._folder.name}_iter_*.ckpt."
            )
        if vote.finished:
            return True
        if vote.signal:
            self._is_whole = True
            self._ranks.note(f"Stopped at iteration {iteration}. Run the same command to continue.")
            raise SystemExit(exit_code(vote.signal))
        state.randomness.seed_step(iteration)
        if self._rescue is not None:
            self._rescue.begin_step(stop_state)
        self._step_began = time.monotonic()
        return False

    def after_error(self, error: BaseException | None) -> None:
        """Save what can be saved. Only the first call of a run does anything."""
        if self._rescue is not None and isinstance(error, Exception):
            rescue, self._rescue = self._rescue, None
            rescue.after(error)
            self._is_whole = rescue.has_saved

    def _agree(self, own: _Vote) -> _Vote:
        """What one rank wants, all do. The metric is rank 0's."""
        votes = self._ranks.gather("the end of a step", own)
        return _Vote(
            finished=any(vote.finished for vote in votes),
            save=any(vote.save for vote in votes),
            save_again=any(vote.save_again for vote in votes),
            write_failed=any(vote.write_failed for vote in votes),
            signal=max(vote.signal for vote in votes),
            best=votes[0].best,
        )

    def _is_past_the_end(self) -> bool:
        """Stock triggers test for a crossing, which a run that is beyond its end never makes."""
        trigger = self._stop_trigger
        if isinstance(trigger, triggers.EarlyStoppingTrigger):
            trigger = trigger._max_trigger
        if type(trigger) is triggers.IntervalTrigger:
            length = trigger.period
        elif type(trigger) is triggers.ManualScheduleTrigger and trigger.points:
            length = min(trigger.points)
        else:
            return False
        updater = self._trainer.updater
        position = updater.iteration if trigger.unit == "iteration" else updater.epoch_detail
        return position >= length

    def seconds_unsaved_after_next_step(self) -> float:
        assert self.saver is not None
        now = time.monotonic()
        return now - self.saver.saved_at + (now - (self._step_began or now))

    def close(self) -> None:
        """Finish the write in progress and release everything. Other ranks may be gone by now."""
        try:
            # Trainer.run calls no on_error if it cannot print the error, as into a closed pipe.
            self.after_error(sys.exc_info()[1])
            if self.saver is not None:
                self._wait_for_writer(self.saver)
        finally:
            self.is_closed = True
            self._signals.close()
            self._folder.unlock()

    def _wait_for_writer(self, saver: Saver) -> None:
        is_failing = sys.exc_info()[1] is not None
        self._folder.waits = not is_failing
        try:
            saver.writer.wait()
        except MgpuError as error:
            if not is_failing:
                raise
            warn(str(error))  # raising would hide the error that is ending the run
