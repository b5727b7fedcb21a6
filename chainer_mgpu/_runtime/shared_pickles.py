"""Pickles that cross to another process in shared memory, with only a short note in the pipe."""

from __future__ import annotations

import pickle
from typing import Any, NamedTuple

import numpy as np

from chainer_mgpu._runtime.shared_memory import SharedBlock
from chainer_mgpu._runtime.spawn import Pickler, dumps

_ALIGNMENT = 64
_SMALL_ARRAY_BYTES = 4096  # below this, a copy inside the pickle is quicker than a view


class Ticket(NamedTuple):
    """Says where a pickle lies."""

    name: str
    nbytes: int


class Slot:
    """One end of a place for one pickle at a time: one process writes, and another reads."""

    def __init__(self, pickler: type[Pickler] = Pickler) -> None:
        self._pickler = pickler
        self._block: SharedBlock | None = None

    def write(self, obj: Any, what: str) -> Ticket:
        """Overwrite the last pickle. ``what`` names ``obj`` in the error if it cannot be sent."""
        parts = _pickle_in_parts(obj, what, self._pickler)
        sizes = np.array([len(parts), *(part.nbytes for part in parts)], np.int64)
        starts = _starts(sizes)
        if self._block is None or len(self._block.array) < starts[-1]:
            self._block = SharedBlock.create(starts[-1] * 5 // 4)  # room for larger examples
        memory = self._block.array
        for start, part in zip([0, *starts], [sizes.data, *parts], strict=False):
            memory[start : start + part.nbytes] = np.frombuffer(part, np.uint8)
        return Ticket(self._block.name, len(memory))

    def open(self, ticket: Ticket) -> np.ndarray:
        """The memory for :func:`load`, as an array that lives as long as any view of it."""
        if self._block is None or self._block.name != ticket.name:
            self._block = SharedBlock.attach(*ticket)
        return np.frombuffer(self._block.array.data, np.uint8)

    def close(self) -> None:
        self._block = None


def load(memory: np.ndarray, copy: bool) -> Any:
    """Without ``copy``, large arrays are views of ``memory``."""
    n_parts = int(memory[:8].view(np.int64)[0])
    sizes = memory[: 8 * (n_parts + 1)].view(np.int64)
    spans = zip(_starts(sizes), sizes[1:].tolist(), strict=False)
    head, *arrays = (memory[start : start + size] for start, size in spans)
    return pickle.loads(head.data, buffers=[part.copy() if copy else part for part in arrays])


def _pickle_in_parts(obj: Any, what: str, pickler: type[Pickler]) -> list[memoryview]:
    parts = []

    def keep_inside(buffer: pickle.PickleBuffer) -> bool:
        small = buffer.raw().nbytes < _SMALL_ARRAY_BYTES
        if not small:
            parts.append(buffer.raw())
        return small

    head = dumps(obj, what, keep_inside, pickler)
    return [memoryview(head), *parts]


def _starts(sizes: np.ndarray) -> list[int]:
    """Where each part begins, after the table of sizes, and where the last one ends."""
    padded = -(-np.array([sizes.nbytes, *sizes[1:]], np.int64) // _ALIGNMENT) * _ALIGNMENT
    return np.cumsum(padded).tolist()
