"""Put a script's models on the devices of the command line, whatever its own flags say."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import chainer
from chainer import training
from chainer.backend import Device
from chainer.backends import cuda

from chainer_mgpu._cuda.devices import is_gpu
from chainer_mgpu.launch.patching import Stock, around

_originals: weakref.WeakKeyDictionary[chainer.Link, chainer.Link] = weakref.WeakKeyDictionary()


def install(devices: list[Device]) -> None:
    choose_among(devices)
    if not any(map(is_gpu, devices)):
        return

    @around(chainer.Link, "copy")
    def copy(stock: Stock, link: chainer.Link, mode: str = "share") -> chainer.Link:
        twin = stock(link, mode)
        if mode == "share" and not is_gpu(link.device):
            _originals[twin] = link
        return twin

    @around(training.extensions.Evaluator, "__call__")
    def evaluate(stock: Stock, evaluator: Any, *args: Any, **kwargs: Any) -> Any:
        device = getattr(getattr(evaluator, "_targets", {}).get("main"), "device", None)
        if device is not None and is_gpu(device):
            evaluator.device = device
        return stock(evaluator, *args, **kwargs)


def choose_among(devices: list[Device]) -> None:
    """A GPU among ``devices`` stays itself. Any other becomes the first of them, or the CPU."""
    gpus = {device.device.id: device for device in devices if is_gpu(device)}
    other = next(iter(gpus.values()), devices[0])
    cuda.choose_device = lambda number: gpus.get(number, other)


@contextlib.contextmanager
def copies_following() -> Iterator[None]:
    """A link that moves to a GPU in this block goes on sharing its arrays with its ``copy()``."""
    pairs = [(twin, link) for twin, link in _originals.items() if not is_gpu(link.device)]
    yield
    for twin, link in pairs:
        if is_gpu(link.device):
            twin.to_device(link.device)
            for name in twin._params & link._params:
                getattr(twin, name)._data = getattr(link, name)._data
            for name in twin._persistent & link._persistent:
                setattr(twin, name, getattr(link, name))
