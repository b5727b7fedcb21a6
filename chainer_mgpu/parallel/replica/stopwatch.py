"""Time the phases of a step on the device that runs them."""

from __future__ import annotations

import itertools
import time
from typing import Any

from chainer.backends import cuda


class Stopwatch:
    """Laps by the host's clock or, since the host runs ahead of a GPU, by its events."""

    def __init__(self, use_events: bool) -> None:
        self._use_events = use_events
        self._marks: list[tuple[str, Any]] = []
        self.lap("")

    def lap(self, phase: str) -> None:
        """Count the time since the last lap as ``phase``."""
        if self._use_events:
            now = cuda.Event(block=True)  # the default kind keeps a core busy while it waits
            now.record()
        else:
            now = time.perf_counter()
        self._marks.append((phase, now))

    @property
    def has_ended(self) -> bool:
        return not self._use_events or bool(self._marks[-1][1].done)

    def seconds(self) -> dict[str, float]:
        """Seconds by phase. On a GPU this waits for the last lap."""
        if self._use_events:
            self._marks[-1][1].synchronize()
        seconds: dict[str, float] = {}
        for (_, start), (phase, end) in itertools.pairwise(self._marks):
            lap = (
                cuda.cupy.cuda.get_elapsed_time(start, end) / 1e3
                if self._use_events
                else end - start
            )
            seconds[phase] = seconds.get(phase, 0.0) + lap
        return seconds
