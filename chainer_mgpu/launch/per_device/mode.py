"""Make the script's updaters and optimizers work on this process's part of each step."""

from __future__ import annotations

import os
from typing import Any

import chainer
from chainer.training import updaters

from chainer_mgpu._runtime import ranks
from chainer_mgpu.launch import averaging, loading, randomness
from chainer_mgpu.launch.context import Context
from chainer_mgpu.launch.patching import Stock, around
from chainer_mgpu.launch.per_device import extensions, observations
from chainer_mgpu.launch.per_device.batches import Batches
from chainer_mgpu.launch.placement import copies_following
from chainer_mgpu.launch.processes.communicator import LocalCommunicator
from chainer_mgpu.parallel.between_ranks import RankExchange


def install(context: Context, comm: LocalCommunicator) -> None:
    ranks.per_device_job = comm
    batches = Batches(comm)

    def divides() -> bool:
        return comm.size > 1 and not context.uses_chainermn

    def weight() -> float:
        return batches.weight() if divides() else 1.0

    @around(chainer.Optimizer, "setup")
    def setup(stock: Stock, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if divides():
            averaging.average_updates(optimizer, comm, weight)
        return stock(optimizer, *args, **kwargs)

    @around(updaters.StandardUpdater, "__init__")
    def init(stock: Stock, updater: Any, *args: Any, **kwargs: Any) -> None:
        stock(updater, *args, **kwargs)
        _move(updater, context.devices[0])
        iterators = {id(iterator): iterator for iterator in updater._iterators.values()}.values()
        if divides():
            for iterator in iterators:
                batches.copy_first_order(iterator)
        loading.prefetch(iterators, context)
        if divides():
            for iterator in iterators:
                batches.divide(iterator)
            randomness.reseed_gpu(comm.rank, context.devices[0])
            context.tell(
                "Each takes a part of every batch, and optimizer.update averages their gradients. "
                "That equals one device if the loss is a mean over the examples."
            )

    @around(updaters.StandardUpdater, "update")
    def update(stock: Stock, updater: Any) -> None:
        if not divides():
            stock(updater)
            return
        models = [optimizer.target for optimizer in updater.get_all_optimizers().values()]
        if updater.iteration == 0:
            for model in models:
                RankExchange(comm).broadcast_weights(model)
        with averaging.first_weights_for_lazy_parameters(models, comm):
            stock(updater)
        observations.average(ranks.Ranks(comm), batches.weight())

    @around(os, "mkdir")
    def mkdir(stock: Stock, *args: Any, **kwargs: Any) -> None:
        try:
            stock(*args, **kwargs)
        except FileExistsError:
            if comm.rank == 0 or context.uses_chainermn:  # else the first process has made it
                raise

    extensions.install(context, comm, batches)
    for kind in (updaters.ParallelUpdater, updaters.MultiprocessParallelUpdater):
        around(kind, "__init__")(_refuse)


def _move(updater: Any, device: chainer.backend.Device) -> None:
    """The script's flags may have asked for the CPU."""
    updater._device = updater._input_device = device
    for optimizer in updater.get_all_optimizers().values():
        with copies_following():
            optimizer.target.to_device(device)


def _refuse(stock: Stock, refused: Any, *args: Any, **kwargs: Any) -> None:
    ranks.refuse_under_per_device(type(refused).__name__)
