"""ReLU, leaky ReLU, sums of maps, and the optimizers' rules."""

from __future__ import annotations

import copy
import types
from typing import Any

import numpy as np

from chainer_mgpu._cpu import memory

_UPDATED_AT_ONCE = 1 << 15  # a rule's temporaries then stay in the processor's cache


def relu(node: Any, x: np.ndarray) -> Any:
    if x.ndim != 4:
        return None
    node.retain_outputs((0,))
    return (x.clip(0, np.inf, out=memory.empty_like(x)),)


def relu_gradient(y: np.ndarray, gy: np.ndarray) -> Any:
    if gy.ndim != 4:
        return None
    gx = np.greater(y, 0, out=memory.empty_like(y))
    gx *= gy
    return (gx,)


def leaky_relu(node: Any, x: np.ndarray) -> Any:
    if x.ndim != 4 or not 0 <= node.slope <= 1:
        return None
    node.retain_outputs((0,))
    return _times_slopes(x, x, node.slope)


def leaky_gradient(node: Any, gy: np.ndarray) -> Any:
    if gy.ndim != 4 or not 0 <= node.slope <= 1:
        return None
    return _times_slopes(gy, node.cond, node.slope)


def _times_slopes(x: np.ndarray, signs: np.ndarray, slope: float) -> tuple[np.ndarray]:
    """``x``, times ``slope`` where ``signs`` is not positive."""
    y = np.logical_not(signs <= 0, out=memory.empty_like(signs))  # not "> 0", for NaN's sake
    y.clip(slope, 1, out=y)
    y *= x
    return (y,)


def add(a: np.ndarray, b: np.ndarray) -> Any:
    if a.ndim != 4 or (a.shape, a.dtype) != (b.shape, b.dtype):
        return None
    return (np.add(a, b, out=memory.empty_like(a)),)


def update(rule: Any, kind: Any, parameter: Any) -> bool | None:
    """Runs the formula of ``kind``, a class of rules, on a large parameter piece by piece."""
    if type(rule) is not kind or parameter.data.size <= _UPDATED_AT_ONCE:
        return None
    arrays = {"data": parameter.data, "grad": parameter.grad, **rule.state}
    if not all(a.shape == parameter.shape and a.flags.c_contiguous for a in arrays.values()):
        return None
    piece_rule = copy.copy(rule)
    for start in range(0, parameter.data.size, _UPDATED_AT_ONCE):
        pieces = {name: a.ravel()[start : start + _UPDATED_AT_ONCE] for name, a in arrays.items()}
        piece_rule._state = pieces
        kind.update_core_cpu(piece_rule, types.SimpleNamespace(dtype=parameter.dtype, **pieces))
    return True
