"""BatchNorm and GroupNorm, for maps with their channels last. Chainer's code suits the others.

Statistics are ``(N, C)`` arrays, or ``(1, C)`` for BatchNorm, where ``groups`` is None.
"""

from __future__ import annotations

from typing import Any

import chainer
import numpy as np
from chainer.function_node import FunctionNode

from chainer_mgpu._cpu import memory
from chainer_mgpu._cpu.memory import spread

_BATCH_AXES = (0, 2, 3)


class _BatchNorm:
    """Stands in for Chainer's ``GeneralBatchNormalizationImpl``."""

    def forward(
        self, x: Any, gamma: Any, beta: Any, eps: float, decay: float, **given: Any
    ) -> tuple[Any, ...]:
        y, mean, var, inv_std = _normalize(x, gamma, beta, eps, None)
        running_mean, running_var = given["running_mean"], given["running_var"]
        if running_mean is not None:
            n = x.size // gamma.size
            for running, value in (running_mean, mean), (running_var, var * n / max(n - 1, 1)):
                running *= decay
                running += (1 - decay) * value[0]
        dtype = np.promote_types(x.dtype, gamma.dtype)
        statistics = [values[0].astype(dtype) for values in (mean, var, inv_std)]
        return y, None, running_mean, running_var, *statistics, (mean, inv_std)

    def backward(self, axis: Any, gamma: Any, gy: Any, x: Any, *others: Any) -> tuple[Any, ...]:
        mean, inv_std = others[-1]  # what forward returned last
        gx, ggamma, gbeta = _gradients(x, gamma, gy, mean, inv_std, None)
        return gx, None, ggamma, gbeta


class _GroupNormGradient(FunctionNode):
    def __init__(self, statistics: tuple[Any, Any, int]) -> None:
        self._statistics = statistics

    def forward(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        x, gamma, gy = inputs
        return _gradients(x, gamma, gy, *self._statistics)


def batch_norm(node: Any, x: np.ndarray) -> Any:
    return _BatchNorm() if _is_by_channel(node, x) else None


def fixed_batch_norm(node: Any, x: Any, gamma: Any, beta: Any, mean: Any, var: Any) -> Any:
    if not _is_by_channel(node, x):
        return None
    y = memory.empty_like(x, memory.working_dtype(x, gamma))
    scale = gamma / np.sqrt(var.astype(y.dtype) + node.eps)
    np.multiply(x, spread(scale, y), out=y)
    y += spread(beta - mean * scale, y)
    return (memory.cast(y, x.dtype),)


def fixed_batch_norm_gradients(node: Any, indexes: Any, gamma: Any, var: Any, gy: Any) -> Any:
    """Chainer computes all five gradients, even where only that of ``x`` is wanted."""
    if indexes != (0,) or chainer.config.enable_backprop:
        return None
    zeros = np.zeros_like(gamma.array)
    scale = chainer.functions.fixed_batch_normalization
    return (scale(gy, gamma, zeros, zeros, var, node.eps, node.axis),)


def group_norm(node: Any, x: np.ndarray, gamma: np.ndarray, beta: np.ndarray) -> Any:
    if not memory.has_channels_last(x):
        return None
    y, mean, _, inv_std = _normalize(x, gamma, beta, node.eps, node.groups)
    node.cpu_statistics = mean, inv_std, node.groups
    # Chainer's backward pass, which second derivatives take, wants one value for each group.
    dtype, width = np.promote_types(x.dtype, gamma.dtype), len(gamma) // node.groups
    node.mean, node.inv_std = (values.ravel()[::width].astype(dtype) for values in (mean, inv_std))
    return (y,)


def group_norm_gradients(node: Any, x: Any, gamma: Any, gy: Any) -> Any:
    if chainer.config.enable_backprop or not hasattr(node, "cpu_statistics"):
        return None
    return _GroupNormGradient(node.cpu_statistics).apply((x, gamma, gy))


def channel_sums(x: np.ndarray, axis: Any, keepdims: bool) -> Any:
    """``F.sum`` over the pixels. With channels last, NumPy would add them one by one."""
    if not memory.has_channels_last(x) or axis not in (_BATCH_AXES, (2, 3)):
        return None
    sums = _sums(memory.cast(x, memory.working_dtype(x)))
    return (sums[..., None, None].sum(axis, keepdims=keepdims).astype(x.dtype),)


def sum_to(x: np.ndarray, shape: tuple[int, ...]) -> Any:
    """The gradient of values that were broadcast over the pixels."""
    axis = tuple(i for i, n in enumerate((1,) * (x.ndim - len(shape)) + tuple(shape)) if n == 1)
    sums = channel_sums(x, axis, True)
    return sums and (sums[0].reshape(shape),)


def _is_by_channel(node: Any, x: np.ndarray) -> bool:
    is_plain = tuple(node.axis) == _BATCH_AXES and not any(node.input_layouts)
    return is_plain and memory.has_channels_last(x)


def _normalize(x: Any, gamma: Any, beta: Any, eps: float, groups: int | None) -> tuple[Any, ...]:
    maps = memory.cast(x, memory.working_dtype(x, gamma))
    mean = _average(_sums(maps), x, groups)
    y = np.subtract(maps, spread(mean, maps), out=memory.empty_like(maps))
    var = _average(_sums(y, y), x, groups)
    inv_std = 1 / np.sqrt(var + eps)
    y *= spread(gamma * inv_std, y)
    y += spread(beta, y)
    return memory.cast(y, x.dtype), mean, var, inv_std


def _gradients(
    x: Any, gamma: Any, gy: Any, mean: Any, inv_std: Any, groups: int | None
) -> tuple[np.ndarray, ...]:
    gy = memory.cast(gy, memory.working_dtype(x, gamma), like=x)
    centred = np.subtract(x, spread(mean, gy), out=memory.empty_like(gy))
    gbeta, ggamma = _sums(gy), _sums(gy, centred) * inv_std
    centred *= spread(_average(gamma * ggamma, x, groups) * inv_std**2, gy)
    centred += spread(_average(gamma * gbeta, x, groups) * inv_std, gy)
    gx = np.multiply(gy, spread(gamma * inv_std, gy), out=memory.empty_like(gy))
    gx -= centred
    totals = (sums.sum(axis=0).astype(gamma.dtype) for sums in (ggamma, gbeta))
    return memory.cast(gx, x.dtype), *totals


def _sums(*factors: np.ndarray) -> np.ndarray:
    """The sum of the maps, or of their product, for each picture and channel, in float64."""
    n, channels, height, _ = factors[0].shape
    rows = [memory.to_nhwc(maps).reshape(n, height, -1) for maps in factors]
    columns = np.einsum(",".join(["nhk"] * len(rows)) + "->nk", *rows)
    return columns.reshape(n, -1, channels).sum(axis=1, dtype=np.float64)


def _average(sums: np.ndarray, x: np.ndarray, groups: int | None) -> np.ndarray:
    means = sums / x[0, 0].size
    if groups is None:
        return means.mean(axis=0, keepdims=True)
    return means.reshape(len(x), groups, -1).mean(axis=2).repeat(x.shape[1] // groups, axis=1)
