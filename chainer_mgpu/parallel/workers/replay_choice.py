"""Whether a step may be replayed: forward is self-contained, and what it reads is as before."""

from __future__ import annotations

import dataclasses
import statistics
import threading
import time
from collections.abc import Collection
from typing import Any

import chainer

from chainer_mgpu._cuda.devices import is_gpu
from chainer_mgpu._runtime import messages
from chainer_mgpu.errors import MgpuError
from chainer_mgpu.parallel.contained.check import Check
from chainer_mgpu.parallel.failures import OutOfMemory
from chainer_mgpu.parallel.options import Options
from chainer_mgpu.parallel.replica.job import Job, Outcome
from chainer_mgpu.parallel.replica.recordings import DIFFERS, Backoff
from chainer_mgpu.parallel.workers.mode_trial import BUSY_CARD, is_same_callable

_TIMED_STEPS = range(10, 19)  # eager ones, which end before the workers' trial begins
_OVERRIDE = " Change that, or pass replay=True (--replay) if forward does the same at every step."


class ReplayChoice:
    """Gives a step's job the number under which recordings hold. Any change ends that number."""

    def __init__(self, options: Options, model: chainer.Link, outputs: Collection[Any]) -> None:
        self._options = options
        self._model = model
        self._outputs = outputs
        self._has_gpu = any(map(is_gpu, options.devices))
        self._ended = "" if options.replay else "replay is turned off"  # why, for the whole run
        self._check: Check | None = None
        self._func: Any = None
        self._thread = 0
        self._number = 0
        self._backoff = Backoff()
        self._objection = ""
        self._why_eager = ""
        self._is_overridable = False
        self._is_said_elsewhere = False
        self._n_steps = 0
        self._n_replayed = 0
        self._lags: list[float] = []
        self._last_launch = 0.0

    @property
    def is_replaying(self) -> bool:
        return self._n_replayed > 0 and not self._why_eager

    @property
    def sentence(self) -> str:
        """Whether steps are replayed, and if not, why not. Empty while there is nothing to say."""
        if self._has_gpu and self._why_eager:
            return f"Steps are not replayed, as {self._why_eager}."
        if self._n_replayed:
            return f"{self._n_replayed / self._n_steps:.0%} of the steps were replayed as graphs."
        return ""

    def before_step(self, job: Job) -> Job:
        if self._ended or not self._has_gpu or job.is_trial or not self._n_steps:
            return job  # the first pass shows which attributes are results
        if job.around_call is not None:
            self._check, self._func, self._objection = None, None, "the network is divided"
            self._is_overridable = False
            return job
        is_due = self._backoff.count_step()
        if self._func is not None and (change := self._change(job)):
            self._check, self._func, self._objection = None, None, change
            self._is_overridable = False
            self._backoff.give_up()
        elif self._func is None and is_due:
            self._judge(job)
        return job if self._check is None else dataclasses.replace(job, replay=self._number)

    def after_passes(self, outcomes: list[Outcome]) -> None:
        """Call it once all work of a step has been launched."""
        self._n_steps += 1
        self._n_replayed += any(outcome.is_replayed for outcome in outcomes)
        causes = [outcome.why_eager for outcome in outcomes if outcome.why_eager]
        if DIFFERS in causes and not self._ended:
            self._ended = DIFFERS
            where = next(own.location for own in outcomes if own.why_eager == DIFFERS)
            messages.note(f"{where}: {DIFFERS}. No replay was used, and the run goes on without.")
        self._why_eager = self._ended or self._objection or next(iter(causes), "")
        if self._options.replay and is_gpu(self._options.devices[0]):
            self._say_if_cards_wait()

    def falls_back(self, error: MgpuError) -> bool:
        """End replay if the recordings may be what has filled a card. Returns whether it has."""
        if self._check is None or not isinstance(error, OutOfMemory):
            return False
        self._check, self._ended = None, "the card has no room for a recording beside other work"
        return True

    def _change(self, job: Job) -> str:
        if not is_same_callable(job.func, self._func):
            return "the loss function keeps being replaced"
        if threading.get_ident() != self._thread:  # which has its own chainer.config
            return "the steps come from several threads"
        changes = self._check.changes() if self._check else []
        return f"{changes[0].origin}, which keeps changing" if changes else ""

    def _judge(self, job: Job) -> None:
        self._func, self._thread = job.func, threading.get_ident()
        check = Check(self._model, [job.func], self._outputs)
        if check.needs_eager and self._options.replay == "auto":
            self._objection, self._is_overridable = check.needs_eager, True
            tries_processes = len(self._options.devices) > 1 and self._options.workers == "auto"
            self._is_said_elsewhere = tries_processes and bool(check.needs_thread)
        else:
            self._check, self._objection = check, ""
            self._number += 1

    def _say_if_cards_wait(self) -> None:
        start, before = time.perf_counter(), self._last_launch
        self._last_launch = start
        if self._n_steps not in _TIMED_STEPS or not self._why_eager or self._is_said_elsewhere:
            return
        self._options.devices[0].xp.cuda.get_current_stream().synchronize()
        self._lags.append((time.perf_counter() - start) / (start - before))
        if len(self._lags) == len(_TIMED_STEPS) and statistics.median(self._lags) < BUSY_CARD:
            fix = _OVERRIDE if self._is_overridable else ""
            messages.note(f"The cards wait for Python. {self.sentence}{fix}")
