"""The model files of an output folder, and the end of a run whose score no longer rises."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import chainer
from chainer import training

from chainer_mgpu._results import outputs
from chainer_mgpu._runtime.messages import warn
from chainer_mgpu._runtime.serializing import optional_json
from chainer_mgpu.checkpoint import Checkpointer
from chainer_mgpu.checkpoint.state import finite, links
from chainer_mgpu.errors import RunError
from chainer_mgpu.experiment.schedule import Schedule


class Models(training.Extension):
    """Writes ``model.npz`` at each validation, and ``best_model.npz`` when ``key`` is highest.

    The file holds its own score, as a kill can leave it ahead of the checkpoint. ``best`` follows
    the checkpoint instead, so that a resumed run loses patience when an unbroken one would.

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
        self._is_model_current = True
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
            self.best, self._waited = None, 0
        self._saved_validation = self._validation

    def initialize(self, trainer: training.Trainer) -> None:
        self._forget_other_scores(trainer)
        if not self._writes:
            return
        path = Path(trainer.out, outputs.BEST_MODEL)
        note = outputs.read_model_note(path)
        if (note.get("key"), note.get("validation")) == (self.key, self._validation):
            self.best_written = note
        elif path.exists() and not note:
            self.best_written = self.best
        if self.is_finished(trainer):
            self._write(trainer, outputs.MODEL, self._note(trainer))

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
        try:
            self._write_if_best(trainer, note, score)
        except RunError as error:  # a file left open in a viewer must not end a long run
            warn(str(error))
        try:
            self._is_model_current = False
            self._write(trainer, outputs.MODEL, note)
        except RunError as error:
            warn(str(error))

    def ensure_model(self, trainer: training.Trainer) -> None:
        """After the run, with its checkpoint safe: write ``model.npz`` if that failed, or raise."""
        is_there = self._is_model_current and Path(trainer.out, outputs.MODEL).exists()
        if self._writes and not is_there:
            self._write(trainer, outputs.MODEL, self._note(trainer))

    def _refuse_divergence(self, trainer: training.Trainer) -> None:
        faults = self._finite_check.faults(links.list_values(self._link))
        for key, value in trainer.observation.items():
            is_loss = key.startswith("validation/") and key.endswith("/loss")
            if is_loss and not math.isfinite(_as_float(value)):
                faults.append(key)
        if faults:
            raise finite.diverged(trainer.updater.iteration, faults)

    def _write_if_best(self, trainer: training.Trainer, note: dict[str, Any], score: float) -> None:
        if not Path(trainer.out, outputs.BEST_MODEL).exists():
            self.best_written = None
        if not _beats(score, self.best_written):
            return
        out = Path(trainer.out)
        if not outputs.read_model_note(out / outputs.BEST_MODEL):
            # It may be ahead of the checkpoint, and better than that one knows.
            outputs.set_aside(out, [outputs.BEST_MODEL], "found a best model with no score in it")
        elif self.best_written is None:
            outputs.set_aside(out, [outputs.BEST_MODEL], "has another validation set or score")
        self._write(trainer, outputs.BEST_MODEL, note)
        self.best_written = note

    def _write(self, trainer: training.Trainer, name: str, note: dict[str, Any]) -> None:
        outputs.save_model(Path(trainer.out, name), self._link, note)
        if name == outputs.MODEL:
            self._is_model_current = True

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
        else:
            optional_json(serializer, "validation", self._validation)


def _has_other_data(trainer: training.Trainer) -> bool:
    extensions = [entry.extension for entry in trainer._extensions.values()]
    return any(isinstance(each, Checkpointer) and each.data_has_changed for each in extensions)


def _beats(score: float, best: dict[str, Any] | None) -> bool:
    return math.isfinite(score) and (best is None or score > best["score"])


def _as_float(value: Any) -> float:
    return float(chainer.as_array(value) if isinstance(value, chainer.Variable) else value)
