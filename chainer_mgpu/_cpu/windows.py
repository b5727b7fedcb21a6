"""Where a kernel's windows lie on a map, and the two ways between maps and windows."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from chainer_mgpu._cpu import memory

_BLOCK_VALUES = 1 << 19  # more would leave the processor's cache
_MIN_BLOCK_WINDOWS = 512  # with fewer, the BLAS spends its time on reading the weights


class Axis(NamedTuple):
    """``n`` windows along one axis. The first starts ``pad`` pixels before the map."""

    n: int
    kernel: int
    stride: int
    pad: int
    dilate: int = 1

    @property
    def span(self) -> int:
        return (self.n - 1) * self.stride + (self.kernel - 1) * self.dilate + 1

    def taps(self, n_pixels: int) -> Iterator[tuple[int, slice, slice]]:
        """Each place in the kernel, the windows that have it on the map, and their pixels."""
        for tap in range(self.kernel):
            offset = tap * self.dilate - self.pad
            first = max(0, -(offset // self.stride))
            stop = min(self.n, -((offset - n_pixels) // self.stride))
            if first < stop:
                pixels = offset + first * self.stride, offset + stop * self.stride
                yield tap, slice(first, stop), slice(*pixels, self.stride)


class Windows(NamedTuple):
    rows: Axis
    columns: Axis

    @property
    def size(self) -> tuple[int, int]:
        return self.rows.n, self.columns.n

    @property
    def are_valid(self) -> bool:
        return all(axis.pad >= 0 and min(axis.n, axis.kernel, axis.stride) > 0 for axis in self)

    def taps(self, size: tuple[int, ...]) -> Iterator[tuple[Any, Any, Any]]:
        """As :meth:`Axis.taps`, with a pair for rows and columns in place of each value."""
        for row, column in itertools.product(self.rows.taps(size[0]), self.columns.taps(size[1])):
            yield (row[0], column[0]), (row[1], column[1]), (row[2], column[2])

    def blocks(self, n_pictures: int, depth: int) -> Iterator[tuple[slice, slice, Windows]]:
        """Parts of a batch, at ``depth`` values a window: pictures, rows, and their windows."""
        n_rows = max(_BLOCK_VALUES // depth, _MIN_BLOCK_WINDOWS) // self.columns.n or 1
        for pictures in _divide(n_pictures, n_rows // self.rows.n or 1):
            for rows in _divide(self.rows.n, n_rows):
                pad = self.rows.pad - rows.start * self.rows.stride
                part = self.rows._replace(n=rows.stop - rows.start, pad=pad)
                yield pictures, rows, Windows(part, self.columns)

    def view(self, x: np.ndarray, dtype: Any) -> np.ndarray:
        """``(N, rows, columns, kh, kw, C)`` from ``(N, H, W, C)``, which is padded with zeros."""
        rows, columns = self
        top, left = max(rows.pad, 0), columns.pad
        x = x[:, top - rows.pad :][:, : max(rows.span - top, 0), : max(columns.span - left, 0)]
        shape = len(x), rows.span, columns.span, x.shape[3]
        if x.shape != shape or x.dtype != dtype or not x[0, 0].flags.c_contiguous:
            x = _pad(x, top, left, memory.empty(shape, dtype))
        picture, row, column, channel = x.strides
        between = row * rows.stride, column * columns.stride
        within = row * rows.dilate, column * columns.dilate
        counts = len(x), *self.size, rows.kernel, columns.kernel, x.shape[3]
        return as_strided(x, counts, (picture, *between, *within, channel), writeable=False)

    def add_to(self, y: np.ndarray, values: np.ndarray) -> None:
        """The reverse of :meth:`view`: adds each value to the pixel of ``y`` that it lies on."""
        for (i, j), (rows, columns), (ys, xs) in self.taps(y.shape[1:3]):
            pixels = y[:, ys, xs]
            pixels += values[:, rows, columns, i, j]


def _pad(x: np.ndarray, top: int, left: int, out: np.ndarray) -> np.ndarray:
    bottom, right = top + x.shape[1], left + x.shape[2]
    out[:, :top] = out[:, bottom:] = out[:, :, :left] = out[:, :, right:] = 0
    at_once = 1 if x.shape[3] <= 4 else x.shape[3]  # NumPy is slow to copy a picture's pixels
    for first in range(0, x.shape[3], at_once):
        channels = slice(first, first + at_once)
        out[:, top:bottom, left:right, channels] = x[..., channels]
    return out


def _divide(n: int, at_most: int) -> list[slice]:
    n_parts = -(-n // at_most)
    return [slice(n * i // n_parts, n * (i + 1) // n_parts) for i in range(n_parts)]
