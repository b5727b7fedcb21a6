"""The log of a run, and the plots that are drawn from it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from chainer import training

from chainer_mgpu._drawing.figures import drawing
from chainer_mgpu.experiment.extensions.later_writes import LaterWrites
from chainer_mgpu.experiment.extensions.log_files import LogFile
from chainer_mgpu.experiment.schedule import Schedule

# Drawing takes time for every row, so a long log must grow by this much before it is drawn again.
_GROWTH_TO_REDRAW = 1.02


class Log(training.extensions.LogReport):
    """Stock's log with the learning rate, written to ``files`` and drawn at validations."""

    default_name = "LogReport"
    priority = training.PRIORITY_READER + 10
    _unsaved_attributes = ("_files", "_later", "_n_drawn")

    def __init__(
        self, schedule: Schedule, plots: Mapping[str, Sequence[str]], files: Sequence[LogFile]
    ) -> None:
        super().__init__(trigger=schedule.is_time_to_log, postprocess=self._add_lr, log_name=None)
        self._schedule = schedule
        self._plots = plots
        self._files = files
        self._later = LaterWrites()
        self._n_drawn = 0

    def _add_lr(self, row: dict[str, Any]) -> None:
        row["lr"] = self._schedule.lr_at(row["iteration"] - 1)

    def initialize(self, trainer: training.Trainer) -> None:
        self._write()  # the files may be in another folder, or ahead of the checkpoint

    def __call__(self, trainer: training.Trainer) -> None:
        super().__call__(trainer)
        if self._schedule.is_time_to_log(trainer):
            self._write()
        has_grown = len(self.log) >= self._n_drawn * _GROWTH_TO_REDRAW
        if has_grown and self._schedule.is_time_to_validate(trainer):
            self._draw(trainer)

    def finish(self, trainer: training.Trainer) -> None:
        """After the run: bring the files and the plots up to date."""
        self._write()
        self._draw(trainer)

    def _draw(self, trainer: training.Trainer) -> None:
        for name, keys in self._plots.items():
            path = Path(trainer.out, name)
            is_stale = self._n_drawn != len(self.log) or name in self._later.owed
            if is_stale or not os.path.exists(path):
                with self._later.trying(name):
                    _plot(path, self.log, keys)
        self._n_drawn = len(self.log)

    def _write(self) -> None:
        for file in self._files if self.log else ():
            with self._later.trying(file):
                file.update(self.log)


def _plot(path: Path, log: Sequence[Mapping[str, float]], keys: Sequence[str]) -> None:
    with drawing(path, (6.4, 4.0)) as axes:
        for key in keys:
            points = [(row["iteration"], row[key]) for row in log if key in row]
            if points:
                marker = "." if len(points) < 60 else ""
                axes.plot(*zip(*points, strict=True), marker=marker, label=key)
        axes.set(xlabel="iteration", ylabel=path.stem)
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.grid(alpha=0.3)
        if axes.lines:
            axes.legend()
