"""What a run prints: the log as a table, with speed and time left, and a bar on a terminal."""

from __future__ import annotations

import collections
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from chainer import AbstractSerializer, training
from tqdm import tqdm

from chainer_mgpu._runtime.messages import tell

_STEPS_TO_AVERAGE = 100


class Progress(training.Extension):
    """Prints ``introduction()`` once the run is restored, then each new row of the log."""

    priority = training.PRIORITY_READER - 10

    def __init__(
        self,
        columns: Sequence[str],
        length: int,
        batchsize: int,
        unit: str,
        introduction: Callable[[], str],
        is_finished: Callable[[training.Trainer], bool],
    ) -> None:
        self._speed_column = f"{unit}/s"
        self._columns = ["epoch", "iteration", "lr", *columns, self._speed_column, "time left"]
        self._length = length
        self._batchsize = batchsize
        self._introduction = introduction
        self._is_finished = is_finished
        self._first_iteration = 0
        self._times: collections.deque[float] = collections.deque(maxlen=_STEPS_TO_AVERAGE)
        self._bar: Any = None

    def initialize(self, trainer: training.Trainer) -> None:
        tell(self._introduction())
        self._first_iteration = trainer.updater.iteration + 1
        if self._is_finished(trainer):
            return
        print("\n" + self._format({name: name for name in self._columns}), flush=True)
        self._times.append(time.perf_counter())
        self._bar = tqdm(
            total=self._length,
            initial=trainer.updater.iteration,
            bar_format="{percentage:3.0f}% |{bar}| {n}/{total}{postfix}",
            file=sys.stdout,
            # In a file, the last two columns say the same. A launcher may pipe to a terminal.
            disable=False if os.environ.get("TTY_COMPATIBLE") == "1" else None,
            leave=False,
            dynamic_ncols=True,
        )

    def __call__(self, trainer: training.Trainer) -> None:
        iteration = trainer.updater.iteration
        if iteration < self._first_iteration:  # the end of a step that an earlier process took
            return
        if iteration == self._first_iteration + 1:
            self._times.popleft()  # the first step started workers and compiled kernels
        self._times.append(time.perf_counter())
        seconds = max(self._times[-1] - self._times[0], 1e-9) / (len(self._times) - 1)
        speed = f"{self._batchsize / seconds:.1f}"
        left = tqdm.format_interval(seconds * (self._length - iteration))
        self._bar.set_postfix_str(f"{speed} {self._speed_column}, {left} left", refresh=False)
        self._bar.update()
        if iteration >= self._length:
            self._bar.close()

        log = trainer.get_extension("LogReport").log
        if log and log[-1]["iteration"] == iteration:
            row = {key: f"{value:.4g}" for key, value in log[-1].items()}
            row.update(epoch=str(log[-1]["epoch"]), iteration=str(iteration))
            tqdm.write(self._format({**row, self._speed_column: speed, "time left": left}))

    def finalize(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def serialize(self, serializer: AbstractSerializer) -> None:
        """There is nothing to save: speed belongs to this process."""

    def _format(self, cells: Mapping[str, str]) -> str:
        padded = (
            cells.get(name, "").ljust(max(len(name), 0 if name == "epoch" else 9))
            for name in self._columns
        )
        return "  ".join(padded).rstrip()
