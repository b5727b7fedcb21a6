"""The parent's side of the loaders: who loads what, and into which shared memory."""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import time
import weakref
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from chainer_mgpu._runtime import module_settings
from chainer_mgpu._runtime.messages import join_few, printable
from chainer_mgpu._runtime.shared_pickles import Slot, load
from chainer_mgpu._runtime.spawn import Child, ChildDied, dumps, pickled_checksum, thread_variables
from chainer_mgpu.data.base import Examples
from chainer_mgpu.data.prefetch.loader import serve
from chainer_mgpu.data.prefetch.sampling import Draw
from chainer_mgpu.errors import MgpuError, RunError

DATASET = "the data set (n_workers=0 needs no loader)"
_MAX_DEFAULT_LOADERS = 8
_MOST_NAMED = 64
_LOADER_BYTES = 300 * 2**20  # Python, NumPy, OpenCV and Chainer, with room for a few images
_MAX_LENT_SLOTS = 3  # the batch in use and its two neighbours; a hoarder gets copies


def default_loader_count(dataset_bytes: int) -> int:
    """One loader for each spare core, as far as half of the free memory holds them."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    # While it starts, a loader holds the data set twice: pickled and unpickled.
    affordable = free_memory() // 2 // (_LOADER_BYTES + 2 * dataset_bytes)
    return min(max(cores - 1, 1), _MAX_DEFAULT_LOADERS, affordable)


def name_examples(dataset: Examples, indices: Sequence[int]) -> str:
    """The indices, each with its file if the data set has a ``path(i)``."""
    path = getattr(dataset, "path", None)
    names = [f"{i} ({printable(str(path(i)))})" if callable(path) else str(i) for i in indices]
    return join_few(dict.fromkeys(names), _MOST_NAMED)


def free_memory() -> int:
    free = psutil.virtual_memory().available
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):  # no container, or no limit
            allowed = int(Path(limit).read_text(encoding="ascii"))
            free = min(free, allowed - psutil.Process().memory_info().rss)
    return max(free, 0)


class _Loader:
    """One loader and its slots. A slot is reused once no array handed out points into it."""

    def __init__(self, process: Child) -> None:
        self.process = process
        self._slots: dict[int, Slot] = collections.defaultdict(Slot)
        self._filling: dict[int, Sequence[Draw]] = {}  # by slot, the oldest first
        self._lent: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()

    def submit(self, draws: Sequence[Draw]) -> None:
        slot = next(i for i in itertools.count() if i not in self._filling and i not in self._lent)
        self.process.send((slot, [tuple(draw) for draw in draws]))
        self._filling[slot] = draws

    def held(self) -> list[int]:
        """The examples that it was asked for and has not handed over, in the order of loading."""
        indices = []
        for draws in self._filling.values():
            indices += [draw.example for draw in draws]
        return indices

    def collect(self) -> list[Any]:
        ticket = self.process.recv()
        slot = next(iter(self._filling))
        try:
            memory = self._slots[slot].open(ticket)
        except RunError:
            self._raise_if_dead()
            raise
        del self._filling[slot]
        copy = len(self._lent) >= _MAX_LENT_SLOTS
        self._lent[slot] = memory
        examples = load(memory, copy)
        if isinstance(examples, MgpuError):
            raise examples
        return examples

    def discard(self) -> None:
        while self._filling:
            self.process.recv()
            del self._filling[next(iter(self._filling))]

    def _raise_if_dead(self) -> None:
        with contextlib.suppress(TimeoutError):
            while True:
                self.process.recv(timeout=2)


class Loaders:
    """Loaders that share each batch between them. Batches come back in the order submitted."""

    def __init__(
        self, dataset: Examples, n_workers: int, env: Mapping[str, str], n_substitutes: int = 0
    ) -> None:
        self.n_submitted = 0
        self._dataset = dataset
        pickled = dumps(dataset, DATASET)
        self._checksum = zlib.crc32(pickled)
        env = {**thread_variables(1), "OPENCV_FOR_THREADS_NUM": "1", **env}
        work = module_settings.run_with, module_settings.capture(), serve, n_substitutes
        self._loaders: list[_Loader] = []
        self._batches: collections.deque[list[_Loader]] = collections.deque()
        try:
            for number in range(n_workers):
                self._loaders.append(_Loader(Child(*work, name=f"loader {number}", env=env)))
            for loader in self._loaders:
                loader.process.send_bytes(pickled)
        except BaseException:
            self.close()
            raise
        self._turns = itertools.cycle(self._loaders)

    def are_up_to_date(self) -> bool:
        """Whether their copies still equal the data set, however large it is."""
        return pickled_checksum(self._dataset, DATASET) == self._checksum

    def submit(self, draws: Sequence[Draw]) -> None:
        n = min(len(draws), len(self._loaders))
        loaders = list(itertools.islice(self._turns, n))
        for i, loader in enumerate(loaders):
            with self._naming_examples(loader):
                loader.submit(draws[len(draws) * i // n : len(draws) * (i + 1) // n])
        self._batches.append(loaders)
        self.n_submitted += 1

    def is_ready(self, seconds: float = 0.0) -> bool:
        """Whether :meth:`collect` would return at once, after waiting at most ``seconds``."""
        deadline = time.monotonic() + seconds
        return all(
            loader.process.connection.poll(max(0.0, deadline - time.monotonic()))
            for loader in self._batches[0]
        )

    def collect(self) -> list[Any]:
        examples = []
        for loader in self._batches.popleft():
            with self._naming_examples(loader):
                examples += loader.collect()
        return examples

    @contextlib.contextmanager
    def _naming_examples(self, loader: _Loader) -> Iterator[None]:
        try:
            yield
        except ChildDied as error:
            if not loader.held():
                raise
            names = name_examples(self._dataset, loader.held())
            raise ChildDied(
                f"{error}\nIt held the examples {names}. If this happens again at the same "
                "place, one of them is the cause: remove or replace it."
            ) from None

    def discard(self) -> None:
        """Drop every batch that was submitted and not collected."""
        self._batches.clear()
        for loader in self._loaders:
            loader.discard()

    def close(self) -> None:
        for loader in self._loaders:
            loader.process.close(grace=0)  # nothing that a loader is doing is worth waiting for
