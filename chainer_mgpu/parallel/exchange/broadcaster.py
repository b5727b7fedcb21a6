"""The weights' way from the first replica to the others, bucket by bucket behind forward."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from chainer.backend import Device
from chainer.backends import cuda

from chainer_mgpu._cuda import graphs
from chainer_mgpu._cuda.devices import Array, is_gpu
from chainer_mgpu.parallel.exchange import transfer
from chainer_mgpu.parallel.exchange.buckets import Layout
from chainer_mgpu.parallel.exchange.host_threads import HostThreads
from chainer_mgpu.parallel.model.copies import Copy

Tell = Callable[[int, "cuda.Event | None"], None]


class Broadcaster:
    """The first replica's end. It starts with the step, as users edit weights between steps."""

    def __init__(self, layout: Layout, device: Device, hosts: list[np.ndarray]) -> None:
        self._layout = layout
        self._device = device
        self._hosts = hosts

    def start(
        self,
        arrays: list[Array | None],
        tell: Tell,
        threads: HostThreads | None,
        sends_events: bool,
    ) -> None:
        """Call ``tell`` with the number of each state bucket once that is on the host.

        With ``threads``, most of a GPU's buckets travel after this has returned. With
        ``sends_events``, it is called at once, with the event after which the bucket is there.
        """
        numbers = range(len(self._layout.state))
        if not is_gpu(self._device):
            for k in numbers:
                self._gather(k, arrays, self._hosts[k])
                tell(k, None)
            return
        # The workers idle until they have the first layers, so those wait for no other thread.
        n_urgent = len(numbers) if threads is None else len(self._layout.persistents) + 1
        urgent = [
            transfer.download(self._gather(k, arrays), self._hosts[k]) for k in numbers[:n_urgent]
        ]
        # Gathering takes a snapshot, so forward may write to the arrays while the copies run.
        later = {k: self._gather(k, arrays) for k in numbers[n_urgent:]}
        _announce(dict(enumerate(urgent)), tell, sends_events)
        if threads is None:
            return
        # Launched here: the exchange thread would wait for the interpreter until forward has ended.
        copier = transfer.Copier(self._device, overlap=True)
        copier.follow_current_stream()
        downloads = {k: copier.download_followed(flat, self._hosts[k]) for k, flat in later.items()}
        if sends_events:
            _announce(downloads, tell, sends_events)
            threads.start(functools.partial(_release, downloads))
        else:
            threads.start(functools.partial(_announce, downloads, tell, sends_events))

    def _gather(self, k: int, arrays: list[Array | None], out: np.ndarray | None = None) -> Array:
        bucket = self._layout.state[k]
        return transfer.gather(bucket, bucket.pick(arrays), self._device, out)


def _release(downloads: dict[int, transfer.Download]) -> None:
    for k in list(downloads):
        downloads.pop(k).wait()  # and its memory goes back to the pool


def _announce(downloads: dict[int, transfer.Download], tell: Tell, sends_events: bool) -> None:
    for k in list(downloads):
        if sends_events:
            tell(k, downloads[k].event)
        else:
            downloads.pop(k).wait()
            tell(k, None)


class Receiver:
    """A further replica's end. It takes in each bucket when the model first reads from it.

    Args:
        wait: Returns once the state bucket of that number is on the host, or else the event
            after which it will be.
    """

    def __init__(
        self,
        layout: Layout,
        device: Device,
        hosts: list[np.ndarray],
        copy: Copy,
        wait: Callable[[int], cuda.Event | None],
    ) -> None:
        self._layout = layout
        self._device = device
        self._hosts = hosts
        self._copy = copy
        self._wait = wait
        self._copier = transfer.Copier(device, False)
        self._n_taken = len(layout.state)

    def start(self, overlap: bool) -> None:
        self._copy.bind_arrays()
        self._copier = transfer.Copier(self._device, overlap)
        self._n_taken = 0
        if not overlap:
            self.finish()
            return
        # The persistents are plain attributes, whose reads cannot be noticed.
        self._take(len(self._layout.persistents) - 1)
        self._watch(self._take)

    def finish(self) -> None:
        """Take in the buckets that nothing has read."""
        self._take(len(self._layout.state) - 1)

    @contextlib.contextmanager
    def recorded(self) -> Iterator[None]:
        """Make a recording take in each bucket where it first reads from it.

        This step's must all be in by then, as after any read of all weights.
        """
        unread = set(range(len(self._layout.persistents), len(self._layout.state)))

        def on_read(k: int) -> None:
            unread.remove(k)
            self._unwatch(k)
            graphs.between(functools.partial(self._take, k))

        self._watch(on_read)
        try:
            yield
        finally:
            for k in unread:
                self._unwatch(k)

    def _watch(self, on_read: Callable[[int], None]) -> None:
        first = len(self._layout.persistents)
        for k, bucket in enumerate(self._layout.state[first:], first):
            take = functools.partial(on_read, k)
            for variable in bucket.pick(self._copy.members.variables):
                variable._data = _Awaited(variable._data, take)

    def _unwatch(self, k: int) -> None:
        for variable in self._layout.state[k].pick(self._copy.members.variables):
            variable._data = variable._data.copy()  # a plain list again

    def _take(self, last: int) -> None:
        while self._n_taken <= last:
            k = self._n_taken
            bucket = self._layout.state[k]
            arrays = bucket.pick(self._copy.arrays)
            self._copier.upload_into(bucket, self._hosts[k], arrays, self._wait(k))
            self._n_taken += 1
            if k >= len(self._layout.persistents):
                self._unwatch(k)
        self._copier.await_uploads()


class _Awaited(list[Any]):
    """For the list in which a ``Variable`` keeps its array: every read of that goes through it."""

    __slots__ = ("_take",)

    def __init__(self, items: list[Any], take: Callable[[], None]) -> None:
        super().__init__(items)
        self._take = take

    def __getitem__(self, index: Any) -> Any:
        self._take()
        return super().__getitem__(index)
