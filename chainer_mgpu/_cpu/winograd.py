"""3x3 convolution in a quarter of the multiplications: Winograd's F(4x4, 3x3).

See Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2015. Tiles of 6x6 pixels
and the kernels are each turned into 36 values, whose products give 4x4 outputs. Every step is a
matrix product. Maps here are ``(N, H, W, C)``.

A value that is not finite would spread over its whole tile, so the functions then return None.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from chainer_mgpu._cpu import memory
from chainer_mgpu._cpu.windows import Axis, Windows

_POINTS = (0, 0.625, -0.625, 1.5, -1.5)  # they have half the rounding error of 0, 1, -1, 2, -2
_MIN_CHANNELS = 32  # with fewer, turning the tiles costs more than it saves
_MIN_WINDOWS = 256  # the same goes for turning the kernels


def _evaluation(n_coefficients: int) -> np.ndarray:
    """Takes a polynomial to its values at the points and at infinity."""
    return np.vstack([np.vander(_POINTS, n_coefficients, True), np.eye(n_coefficients)[-1]])


_ALONG_ONE_AXIS = np.linalg.inv(_evaluation(6)).T, _evaluation(3), _evaluation(4)
_PIXELS, _KERNELS, _OUTPUTS = (np.kron(matrix, matrix) for matrix in _ALONG_ONE_AXIS)


def pays(windows: Windows, n_pictures: int, W_shape: tuple[int, ...]) -> bool:
    for axis in windows:
        if (axis.kernel, axis.stride, axis.dilate) != (3, 1, 1) or axis.pad > 2:
            return False
    n_windows = math.prod(windows.size)
    if n_pictures * n_windows < _MIN_WINDOWS or min(W_shape[:2]) < _MIN_CHANNELS:
        return False
    return n_windows >= 8 * math.prod(_tiles(windows).size)  # the tiles are at least half full


def convolve(windows: Windows, x: np.ndarray, W: np.ndarray) -> np.ndarray | None:
    kernels = _kernels(_KERNELS, W, memory.working_dtype(x, W))
    return _apply(kernels.swapaxes(1, 2), x, windows)


def deconvolve(windows: Windows, x: Any, W: Any, size: tuple[int, int]) -> np.ndarray | None:
    """A convolution with the kernels turned round."""
    kernels = _kernels(_KERNELS[:, ::-1], W, memory.working_dtype(x, W))
    axes = (Axis(n, 3, 1, 2 - axis.pad) for n, axis in zip(size, windows, strict=True))
    return _apply(kernels, x, Windows(*axes))


def weight_gradient(windows: Windows, x: np.ndarray, gy: np.ndarray) -> np.ndarray | None:
    dtype = memory.working_dtype(x, gy)
    total: Any = None
    for pictures, rows, tiles in _tiles(windows).blocks(len(x), 36 * max(x.shape[3], gy.shape[3])):
        squares = Windows(*(Axis(n, 4, 4, 0) for n in tiles.size))
        outputs = _transform(_OUTPUTS, gy[pictures, 4 * rows.start :], squares, dtype)
        pixels = _transform(_PIXELS, x[pictures], tiles, dtype)
        product = memory.product(outputs.swapaxes(1, 2), pixels)
        total = product if total is None else np.add(total, product, out=total)
    gW = memory.product(total.reshape(36, -1).T, _KERNELS.astype(dtype))
    return gW.reshape(*total.shape[1:], 3, 3) if np.isfinite(gW[:, 0].sum()) else None


def _apply(kernels: np.ndarray, x: np.ndarray, windows: Windows) -> np.ndarray | None:
    tiles, channels = _tiles(windows), kernels.shape[2]
    y = memory.empty((len(x), tiles.rows.n, 4, tiles.columns.n, 4, channels), kernels.dtype)
    for pictures, rows, block in tiles.blocks(len(x), 36 * max(kernels.shape[1:])):
        products = memory.product(_transform(_PIXELS, x[pictures], block, y.dtype), kernels)
        outputs = memory.product(_OUTPUTS.T, products.reshape(36, -1))
        if not np.isfinite(outputs[0]).all():
            return None
        outputs = outputs.reshape(4, 4, -1, *block.size, channels)
        y[pictures, rows] = outputs.transpose(2, 3, 0, 4, 1, 5)
    y = y.reshape(len(x), 4 * tiles.rows.n, -1, channels)
    return memory.contiguous(y[:, : windows.rows.n, : windows.columns.n], y.dtype)


def _kernels(matrix: np.ndarray, W: np.ndarray, dtype: Any) -> np.ndarray:
    """``(36, outputs, inputs)``."""
    weights = memory.contiguous(W, dtype).reshape(len(W), -1, 9)
    return memory.product(matrix, weights.swapaxes(1, 2)).swapaxes(0, 1)


def _tiles(windows: Windows) -> Windows:
    return Windows(*(Axis(-(-axis.n // 4), 6, 4, axis.pad) for axis in windows))


def _transform(matrix: np.ndarray, x: np.ndarray, tiles: Windows, dtype: Any) -> np.ndarray:
    """``(36, tiles, C)``."""
    pixels = memory.contiguous(tiles.view(x, dtype).transpose(3, 4, 0, 1, 2, 5), dtype)
    return memory.product(matrix, pixels.reshape(matrix.shape[1], -1)).reshape(36, -1, x.shape[3])
