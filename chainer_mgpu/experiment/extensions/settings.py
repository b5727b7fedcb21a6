"""What a run was trained with: ``settings.json``, and the changes that a resume may make."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import chainer
from chainer import training

from chainer_mgpu._results import outputs
from chainer_mgpu._runtime.files import patiently, write_json
from chainer_mgpu._runtime.messages import join_few, quote, shorten
from chainer_mgpu._runtime.serializing import optional_json
from chainer_mgpu.errors import InputError
from chainer_mgpu.experiment.extensions.later_writes import LaterWrites
from chainer_mgpu.experiment.flags.advice import fine_tuning_command
from chainer_mgpu.experiment.flags.remembering import Sources, spell
from chainer_mgpu.experiment.inventory import Inventory
from chainer_mgpu.experiment.schedule import Schedule

# With any of these changed, the saved weights would mean something else.
_IDENTITY = ("model", "size", "label_names", "alphabet")
# These change nothing about what is trained.
_NOT_WORTH_SAYING = ("out", "resume", "overlap", "replay", "no_check", "tensorboard", "pace")
# The flags of the rate, each with the settings that its default follows.
_OF_THE_RATE = {
    "lr": ("batchsize", "optimizer", "freeze", "pretrained"),
    "step": ("iteration", "pace"),
    "warmup": ("iteration", "pace"),
}


class Settings(training.Extension):
    """Compares the settings with the checkpoint's, and writes them once a step has used them.

    Args:
        defaulted: Which of ``out`` and ``devices`` the user left to us.
        resumed: The folder that the run goes on from, if any.
        is_finished: Whether the trainer has no step left.
    """

    priority = training.PRIORITY_WRITER + 10  # refuses a wrong run before anything is overwritten

    def __init__(
        self,
        settings: Mapping[str, Any],
        sources: Sources,
        *,
        defaulted: set[str],
        resumed: Path | None,
        inventory: Inventory,
        is_finished: Callable[[training.Trainer], bool],
        writes: bool,
    ) -> None:
        self._settings = json.loads(json.dumps(settings))
        self._saved = self._settings
        self._sources = sources
        self._defaulted = defaulted
        self._resumed = resumed
        self._inventory = inventory
        self._is_finished = is_finished
        self._writes = writes
        self._later = LaterWrites()
        self._has_trained = False

    def refuse_other_shapes(self, saved: Mapping[str, Any], out: str) -> None:
        """Before the checkpoint is loaded, which would only say that some array does not fit."""
        names = saved.get("label_names")
        is_other_model = saved.get("model") != self._settings.get("model")
        is_other_count = isinstance(names, list) and len(names) != len(self._label_names())
        if saved and (is_other_model or is_other_count):
            self._refuse_another_identity(saved, out)

    def initialize(self, trainer: training.Trainer) -> None:
        self._refuse_another_identity(self._saved, trainer.out)
        self._refuse_unasked_changes(trainer.out)
        if self._writes and self._is_finished(trainer):
            write_json(Path(trainer.out, outputs.SETTINGS), self._saved)

    def __call__(self, trainer: training.Trainer) -> None:
        out = Path(trainer.out)
        if self._writes and not self._has_trained:
            patiently(lambda: self._set_other_models_aside(out))
            patiently(lambda: self._write(out))
        elif self._writes and not os.path.exists(out / outputs.SETTINGS):
            with self._later.trying(outputs.SETTINGS):  # the folder is deleted, or its drive away
                self._write(out)
        self._has_trained = True

    def _write(self, out: Path) -> None:
        self._inventory.write(out)
        write_json(out / outputs.SETTINGS, self._settings)

    def _set_other_models_aside(self, out: Path) -> None:
        """Models that the new settings would misdescribe keep the old ones."""
        before = outputs.settings_if_any(out)
        keys = (*_IDENTITY, *self._sources.inherited)
        if before and any(before.get(key) != self._settings.get(key) for key in keys):
            outputs.set_aside(out, [outputs.MODEL, outputs.BEST_MODEL], "has other settings")

    def _label_names(self) -> list[str]:
        return self._settings.get("label_names") or []

    def _refuse_another_identity(self, saved: Mapping[str, Any], out: str) -> None:
        for key in _IDENTITY:
            before, now = saved.get(key), self._settings.get(key)
            if before == now:
                continue
            if key == "label_names" and isinstance(before, list):
                raise self._other_classes(before, Path(out))
            raise InputError(
                f"The checkpoint to resume in {self._resumed or out} has {key} "
                f"{shorten(str(before), 60)}, but this run has {shorten(str(now), 60)}. Pass "
                "another --out to start afresh."
            )

    def _other_classes(self, saved: list[Any], out: Path) -> InputError:
        before, now = dict.fromkeys(map(str, saved)), dict.fromkeys(self._label_names())
        changes = []
        if added := [name for name in now if name not in before]:
            changes.append(f"new: {join_few(map(quote, added))}")
        if gone := [name for name in before if name not in now]:
            changes.append(f"gone: {join_few(map(quote, gone))}")
        run = self._resumed or out
        command = fine_tuning_command(run, out, self._settings, self._sources)
        fix = "Pass another --out to start afresh."
        if command is not None:
            fix = f"To fine-tune from it, run:\n{command}"
        return InputError(
            f"The data has other classes than the run in {run} "
            f"({'; '.join(changes) or 'in another order'}), so that run cannot go on. {fix}"
        )

    def _refuse_unasked_changes(self, out: str) -> None:
        saved, now = self._saved, self._settings
        if "out" in self._defaulted and saved.get("data") != now["data"]:
            raise InputError(
                f"{out} holds a run on {saved.get('data')}, not on {now['data']}. Pass another "
                f"--out to start afresh, or --out {out} if that data has only moved."
            )
        had_gpu, has_gpu = ("@cupy" in str(run.get("devices")) for run in (saved, now))
        if "devices" in self._defaulted and had_gpu and not has_gpu:
            raise InputError(
                f"The run in {out} used a GPU, and now none is usable. Run `chainer-mgpu "
                "doctor` to find out why, or pass --devices cpu to go on without."
            )

    def changes(self) -> dict[str, str]:
        """The settings that differ from the resumed run's, each as ``--lr 0.1 -> 0.01``."""
        changes = {}
        for key, now in self._settings.items():
            before = self._saved.get(key, now)
            is_kept = key == "sync_batchnorm" and now is None  # the checkpoint's choice holds
            if key not in _NOT_WORTH_SAYING and before != now and not is_kept:
                changes[key] = f"{self._sources.flag(key)} {spell(before)} -> {spell(now)}"
        return changes

    def describe_rate(self, schedule: Schedule, iteration: int) -> str:
        """The rate of the first resumed step. A flag that was left out may not raise it."""
        saved, lr = self._saved, schedule.lr_at(iteration)
        if saved.get("lr") is None:  # the script made its schedule without the flags
            return f"lr {lr:g}"
        shift = saved["pace"][1] if saved.get("epoch") and saved.get("pace") else 0
        before = Schedule(
            saved["iteration"], saved["lr"], saved["warmup"], saved["step"], shift=shift
        )
        rate_before = max(before.lr_at(iteration - 1), before.lr_at(iteration))
        if lr <= rate_before * (1 + 1e-9):
            return f"lr {lr:g}"
        if forgotten := self._forgotten_flags():
            raise InputError(
                f"The learning rate would rise from {rate_before:g} to {lr:g}, as flags that were "
                f"left out have changed: {', '.join(forgotten)}. Give the values that you mean, or "
                f"keep the run's with --resume {self._resumed}."
            )
        return f"lr {lr:g}, up from {rate_before:g}"

    def _forgotten_flags(self) -> list[str]:
        """The changes of the rate's flags that nothing given explains."""
        sources, changes = self._sources, self.changes()
        left_out = sources.actions.keys() - sources.given - sources.resumed
        changed = {key for key, now in self._settings.items() if self._saved.get(key, now) != now}
        forgotten = []
        for key, causes in _OF_THE_RATE.items():
            if key in changes and key in left_out and changed.isdisjoint(causes):
                forgotten.append(changes[key])
        return forgotten

    def serialize(self, serializer: chainer.AbstractSerializer) -> None:
        used = self._settings if self._has_trained else self._saved
        saved = optional_json(serializer, "settings", used)
        if isinstance(serializer, chainer.Deserializer):
            self._saved = saved
