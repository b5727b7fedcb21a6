"""One measurement each, in a process of its own: none inherits another's memory or CUDA fault."""

from __future__ import annotations

import copy
import time
import warnings
from collections.abc import Callable
from typing import Any

import chainer
import numpy as np
from chainer import training
from chainer.backend import Device

from chainer_mgpu import classification, detection
from chainer_mgpu._cuda import memory
from chainer_mgpu._cuda.devices import is_gpu, parse_devices
from chainer_mgpu._cuda.tuning import choose_kernels
from chainer_mgpu._runtime.spawn import Child
from chainer_mgpu.detection.fpn.coder import encode
from chainer_mgpu.detection.fpn.loss import FPNTrainChain
from chainer_mgpu.detection.fpn.optimizer import use_muon
from chainer_mgpu.detection.models import MODELS as DETECTORS
from chainer_mgpu.errors import RunError
from chainer_mgpu.parallel import ParallelUpdater
from chainer_mgpu.parallel.exchange import transfer
from chainer_mgpu.parallel.exchange.buckets import HostBuckets

_BUS_BYTES = 100 << 20
_N_CLASSES = 20
_BOX = np.array([[0.2, 0.2, 0.7, 0.8]], np.float32)  # in parts of the picture's side
_STEPS_TO_RECORD = 4


class _OneBatch(chainer.iterators.SerialIterator):
    """Shows its next batch early, as the examples' ``PrefetchIterator`` does."""

    def __init__(self, examples: list[Any], batch_size: int) -> None:
        super().__init__(examples, batch_size, shuffle=False)

    def _final_batch(self) -> list[Any]:
        return list(self.dataset)


def isolated(trial: Callable[..., Any], *args: Any) -> Any:
    """``trial(*args)`` in a new process. Raises ``RunError`` with the cause."""
    worker = Child(_answer, trial, args, name="the measurement", cuda=True)
    try:
        succeeded, answer = worker.recv()
    finally:
        worker.close()
    if not succeeded:
        raise RunError(answer)
    return answer


def bus_speeds(name: str) -> tuple[float, float]:
    """GB/s from pinned memory to a GPU, and back."""
    (device,) = parse_devices(name)
    host = HostBuckets([(_BUS_BYTES, np.dtype(np.uint8))], shared=False)
    host.pin(device)
    with chainer.using_device(device):
        flat = device.xp.empty(_BUS_BYTES, np.uint8)
        up = _seconds_a_call(lambda: _upload(host.flats[0], flat), device, 0.3)
        down = _seconds_a_call(lambda: transfer.download(flat, host.flats[0]).wait(), device, 0.3)
    host.close()
    return _BUS_BYTES / up / 1e9, _BUS_BYTES / down / 1e9


def _upload(host: np.ndarray, flat: Any) -> None:
    transfer.upload(host, flat)
    transfer.mark().synchronize()


def images_a_second(
    model_name: str, names: list[str], batch_size: int, seconds: float, options: Any
) -> float:
    devices = parse_devices(names)
    memory.cap(devices[0])  # or Chainer's own updater would be timed while it spills
    updater = build_updater(model_name, devices, batch_size, options, _OneBatch)
    try:
        with chainer.using_device(devices[0]):
            n_warm_up = _STEPS_TO_RECORD if options is not None and is_gpu(devices[0]) else 1
            return batch_size / _seconds_a_call(updater.update, devices[0], seconds, n_warm_up)
    finally:
        updater.finalize()


def build_updater(
    model_name: str,
    devices: list[Device],
    batch_size: int,
    options: dict[str, Any] | None,
    make_iterator: Callable[[list[Any], int], Any],
) -> training.Updater:
    """Trains on made-up pictures. ``options`` are our updater's, or None for Chainer's own."""
    choose_kernels()
    optimizer, example, shard_weight = _workload(model_name)
    # Copies, as one example over and over would stay in the CPU's cache.
    iterator = make_iterator([copy.deepcopy(example) for _ in range(batch_size)], batch_size)
    if options is not None:
        return ParallelUpdater(
            iterator, optimizer, devices=devices, shard_weight=shard_weight, **options
        )
    if len(devices) == 1:
        return training.StandardUpdater(iterator, optimizer, device=devices[0])
    named = {str(i or "main"): device for i, device in enumerate(devices)}
    return training.ParallelUpdater(iterator, optimizer, devices=named)


def _workload(name: str) -> tuple[chainer.Optimizer, tuple[Any, ...], Any]:
    """The optimizer with its model, an example, and the shard weight."""
    random = np.random.RandomState(0)
    if name not in DETECTORS:
        img = random.randint(256, size=(3, 224, 224), dtype=np.uint8)
        net = classification.build_model(name, _N_CLASSES)
        return _with_sgd(chainer.links.Classifier(net)), (img, np.int32(0)), None
    net, label = detection.build_model(name, _N_CLASSES), np.zeros(1, np.int32)
    if (recipe := DETECTORS[name].gpu_recipe) is not None:  # an FPN, as `train` sets it up
        assert recipe.crop is not None
        img = random.randint(256, size=(3, recipe.crop, recipe.crop), dtype=np.uint8)
        optimizer = _set_up(chainer.optimizers.Adam(1e-6), FPNTrainChain(net))
        use_muon(optimizer, net)
        net.extractor.resnet.freeze(recipe.freeze)
        return optimizer, (img, *encode(_BOX * recipe.crop, label, (recipe.crop,) * 2)), None
    img = random.randn(3, net.insize, net.insize).astype(np.float32)
    example = (img, *net.coder.encode(_BOX * net.insize, label))
    return _with_sgd(detection.MultiboxTrainChain(net)), example, detection.count_positives


def _with_sgd(model: chainer.Link) -> chainer.Optimizer:
    optimizer = _set_up(chainer.optimizers.MomentumSGD(1e-6), model)
    optimizer.add_hook(chainer.optimizer_hooks.WeightDecay(5e-4))
    return optimizer


def _set_up(optimizer: Any, model: chainer.Link) -> Any:
    optimizer.setup(model)
    if chainer.get_dtype() == np.float16:
        optimizer.use_fp32_update()
        optimizer.loss_scaling()
    return optimizer


def _seconds_a_call(
    call: Callable[[], object], device: Device, seconds: float, n_warm_up: int = 1
) -> float:
    """The mean of about ``seconds`` of calls. The host may run ahead of the card, as in a run."""
    # Every updater's step ends on the first device.
    wait = device.device.synchronize if is_gpu(device) else lambda: None
    for _ in range(n_warm_up):
        call()
    wait()
    start, n_calls = time.perf_counter(), 0
    while not n_calls or time.perf_counter() - start < seconds:
        call()
        n_calls += 1
    wait()
    return (time.perf_counter() - start) / n_calls


def _answer(connection: Any, trial: Callable[..., Any], args: tuple[Any, ...]) -> None:
    warnings.simplefilter("ignore")  # the command has given those about the machine once
    try:
        connection.send((True, trial(*args)))
    except Exception as error:
        connection.send((False, f"{type(error).__name__}: {error}".splitlines()[0]))
