"""Move arrays into and out of buckets, and buckets between a device and the host.

On a GPU nothing blocks, and the functions queue on the current stream of the current device.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from chainer.backend import Device
from chainer.backends import cuda

from chainer_mgpu._cuda import graphs
from chainer_mgpu._cuda.devices import Array, is_gpu
from chainer_mgpu.parallel.exchange.buckets import Bucket

# The addresses travel as a kernel argument, of which CUDA allows 4 KB, so they cost no copy.
_TABLE_ROWS = 200
_TABLE = np.dtype([("address", np.uint64, _TABLE_ROWS), ("offset", np.int64, _TABLE_ROWS + 1)])
_THREADS = 256
_ELEMENTS_PER_BLOCK = 32 * _THREADS
_WORDS = {1: "unsigned char", 2: "unsigned short", 4: "unsigned int", 8: "unsigned long long"}
_SOURCE = """
typedef %(word)s Word;
struct Table { unsigned long long address[%(rows)d]; long long offset[%(rows)d + 1]; };

extern "C" __global__ void move_bucket(const Table table, Word* flat, int into_flat) {
  Word* array = reinterpret_cast<Word*>(table.address[blockIdx.y]);
  Word* span = flat + table.offset[blockIdx.y];
  const long long size = table.offset[blockIdx.y + 1] - table.offset[blockIdx.y];
  const long long stride = (long long)blockDim.x * gridDim.x;
  for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < size; i += stride) {
    if (into_flat) span[i] = array ? array[i] : 0;
    else array[i] = span[i];
  }
}
"""


class Download(NamedTuple):
    """A bucket on its way to the host. Keep it until then, or the pool may reuse ``source``."""

    host: np.ndarray
    source: Array
    event: cuda.Event | None = None

    def is_done(self) -> bool:
        return self.event is None or bool(self.event.done)

    def wait(self) -> np.ndarray:
        if self.event is not None:
            self.event.synchronize()
        return self.host


class Copier:
    """One device's copies of buckets. With ``overlap``, a GPU's run beside its kernels."""

    def __init__(self, device: Device, overlap: bool) -> None:
        self._device = device
        self._streams = None
        if overlap and is_gpu(device):
            self._streams = _side_streams(device.device.id)
        self._has_uploads = False

    def download(self, flat: Array, host: np.ndarray | None) -> Download:
        """Copy ``flat`` as the work that the current stream has now will leave it."""
        self.follow_current_stream()
        return self.download_followed(flat, host)

    def follow_current_stream(self) -> None:
        """Make later downloads wait for the work that the current stream has now."""
        if self._streams is not None:
            self._streams.down.wait_event(mark())

    def download_followed(self, flat: Array, host: np.ndarray | None) -> Download:
        """Copy what was written before :meth:`follow_current_stream`. Any thread may call this."""
        with contextlib.nullcontext() if self._streams is None else self._streams.down:
            return download(flat, host)

    def upload(self, host: np.ndarray, flat: Array) -> None:
        """No other stream may have work on ``flat``, until after :meth:`await_uploads`."""
        with self._uploading():
            upload(host, flat)

    def upload_into(
        self, bucket: Bucket, host: np.ndarray, arrays: Sequence[Array], after: cuda.Event | None
    ) -> None:
        """As :meth:`upload`, into the separate, contiguous arrays of ``bucket``."""
        with self._uploading():
            follow(after)
            if len(arrays) == 1:
                upload(host.reshape(bucket.shapes[0]), arrays[0])
            else:
                scatter(bucket, on_device(host, self._device), arrays)

    def add_up(self, parts: Sequence[tuple[Array, cuda.Event | None]]) -> Array:
        """The sum on the GPU, in this order, of buckets that are each ready after their event.

        The first may lie on the GPU, and then becomes the sum. The others lie on the host.
        """
        total = None
        with self._uploading():
            for part, event in parts:
                follow(event)
                flat = on_device(part, self._device) if isinstance(part, np.ndarray) else part
                if total is None:
                    total = flat
                else:
                    total += flat
        return total

    def await_downloads(self) -> None:
        """Make the current stream wait for the downloads so far. The host does not wait."""
        if self._streams is not None:
            with self._streams.down:
                downloaded = mark()
            follow(downloaded)

    def await_uploads(self) -> None:
        """Make the current stream wait for the uploads so far. The host does not wait."""
        if self._streams is not None and self._has_uploads:
            self._has_uploads = False
            with self._streams.up:
                uploaded = mark()
            follow(uploaded)

    def _uploading(self) -> contextlib.AbstractContextManager[object]:
        self._has_uploads = True
        return contextlib.nullcontext() if self._streams is None else self._streams.up


class _SideStreams(NamedTuple):
    up: cuda.Stream
    down: cuda.Stream


@functools.cache
def _side_streams(device_id: int) -> _SideStreams:
    """For the life of the process, as CuPy's pool keeps the memory of each stream apart."""
    with cuda.Device(device_id):
        return _SideStreams(cuda.Stream(non_blocking=True), cuda.Stream(non_blocking=True))


