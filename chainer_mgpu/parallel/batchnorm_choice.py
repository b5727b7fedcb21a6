"""``sync_batchnorm="auto"``: decide once whether BatchNorm has the statistics of all devices."""

from __future__ import annotations

import dataclasses

import chainer

from chainer_mgpu._runtime.serializing import optional
from chainer_mgpu.errors import InputError
from chainer_mgpu.parallel.batch import Batch
from chainer_mgpu.parallel.divided_loss import Run
from chainer_mgpu.parallel.failures import CannotSynchronise
from chainer_mgpu.parallel.options import Options
from chainer_mgpu.parallel.replica.job import Job
from chainer_mgpu.parallel.replica.sync_batchnorm import ENOUGH_EXAMPLES
from chainer_mgpu.parallel.workers.attempt import Sums
from chainer_mgpu.parallel.workers.supervisor import Supervisor

# Checkpoints hold these. Any other text is why each device keeps its own statistics.
_UNDECIDED, _ON, _OFF = "undecided", "on", "off"


class BatchNormChoice:
    """The choice waits for a divided step in which a layer trains, so frozen ones cost nothing."""

    def __init__(self, supervisor: Supervisor, options: Options) -> None:
        self._model = supervisor.model
        self._is_auto = options.sync_batchnorm == "auto"
        self._has_micro_batches = options.micro_batch is not None
        self._state = _UNDECIDED if self._is_auto else _ON if options.sync_batchnorm else _OFF
        self._has_tried = False

    @property
    def sentence(self) -> str:
        if not self._is_auto or self._state in (_UNDECIDED, _OFF):
            return ""
        if self._state == _ON:
            return f"BatchNorm is synchronised, as a device has under {ENOUGH_EXAMPLES} examples."
        return f"BatchNorm normalises each part of the batch alone, as {self._state}."

    @property
    def is_off(self) -> bool:
        return self._state == _OFF

    def run(self, run: Run, job: Job, batch: Batch) -> Sums:
        is_off = self._state == _OFF or (self._is_auto and batch.loss.reduction == "sum")
        if is_off or batch.is_whole or sum(batch.sizes) == 1:
            return run(job, batch)
        while True:
            wanted = self._wanted(batch)
            synchronises = wanted == _ON and len(batch.sizes) > 1 and self._is_worth_trying(batch)
            own = dataclasses.replace(
                job,
                sync_batchnorm=synchronises,
                batchnorm_is_auto=self._is_auto,
                # Two threads cannot share the ranks' channel for BatchNorm's sums.
                overlap=job.overlap and not (synchronises and batch.ranks.size > 1),
            )
            try:
                sums = run(own, batch)
            except CannotSynchronise as reason:
                if not self._is_auto:
                    raise InputError(
                        f"sync_batchnorm cannot be used, as {reason}. Every shard must call the "
                        "same BatchNorm links in the same order, and differentiate them once. "
                        "Change that, or leave out sync_batchnorm."
                    ) from None
                self._state = str(reason)
                continue
            self._has_tried = True
            if len(sums.reports) == 1 or not any(own.has_batchnorm for own in sums.outcomes):
                return sums
            self._state = wanted
            if synchronises or wanted != _ON:
                return sums
            sums.group.take_back()

    def serialize(self, serializer: chainer.AbstractSerializer) -> None:
        is_loading = isinstance(serializer, chainer.Deserializer)
        state = str(optional(serializer, "sync_batchnorm", _OFF if is_loading else self._state))
        if self._is_auto:
            self._state = state

    def _wanted(self, batch: Batch) -> str:
        if self._state not in (_UNDECIDED, _ON):
            return self._state
        if self._has_micro_batches:
            return "micro-batches cannot be synchronised"
        if self._state == _ON or min(batch.sizes) < ENOUGH_EXAMPLES:
            return _ON
        return f"each has at least {ENOUGH_EXAMPLES} examples"

    def _is_worth_trying(self, batch: Batch) -> bool:
        if self._state != _UNDECIDED:
            return True
        if self._has_tried and min(batch.sizes) > 1:
            return False
        return any(isinstance(own, chainer.links.BatchNormalization) for own in self._model.links())
