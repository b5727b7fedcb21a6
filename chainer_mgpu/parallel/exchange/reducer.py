"""Add up each gradient bucket as soon as all replicas have it, for the first device."""

from __future__ import annotations

import threading
from typing import NamedTuple

import numpy as np
from chainer.backend import Device
from chainer.backends import cuda

from chainer_mgpu._cuda.devices import Array, is_gpu
from chainer_mgpu.parallel.exchange import transfer
from chainer_mgpu.parallel.exchange.buckets import Layout
from chainer_mgpu.parallel.exchange.gradients import Flats
from chainer_mgpu.parallel.exchange.host_threads import POLL_SECONDS, HostThreads
from chainer_mgpu.parallel.exchange.rounds import Rounds
from chainer_mgpu.parallel.failures import Cancelled


class _Part(NamedTuple):
    has_gradient: bool
    event: cuda.Event | None  # after which it is in its place


def adds_on_card(device: Device, n_ranks: int) -> bool:
    """Ranks add on the host, where they meet."""
    return is_gpu(device) and n_ranks == 1


class Reducer:
    """The sums of one attempt at a step. Replicas add in their order, and then ranks.

    Args:
        hosts: Each replica's result buckets. The first has None, unless it sends a GPU's to ranks.
        overlap: Work on the exchange thread and on side streams, and not in :meth:`finish`.
    """

    def __init__(
        self,
        layout: Layout,
        device: Device,
        hosts: list[list[np.ndarray] | None],
        threads: HostThreads,
        rounds: Rounds,
        overlap: bool,
    ) -> None:
        self._layout = layout
        self._device = device
        self._hosts = hosts
        self._threads = threads
        self._rounds = rounds
        self._overlap = overlap
        self._copier = transfer.Copier(device, overlap)
        self._changed = threading.Condition()
        self._is_cancelled = False
        self._on_card = adds_on_card(device, rounds.ranks.size)
        # For each bucket still to add: the parts of the replicas that are ready.
        self._waiting: dict[int, dict[int, _Part]] = {k: {} for k in range(len(layout.gradients))}
        self._own: dict[int, Array] = {}
        self._downloads: dict[int, transfer.Download] = {}
        self._others: dict[int, Array] = {}  # the sums to which the first replica adds nothing

    def start(self) -> None:
        if self._overlap:
            self._threads.start(self._add_all)

    def send_own(self, k: int, flat: Array | None) -> None:
        """Take the first replica's bucket. Its sum will replace what ``flat`` holds."""
        if flat is not None:
            self._own[k] = flat
        if flat is not None and not self._on_card:
            hosts = self._hosts[0]
            self._downloads[k] = self._copier.download(flat, hosts[k] if hosts else None)
        self.ready(0, k, flat is not None, transfer.mark() if self._on_card else None)

    def ready(self, replica: int, k: int, has_gradient: bool, event: cuda.Event | None) -> None:
        """Any thread may call this."""
        with self._changed:
            self._waiting[k][replica] = _Part(has_gradient, event)
            if len(self._waiting[k]) == len(self._hosts):
                self._changed.notify()

    def finish(self) -> dict[int, Array]:
        """The summed buckets, for use on the current stream. Those with no gradient are absent."""
        flats = Flats()
        for k, flat in self._own.items():
            flats[k] = flat
            flats.cut(k, self._layout.gradients[k])
        if self._overlap:
            self._threads.wait()
        else:
            self._add_all()
        if self._is_cancelled:
            raise Cancelled
        self._copier.await_uploads()
        for k, total in self._others.items():
            flats[k] = self._device.send(total)
        self._own, self._downloads, self._others = {}, {}, {}
        return flats

    def cancel(self) -> None:
        with self._changed:
            self._is_cancelled = True
            self._changed.notify()

    def _add_all(self) -> None:
        while self._waiting:
            self._add(*self._next_bucket())

    def _next_bucket(self) -> tuple[int, dict[int, _Part]]:
        with self._changed:
            while not self._is_cancelled:
                for k, replicas in self._waiting.items():
                    if len(replicas) == len(self._hosts):
                        return k, self._waiting.pop(k)
                    if self._rounds.ranks.size > 1:  # all must take the buckets in one order
                        break
                self._changed.wait(POLL_SECONDS)
        raise Cancelled

    def _add(self, k: int, parts: dict[int, _Part]) -> None:
        others = [
            (hosts[k], parts[i].event)
            for i, hosts in enumerate(self._hosts)
            if i and hosts and parts[i].has_gradient
        ]
        if not self._on_card:
            self._add_on_host(k, [host for host, _ in others])
        elif k in self._own:
            self._copier.add_up([(self._own[k], parts[0].event), *others])
        elif others:
            self._others[k] = self._copier.add_up(others)

    def _add_on_host(self, k: int, others: list[np.ndarray]) -> None:
        own = self._downloads.get(k)
        total = own.wait() if own else np.zeros(*self._layout.result_forms()[k])
        self._threads.add(total, others)
        if not any(self._rounds.gather(bool(own or others))):
            return
        self._rounds.ranks.add_up(total)
        if own:
            self._copier.upload(total, own.source)
        else:
            self._others[k] = total
