"""Convolution, its weights' gradient, and deconvolution, which is its input's gradient.

A block of windows at a time is copied into a matrix, so the copy stays in the processor's cache,
and its size does not grow with the batch or the pictures. Maps here are ``(N, H, W, C)``.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from chainer.utils.conv import get_conv_outsize

from chainer_mgpu._cpu import memory, winograd
from chainer_mgpu._cpu.memory import to_nchw, to_nhwc
from chainer_mgpu._cpu.windows import Axis, Windows
from chainer_mgpu._cpu.winograd import Winograd

_FEW_CHANNELS = 16  # NumPy's loops are slow over so few values


def convolve(node: Any, x: np.ndarray, W: np.ndarray, b: np.ndarray | None) -> Any:
    rows = get_conv_outsize(x.shape[2], W.shape[2], node.sy, node.ph, node.cover_all, node.dy)
    columns = get_conv_outsize(x.shape[3], W.shape[3], node.sx, node.pw, node.cover_all, node.dx)
    windows = _windows(node, (rows, columns), W.shape)
    if not windows.are_valid:
        return None
    y = _best(Winograd.convolve, _convolve, node, W.shape, windows, to_nhwc(x), W)
    return _finish(y, b, x.dtype)


def deconvolve(node: Any, x: np.ndarray, W: np.ndarray, b: np.ndarray | None) -> Any:
    windows, size = _windows(node, x.shape[2:], W.shape), (node.outh, node.outw)
    if not windows.are_valid or (b is not None and b.size != W.shape[1] * node.groups):
        return None
    y = _best(Winograd.deconvolve, _deconvolve, node, W.shape, windows, to_nhwc(x), W, size)
    return _finish(y, b, x.dtype)


def weight_gradient(node: Any, x: np.ndarray, gy: np.ndarray) -> Any:
    windows, maps = _windows(node, gy.shape[2:], node.W_shape), (to_nhwc(x), to_nhwc(gy))
    gW = _best(Winograd.weight_gradient, _weight_gradient, node, node.W_shape, windows, *maps)
    return (memory.contiguous(gW, node.W_dtype),)


def _best(tiled: Any, direct: Any, node: Any, W_shape: Any, windows: Windows, *inputs: Any) -> Any:
    """The result of Winograd's method where that pays and succeeds, and else of the direct one."""
    if node.groups == 1 and (method := winograd.choose(windows, len(inputs[0]), W_shape)):
        with np.errstate(all="ignore"):
            result = tiled(method, windows, *inputs)
        if result is not None:
            return result
    return direct(windows, node.groups, *inputs)


def _convolve(windows: Windows, groups: int, x: np.ndarray, W: np.ndarray) -> np.ndarray:
    y = memory.empty((len(x), *windows.size, len(W)), memory.working_dtype(x, W))
    weights = _arrange(W, groups, y.dtype)
    for pictures, rows, block in windows.blocks(len(x), groups * W[0].size):
        values, part = block.view(x[pictures], y.dtype), y[pictures, rows]
        if _is_depthwise(groups, x.shape[3], len(W)):
            np.einsum("nhwijc,ijc->nhwc", values, weights, out=part)
        else:
            np.matmul(_unfold(values, groups), weights.swapaxes(1, 2), out=_by_group(part, groups))
    return y


