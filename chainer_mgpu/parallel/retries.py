"""Take a step again after what can be mended: a lazy parameter, a full card, a wrong choice."""

from __future__ import annotations

import dataclasses
import gc
import math
from typing import Any

from chainer_mgpu._runtime import messages
from chainer_mgpu._runtime.ranks import Ranks
from chainer_mgpu.errors import InputError, MgpuError
from chainer_mgpu.parallel.batch import Batch
from chainer_mgpu.parallel.exchange.rounds import Rounds
from chainer_mgpu.parallel.failures import (
    CannotSynchronise,
    LateGradient,
    NeedsInitialising,
    NotExact,
    OutOfMemory,
    Retry,
    TooMuchForOneDevice,
)
from chainer_mgpu.parallel.options import Options
from chainer_mgpu.parallel.replica import lazy
from chainer_mgpu.parallel.replica.job import Job
from chainer_mgpu.parallel.step import Peek, take_step
from chainer_mgpu.parallel.workers.attempt import Sums
from chainer_mgpu.parallel.workers.supervisor import Supervisor

_MAX_INITIALISATIONS = 50  # a random branch may take several dry runs to come up
_CHANGING_WAY = (NotExact, TooMuchForOneDevice)
_KEEPS_GROWING = (
    "forward keeps creating parameters, so the replicas cannot be given the same ones. Create "
    "every link in __init__, with its input size."
)


class Retries:
    """Holds what failed attempts have taught.

    Attributes:
        micro_batch: The most examples in a forward pass of training.
    """

    def __init__(self, supervisor: Supervisor, options: Options, ranks: Ranks) -> None:
        self.halves = options.micro_batch == "auto"
        self.micro_batch: int | None = None
        if options.micro_batch is not None and not self.halves:
            self.micro_batch = int(options.micro_batch)
        self._evaluation_micro_batch: int | None = None  # apart, so that it never changes a step
        self._supervisor = supervisor
        self._ranks = ranks
        self._own_ranks = ranks.duplicate()
        self._has_run = False
        self._has_late_gradients = False

    def step(self, job: Job, batch: Batch, peek: Peek | None) -> Sums:
        """A ``Retry`` that only another way can mend is raised, on all ranks."""
        must_initialise = not self._has_run
        n_initialisations = 0
        while True:
            n_initialisations += must_initialise
            if n_initialisations > _MAX_INITIALISATIONS:
                raise InputError(_KEEPS_GROWING)
            if self._has_late_gradients:
                job = dataclasses.replace(job, overlap=False)
            # Synchronised BatchNorm shares the channel, so a rank that skips a layer is noticed.
            rounds = Rounds(self._ranks if job.sync_batchnorm else self._own_ranks)
            try:
                if must_initialise:
                    self._initialise(job, batch.divide(batch.examples, self.micro_batch))
                    self._supervisor.agree_on_weights()
                    self._has_run = True
                return take_step(self._supervisor, rounds, job, batch, self.micro_batch, peek)
            except Retry as retry:
                reason = retry.with_traceback(None)
            except MgpuError as error:
                if rounds.have_ended:
                    raise
                reason = self._mend(error, job, batch)
            self._has_late_gradients |= isinstance(reason, LateGradient)
            reasons = rounds.cancel(reason, isinstance(reason, (NeedsInitialising, *_CHANGING_WAY)))
            gc.collect()  # the failed graph
            for reason in reasons:
                if isinstance(reason, (CannotSynchronise, *_CHANGING_WAY)):
                    raise reason
            must_initialise = any(isinstance(own, NeedsInitialising) for own in reasons)

    def infer(self, job: Job, batch: Batch, same_weights: bool) -> Sums:
        for _ in range(_MAX_INITIALISATIONS):
            size = self.evaluation_micro_batch
            try:
                with self._supervisor.running(job, batch.examples) as group:
                    return Sums(group, group.infer(job, batch.shard(size), same_weights), None, [])
            except NeedsInitialising:
                self._initialise(job, batch.divide(batch.examples, size))
            except MgpuError as error:
                if isinstance(reason := self._mend(error, job, batch), TooMuchForOneDevice):
                    raise reason from None
            gc.collect()
        raise InputError(_KEEPS_GROWING)

    @property
    def evaluation_micro_batch(self) -> int | None:
        return self._evaluation_micro_batch or self.micro_batch

    def _mend(self, error: MgpuError, job: Job, batch: Batch) -> Retry:
        """Prepare for another attempt, or raise ``error``."""
        if self._supervisor.replay.falls_back(error):
            return Retry()
        if job.is_trial:
            cause = str(error).partition("\n")[0].removeprefix(f"{getattr(error, 'location', '')}")
            return TooMuchForOneDevice(messages.shorten(cause.strip(": "), 120))
        # Processes need more memory, and trying them must not change the steps.
        may_halve = self.halves and not (batch.is_whole or self._supervisor.mode.may_fall_back)
        if isinstance(error, OutOfMemory) and may_halve:
            if job.kind == "backward":
                parts = batch.divide(batch.examples, self.micro_batch)
                self.micro_batch = _halved(parts, error, "training")
            else:
                parts = batch.divide(batch.examples, self.evaluation_micro_batch)
                self._evaluation_micro_batch = _halved(parts, error, "evaluation")
        elif not self._supervisor.mode.falls_back(error):
            raise error
        return Retry()

    def _initialise(self, job: Job, shards: list[list[list[Any]]]) -> None:
        parts = [part for shard in shards for part in shard]
        lazy.initialise(self._supervisor.watch().members, self._supervisor.device, job, parts)


def _halved(shards: list[list[list[Any]]], error: OutOfMemory, purpose: str) -> int:
    largest = max((len(part) for shard in shards for part in shard), default=0)
    event = f"{error.location} ran out of memory"
    if largest <= 1:
        raise OutOfMemory(
            f"{event} with one example at a time. Use a smaller model or input, mixed "
            "precision, or a card with more memory."
        ) from None
    size = math.ceil(largest / 2)
    messages.note(
        f"{event} with {largest} examples at a time. Going on with micro_batch={size} in {purpose}."
    )
    return size
