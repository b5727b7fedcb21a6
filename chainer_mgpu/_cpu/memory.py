"""Large arrays whose memory is used again, and the order of their axes in it.

The system takes large blocks back when they are freed, Windows always and Linux mostly. The page
faults of a new block then cost several times as much as a pass over it.
"""

from __future__ import annotations

import math
import weakref
from typing import Any

import numpy as np

_MIN_BYTES = 1 << 18
_SPARE_BYTES = 1 << 28  # kept beyond the most that was in use at once, as sizes vary
_MAX_IDLE_BYTES = 1 << 31

# By id, oldest first. There is no lock, since the garbage collector may release a block at any
# point: a block belongs to the thread that pops it.
_idle: dict[int, np.ndarray] = {}


def empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """``np.empty``. Its memory serves again once the array and all of its views are gone."""
    n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    if not _MIN_BYTES <= n_bytes <= _MAX_IDLE_BYTES // 4:
        return np.empty(shape, dtype)
    block = _take(n_bytes)
    # Through a memoryview, so that views refer to this array and not to the block.
    array = np.frombuffer(block.data[:n_bytes], dtype)
    weakref.finalize(array, _release, block).atexit = False
    return array.reshape(shape)


def _take(n_bytes: int) -> np.ndarray:
    for key, block in reversed(_idle.copy().items()):  # the latest may still be in the cache
        if n_bytes <= len(block) <= n_bytes * 5 // 4 and _idle.pop(key, None) is not None:
            return block
    _drop_oldest(min(n_bytes, _idle_bytes() - _SPARE_BYTES))
    return np.empty(n_bytes, np.uint8)


def _release(block: np.ndarray) -> None:
    _idle[id(block)] = block
    _drop_oldest(_idle_bytes() - _MAX_IDLE_BYTES)


def _idle_bytes() -> int:
    return sum(map(len, _idle.copy().values()))


def _drop_oldest(n_bytes: int) -> None:
    for key in _idle.copy():
        if n_bytes <= 0:
            break
        n_bytes -= len(_idle.pop(key, b""))


def to_nhwc(maps: np.ndarray) -> np.ndarray:
    return maps.transpose(0, 2, 3, 1)


def to_nchw(maps: np.ndarray) -> np.ndarray:
    return maps.transpose(0, 3, 1, 2)


def has_channels_last(x: np.ndarray) -> bool:
    return x.ndim == 4 and x.shape[1] > 1 and x.strides[1] == x.itemsize


def empty_like(x: np.ndarray, dtype: Any = None, size: tuple[int, ...] = ()) -> np.ndarray:
    """Maps in the memory order of ``x``, with its dtype and ``(H, W)`` unless those are given."""
    n, channels = x.shape[:2]
    if has_channels_last(x):
        return to_nchw(empty((n, *(size or x.shape[2:]), channels), dtype or x.dtype))
    return empty((n, channels, *(size or x.shape[2:])), dtype or x.dtype)


def contiguous(x: np.ndarray, dtype: Any) -> np.ndarray:
    """``np.ascontiguousarray``."""
    if x.flags.c_contiguous and x.dtype == dtype:
        return x
    copy = empty(x.shape, dtype)
    copy[...] = x
    return copy


def cast(maps: np.ndarray, dtype: Any, like: np.ndarray | None = None) -> np.ndarray:
    """``maps`` in that dtype, and in the memory order of ``like``. It copies only if it must."""
    like = maps if like is None else like
    if has_channels_last(like):
        return to_nchw(contiguous(to_nhwc(maps), dtype))
    return contiguous(maps, dtype)


def spread(values: np.ndarray, maps: np.ndarray) -> np.ndarray:
    """``(C,)`` or ``(N, C)`` values, shaped so that NumPy's inner loop over ``maps`` is long."""
    values = values.reshape(-1, 1, 1, maps.shape[1]).astype(maps.dtype, copy=False)
    return to_nchw(values.repeat(maps.shape[3], axis=2) if has_channels_last(maps) else values)


def product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """``a @ b``, in the dtype of ``b``, which has all the leading axes."""
    out = empty((*b.shape[:-2], a.shape[-2], b.shape[-1]), b.dtype)
    return np.matmul(a.astype(b.dtype, copy=False), b, out=out)


def working_dtype(*arrays: np.ndarray) -> np.dtype:
    """At least float32: NumPy has neither vector code nor a BLAS for float16."""
    return np.result_type(np.float32, *(array.dtype for array in arrays))
