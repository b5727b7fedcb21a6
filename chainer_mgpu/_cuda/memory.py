"""Limit and empty CuPy's pools, as Windows spills a full card into RAM without an error."""

from __future__ import annotations

import collections
import contextlib
import gc
import threading
from collections.abc import Iterator, Sequence

from chainer.backend import Device
from chainer.backends import cuda

from chainer_mgpu._cuda.devices import describe, is_gpu
from chainer_mgpu.errors import RunError

_POOL_FRACTION = 0.92  # the rest is for cuDNN, cuBLAS, kernels and the desktop

_lock = threading.RLock()  # the garbage collector may close a model's replicas at any line
_n_users: collections.Counter[int] = collections.Counter()  # by card
_our_limits: dict[int, int] = {}


def cap(device: Device) -> None:
    """Limit CuPy's pool to the memory that the card has free. A limit that is set already stays."""
    if not is_gpu(device):
        return
    pool = cuda.cupy.get_default_memory_pool()
    with _lock, device.device:
        if not pool.get_limit():
            free, total = cuda.cupy.cuda.runtime.memGetInfo()
            limit = max(int(min(free + pool.total_bytes(), total) * _POOL_FRACTION), 1)  # 0 is none
            if pool.total_bytes() > limit:
                pool.free_all_blocks()  # cached blocks are lent again without a look at the limit
            pool.set_limit(size=limit)
            _our_limits[device.device.id] = limit
        _n_users[device.device.id] += 1


@contextlib.contextmanager
def capped(device: Device) -> Iterator[None]:
    """:func:`cap` for a while. Of several such blocks, the last to end lifts the limit."""
    cap(device)
    try:
        yield
    finally:
        if is_gpu(device):
            _lift(device)


@contextlib.contextmanager
def predicting(device: Device) -> Iterator[None]:
    """:func:`capped`, with an error that says what to do about a full card."""
    try:
        with capped(device):
            yield
    except MemoryError as error:
        if not is_gpu(device):
            raise
        raise RunError(
            f"{describe(device)} ran out of memory: {error} Pass fewer pictures at once, close "
            'other programs that use the card, or load the model with device="cpu".'
        ) from None


def release(devices: Sequence[Device]) -> None:
    """Give the memory that this process no longer uses back to the cards, for other processes."""
    gpus = [device for device in devices if is_gpu(device)]
    if gpus:
        gc.collect()
    for device in gpus:
        with device.device:
            cuda.cupy.get_default_memory_pool().free_all_blocks()


def _lift(device: Device) -> None:
    pool, card = cuda.cupy.get_default_memory_pool(), device.device.id
    with _lock, contextlib.suppress(cuda.cupy.cuda.runtime.CUDARuntimeError):
        _n_users[card] -= 1
        with device.device:
            if not _n_users[card] and pool.get_limit() == _our_limits.pop(card, None):
                pool.set_limit(size=0)
