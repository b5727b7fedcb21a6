"""The short trainings that the doctor compares. Each returns the network's arrays."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Sequence
from typing import Any

import chainer
import numpy as np
from chainer import training
from chainer.backend import Device

from chainer_mgpu.checkpoint import Checkpointer
from chainer_mgpu.doctor.network import IMAGE_SHAPE, N_CLASSES, Network
from chainer_mgpu.parallel import ParallelUpdater

Weights = dict[str, np.ndarray]

_STEPS = 2  # the second one shows that the new parameters reached every device
_RESUME_LENGTH, _RESUME_STOP = 5, 3
_REPLAY_LENGTH = 6  # the last three are replayed
_N_EXAMPLES = 40
_BATCH_SIZE = 17  # so that the shards are uneven


class _Crash(Exception):
    """Stands for a power cut."""


class NotReplayed(Exception):
    """The message says why."""


def step_stock(device: Device) -> Weights:
    iterator, optimizer = _prepare(device, with_noise=False)
    with chainer.using_device(device):
        return _step(training.StandardUpdater(iterator, optimizer, device=device), _STEPS)


def step_parallel(devices: Sequence[Device], workers: str) -> Weights:
    iterator, optimizer = _prepare(devices[0], with_noise=False)
    return _step(ParallelUpdater(iterator, optimizer, devices=devices, workers=workers), _STEPS)


def train(devices: Sequence[Device], overlap: bool = True) -> Weights:
    """Train with BatchNorm, dropout, shuffling, momentum and a falling learning rate."""
    with tempfile.TemporaryDirectory() as out:
        return _run_trainer(devices, out, seed=0, overlap=overlap)


def train_unsynchronised(devices: Sequence[Device], replay: bool) -> Weights:
    """As :func:`train`, but in steps that can be replayed."""
    np.random.seed(0)
    iterator, optimizer = _prepare(devices[0], with_noise=True)
    updater = ParallelUpdater(
        iterator, optimizer, devices=devices, sync_batchnorm=False, replay=replay
    )
    weights = _step(updater, _REPLAY_LENGTH)
    choice = updater.replicas.stepper.supervisor.replay
    if replay and not choice.is_replaying:
        raise NotReplayed(choice.sentence)
    return weights


def train_with_a_crash(devices: Sequence[Device]) -> Weights:
    with tempfile.TemporaryDirectory() as out:
        with contextlib.suppress(_Crash):
            _run_trainer(devices, out, seed=0, crash=True)
        # Another seed, so that starting afresh cannot pass for resuming.
        return _run_trainer(devices, out, seed=1)


def read_weights(model: chainer.Link) -> Weights:
    """The parameters and BatchNorm's statistics, on the host."""
    serializer = chainer.serializers.DictionarySerializer()
    serializer.save(model)
    return dict(serializer.target)


def _prepare(device: Device, with_noise: bool) -> tuple[Any, chainer.Optimizer]:
    random = np.random.RandomState(1)
    images = random.standard_normal((_N_EXAMPLES, *IMAGE_SHAPE)).astype(np.float32)
    labels = random.randint(N_CLASSES, size=_N_EXAMPLES).astype(np.int32)
    dataset = list(zip(images, labels, strict=True))
    iterator = chainer.iterators.SerialIterator(dataset, _BATCH_SIZE, shuffle=with_noise)
    model = Network(with_noise).to_device(device)
    return iterator, chainer.optimizers.MomentumSGD(lr=0.1).setup(model)


def _step(updater: training.Updater, n_steps: int) -> Weights:
    try:
        for _ in range(n_steps):
            updater.update()
    finally:
        updater.finalize()
    return read_weights(updater.get_optimizer("main").target)


def _run_trainer(
    devices: Sequence[Device], out: str, seed: int, overlap: bool = True, crash: bool = False
) -> Weights:
    def cut_the_power(trainer: training.Trainer) -> None:
        if crash and trainer.updater.iteration > _RESUME_STOP:
            raise _Crash

    np.random.seed(seed)
    iterator, optimizer = _prepare(devices[0], with_noise=True)
    updater = ParallelUpdater(iterator, optimizer, devices=devices, overlap=overlap)
    trainer = training.Trainer(updater, (_RESUME_LENGTH, "iteration"), out=out)
    checkpointer = Checkpointer()
    checkpointer.maybe_load(trainer)
    trainer.extend(checkpointer, trigger=(_RESUME_STOP, "iteration"))
    trainer.extend(training.extensions.ExponentialShift("lr", 0.5), trigger=(2, "iteration"))
    trainer.extend(cut_the_power, trigger=(1, "iteration"))
    trainer.run(show_loop_exception_msg=False)
    return read_weights(optimizer.target)
