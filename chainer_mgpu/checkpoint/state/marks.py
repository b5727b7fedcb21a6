"""A short text that changes whenever a value does. It is far quicker than freezing the value."""

from __future__ import annotations

import mmap
import pickle
import types
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from chainer_mgpu.checkpoint.state.serializers import ARRAYS
from chainer_mgpu.checkpoint.storage.values import NotPlain, digest, freeze, to_host

_NUMBERS = (*ARRAYS, np.generic)
_MOST_BYTES_COPIED = 1 << 12  # for a small array, a copy is quicker than a view


def mark_plain(value: Any) -> tuple[str, int]:
    """The mark of plain data, and about how many bytes it has. Raises ``NotPlain``."""
    return _Marker(None).mark(value)


def mark_object(value: Any, is_left_out: Callable[[Any], bool]) -> str:
    """The mark of all that a pickle would hold, or none for what holds a file, lock or thread."""
    try:
        return _Marker(is_left_out).mark(value)[0]
    except Exception:  # whatever the object's own pickling raises
        return ""


class _Marker(pickle.Pickler):
    """Pickles into a checksum. Nothing reads the pickle, so a text can stand for any object."""

    def __init__(self, is_left_out: Callable[[Any], bool] | None) -> None:
        super().__init__(self, protocol=5)
        self._is_left_out = is_left_out
        self._checksum = self._size = 0

    def mark(self, value: Any) -> tuple[str, int]:
        self.dump(value)
        self.clear_memo()
        return f"{self._checksum:08x}", self._size

    def write(self, data: Any) -> None:
        self._checksum = zlib.crc32(data, self._checksum)
        self._size += memoryview(data).nbytes

    def reducer_override(self, value: Any) -> Any:
        if value is str:
            return NotImplemented
        if isinstance(value, _NUMBERS) and not value.dtype.hasobject:
            if value.nbytes <= _MOST_BYTES_COPIED:
                self.write(to_host(value, copy=False).tobytes())
            elif not isinstance(value.base, np.memmap | mmap.mmap):  # a file keeps its own content
                self.write(np.ascontiguousarray(to_host(value, copy=False)).reshape(-1).view("u1"))
            return str, (value.dtype.kind, *value.shape)
        try:
            return str, (digest(freeze(value, copy=False)),)
        except NotPlain:
            if self._is_left_out is None:
                raise
        if isinstance(value, type | types.FunctionType) or self._is_left_out(value):
            return str, ()
        return NotImplemented
