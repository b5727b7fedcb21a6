"""Sums for each channel, such as a bias's gradient, in a form that fills a card."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

_LONG_SUM = 1 << 15  # values; a shorter one takes less time than a second launch


def sum_over(
    x: Any, axis: tuple[int, ...] | None, dtype: Any = None, keepdims: bool = False
) -> Any:
    """``x.sum(...)``. The repaired Chainer's ``F.sum`` and ``F.sum_to`` come here.

    CuPy gives each result one block of threads, so the 64 sums of a layer's channels leave most of
    a card idle. Summing the last axes first gives a block to each channel of each example.
    """
    if isinstance(x, np.ndarray) or axis is None or x.size < _LONG_SUM or x.dtype.kind != "f":
        return x.sum(axis, dtype, keepdims=keepdims)
    axes = sorted(each % x.ndim for each in axis)
    kept = [each for each in range(x.ndim) if each not in axes]
    last = tuple(each for each in axes if kept and each > kept[-1])
    n_results = math.prod(x.shape[each] for each in kept)
    if len(last) in (0, len(axes)) or x.size // n_results < _LONG_SUM:
        return x.sum(axis, dtype, keepdims=keepdims)
    dtype = dtype or x.dtype
    parts = x.sum(last, np.promote_types(dtype, np.float32), keepdims=True)
    return parts.sum(axis, keepdims=keepdims).astype(dtype, copy=False)
