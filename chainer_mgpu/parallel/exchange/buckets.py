"""Where each array of a model lies in flat buckets, and the host memory that holds them."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import mmap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from chainer.backend import Device
from chainer.backends import cuda

from chainer_mgpu._cuda.devices import describe, is_gpu
from chainer_mgpu._runtime import messages
from chainer_mgpu._runtime.shared_memory import SharedBlock
from chainer_mgpu.parallel.model.members import Spec

BUCKET_BYTES = 16 << 20  # each bucket costs the host a few calls and messages
_ONE_BUCKET_BYTES = 5 << 20  # a smaller model gains nothing from a pipeline
_FIRST_BUCKET_BYTES = 512 << 10
_ALIGNMENT = 256
_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device


@dataclass(frozen=True)
class Bucket:
    """Arrays of one dtype, end to end. ``indices`` number them in some list of arrays."""

    indices: tuple[int, ...]
    shapes: tuple[tuple[int, ...], ...]
    dtype: np.dtype

    @functools.cached_property
    def offsets(self) -> list[int]:
        return list(itertools.accumulate(map(math.prod, self.shapes), initial=0))

    @functools.cached_property
    def offset_array(self) -> np.ndarray:
        return np.array(self.offsets, np.int64)

    @functools.cached_property
    def largest(self) -> int:
        """The number of elements in the largest array."""
        return max(map(math.prod, self.shapes))

    @property
    def size(self) -> int:
        return self.offsets[-1]

    @property
    def sum_dtype(self) -> np.dtype:
        return np.promote_types(self.dtype, np.float32)

    def pick(self, arrays: Sequence[Any]) -> list[Any]:
        return [arrays[i] for i in self.indices]

    def views(self, flat: Any) -> list[Any]:
        views = []
        for (start, end), shape in zip(itertools.pairwise(self.offsets), self.shapes, strict=True):
            span = flat[start:end]
            views.append(span if len(shape) == 1 else span.reshape(shape))
        return views


def aligned(n_bytes: int) -> int:
    return -(-n_bytes // _ALIGNMENT) * _ALIGNMENT


def fill_buckets(specs: Iterable[tuple[int, Spec]], first_bytes: float = math.inf) -> list[Bucket]:
    """Group numbered arrays by dtype, in order. An array is never split.

    A bucket holds up to ``first_bytes``, or three times the bytes before it if that is more.
    """
    groups: list[tuple[np.dtype, list[int], list[tuple[int, ...]]]] = []
    filling: dict[np.dtype, int] = {}  # the number of each dtype's last group
    room: dict[np.dtype, float] = {}
    n_placed = 0
    for index, spec in specs:
        if spec is None:
            continue
        shape, dtype = spec
        n_bytes = math.prod(shape) * dtype.itemsize
        if n_bytes > room.get(dtype, -1):
            filling[dtype] = len(groups)
            room[dtype] = min(max(first_bytes, 3 * n_placed), BUCKET_BYTES)
            groups.append((dtype, [], []))
        _, indices, shapes = groups[filling[dtype]]
        indices.append(index)
        shapes.append(shape)
        room[dtype] -= n_bytes
        n_placed += n_bytes
    return [Bucket(tuple(indices), tuple(shapes), dtype) for dtype, indices, shapes in groups]


class Layout:
    """The buckets of one model, with indices into ``Members.arrays()``.

    ``state`` goes from the first replica to the others: the persistent arrays, then the weights.
    The results come back: the gradients, last layers first as backward finishes them, and then the
    persistent arrays. The first layers' bucket is small, as no computing hides its two trips.
    """

    def __init__(self, specs: list[Spec], n_variables: int) -> None:
        numbered = list(enumerate(specs))
        n_bytes = sum(math.prod(spec[0]) * spec[1].itemsize for spec in specs if spec)
        first_bytes = _FIRST_BUCKET_BYTES if n_bytes > _ONE_BUCKET_BYTES else math.inf
        weights = fill_buckets(numbered[:n_variables], first_bytes)
        self.specs = specs
        self.persistents = fill_buckets(numbered[n_variables:])
        self.gradients = [bucket for bucket in reversed(weights) if bucket.dtype.kind == "f"]
        self.state = self.persistents + weights

    def state_forms(self) -> list[tuple[int, np.dtype]]:
        return [(bucket.size, bucket.dtype) for bucket in self.state]

    def result_forms(self) -> list[tuple[int, np.dtype]]:
        return [(bucket.size, bucket.sum_dtype) for bucket in self.gradients] + [
            (bucket.size, bucket.dtype) for bucket in self.persistents
        ]


class HostBuckets:
    """One block of host memory, cut into ``flats`` of the given sizes and dtypes.

    Args:
        shared: Whether other processes need it. They get it by unpickling this object.
    """

    def __init__(self, forms: list[tuple[int, np.dtype]], shared: bool, name: str | None = None):
        lengths = [aligned(size * dtype.itemsize) for size, dtype in forms]
        *starts, nbytes = itertools.accumulate(lengths, initial=0)
        nbytes = max(nbytes, _ALIGNMENT)
        self._forms = forms
        self._block = None
        self._was_tried = False
        self._pinned_on: Device | None = None
        if shared:
            self._block = SharedBlock.attach(name, nbytes) if name else SharedBlock.create(nbytes)
            self._bytes = self._block.array
        else:
            self._bytes = np.frombuffer(mmap.mmap(-1, nbytes), np.uint8)
        self.flats = [
            self._bytes[start : start + size * dtype.itemsize].view(dtype)
            for start, (size, dtype) in zip(starts, forms, strict=True)
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        assert self._block is not None
        return HostBuckets, (self._forms, True, self._block.name)

    def pin(self, device: Device) -> None:
        """Lock the pages for this process's GPUs, so that copies are quick and do not block."""
        if self._was_tried or not is_gpu(device):
            return
        self._was_tried = True
        runtime = cuda.cupy.cuda.runtime
        try:
            with device.device:
                runtime.hostRegister(self._bytes.ctypes.data, self._bytes.nbytes, _PORTABLE)
        except runtime.CUDARuntimeError as error:
            messages.warn(
                f"Cannot pin {self._bytes.nbytes / 1e6:,.0f} MB of memory for {describe(device)} "
                f"({error}). Training goes on with slower copies. Close other programs or add RAM.",
            )
        else:
            self._pinned_on = device

    def close(self) -> None:
        if self._pinned_on is not None:
            runtime = cuda.cupy.cuda.runtime
            # After a CUDA fault every call fails, and that fault has been reported.
            with contextlib.suppress(runtime.CUDARuntimeError), self._pinned_on.device:
                runtime.hostUnregister(self._bytes.ctypes.data)
            self._pinned_on = None
        if self._block is not None:
            self._block.close()
