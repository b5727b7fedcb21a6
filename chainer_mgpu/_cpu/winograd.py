"""3x3 convolution in as little as a quarter of the multiplications, by Winograd's method.

See Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2015. A tile of pixels and
a kernel are each turned into ``(size + 2) ** 2`` values, whose products give ``size ** 2`` outputs.
Every step is a matrix product. Maps here are ``(N, H, W, C)``.

A value that is not finite would spread over its whole tile, so the methods then return None.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from chainer_mgpu._cpu import memory
from chainer_mgpu._cpu.windows import Axis, Windows

_MIN_CHANNELS = 32  # with fewer, turning the tiles costs more than it saves
_MIN_WINDOWS = 256  # the same goes for turning the kernels


class Winograd:
    """The method that evaluates its polynomials at these points and at infinity."""

    def __init__(self, *points: float) -> None:
        self._size = len(points) - 1
        self._n_values = (self._size + 2) ** 2
        values, kernels, outputs = (
            np.vstack([np.vander(points, n, increasing=True), np.eye(n)[-1]])
            for n in (self._size + 2, 3, self._size)
        )
        along_one_axis = np.linalg.inv(values).T, kernels, outputs
        self._pixels, self._kernels, self._outputs = (np.kron(m, m) for m in along_one_axis)

    def _tiles(self, windows: Windows) -> Windows:
        size = self._size
        return Windows(*(Axis(-(-axis.n // size), size + 2, size, axis.pad) for axis in windows))

    def convolve(self, windows: Windows, x: np.ndarray, W: np.ndarray) -> Any:
        kernels = _turn_kernels(self._kernels, W, memory.working_dtype(x, W))
        return self._apply(kernels.swapaxes(1, 2), x, windows)

    def deconvolve(self, windows: Windows, x: Any, W: Any, size: tuple[int, int]) -> Any:
        """A convolution with mirrored kernels."""
        kernels = _turn_kernels(self._kernels[:, ::-1], W, memory.working_dtype(x, W))
        axes = (Axis(n, 3, 1, 2 - axis.pad) for n, axis in zip(size, windows, strict=True))
        return self._apply(kernels, x, Windows(*axes))

    def weight_gradient(self, windows: Windows, x: np.ndarray, gy: np.ndarray) -> Any:
        dtype, size = memory.working_dtype(x, gy), self._size
        depth = self._n_values * max(x.shape[3], gy.shape[3])
        total: Any = None
        for pictures, rows, tiles in self._tiles(windows).blocks(len(x), depth):
            squares = Windows(*(Axis(n, size, size, 0) for n in tiles.size))
            outputs = _turn_tiles(self._outputs, gy[pictures, size * rows.start :], squares, dtype)
            pixels = _turn_tiles(self._pixels, x[pictures], tiles, dtype)
            product = memory.product(outputs.swapaxes(1, 2), pixels)
            total = product if total is None else np.add(total, product, out=total)
        gW = memory.product(total.reshape(len(total), -1).T, self._kernels.astype(dtype))
        return gW.reshape(*total.shape[1:], 3, 3) if np.isfinite(gW[:, 0].sum()) else None

    def _apply(self, kernels: np.ndarray, x: np.ndarray, windows: Windows) -> Any:
        tiles, size, channels = self._tiles(windows), self._size, kernels.shape[2]
        shape = len(x), tiles.rows.n, size, tiles.columns.n, size, channels
        y = memory.empty(shape, kernels.dtype)
        for pictures, rows, block in tiles.blocks(len(x), len(kernels) * max(kernels.shape[1:])):
            pixels = _turn_tiles(self._pixels, x[pictures], block, y.dtype)
            products = memory.product(pixels, kernels).reshape(len(kernels), -1)
            outputs = memory.product(self._outputs.T, products)
            if not np.isfinite(outputs[0]).all():
                return None
            outputs = outputs.reshape(size, size, -1, *block.size, channels)
            y[pictures, rows] = outputs.transpose(2, 3, 0, 4, 1, 5)
        y = y.reshape(len(x), size * tiles.rows.n, -1, channels)
        return memory.contiguous(y[:, : windows.rows.n, : windows.columns.n], y.dtype)


_SMALL = Winograd(0, 1, -1)
_LARGE = Winograd(0, 0.625, -0.625, 1.5, -1.5)  # half the rounding error of 0, 1, -1, 2, -2


def choose(windows: Windows, n_pictures: int, W_shape: tuple[int, ...]) -> Winograd | None:
    """The faster of the two methods, or None where the direct one is faster still."""
    for axis in windows:
        if (axis.kernel, axis.stride, axis.dilate) != (3, 1, 1) or axis.pad > 2:
            return None
    n_windows, channels = n_pictures * math.prod(windows.size), min(W_shape[:2])
    if n_windows < _MIN_WINDOWS or channels < _MIN_CHANNELS or min(windows.size) < 4:
        return None
    # With few tiles, most of the time goes to the kernels, and small tiles have smaller ones.
    return _SMALL if n_windows < 1.5 * channels else _LARGE


def _turn_kernels(matrix: np.ndarray, W: np.ndarray, dtype: Any) -> np.ndarray:
    """``(values, outputs, inputs)``."""
    weights = memory.contiguous(W, dtype).reshape(len(W), -1, 9)
    return memory.product(matrix, weights.swapaxes(1, 2)).swapaxes(0, 1)


def _turn_tiles(matrix: np.ndarray, x: np.ndarray, tiles: Windows, dtype: Any) -> np.ndarray:
    """``(values, tiles, C)``."""
    pixels = memory.contiguous(tiles.view(x, dtype).transpose(3, 4, 0, 1, 2, 5), dtype)
    values = memory.product(matrix, pixels.reshape(matrix.shape[1], -1))
    return values.reshape(len(matrix), -1, x.shape[3])
