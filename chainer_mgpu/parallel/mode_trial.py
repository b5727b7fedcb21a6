"""``workers="auto"``: time threads and processes on the user's own steps, and keep the faster."""

from __future__ import annotations

import statistics

_FIRST_TIMED_STEP = 20  # a short run is over before it would pay to start processes
_WARM_UP_STEPS = 2
_TIMED_STEPS = 9
_NEEDED_GAIN = 1.03  # processes cost memory


class ModeTrial:
    def __init__(self, workers: str) -> None:
        self.in_processes = workers == "process"
        self.is_running = workers == "auto"
        self._seconds: list[float] = []

    def record(self, seconds: float) -> None:
        if not self.is_running:
            return
        self._seconds.append(seconds)
        threads_end = _FIRST_TIMED_STEP + _TIMED_STEPS
        if len(self._seconds) == threads_end:
            self.in_processes = True
        elif len(self._seconds) == threads_end + _WARM_UP_STEPS + _TIMED_STEPS:
            threads = statistics.median(self._seconds[_FIRST_TIMED_STEP:threads_end])
            processes = statistics.median(self._seconds[-_TIMED_STEPS:])
            self.in_processes = threads > processes * _NEEDED_GAIN
            self.is_running = False

    def give_up_processes(self) -> bool:
        """After a failure in processes: whether they were only on trial."""
        on_trial = self.is_running and self.in_processes
        if on_trial:
            self.in_processes = self.is_running = False
        return on_trial
