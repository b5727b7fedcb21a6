"""Faster code for Chainer's layers on the CPU, in NumPy and its BLAS.

``repairs/cpu.py`` has Chainer's methods call these functions first, with their own arguments. One
that returns None leaves the call to Chainer's code, as it does for every call that is in error.

Maps keep the shape ``(N, C, H, W)``. In memory their channels come last, as they do in the result
of Chainer's own convolution.
"""

from __future__ import annotations

from typing import Any

import chainer
import numpy as np

from chainer_mgpu._cpu import convolution, elementwise, normalization, pooling

__all__ = ["convolution", "dot", "elementwise", "is_float16", "normalization", "pooling", "takes"]


def takes(*arrays: Any) -> bool:
    """Whether these layers are switched on, and the arrays are NumPy's own and not empty."""
    for array in arrays:
        if type(array) is not np.ndarray or not array.size:
            return False
    return chainer.config.fast_cpu


def is_float16(array: Any) -> bool:
    return takes(array) and array.dtype == np.float16


def dot(a: Any, b: Any) -> Any:
    """``a.dot(b)``, by way of float32 if ``a`` is float16."""
    return (a.astype(np.float32) if is_float16(a) else a).dot(b)
