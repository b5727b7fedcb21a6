"""ReLU, leaky ReLU, sums of maps, and Adam's update."""

from __future__ import annotations

from typing import Any

import numpy as np

from chainer_mgpu._cpu import memory

_UPDATED_AT_ONCE = 1 << 15  # values; a piece then stays in the processor's cache


def relu(node: Any, x: np.ndarray) -> Any:
    if x.ndim != 4:
        return None
    node.retain_outputs((0,))
    return (x.clip(0, np.inf, out=memory.empty_like(x)),)


def relu_gradient(y: np.ndarray, gy: np.ndarray) -> Any:
    return (np.multiply(gy, y > 0, out=memory.empty_like(y)),) if gy.ndim == 4 else None


def leaky_relu(node: Any, x: np.ndarray, signs: np.ndarray) -> Any:
    """``x``, times the slope where ``signs`` is not positive. That is its gradient too."""
    if x.ndim != 4 or not 0 <= node.slope <= 1:
        return None
    node.retain_outputs((0,))
    y = np.logical_not(signs <= 0, out=memory.empty_like(signs))  # not "> 0", for NaN's sake
    y.clip(node.slope, 1, out=y)
    y *= x
    return (y,)


def add(a: np.ndarray, b: np.ndarray) -> Any:
    if a.ndim != 4 or (a.shape, a.dtype) != (b.shape, b.dtype):
        return None
    return (np.add(a, b, out=memory.empty_like(a)),)


def adam(rule: Any, weights: np.ndarray, gradient: np.ndarray) -> bool | None:
    """The operations of Chainer's rule in their order, but in place and piece by piece."""
    settings, arrays = rule.hyperparam, (weights, gradient, rule.state["m"], rule.state["v"])
    if weights.size < _UPDATED_AT_ONCE or settings.amsgrad or settings.adabound:
        return None
    if not all(a.flags.c_contiguous and a.dtype == np.float32 for a in arrays):
        return None
    kept = 1 - settings.eta * settings.weight_decay_rate
    factors = 1 - settings.beta1, 1 - settings.beta2, settings.eps, rule.alpha_t, settings.eta, kept
    if not all(map(np.isscalar, factors)):
        return None
    rate1, rate2, eps, alpha, eta, kept = map(float, factors)
    scratch = np.empty(_UPDATED_AT_ONCE, np.float32)
    for start in range(0, weights.size, _UPDATED_AT_ONCE):
        w, g, m, v = (array.ravel()[start : start + _UPDATED_AT_ONCE] for array in arrays)
        t = scratch[: len(w)]
        m += np.multiply(np.subtract(g, m, out=t), rate1, out=t)
        v += np.multiply(np.subtract(np.square(g, out=t), v, out=t), rate2, out=t)
        np.divide(alpha, np.add(np.sqrt(v, out=t), eps, out=t), out=t)
        t *= m
        t *= eta
        w *= kept
        w -= t
    return True
