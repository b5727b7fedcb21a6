"""The global generators of Python, NumPy and CuPy, alike or apart in the processes of a job."""

from __future__ import annotations

import contextlib
import inspect
import os
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
from chainer.backend import Device
from chainer.backends import cuda
from chainer.datasets import sub_dataset

from chainer_mgpu._cuda.devices import is_gpu
from chainer_mgpu._runtime.seeds import derive_seed
from chainer_mgpu.launch.patching import Stock, around

_RANDOM_SPLITS = (
    "split_dataset_random",
    "split_dataset_n_random",
    "get_cross_validation_datasets_random",
)


def seed_all(seed: int, devices: list[Device]) -> None:
    random.seed(seed)
    np.random.seed(seed)
    for device in filter(is_gpu, devices):
        with device.device:
            cuda.cupy.random.seed(derive_seed(seed))


def seed_random_splits(seed: int) -> None:
    """With no seed they would split anew in each process and at each resume."""

    def split(stock: Stock, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(stock).bind(*args, **kwargs)
        if call.arguments.get("seed") is None:
            call.arguments["seed"] = seed
        return stock(*call.args, **call.kwargs)

    for name in _RANDOM_SPLITS:
        around(sub_dataset, name)(split)


@contextlib.contextmanager
def with_entropy(entropy: int) -> Iterator[None]:
    """NumPy's unseeded generators take their seeds from this, so a resume splits the data alike."""
    module: Any = np.random.bit_generator
    stock, pid, source = module.randbits, os.getpid(), random.Random(entropy)
    module.randbits = lambda n: source.getrandbits(n) if os.getpid() == pid else stock(n)
    try:
        yield
    finally:
        module.randbits = stock


def current_seed() -> int:
    """A seed that follows NumPy's global generator without drawing from it."""
    state: Any = np.random.get_state(legacy=False)["state"]
    return derive_seed(state["pos"], state["key"][0])


def reseed_host(rank: int) -> None:
    """The first process keeps the script's numbers. Each other one gets numbers of its own."""
    if rank > 0:
        np.random.seed(derive_seed(current_seed(), rank))
        random.seed(derive_seed(random.getrandbits(32), rank))


def reseed_gpu(rank: int, device: Device) -> None:
    if rank > 0 and is_gpu(device):
        with device.device:
            cuda.cupy.random.seed(derive_seed(cuda.cupy.random.get_random_state()._rk_seed, rank))
