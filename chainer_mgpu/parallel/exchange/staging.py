"""Stack a GPU's examples straight into pinned memory, a step ahead if the iterator shows them.

It stands in for ``concat_examples``, and gives the same arrays. All else goes to the converter.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from chainer.backend import Device

from chainer_mgpu.parallel.exchange import transfer
from chainer_mgpu.parallel.exchange.buckets import HostBuckets, aligned

_NUMBERS = (bool, int, float, np.number, np.bool_)


class Column(NamedTuple):
    """One array of the stacked examples, in a block of host memory."""

    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * self.dtype.itemsize

    def view(self, block: HostBuckets) -> np.ndarray:
        return block.flats[0][self.offset : self.end].view(self.dtype).reshape(self.shape)


@dataclass(frozen=True)
class Stacked:
    """Stands for the examples of one forward pass."""

    kind: type  # of an example: tuple, dict, or np.ndarray for a bare one
    columns: dict[Any, Column]

    def __len__(self) -> int:
        return next(iter(self.columns.values())).shape[0]


class Stage:
    """Writes one replica's block: the next step's examples beside those of the running step.

    Attributes:
        block: It is replaced by a larger one when a shard does not fit.
        stacked: One for each part of the last plan; none if they need the converter.
        n_bytes: Their size.
    """

    def __init__(self, device: Device, shared: bool) -> None:
        self.block: HostBuckets | None = None
        self._device = device
        self._shared = shared
        self._ahead: list[list[Any]] = []
        self._capacity = 0  # of each half of the block
        self._half = 0  # in which the last plan lies
        self.n_bytes = 0
        self.stacked: list[Stacked] = []

    def plan(self, parts: list[list[Any]], is_ahead: bool) -> list[Callable[[], object]]:
        """The copies that stack ``parts``. There are none if that was done ahead."""
        was_done = len(parts) == len(self._ahead) and all(map(_are_same, parts, self._ahead))
        self._ahead = parts if is_ahead else []
        if parts and was_done and not is_ahead:
            return []
        self.stacked = []
        tables = [_columns_of(examples) for examples in parts]
        if not tables or not all(tables):
            return []
        firsts = [(len(rows), rows[0]) for table in tables for rows in table.values()]
        self.n_bytes = sum(aligned(n * row.nbytes) for n, row in firsts)
        if self.block is None or self.n_bytes > self._capacity:
            if is_ahead:  # the running step needs this block
                self._ahead = []
                return []
            self._grow()
        self._half = 1 - self._half
        end, sources = self._half * self._capacity, []
        for examples, table in zip(parts, tables, strict=True):
            columns = {}
            for key, rows in table.items():
                columns[key] = Column(aligned(end), (len(rows), *rows[0].shape), rows[0].dtype)
                end = columns[key].end
                sources.append((columns[key], rows))
            self.stacked.append(Stacked(_kind_of(examples[0]), columns))
        block = self.block
        assert block is not None
        return [functools.partial(_stack, rows, column.view(block)) for column, rows in sources]

    def close(self) -> None:
        if self.block is not None:
            self.block.close()

    def _grow(self) -> None:
        # Pinning is slow, so pictures of growing sizes get room to spare.
        self._capacity = self.n_bytes if self.block is None else 2 * self.n_bytes
        self.close()
        self.block = HostBuckets([(2 * self._capacity, np.dtype(np.uint8))], self._shared)
        if not self._shared:  # a worker process pins for itself
            self.block.pin(self._device)


class Inputs:
    """Reads one replica's block."""

    def __init__(self, device: Device) -> None:
        self.block: HostBuckets | None = None
        self._device = device
        self._uploaded: Any = None

    def upload(self, stacked: Stacked) -> Any:
        assert self.block is not None
        arrays = {}
        for key, column in stacked.columns.items():
            arrays[key] = transfer.on_device(column.view(self.block), self._device)
        self._uploaded = transfer.mark()
        if stacked.kind is dict:
            return arrays
        return tuple(arrays.values())

    def wait(self) -> None:
        """Afterwards, this step's half of the block may be written to."""
        if self._uploaded is not None:
            self._uploaded.synchronize()
            self._uploaded = None


def _kind_of(example: Any) -> type:
    for kind in (tuple, dict):
        if isinstance(example, kind):
            return kind
    return np.ndarray


def _columns_of(examples: list[Any]) -> dict[Any, Any]:
    """The rows of each column, or nothing unless all are alike and on the host."""
    first, kind = examples[0], _kind_of(examples[0])
    if kind is np.ndarray:
        table = {0: examples}
    else:
        keys = range(len(first)) if kind is tuple else first
        try:
            table = {key: [example[key] for example in examples] for key in keys}
        except (LookupError, TypeError):
            return {}
    columns = {key: _rows_of(values) for key, values in table.items()}
    if any(rows is None for rows in columns.values()):
        return {}
    return columns


def _rows_of(values: list[Any]) -> Any:
    first = values[0]
    rows: Any
    if all(isinstance(value, _NUMBERS) for value in values):
        rows = np.asarray(values)
    elif all(type(v) is np.ndarray and _form(v) == _form(first) for v in values):
        rows = values
    else:
        return None
    return rows if rows[0].dtype.kind in "biufc" and rows[0].dtype.isnative else None


def _form(array: np.ndarray) -> tuple[Any, ...]:
    return array.shape, array.dtype


def _stack(rows: Any, out: np.ndarray) -> None:
    for i, row in enumerate(rows):
        out[i] = row


def _are_same(a: list[Any], b: list[Any]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))