def _deconvolve(windows: Windows, groups: int, x: Any, W: Any, size: tuple[int, int]) -> np.ndarray:
    dtype, channels, kernel = memory.working_dtype(x, W), W.shape[1] * groups, W.shape[2:]
    is_depthwise = _is_depthwise(groups, channels, len(W))
    is_planar = not is_depthwise and (groups > 1 or channels < _FEW_CHANNELS)
    if is_planar:  # with its channels first, so that the additions run along rows
        y = to_nhwc(memory.empty((len(x), channels, *size), dtype))
        weights = memory.contiguous(W, dtype).reshape(groups, len(W) // groups, -1)
    else:
        y = memory.empty((len(x), *size, channels), dtype)
        weights = _arrange(W, groups, dtype)
    y.fill(0)
    for pictures, rows, block in windows.blocks(len(x), channels * math.prod(kernel)):
        part = memory.contiguous(x[pictures, rows], dtype)
        if is_planar:
            values = memory.product(weights.swapaxes(1, 2), _by_group(part, groups).swapaxes(1, 2))
            values = values.reshape(channels, *kernel, *part.shape[:3]).transpose(3, 4, 5, 1, 2, 0)
        elif is_depthwise:
            values = np.moveaxis(memory.empty((*kernel, *part.shape), dtype), (0, 1), (3, 4))
            np.einsum("nhwc,ijc->nhwijc", part, weights, out=values)
        else:
            values = memory.product(_by_group(part, 1), weights)
            values = values.reshape(*part.shape[:3], *kernel, channels)
        block.add_to(y[pictures], values)
    return y


def _weight_gradient(windows: Windows, groups: int, x: np.ndarray, gy: np.ndarray) -> np.ndarray:
    dtype = memory.working_dtype(x, gy)
    kernel = windows.rows.kernel, windows.columns.kernel
    total: Any = None
    for pictures, rows, block in windows.blocks(len(x), kernel[0] * kernel[1] * x.shape[3]):
        values = block.view(x[pictures], dtype)
        part = memory.contiguous(gy[pictures, rows], dtype)
        if _is_depthwise(groups, x.shape[3], gy.shape[3]):
            product = np.einsum("nhwijc,nhwc->ijc", values, part).transpose(2, 0, 1)
        else:
            outputs = _by_group(part, groups).swapaxes(1, 2)
            product = memory.product(outputs, _unfold(values, groups))
        total = product if total is None else np.add(total, product, out=total)
    return to_nchw(total.reshape(gy.shape[3], *kernel, -1))


def _windows(node: Any, size: tuple[int, ...], W_shape: tuple[int, ...]) -> Windows:
    return Windows(
        Axis(size[0], W_shape[2], node.sy, node.ph, node.dy),
        Axis(size[1], W_shape[3], node.sx, node.pw, node.dx),
    )


def _is_depthwise(groups: int, n_in: int, n_out: int) -> bool:
    return groups == n_in == n_out and groups >= _FEW_CHANNELS


def _arrange(W: np.ndarray, groups: int, dtype: Any) -> np.ndarray:
    """``(groups, outputs, kh * kw * inputs)``, or ``(kh, kw, C)`` if they are depthwise."""
    if _is_depthwise(groups, W.shape[1] * groups, len(W)):
        return memory.contiguous(W[:, 0].transpose(1, 2, 0), dtype)
    return memory.contiguous(to_nhwc(W), dtype).reshape(groups, len(W) // groups, -1)


def _by_group(maps: np.ndarray, groups: int) -> np.ndarray:
    """``(groups, pixels, channels)``, as a view of contiguous maps."""
    return maps.reshape(-1, groups, maps.shape[3] // groups).swapaxes(0, 1)


def _unfold(values: np.ndarray, groups: int) -> np.ndarray:
    """``(groups, windows, kh * kw * inputs)``, from a view of the windows."""
    dtype, n_windows = values.dtype, values[..., 0, 0, 0].size
    if values[0, 0, 0, 0].flags.c_contiguous and groups == 1:
        values = values.reshape(*values.shape[:4], 1, -1)
    # The values that lie side by side are copied as one item, which spares NumPy an inner loop.
    run = np.dtype((np.void, values.shape[5] // groups * dtype.itemsize))
    runs = np.moveaxis(values.view(run), 5, 3)
    matrix = memory.contiguous(runs, runs.dtype).reshape(-1).view(dtype)
    return matrix.reshape(n_windows, groups, -1).swapaxes(0, 1)


def _finish(y: np.ndarray, b: np.ndarray | None, dtype: Any) -> tuple[np.ndarray]:
    y = to_nchw(y)
    if b is not None:
        y += memory.spread(b, y)
    return (memory.cast(y, dtype),)
