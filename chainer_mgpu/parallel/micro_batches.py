"""Make each micro-batch count like the shard of another device, in all that forward writes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from chainer.backend import Device

from chainer_mgpu.parallel import recurrent, transfer
from chainer_mgpu.parallel.buckets import Layout
from chainer_mgpu.parallel.guards import Forbid
from chainer_mgpu.parallel.inventory import Members

_CARRIES_STATE = (
    "a recurrent link would hand its state from one micro-batch to the next, whose examples are "
    "others. Call reset_state() at the start of forward, or leave out micro_batch."
)


class MicroBatches:
    """Each starts from the step's persistents, and their results are averaged by examples."""

    def __init__(self, members: Members, layout: Layout, device: Device, n_examples: int) -> None:
        self._members = members
        self._buckets = layout.persistents
        self._device = device
        self._n_examples = n_examples
        self._n_done = 0
        self._starts = self._gather()
        self._ends = [start.copy() for start in self._starts]

    @contextlib.contextmanager
    def running(self, n_examples: int) -> Iterator[None]:
        carried = recurrent.arrays(self._members) if self._n_done else []
        with Forbid("state", carried, _CARRIES_STATE) if carried else contextlib.nullcontext():
            yield
        xp, share = self._device.xp, n_examples / self._n_examples
        for start, end, flat in zip(self._starts, self._ends, self._gather(), strict=True):
            if flat.dtype.kind == "f":
                moved = flat != start  # a constant may be infinite
                end += (xp.where(moved, flat, 0) - xp.where(moved, start, 0)) * share
            elif not self._n_done:
                end[...] = flat
        self._n_done += n_examples
        flats = self._ends if self._n_done == self._n_examples else self._starts
        arrays = self._members.arrays()
        for bucket, flat in zip(self._buckets, flats, strict=True):
            transfer.scatter(bucket, flat, bucket.pick(arrays))

    def _gather(self) -> list[Any]:
        arrays = self._members.arrays()
        return [transfer.gather(b, b.pick(arrays), self._device) for b in self._buckets]
