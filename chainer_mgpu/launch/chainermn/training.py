"""ChainerMN's optimizer, evaluator, checkpointer and two small extensions."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import chainer
import numpy as np
from chainer import training
from chainer.backend import CpuDevice

from chainer_mgpu._runtime.messages import warn
from chainer_mgpu._runtime.ranks import Ranks
from chainer_mgpu.checkpoint import Checkpointer
from chainer_mgpu.launch.chainermn.averaging import average_updates
from chainer_mgpu.launch.chainermn.communicator import CommunicatorBase


def create_multi_node_optimizer(
    actual_optimizer: Any,
    communicator: CommunicatorBase,
    double_buffering: bool = False,
    zero_fill: bool = True,
) -> Any:
    """Returns the optimizer itself. A gradient that a rank lacks always counts as zero."""
    if double_buffering:
        warn("double_buffering is left out: each step uses its own gradient.", stacklevel=2)
    average_updates(actual_optimizer, communicator.mpi_comm)
    actual_optimizer.actual_optimizer = actual_optimizer
    actual_optimizer.communicator = communicator
    return actual_optimizer


def create_multi_node_evaluator(actual_evaluator: Any, communicator: CommunicatorBase) -> Any:
    """Returns the evaluator itself, which then gives the mean of the ranks' results."""
    stock, ranks = actual_evaluator.evaluate, Ranks(communicator.mpi_comm)

    def evaluate() -> dict[str, Any]:
        own = {key: _on_host(value) for key, value in stock().items()}
        everyone = ranks.gather("an evaluation", own)
        means = {}
        for key in sorted(set().union(*everyone)):
            means[key] = np.mean([result[key] for result in everyone if key in result], axis=0)
        return means

    actual_evaluator.evaluate = evaluate
    return actual_evaluator


def create_multi_node_checkpointer(
    name: str,
    comm: CommunicatorBase,
    cp_interval: int = 5,
    gc_interval: int = 5,
    path: str | os.PathLike[str] | None = None,
) -> Checkpointer:
    """``cp_interval`` is how many checkpoints stay. Older ones go at once, not at intervals."""
    return _Checkpointer(name, path, cp_interval, comm=comm.mpi_comm)


class _Checkpointer(Checkpointer):
    def maybe_load(  # type: ignore[override]
        self, trainer: training.Trainer, optimizer: Any = None, path: Any = None
    ) -> None:
        if path is not None:
            self._path = path
        super().maybe_load(trainer, optimizer)


class AllreducePersistent(training.Extension):
    """Averages the floating-point persistents of ``model``, such as BatchNorm's statistics."""

    trigger = (1, "epoch")
    priority = training.PRIORITY_WRITER + 1  # before an evaluator

    def __init__(self, model: chainer.Link, comm: CommunicatorBase) -> None:
        self.model = model
        self.comm = comm

    def __call__(self, trainer: training.Trainer | None = None) -> None:
        for _, link in sorted(self.model.namedlinks(), key=lambda pair: pair[0]):
            for name in sorted(link._persistent):
                array = getattr(link, name)
                if isinstance(array, chainer.get_array_types()) and array.dtype.kind == "f":
                    with chainer.using_device(link.device):
                        array[...] = self.comm.allreduce(array) / self.comm.size

    def serialize(self, serializer: chainer.AbstractSerializer) -> None:
        """It has no state of its own."""


class ObservationAggregator(training.Extension):
    """Reports the mean of a key over the ranks, and over the steps since ``comm_trigger`` fired."""

    priority = training.PRIORITY_EDITOR

    def __init__(
        self,
        comm: CommunicatorBase,
        original_key: str,
        aggregated_key: str | None = None,
        *,
        comm_trigger: Any = (1, "iteration"),
        aggregator: Callable[[list[list[Any]]], Any] | None = None,
    ) -> None:
        self.comm = comm
        self.original_key = original_key
        self.aggregated_key = aggregated_key or original_key
        self.comm_trigger = training.get_trigger(comm_trigger)
        self.aggregator = aggregator or (lambda histories: np.concatenate(histories).mean(axis=0))
        self.history: list[Any] = []

    def __call__(self, trainer: training.Trainer) -> None:
        if self.original_key in trainer.observation:
            self.history.append(_on_host(trainer.observation[self.original_key]))
        if not self.comm_trigger(trainer):
            return
        histories, self.history = self.comm.mpi_comm.allgather(self.history), []
        if any(histories):
            trainer.observation[self.aggregated_key] = self.aggregator(histories)


def _on_host(value: Any) -> np.ndarray:
    return CpuDevice().send(chainer.as_array(value))