def mark() -> cuda.Event:
    """An event after the current stream's work. A thread that waits for it leaves its core free."""
    event = cuda.Event(block=True, disable_timing=True)
    event.record()
    return event


def follow(event: cuda.Event | None) -> None:
    """Make the current stream wait for an event, which may be another card's."""
    if event is not None:
        cuda.cupy.cuda.get_current_stream().wait_event(event)


def gather(
    bucket: Bucket, arrays: Sequence[Array | None], device: Device, out: Array | None = None
) -> Array:
    """Return ``arrays`` end to end as ``(bucket.size,)``. None stands for zeros."""
    flat = device.xp.empty(bucket.size, bucket.dtype) if out is None else out
    if is_gpu(device):
        dense = [a if a is None or a._c_contiguous else a.copy("C") for a in arrays]
        _launch(bucket, dense, flat, into_flat=True)
    else:
        pairs = zip(arrays, bucket.shapes, strict=True)
        filled = [np.zeros(shape, bucket.dtype) if a is None else a for a, shape in pairs]
        np.concatenate(filled, axis=None, out=flat)
    return flat


def scatter(bucket: Bucket, flat: Array, arrays: Sequence[Array]) -> None:
    """Copy ``flat`` into ``arrays``, which lie on its device."""
    if isinstance(flat, cuda.ndarray) and all(array._c_contiguous for array in arrays):
        _launch(bucket, arrays, flat, into_flat=False)
    else:
        for array, view in zip(arrays, bucket.views(flat), strict=True):
            array[...] = view


def download(flat: Array, host: np.ndarray | None = None) -> Download:
    """Start copying ``flat`` into ``host``, or else into memory of its own. Replays repeat it."""
    if isinstance(flat, np.ndarray):
        if host is None:
            host = flat
        upload(flat, host)
        return Download(host, flat)
    if host is None:
        host = cuda.cupyx.empty_pinned(flat.shape, flat.dtype)
    event = cuda.Event(block=True, disable_timing=True)

    def start() -> None:
        stream = cuda.cupy.cuda.get_current_stream()
        if flat.nbytes:
            flat.data.copy_to_host_async(host.ctypes.data, flat.nbytes, stream)
        event.record(stream)

    graphs.between(start)
    return Download(host, flat, event)


def upload(host: np.ndarray, flat: Array) -> None:
    """Start copying ``host`` into ``flat``. It must not change until the device has finished."""
    if flat is host:
        return
    if isinstance(flat, np.ndarray):
        np.copyto(flat, host)
    elif flat.nbytes:
        stream = cuda.cupy.cuda.get_current_stream()
        flat.data.copy_from_host_async(host.ctypes.data, flat.nbytes, stream)


def on_device(host: np.ndarray, device: Device) -> Array:
    """``host`` itself on the CPU, and an upload of it on a GPU."""
    if not is_gpu(device):
        return host
    flat = device.xp.empty(host.shape, host.dtype)
    upload(host, flat)
    return flat


def drain(device: Device) -> None:
    """Wait until the device has let go of host memory. A failed device has, too."""
    if is_gpu(device):
        with contextlib.suppress(cuda.cupy.cuda.runtime.CUDARuntimeError):
            device.device.synchronize()


@functools.cache
def _kernel(word_bytes: int) -> Any:
    source = _SOURCE % {"word": _WORDS[word_bytes], "rows": _TABLE_ROWS}
    return cuda.cupy.RawKernel(source, "move_bucket")


def _launch(bucket: Bucket, arrays: Sequence[Array | None], flat: Array, into_flat: bool) -> None:
    word_bytes = min(bucket.dtype.itemsize, 8)
    n_words = bucket.dtype.itemsize // word_bytes  # in an element
    n_blocks = bucket.largest * n_words // _ELEMENTS_PER_BLOCK + 1
    for first in range(0, len(arrays), _TABLE_ROWS):
        rows = arrays[first : first + _TABLE_ROWS]
        bounds = bucket.offset_array[first : first + len(rows) + 1]
        table = np.zeros(1, _TABLE)
        table["address"][0, : len(rows)] = [0 if a is None else a.data.ptr for a in rows]
        table["offset"][0, : len(bounds)] = bounds * n_words
        _kernel(word_bytes)((n_blocks, len(rows)), (_THREADS,), (table, flat, np.int32(into_flat)))
