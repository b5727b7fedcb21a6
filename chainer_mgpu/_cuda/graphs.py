"""Record a thread's work on a GPU, and run it again without the Python that launched it.

CuPy refuses cuBLAS, cuRAND and copies to the host during a capture. So a recording is a program:
CUDA graphs, with such calls between them.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from chainer.backends import cuda

# CuPy's matrix products, each with the positions of alpha and beta among its arguments.
_PRODUCTS = {
    "gemmEx": (6, 13),
    "gemmStridedBatchedEx": (6, 15),
    "sgemmBatched": (6, 11),
    "dgemmBatched": (6, 11),
}

# One capture at a time, during which no graph is destroyed: that would spoil it.
_lock = threading.RLock()


class CannotRecord(RuntimeError):
    """The message is the cause, as a clause."""


class Program:
    """Runs on the current stream. Arrays that were made while recording are valid until ``close``.

    Their values are those of the last run.
    """

    def __init__(self) -> None:
        self.calls: list[Callable[[], object]] = []
        self.blocks: list[Any] = []

    def run(self) -> None:
        for call in self.calls:
            call()

    def close(self) -> None:
        with _lock:
            self.calls.clear()
            self.blocks.clear()


class _Recorder:
    def __init__(self) -> None:
        self.program = Program()
        self.stream = _capture_stream(cuda.Device().id)
        self._outer_stream = cuda.cupy.cuda.get_current_stream()
        self._pool = cuda.cupy.get_default_memory_pool()
        self._n_bytes = 0

    @contextlib.contextmanager
    def paused(self, call: Callable[[], object]) -> Iterator[None]:
        self.program.calls += [self.stream.end_capture().launch, call]
        with self._outer_stream, cuda.cupy.cuda.using_allocator(self._pool.malloc):
            yield
        self.stream.begin_capture()

    def new_block(self, n_bytes: int) -> Any:
        """The program owns it, as a pool may free a block whose address a graph still has."""
        self._n_bytes += n_bytes
        limit = self._pool.get_limit()
        if limit and self._pool.used_bytes() + n_bytes + self._n_bytes > limit:
            raise CannotRecord("the card has no room for a recording beside other work")
        with self._outer_stream:  # on which the program will run
            block = self._pool.malloc(n_bytes)
            # NaN, or what an eager pass left here could pass for the result of a skipped kernel.
            block.memset_async(0xFF, n_bytes, self._outer_stream)
        self.program.blocks.append(block)
        lent = cuda.cupy.cuda.UnownedMemory(block.ptr, n_bytes, None, block.device_id)
        return cuda.cupy.cuda.MemoryPointer(lent, 0)


class _Thread(threading.local):
    recorder: _Recorder | None = None


_thread = _Thread()


def record(work: Callable[[], object]) -> Program:
    """Record what ``work`` launches on the current device, and run none of it.

    The card must keep as much memory free as the program takes. Run ``work`` once before, on this
    thread, so that its kernels are compiled and its algorithms chosen.
    """
    gc.collect()  # now, as CuPy would do it during the capture if memory ran short
    recorder = _Recorder()
    stream, pool = recorder.stream, cuda.cupy.cuda.MemoryPool(recorder.new_block)
    with _lock, _no_collection(), _products_kept(), stream:
        _move_cudnn_handle()
        stream.begin_capture()
        _thread.recorder = recorder
        try:
            with cuda.cupy.cuda.using_allocator(pool.malloc):
                work()
            recorder.program.calls.append(stream.end_capture().launch)
        except BaseException:
            with contextlib.suppress(cuda.cupy.cuda.runtime.CUDARuntimeError):
                stream.end_capture()
            recorder.program.close()
            raise
        finally:
            _thread.recorder = None
    return recorder.program


def is_recording() -> bool:
    return _thread.recorder is not None


def between(call: Callable[[], object]) -> None:
    """Call it now or, while recording, at this point of every run of the program."""
    if _thread.recorder is None:
        call()
    else:
        with paused(call):
            pass


def paused(call: Callable[[], object]) -> contextlib.AbstractContextManager[None]:
    """While recording: ``call`` joins the program, and the block runs with no capture open."""
    assert _thread.recorder is not None
    return _thread.recorder.paused(call)


@functools.cache
def _capture_stream(device_id: int) -> Any:
    return cuda.Stream(non_blocking=True)


def _move_cudnn_handle() -> None:
    """cuDNN may set up streams of its own when it gets a new one, so not during a capture."""
    if cuda.cudnn_enabled and not cuda.has_cupy_cudnn:
        from chainer_mgpu._cuda.cudnn import handles

        handles.current(cuda.Device().id)


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """The destructor of a module or of a library's handle would spoil the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _products_kept() -> Iterator[None]:
    """CuPy looks these functions up at each call."""
    from cupy_backends.cuda.libs import cublas

    stock = {name: getattr(cublas, name) for name in _PRODUCTS}
    for name, positions in _PRODUCTS.items():
        setattr(cublas, name, functools.partial(_keep_product, stock[name], positions))
    try:
        yield
    finally:
        for name, function in stock.items():
            setattr(cublas, name, function)


def _keep_product(function: Callable[..., None], positions: tuple[int, int], *given: Any) -> None:
    if not is_recording():  # another thread's call
        function(*given)
        return
    arguments = list(given)
    # CuPy's own are gone when this call returns. Of these bytes, cuBLAS reads what its type needs.
    factors = np.zeros(2, np.complex128)
    for i, position in enumerate(positions):
        arguments[position] = factors[i:].ctypes.data
        ctypes.memmove(arguments[position], given[position], factors.itemsize)

    def multiply(_kept: np.ndarray = factors) -> None:
        function(cuda.cupy.cuda.device.get_cublas_handle(), *arguments[1:])

    between(multiply)
