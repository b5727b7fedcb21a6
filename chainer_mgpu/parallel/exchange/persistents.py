"""A replica's persistent arrays, such as BatchNorm's running statistics, as flat buckets."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence

import chainer
import numpy as np
from chainer.backend import Device

from chainer_mgpu._cuda.devices import Array
from chainer_mgpu.errors import RunError
from chainer_mgpu.parallel.exchange import transfer
from chainer_mgpu.parallel.exchange.buckets import Layout
from chainer_mgpu.parallel.model.members import Members, specs_of

BATCHNORM_LINKS = (chainer.links.BatchNormalization, chainer.links.DecorrelatedBatchNormalization)


class Persistents:
    def __init__(self, members: Members, layout: Layout, device: Device) -> None:
        self.device = device
        self._members = members
        self._layout = layout
        self._remembered: list[Array] = []
        self._users_spans = []  # of those that are no BatchNorm's: a bucket and a part of it
        for k, bucket in enumerate(layout.persistents):
            for index, span in zip(bucket.indices, itertools.pairwise(bucket.offsets), strict=True):
                link, _ = members.persistents[index - len(members.variables)][0]
                if not isinstance(members.links[link], BATCHNORM_LINKS):
                    self._users_spans.append((k, slice(*span)))

    def remember(self) -> None:
        self._remembered = self.read()

    def forget(self) -> None:
        self._remembered = []

    def restore(self) -> None:
        """Take the forward passes since :meth:`remember` out of the running statistics."""
        if self._remembered:
            # The step's own error says more, as after a CUDA fault, when every call fails.
            with contextlib.suppress(Exception), chainer.using_device(self.device):
                self.write(self._remembered)

    def read(self) -> list[Array]:
        """Copies on the device, to put back later."""
        arrays = self._arrays()
        return [transfer.gather(b, b.pick(arrays), self.device) for b in self._layout.persistents]

    def write(self, flats: Sequence[Array]) -> None:
        arrays = self._arrays()
        for bucket, flat in zip(self._layout.persistents, flats, strict=True):
            transfer.scatter(bucket, flat, bucket.pick(arrays))

    def download(self, hosts: list[np.ndarray] | None) -> list[transfer.Download]:
        """Start copying them to their places among the result buckets ``hosts``."""
        flats = enumerate(self.read_to_merge(), len(self._layout.gradients))
        return [transfer.download(flat, hosts[k] if hosts else None) for k, flat in flats]

    def read_to_merge(self) -> list[Array]:
        first = len(self._members.variables)
        if specs_of(self._members.persistent_arrays()) != self._layout.specs[first:]:
            raise RunError(
                "forward changed the shape or dtype of a persistent array, so the replicas' "
                "values cannot be merged. Keep its shape, or make it a plain attribute."
            )
        return self.read()

    def differ_outside_batchnorm(self, rows: Sequence[Sequence[Array]]) -> bool:
        """``rows`` has each replica's buckets, all on one device."""
        for k, span in self._users_spans:
            if any(not np.array_equal(row[k][span], rows[0][k][span]) for row in rows[1:]):
                return True
        return False

    def _arrays(self) -> list[Array | None]:
        # Reading the variables' arrays would wait for the broadcast.
        return [None] * len(self._members.variables) + self._members.persistent_arrays()


def average(flats: Sequence[Array], n_examples: Sequence[int]) -> Array:
    """The mean by examples. Equal values stay exact, and integers are the first replica's."""
    first = flats[0]
    if first.dtype.kind != "f":
        return first
    mean = first.astype(np.float64)
    for flat, n in zip(flats[1:], n_examples[1:], strict=True):
        with np.errstate(invalid="ignore"):  # of equal infinities
            difference = np.where(flat != first, flat.astype(np.float64) - first, 0.0)
        mean += difference * (n / sum(n_examples))
    return mean.astype(first.dtype)
