"""Pooling and unpooling of 2-D maps. Results keep the memory order of their input."""

from __future__ import annotations

from typing import Any

import chainer
import numpy as np
from chainer.utils.conv import get_conv_outsize

from chainer_mgpu._cpu import memory
from chainer_mgpu._cpu.memory import to_nhwc
from chainer_mgpu._cpu.windows import Axis, Windows


def max_pool(node: Any, x: np.ndarray) -> Any:
    if node.ndim != 2:
        return None
    windows = _windows(x.shape[2:], node.ksize, node.stride, node.pad, node.cover_all)
    if not windows.are_valid:
        return None
    maps = memory.cast(x, memory.working_dtype(x))
    y = _reduce(np.maximum, -np.inf, maps, windows)
    if node.return_indices or chainer.config.enable_backprop:
        if not y.min() > -np.inf:  # NaN equals no pixel, and the padding is -inf too
            return None
        node.indexes = _first_places(maps, y, windows)
        if node.return_indices:
            node.indexes = node.indexes.astype(np.intp, order="C")
    node._in_shape, node._in_dtype = x.shape, x.dtype
    return (memory.cast(y, x.dtype),)


def max_pool_gradient(node: Any, gy: np.ndarray) -> Any:
    """Adds each value at an offset in memory: that of its window's corner, plus that of its tap."""
    pool = node.func
    if pool.ndim != 2:
        return None
    places, (height, width) = pool.indexes, pool._in_shape[2:]
    rows, columns = _windows((height, width), pool.ksize, pool.stride, pool.pad, pool.cover_all)
    size = max(rows.span, rows.pad + height), max(columns.span, columns.pad + width)
    padded = memory.empty_like(places, memory.working_dtype(gy), size)
    padded.fill(0)
    _, channel, row, column = (stride // padded.itemsize for stride in padded.strides)
    taps = np.add.outer(np.arange(rows.kernel) * row, np.arange(columns.kernel) * column).ravel()
    corners = np.empty_like(places[0], np.intp)
    c, i, j = np.ix_(*map(range, corners.shape))
    np.add(c * channel, i * rows.stride * row + j * columns.stride * column, out=corners)
    order = (1, 2, 0) if memory.has_channels_last(places) else (0, 1, 2)
    gradients = memory.cast(gy, padded.dtype, like=places)
    for gx, values, chosen in zip(padded, gradients, places, strict=True):
        targets = taps.take(chosen.transpose(order))
        targets += corners.transpose(order)
        np.add.at(gx.ravel("K"), targets.ravel(), values.transpose(order).ravel())
    gx = padded[:, :, rows.pad :, columns.pad :][:, :, :height, :width]
    return (memory.cast(gx, gy.dtype),)


def average_pool(node: Any, x: np.ndarray) -> Any:
    node._in_shape, node._in_dtype = x.shape, x.dtype
    return _add_up(node, x, False, node.kh * node.kw)


def average_gradient(node: Any, gy: np.ndarray) -> Any:
    return _hand_out(node, gy, node._in_shape[2:], node.kh * node.kw)


def unpool(node: Any, x: np.ndarray) -> Any:
    return _hand_out(node, x, (node.outh, node.outw), 1) if _is_plain(node) else None


def unpool_gradient(node: Any, gy: np.ndarray) -> Any:
    return _add_up(node, gy, node.cover_all, 1) if _is_plain(node) else None


def _is_plain(node: Any) -> bool:
    """With padding or an oblong kernel, Chainer's unpooling has rules of its own."""
    return node.ph == node.pw == 0 and node.kh == node.kw


def _windows(size: Any, kernel: Any, stride: Any, pad: Any, cover_all: bool) -> Windows:
    axes = zip(size, kernel, stride, pad, strict=True)
    return Windows(*(Axis(get_conv_outsize(n, *axis, cover_all), *axis) for n, *axis in axes))


def _reduce(function: np.ufunc, start: float, x: np.ndarray, windows: Windows) -> np.ndarray:
    """Over each window, one axis after the other."""
    for number, axis in enumerate(windows, start=2):
        y = memory.empty_like(x, size=(windows.rows.n, axis.n if number == 3 else x.shape[3]))
        y.fill(start)
        for _, outputs, pixels in axis.taps(x.shape[number]):
            part = y.swapaxes(0, number)[outputs]
            function(part, x.swapaxes(0, number)[pixels], out=part)
        x = y
    return x


def _first_places(x: np.ndarray, y: np.ndarray, windows: Windows) -> np.ndarray:
    """Where in its window each value of ``y`` first stands, counted row by row."""
    last = windows.rows.kernel * windows.columns.kernel - 1
    from_end = memory.empty_like(y, np.min_scalar_type(last))
    from_end.fill(0)
    for pictures, rows, block in windows.blocks(len(x), x.shape[1] * (last + 1)):
        maps, maxima, places = x[pictures], y[pictures, :, rows], from_end[pictures, :, rows]
        for (i, j), outputs, pixels in block.taps(x.shape[2:]):
            is_maximum = (maps[(..., *pixels)] == maxima[(..., *outputs)]).view(np.uint8)
            best, place = places[(..., *outputs)], i * windows.columns.kernel + j
            np.maximum(best, is_maximum * best.dtype.type(last - place), out=best)
    return np.subtract(last, from_end, out=from_end)


def _add_up(node: Any, x: np.ndarray, cover_all: bool, divisor: int) -> Any:
    kernel, stride, pad = (node.kh, node.kw), (node.sy, node.sx), (node.ph, node.pw)
    windows = _windows(x.shape[2:], kernel, stride, pad, cover_all)
    if not windows.are_valid:
        return None
    y = _reduce(np.add, 0, memory.cast(x, memory.working_dtype(x)), windows)
    y /= divisor
    return (memory.cast(y, x.dtype),)


def _hand_out(node: Any, x: np.ndarray, size: tuple[int, int], divisor: int) -> Any:
    """Adds each value to every pixel of its window."""
    rows = Axis(x.shape[2], node.kh, node.sy, node.ph)
    windows = Windows(rows, Axis(x.shape[3], node.kw, node.sx, node.pw))
    if not windows.are_valid or min(size) < 1:
        return None
    shares = to_nhwc(np.divide(x, divisor, dtype=memory.working_dtype(x)))
    y = memory.empty_like(x, shares.dtype, size)
    y.fill(0)
    shape = *shares.shape[:3], node.kh, node.kw, x.shape[1]
    windows.add_to(to_nhwc(y), np.broadcast_to(shares[:, :, :, None, None], shape))
    return (memory.cast(y, x.dtype),)
