"""Add up each gradient bucket on the host as soon as all replicas have it, and send it back up."""

from __future__ import annotations

import threading

import numpy as np
from chainer.backend import Device

from chainer_mgpu._cuda.devices import Array
from chainer_mgpu.parallel.exchange import transfer
from chainer_mgpu.parallel.exchange.buckets import Layout
from chainer_mgpu.parallel.exchange.gradients import Flats
from chainer_mgpu.parallel.exchange.host_threads import POLL_SECONDS, HostThreads
from chainer_mgpu.parallel.exchange.rounds import Rounds
from chainer_mgpu.parallel.failures import Cancelled


class Reducer:
    """The sums of one attempt at a step. Replicas add in their order, and then ranks.

    Args:
        hosts: Each replica's result buckets. A first replica on the CPU has None.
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
        # For each bucket still to add: whether each replica that is ready has a gradient in it.
        self._waiting: dict[int, dict[int, bool]] = {k: {} for k in range(len(layout.gradients))}
        self._downloads: dict[int, transfer.Download] = {}
        self._left_on_host: dict[int, np.ndarray] = {}

    def start(self) -> None:
        if self._overlap:
            self._threads.start(self._add_all)

    def send_own(self, k: int, flat: Array | None) -> None:
        """Take the first replica's bucket. Its sum will replace what ``flat`` holds."""
        if flat is not None:
            hosts = self._hosts[0]
            self._downloads[k] = self._copier.download(flat, hosts[k] if hosts else None)
        self.ready(0, k, flat is not None)

    def ready(self, replica: int, k: int, has_gradient: bool) -> None:
        """Any thread may call this."""
        with self._changed:
            self._waiting[k][replica] = has_gradient
            if len(self._waiting[k]) == len(self._hosts):
                self._changed.notify()

    def finish(self) -> dict[int, Array]:
        """The summed buckets, for use on the current stream. Those with no gradient are absent."""
        flats = Flats()
        for k, download in self._downloads.items():
            flats[k] = download.source
            flats.cut(k, self._layout.gradients[k])
        if self._overlap:
            self._threads.wait()
        else:
            self._add_all()
        if self._is_cancelled:
            raise Cancelled
        self._copier.await_uploads()
        for k, total in self._left_on_host.items():
            flats[k] = self._device.send(total)
        self._downloads = {}
        return flats

    def cancel(self) -> None:
        with self._changed:
            self._is_cancelled = True
            self._changed.notify()

    def _add_all(self) -> None:
        while self._waiting:
            self._add(*self._next_bucket())

    def _next_bucket(self) -> tuple[int, dict[int, bool]]:
        with self._changed:
            while not self._is_cancelled:
                for k, replicas in self._waiting.items():
                    if len(replicas) == len(self._hosts):
                        return k, self._waiting.pop(k)
                    if self._rounds.ranks.size > 1:  # all must take the buckets in one order
                        break
                self._changed.wait(POLL_SECONDS)
        raise Cancelled

    def _add(self, k: int, has_gradient: dict[int, bool]) -> None:
        own = self._downloads.get(k)
        total = own.wait() if own else np.zeros(*self._layout.result_forms()[k])
        parts = [hosts[k] for i, hosts in enumerate(self._hosts) if i and hosts and has_gradient[i]]
        self._threads.add(total, parts)
        if not any(self._rounds.gather(any(has_gradient.values()))):
            return
        self._rounds.ranks.add_up(total)
        if own:
            self._copier.upload(total, own.source)
        else:
            self._left_on_host[k] = total
