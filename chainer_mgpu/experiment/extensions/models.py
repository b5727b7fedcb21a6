"""The model files of an output folder, and the end of a run whose score no longer rises."""

from __future__ import annotations

import io
import math
import os
from pathlib import Path
from typing import Any

import chainer
import numpy as np
from chainer import training

from chainer_mgpu._results import outputs
from chainer_mgpu._runtime import files
from chainer_mgpu._runtime.serializing import optional, optional_json
from chainer_mgpu.checkpoint import Checkpointer
from chainer_mgpu.checkpoint.state import finite, links
from chainer_mgpu.checkpoint.storage import archive
from chainer_mgpu.experiment.extensions.later_writes import LaterWrites
from chainer_mgpu.experiment.schedule import Schedule


class Models(training.Extension):
    """Writes ``model.npz`` at each validation, and ``best_model.npz`` when ``key`` is highest.

    The file holds its own score, as a kill can leave it ahead of the checkpoint. ``best`` follows
    the checkpoint instead, so that a resumed run loses patience when an unbroken one would. A best
    model that cannot be written waits in memory, and in checkpoints, until it can.

    Args:
        validation: Marks the validation set. Only scores with the same mark compete.
        patience: Validations without a higher score that end the run. 0 is no limit.
    """

    def __init__(
        self,
        link: chainer.Link,
        key: str,
        schedule: Schedule,
        *,
        validation: str,
        patience: int,
        writes: bool,
    ) -> None:
        self.trigger = schedule.is_time_to_validate
        self.key = key
        self.best: dict[str, Any] | None = None
        self.best_written: dict[str, Any] | None = None
        self._link = link
        self._finite_check = finite.FiniteCheck({"": link})
        self._later = LaterWrites()
        self._unwritten: tuple[dict[str, Any], bytes] | None = None  # a note, and its file
        self._schedule = schedule
        self._validation = validation
        self._saved_validation: str | None = None
        self._patience = patience
        self._waited = 0
        self._score_thresh: float | None = None  # a detector's, from its latest validation
        self._writes = writes

    @property
    def is_out_of_patience(self) -> bool:
        is_same_set = self._saved_validation in (None, self._validation)
        return is_same_set and 0 < self._patience <= self._waited

    def is_finished(self, trainer: training.Trainer) -> bool:
        """The stop trigger."""
        return self.is_out_of_patience or self._schedule.is_finished(trainer)

    def _forget_other_scores(self, trainer: training.Trainer) -> None:
        if self._saved_validation is None:  # the checkpoint is from before there were marks
            is_other_set = _has_other_data(trainer)
        else:
            is_other_set = self._saved_validation != self._validation
        if is_other_set or (self.best is not None and self.best["key"] != self.key):
            self.best, self._unwritten, self._waited = None, None, 0
        self._saved_validation = self._validation

    def initialize(self, trainer: training.Trainer) -> None:
        self._forget_other_scores(trainer)
        if not self._writes:
            return
        path = Path(trainer.out, outputs.BEST_MODEL)
        if path.exists() and _is_damaged(path):
            outputs.set_aside(path.parent, [path.name], "found a best model that is damaged")
        note = outputs.read_model_note(path)
        if (note.get("key"), note.get("validation")) == (self.key, self._validation):
            self.best_written = note
        elif path.exists() and not note:
            self.best_written = self.best
        if self.is_finished(trainer):
            self._write_model(trainer, self._note(trainer))

    def __call__(self, trainer: training.Trainer) -> None:
        self._refuse_divergence(trainer)
        score = _as_float(trainer.observation.get(self.key, math.nan))
        threshold = trainer.observation.get(f"{self.key.rpartition('/')[0]}/score_thresh")
        self._score_thresh = None if threshold is None else _as_float(threshold)
        note = self._note(trainer, score)
        if _beats(score, self.best):
            self.best, self._waited = note, 0
        else:
            self._waited += 1
        if not self._writes:
            return
        out = Path(trainer.out)
        if os.path.isdir(out) and not os.path.exists(out / outputs.BEST_MODEL):
            self.best_written = None  # it was deleted, and not its drive away
        if _beats(score, self._unwritten[0] if self._unwritten else self.best_written):
            file = io.BytesIO()
            outputs.write_model(file, self._link, note)
            self._unwritten = note, file.getvalue()
        with self._later.trying(outputs.BEST_MODEL):
            self._write_best(out)
        with self._later.trying(outputs.MODEL):
            self._write_model(trainer, note)

    def finish(self, trainer: training.Trainer) -> None:
        """After the run, with its checkpoint safe: write the models that failed, or raise."""
        if not self._writes:
            return
        out = Path(trainer.out)
        files.patiently(lambda: self._write_best(out))
        if outputs.MODEL in self._later.owed or not os.path.exists(out / outputs.MODEL):
            files.patiently(lambda: self._write_model(trainer, self._note(trainer)))

    def _refuse_divergence(self, trainer: training.Trainer) -> None:
        faults = self._finite_check.faults(links.list_values(self._link))
        for key, value in trainer.observation.items():
            is_loss = key.startswith("validation/") and key.endswith("/loss")
            if is_loss and not math.isfinite(_as_float(value)):
                faults.append(key)
        if faults:
            raise finite.diverged(trainer.updater.iteration, faults)

    def _write_best(self, out: Path) -> None:
        if self._unwritten is None:
            return
        note, content = self._unwritten
        path = out / outputs.BEST_MODEL
        if _beats(note["score"], self.best_written):  # after a kill, the file may be ahead
            if not outputs.read_model_note(path):  # so may this one, and no one knows its score
                outputs.set_aside(out, [path.name], "found a best model with no score in it")
            elif self.best_written is None:
                outputs.set_aside(out, [path.name], "has another validation set or score")
            with files.writing(path) as file:
                file.write(content)
            self.best_written = note
        self._unwritten = None

    def _write_model(self, trainer: training.Trainer, note: dict[str, Any]) -> None:
        outputs.save_model(Path(trainer.out, outputs.MODEL), self._link, note)

    def _note(self, trainer: training.Trainer, score: float = math.nan) -> dict[str, Any]:
        note: dict[str, Any] = {"iteration": int(trainer.updater.iteration)}
        if self._score_thresh is not None:
            note["score_thresh"] = self._score_thresh
        if not math.isfinite(score):
            return note
        return {**note, "key": self.key, "score": score, "validation": self._validation}

    def serialize(self, serializer: chainer.AbstractSerializer) -> None:
        self.best = optional_json(serializer, "best", self.best)
        self._waited = optional_json(serializer, "waited", self._waited)
        self._score_thresh = optional_json(serializer, "score_thresh", self._score_thresh)
        if isinstance(serializer, chainer.Deserializer):
            self._saved_validation = optional_json(serializer, "validation", None)
            note = optional_json(serializer, "unwritten", None)
            self._unwritten = note and (note, optional(serializer, "file", None).tobytes())
            return
        optional_json(serializer, "validation", self._validation)
        if self._unwritten is not None:
            optional_json(serializer, "unwritten", self._unwritten[0])
            optional(serializer, "file", np.frombuffer(self._unwritten[1], np.uint8))


def _is_damaged(path: Path) -> bool:
    try:
        files.patiently(lambda: archive.read(path), files.patience_to_read)
    except archive.Damaged:
        return True
    return False


def _has_other_data(trainer: training.Trainer) -> bool:
    extensions = [entry.extension for entry in trainer._extensions.values()]
    return any(isinstance(each, Checkpointer) and each.data_has_changed for each in extensions)


def _beats(score: float, best: dict[str, Any] | None) -> bool:
    return math.isfinite(score) and (best is None or score > best["score"])


def _as_float(value: Any) -> float:
    return float(chainer.as_array(value))
