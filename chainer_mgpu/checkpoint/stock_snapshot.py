"""Resume from a file of stock ``extensions.snapshot()``, which saves no hyperparameter."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any

import numpy as np
from chainer.training import Trainer, extensions, triggers
from chainer.training.extensions import _snapshot

from chainer_mgpu._runtime.messages import join_few, warn
from chainer_mgpu.checkpoint.state import links, shifts
from chainer_mgpu.checkpoint.state.serializers import Lister, Loader, Undo
from chainer_mgpu.checkpoint.state.trainer import TrainerState
from chainer_mgpu.checkpoint.storage.archive import Saved
from chainer_mgpu.errors import InputError


def take_over_autoload(trainer: Trainer) -> Path | None:
    """Return what ``snapshot(autoload=True)`` would load, too late for the shifts, and stop it."""
    found = None
    for entry in trainer._extensions.values():
        snapshot = entry.extension
        if isinstance(snapshot, _snapshot._Snapshot) and snapshot.autoload:
            if snapshot._target is None and os.path.isdir(trainer.out):
                name = _snapshot._find_latest_snapshot(snapshot.filename, trainer.out)
                found = Path(trainer.out, name) if name else found
            snapshot.autoload = snapshot._target is not None
    return found


class StockResume:
    """The two halves of a resume, as in :class:`TrainerState`."""

    def __init__(self, state: TrainerState) -> None:
        self._state = state
        self._trainer = state.trainer
        self._shifts = shifts.entries_of(self._trainer)
        self._unsaved: list[str] = []

    def load(self, saved: Saved) -> list[str]:
        state = self._state
        if "updater/iteration" not in saved.values:
            raise InputError(
                f"{saved.path} holds weights, not a trainer, so there is no run to resume. "
                "Load it with chainer_mgpu.load_weights."
            )
        notes = []
        with state.all_or_nothing(saved) as undo:
            for name, iterator in state.iterators.items():
                values = links.under(saved.values, f"updater/iterator:{name}/")
                order = values.get("order", values.get("_order"))
                is_custom = (
                    iterator.sampler
                    and type(iterator.sampler).__module__.split(".")[0] != "chainer"
                )
                if isinstance(order, np.ndarray) and not is_custom:
                    iterator.check_size(len(order))
            self._fix_first_values(undo)
            state.load_updater(saved, undo)
            for part in (*state.members.of_extensions(), state.members.stop_trigger):
                part.remember(undo, state.device)
                part.start_here(state.updater, undo)
            for current in state.members.extensions:
                for part, group in (
                    (current.extension, "extensions"),
                    (current.trigger, "extension_triggers"),
                ):
                    if not self._load_part(part.target, saved, f"{group}/{current.name}/", undo):
                        self._unsaved.append(part.label)
            if type(self._trainer.stop_trigger) is not triggers.TimeTrigger:
                self._load_part(self._trainer.stop_trigger, saved, "stop_trigger/", undo)
            self._trainer._snapshot_elapsed_time = float(
                saved.values.get("_snapshot_elapsed_time", 0)
            )
        if self._unsaved:
            notes.append(f"The snapshot has no state for {join_few(self._unsaved)}.")
        self._skip_printed_rows()
        return notes

    def _load_part(self, target: Any, saved: Saved, prefix: str, undo: Undo) -> bool:
        """False if the object has state and the snapshot has none for it."""
        if not hasattr(target, "serialize"):
            return True
        if not links.under(saved.values, prefix):
            lister = Lister()
            with contextlib.suppress(AttributeError):  # BestValueTrigger with a function inside
                target.serialize(lister)
            return not lister.values
        loader = Loader(saved.values, undo, self._state.device, is_stock=True, optional=("",))
        target.serialize(loader[prefix])
        return True

    def _skip_printed_rows(self) -> None:
        for entry in self._trainer._extensions.values():
            if isinstance(entry.extension, extensions.PrintReport):
                report = entry.extension._log_report
                if isinstance(report, str):
                    report = getattr(self._trainer._extensions.get(report), "extension", None)
                entry.extension._log_len = len(getattr(report, "log", []))

    def _fix_first_values(self, undo: Undo) -> None:
        """A shift takes its first value from the optimizer. Find what that was in the first run."""
        rehearsal = Undo()
        for optimizer in self._state.optimizers.values():
            optimizer.remember(rehearsal)
        for entry in self._shifts:
            shifts.take_first_value(entry.extension, self._trainer, undo)
        rehearsal.run()

    def finish_load(self, saved: Saved) -> list[str]:
        shifts.set_values(self._shifts, self._trainer, afresh=False)
        shifts.set_values(self._state.shifts_of_the_script(), self._trainer, afresh=True)
        self._warn_of_unknown_rates(saved)
        return [
            "A stock snapshot holds no random state or loss scale, so the run continues closely "
            "but not bit for bit."
        ]

    def _warn_of_unknown_rates(self, saved: Saved) -> None:
        shifted = {
            (shifts.optimizer_of(entry.extension, self._trainer), entry.extension._attr)
            for entry in self._shifts
            if f"extensions/{entry.extension.name}/_t" in saved.values
        }
        for name, state in self._state.optimizers.items():
            own = state.hyperparameters().get("", {})
            rate = "lr" if "lr" in own else "alpha"
            kept = state.kept_by_the_script(self._state.script_wins)
            if rate in own and rate not in kept and (state.optimizer, rate) not in shifted:
                warn(
                    f"{saved.path} is a stock snapshot, which holds no learning rate, and no stock "
                    f'shift in it sets one. Optimizer "{name}" continues with the script\'s '
                    f"{rate} = {getattr(state.optimizer, rate)}; check that value."
                )
