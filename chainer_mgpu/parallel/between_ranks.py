"""For scripts that run once for each device and do their own forward, backward and update."""

from __future__ import annotations

from typing import Any

import chainer
import numpy as np

from chainer_mgpu._cuda.devices import Array
from chainer_mgpu._runtime.ranks import Communicator, Ranks
from chainer_mgpu.errors import InputError
from chainer_mgpu.parallel.exchange import gradients, transfer
from chainer_mgpu.parallel.exchange.buckets import HostBuckets, Layout
from chainer_mgpu.parallel.exchange.first_weights import agree_on_weights
from chainer_mgpu.parallel.model.members import Members, specs_of
from chainer_mgpu.parallel.model.watcher import Watcher
from chainer_mgpu.parallel.replica.sync_batchnorm import SECOND_DERIVATIVE, Position, SyncBatchNorm


class RankExchange:
    """Keeps one link alike on all ranks, which must make the same calls in the same order."""

    def __init__(self, comm: Communicator) -> None:
        self._layout = Layout([], 0)
        self._hosts = HostBuckets([], shared=False)
        self._ranks = Ranks(comm)

    def broadcast_weights(self, link: chainer.Link) -> None:
        """Give each array of ``link`` its value on the lowest rank that has initialised it."""
        with chainer.using_device(link.device):
            agree_on_weights(self._ranks, Watcher(link, set(), False), link.device)

    def average_gradients(self, link: chainer.Link) -> None:
        """Replace each ``grad`` with its mean over the ranks."""
        members = Members([], list({id(p): p for p in link.params()}.values()), [])
        specs = specs_of(members.arrays())
        present = [gradient is not None for gradient in members.gradients()]
        everyone = self._ranks.gather("an update", (specs, present))
        if any(other != specs for other, _ in everyone):
            raise InputError(
                "The processes hold different parameters, so their gradients cannot be averaged. "
                "Give every link its input size, so that none is initialised by only some of them."
            )
        has_gradient = np.any([other for _, other in everyone], axis=0)
        if specs != self._layout.specs:
            self.close()
            self._layout = Layout(specs, len(specs))
            self._hosts = HostBuckets(self._layout.result_forms(), shared=False)
            self._hosts.pin(link.device)
        with chainer.using_device(link.device):
            flats = self._add_up(members.gradients(), 1 / len(everyone), has_gradient, link.device)
            scales = [variable._loss_scale for variable in members.variables]
            gradients.assign(members, self._layout, flats, has_gradient)
        for variable, scale in zip(members.variables, scales, strict=True):
            variable._loss_scale = scale  # the caller's optimizer divides by it

    def close(self) -> None:
        self._hosts.close()

    def __del__(self) -> None:
        self.close()

    def _add_up(
        self, own: list[Array | None], share: float, has_gradient: np.ndarray, device: Any
    ) -> dict[int, Array]:
        flats, downloads = {}, {}
        for k, bucket in enumerate(self._layout.gradients):
            if has_gradient[list(bucket.indices)].any():
                flat = transfer.gather(bucket, bucket.pick(own), device)
                flats[k] = flat.astype(bucket.sum_dtype, copy=False)
                flats[k] *= share
                downloads[k] = transfer.download(flats[k], self._hosts.flats[k])
        for k, download in downloads.items():
            self._ranks.add_up(download.wait())
            transfer.upload(download.host, flats[k])
        transfer.drain(device)  # so that the host's buckets may be freed at any time
        return flats


def normalise_over_ranks(
    link: chainer.links.BatchNormalization, comm: Communicator, x: Any, finetune: bool = False
) -> chainer.Variable:
    """A ``forward`` for ``link`` that trains on the statistics of all ranks' batches."""
    ranks = Ranks(comm)

    def add_up(position: Position, values: np.ndarray) -> np.ndarray:
        if position == SECOND_DERIVATIVE:
            raise InputError("BatchNorm over all ranks has no second derivative. Use Chainer's.")
        return np.asarray(np.sum(ranks.gather(f"BatchNorm in {position[0]}", values), axis=0))

    with chainer.using_config("_batch_norm_hook", SyncBatchNorm([link], add_up, False).normalise):
        return chainer.links.BatchNormalization.forward(link, x, finetune=finetune)
