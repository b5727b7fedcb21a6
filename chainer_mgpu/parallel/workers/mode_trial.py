"""Threads or processes: the faster on the user's own steps, as far as processes are safe."""

from __future__ import annotations

import functools
import statistics
import time
import types
from collections.abc import Collection
from typing import Any

import chainer
from chainer.backend import Device

from chainer_mgpu._cuda.devices import is_gpu
from chainer_mgpu._runtime import messages, walker
from chainer_mgpu.errors import MgpuError
from chainer_mgpu.parallel.contained.check import DATA, Check
from chainer_mgpu.parallel.replica.job import Job

_FIRST_TIMED_STEP = 20  # a short run is over before it would pay to start processes
_WARM_UP_STEPS = 2
_TIMED_STEPS = 9
_NEEDED_GAIN = 1.01  # processes cost memory
BUSY_CARD = 0.15  # the share of a step for which a card works on after the last launch
_MOST_CHANGES = 3  # each starts the processes again, which takes seconds
_STEPS_TO_FORGET = 1000  # a change
_MOST_CALLABLES = 12
_OVERRIDE = (
    ' Change that or, if it does no harm, pass workers="process" (--workers process) or '
    "replay=True (--replay)."
)


class ModeTrial:
    """``"auto"`` tries processes for a self-contained forward, and ``"process"`` takes them anyway.

    Either way they start again when a value outside the model changes, and give way to threads if
    that happens often.

    Attributes:
        objection: Why the workers stay threads, if that is not for speed.
    """

    def __init__(self, workers: str, model: chainer.Link, outputs: Collection[Any]) -> None:
        self.in_processes = workers == "process"
        self.objection: str | None = None
        self._is_automatic = self._is_timing = workers == "auto"
        self._model = model
        self._outputs = outputs
        self._n_outputs = 0
        self._seconds: list[float] = []
        self._lags: list[float] = []
        self._n_steps = 0
        self._changed_at: list[int] = []
        self._callables: list[Any] = []
        self._check: Check | None = None

    def begin_step(self) -> None:
        self._n_steps += 1
        if not self._is_timing:
            return
        threads_end = _FIRST_TIMED_STEP + _TIMED_STEPS
        if len(self._seconds) == threads_end and self.objection:
            self._is_timing = False
            threads = statistics.median(self._seconds[_FIRST_TIMED_STEP:])
            if self._lags and statistics.median(self._lags) < BUSY_CARD * threads:
                messages.note(
                    f"The cards wait for Python, but the workers stay threads: {self.objection}"
                )
        elif len(self._seconds) == threads_end:
            self.in_processes = True
        elif len(self._seconds) == threads_end + _WARM_UP_STEPS + _TIMED_STEPS:
            threads = statistics.median(self._seconds[_FIRST_TIMED_STEP:threads_end])
            processes = statistics.median(self._seconds[-_TIMED_STEPS:])
            self.in_processes = threads > processes * _NEEDED_GAIN
            self._is_timing = False

    def record(self, seconds: float) -> None:
        if self._is_timing:
            self._seconds.append(seconds)

    def before_job(self, job: Job, examples: list[Any]) -> bool:
        """Compare the guards, and say whether running processes have become stale."""
        if not self._is_guarded:
            self._check, self._callables = None, []
            return False
        old = self._check
        changes = old.changes() if old else []
        outer = [change.origin for change in changes if change.origin.is_outside]
        has_new_code = self._add_callables(job) or any(change.may_bring_code for change in changes)
        if outer:
            self._count_change(f"{outer[0]}, which keeps changing outside the model")
        if old and not (outer or has_new_code or self._has_new_outputs):
            return False
        self._n_outputs = len(self._outputs)
        # The converter may call the methods of the examples.
        kinds = {type(part) for _, part in walker.walk(examples[:1], lambda _: True)}
        self._check = check = Check(self._model, [*self._callables, *kinds], self._outputs)
        if self._is_automatic and check.needs_thread:
            self._stay_in_threads(check.needs_thread)
        # What no guard has watched so far may have changed since the processes started.
        return old is not None and (bool(outer) or not check.outer_names <= old.outer_names)

    def after_passes(self, device: Device) -> None:
        """Call it once all work of a job has been launched."""
        if self._check is not None:
            written = [change.origin for change in self._check.changes() if change.is_state]
            if written and self._is_automatic and not self._has_new_outputs:
                self._stay_in_threads(f"{written[0]}, which forward changes")
        if self.objection and self._is_timing and is_gpu(device):
            start = time.perf_counter()
            device.xp.cuda.get_current_stream().synchronize()
            self._lags.append(time.perf_counter() - start)

    def falls_back(self, error: MgpuError) -> bool:
        """Go back to threads if processes were our choice. Any other fault then comes again."""
        if not self.may_fall_back:
            return False
        first_line, _, _ = str(error).partition("\n")
        self._stay_in_threads(f"a step with processes has failed ({first_line})", "")
        return True

    @property
    def may_fall_back(self) -> bool:
        return self._is_automatic and self.in_processes

    @property
    def _is_guarded(self) -> bool:
        is_due = self._is_timing and len(self._seconds) >= _FIRST_TIMED_STEP
        return self.in_processes or (is_due and not self.objection)

    @property
    def _has_new_outputs(self) -> bool:
        return len(self._outputs) != self._n_outputs

    def _add_callables(self, job: Job) -> bool:
        parts = [job.func, job.converter]
        if isinstance(job.func, functools.partial):  # a loop may make it anew for every step
            parts[:1] = job.func.func, *job.func.args, *job.func.keywords.values()
        new = [
            p
            for p in parts
            if not isinstance(p, DATA)
            and not any(is_same_callable(p, old) for old in self._callables)
        ]
        self._callables += new
        if len(self._callables) > _MOST_CALLABLES:
            self._callables = parts
            if self._is_automatic:
                self._count_change("the loss function keeps being replaced")
        return bool(new)

    def _count_change(self, objection: str) -> None:
        recent = [step for step in self._changed_at if step > self._n_steps - _STEPS_TO_FORGET]
        self._changed_at = [*recent, self._n_steps]
        if len(self._changed_at) >= _MOST_CHANGES:
            self._stay_in_threads(objection, " Keep what changes in an attribute of the model.")

    def _stay_in_threads(self, cause: str, fix: str = _OVERRIDE) -> None:
        self.objection = self.objection or f"{cause}.{fix}"
        if self.in_processes and self._is_timing:
            del self._seconds[_FIRST_TIMED_STEP:]  # to see whether the cards wait
        elif self.in_processes:
            messages.note(f"The workers go back from processes to threads: {self.objection}")
        self.in_processes = False


def is_same_callable(a: Any, b: Any) -> bool:
    return a is b or (isinstance(a, types.MethodType) and a == b)
