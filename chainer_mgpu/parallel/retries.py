"""Take a step again after what can be mended: a lazy parameter, a full card, a wrong choice."""

from __future__ import annotations

import dataclasses
import gc
import math
from typing import Any

from chainer_mgpu._runtime import messages
from chainer_mgpu._runtime.ranks import Ranks
from chainer_mgpu.errors import InputError, MgpuError
from chainer_mgpu.parallel import sharding
from chainer_mgpu.parallel.batch import Batch
from chainer_mgpu.parallel.exchange.rounds import Rounds
from chainer_mgpu.parallel.failures import LateGradient, NeedsInitialising, OutOfMemory, Retry
from chainer_mgpu.parallel.options import Options
from chainer_mgpu.parallel.replica import lazy
from chainer_mgpu.parallel.replica.job import Job, Outcome
from chainer_mgpu.parallel.sharding import ShardWeight
from chainer_mgpu.parallel.step import Peek, StepResult, take_step
from chainer_mgpu.parallel.workers.supervisor import Supervisor

_MAX_INITIALISATIONS = 50  # a random branch may take several dry runs to come up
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
        # Synchronised BatchNorm shares the channel, so that a rank which skips a layer is noticed.
        self._ranks = ranks if options.sync_batchnorm else ranks.duplicate()
        self._has_run = False
        self._has_late_gradients = False

    def step(self, job: Job, batch: Batch, peek: Peek | None) -> StepResult:
        must_initialise = not self._has_run
        n_initialisations = 0
        while True:
            if must_initialise:
                n_initialisations += 1
                if n_initialisations > _MAX_INITIALISATIONS:
                    raise InputError(_KEEPS_GROWING)
                self._initialise(job, batch.divide(batch.examples, self.micro_batch))
                self._supervisor.agree_on_weights()
                self._has_run = True
            if self._has_late_gradients:
                job = dataclasses.replace(job, overlap=False)
            rounds = Rounds(self._ranks)
            try:
                return take_step(self._supervisor, rounds, job, batch, self.micro_batch, peek)
            except Retry as reason:
                self._has_late_gradients |= isinstance(reason, LateGradient)
                must_initialise = rounds.cancel(isinstance(reason, NeedsInitialising))
            except MgpuError as error:
                if rounds.have_ended:
                    raise
                if isinstance(error, OutOfMemory) and self._may_halve:
                    shards = batch.divide(batch.examples, self.micro_batch)
                    self.micro_batch = _halved(shards, error, "training")
                elif not self._supervisor.mode.falls_back(error):
                    raise
                must_initialise = rounds.cancel(False)
            gc.collect()  # the failed graph

    def infer(
        self, job: Job, shards: list[list[Any]], weight: ShardWeight | None, same_weights: bool
    ) -> list[Outcome]:
        for _ in range(_MAX_INITIALISATIONS):
            size = self._evaluation_micro_batch or self.micro_batch
            parts = [sharding.cut(shard, size) for shard in shards]
            pieces = [sharding.weigh(own, weight) for own in parts]
            try:
                with self._supervisor.running(job, shards[0]) as group:
                    return group.infer(job, pieces, same_weights)
            except NeedsInitialising:
                self._initialise(job, parts)
            except MgpuError as error:
                if isinstance(error, OutOfMemory) and self._may_halve:
                    self._evaluation_micro_batch = _halved(parts, error, "evaluation")
                elif not self._supervisor.mode.falls_back(error):
                    raise
            gc.collect()
        raise InputError(_KEEPS_GROWING)

    @property
    def _may_halve(self) -> bool:
        """Processes need more memory, and trying them must not change the steps."""
        return self.halves and not self._supervisor.mode.may_fall_back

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
