"""Give each replica random numbers of its own, derived from the seed, the step and the replica.

Layers draw from the global generators of NumPy, CuPy and Python. While a step runs, their
functions are replaced by ones that look at the calling thread.
"""

from __future__ import annotations

import functools
import os
import random
import threading
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
from chainer.backend import Device, GpuDevice
from chainer.backends import cuda

from chainer_mgpu.parallel.replica.models_generators import Still


class _Thread(threading.local):
    generators: Generators | None = None


_thread = _Thread()


class Generators:
    """One replica's generators. Inside ``with``, the calling thread draws from them."""

    def __init__(self) -> None:
        self._seed = 0
        self._holds_still = False
        self._seeded: dict[str, Any] = {}
        self._kept: dict[str, Any] = {}
        self._outer: Generators | None = None

    def seeded(self, seed: int, holds_still: bool = False) -> Generators:
        self._seed = seed
        self._holds_still = holds_still
        self._seeded = {}
        return self

    def get(self, library: str) -> Any:
        """A generator is seeded on first use, so a model that draws nothing pays nothing."""
        if library not in self._seeded:
            if library == "cudnn":  # has no way to seed it again
                self._kept[library] = cuda.cudnn.DropoutStates(None, self._seed)
            elif library in self._kept:
                self._kept[library].seed(self._seed)
            else:
                self._kept[library] = _NEW_GENERATOR[library](self._seed)
            self._seeded[library] = self._kept[library]
            if self._holds_still and library in ("numpy", "cupy"):
                self._seeded[library] = Still(self._kept[library])
        return self._seeded[library]

    def __enter__(self) -> None:
        _PATCH.acquire()
        self._outer, _thread.generators = _thread.generators, self

    def __exit__(self, *_: object) -> None:
        _thread.generators = self._outer
        _PATCH.release()


def seed_from_global_state() -> int:
    """A seed that follows ``numpy.random.seed`` without drawing, which would change the run."""
    state: Any = np.random.get_state(legacy=False)["state"]
    return zlib.crc32(b"".join(np.asarray(value, np.uint64).tobytes() for value in state.values()))


def seed_unseeded_gpu(device: Device, seed: int) -> Callable[[], None]:
    """Seed CuPy's global generator, which lazy parameters draw from, unless the script has one.

    Returns a function that takes it away again, so that the next run follows its own seed.
    """
    if not isinstance(device, GpuDevice) or "CUPY_SEED" in os.environ:
        return lambda: None
    states, device_id = cuda.cupy.random._generator._random_states, device.device.id
    if device_id in states:
        return lambda: None
    with device.device:
        states[device_id] = ours = cuda.cupy.random.RandomState(seed)

    def forget() -> None:
        if states.get(device_id) is ours:
            del states[device_id]

    return forget


def _new_cupy_generator(seed: int) -> Any:
    from cupy_backends.cuda.libs import curand

    # Philox has no state to fill, so a new seed at every step is free.
    return cuda.cupy.random.RandomState(seed, curand.CURAND_RNG_PSEUDO_PHILOX4_32_10)


_NEW_GENERATOR: dict[str, Callable[[int], Any]] = {
    "numpy": np.random.RandomState,
    "python": random.Random,
    "cupy": _new_cupy_generator,
}


def _dispatcher(stock: Any, library: str, method: str | None = None) -> Callable[..., Any]:
    @functools.wraps(stock)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        generators = _thread.generators
        if generators is None:
            return stock(*args, **kwargs)
        generator = generators.get(library)
        return generator if method is None else getattr(generator, method)(*args, **kwargs)

    # Chainer's samplers find NumPy's global generator as numpy.random.random.__self__.
    vars(dispatch)["__self__"] = getattr(stock, "__self__", None)
    return dispatch


class _Patch:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._n_users = 0

    @functools.cached_property
    def _rows(self) -> list[tuple[Any, str, Any, Any]]:
        rows = []
        for module, library, kind in (
            (np.random, "numpy", np.random.RandomState),
            (random, "python", random.Random),
        ):
            for name, stock in vars(module).items():
                if isinstance(getattr(stock, "__self__", None), kind):
                    rows.append((module, name, stock, _dispatcher(stock, library, name)))
        if cuda.available:
            for module, name, library in (
                (cuda.cupy.random, "get_random_state", "cupy"),
                (cuda.cupy.random._generator, "get_random_state", "cupy"),
                (cuda, "get_cudnn_dropout_states", "cudnn"),  # CuPy 13's NStepLSTM and its kin
            ):
                stock = getattr(module, name)
                rows.append((module, name, stock, _dispatcher(stock, library)))
        return rows

    def acquire(self) -> None:
        with self._lock:
            self._n_users += 1
            if self._n_users == 1:
                for owner, name, _, patched in self._rows:
                    setattr(owner, name, patched)

    def release(self) -> None:
        with self._lock:
            self._n_users -= 1
            if self._n_users == 0:
                for owner, name, stock, _ in self._rows:
                    setattr(owner, name, stock)


_PATCH = _Patch()
