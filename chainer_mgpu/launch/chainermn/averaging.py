"""An optimizer whose ``update`` first averages the gradients of all processes."""

from __future__ import annotations

import contextlib
import itertools
from typing import Any

import chainer
from chainer.backend import CpuDevice

from chainer_mgpu._runtime.ranks import Communicator, Ranks
from chainer_mgpu.launch.patching import Stock
from chainer_mgpu.parallel.between_ranks import RankExchange

_optimizer_numbers = itertools.count(1)


def average_updates(optimizer: Any, comm: Communicator) -> None:
    if not isinstance(optimizer._around_update, _Averager):
        optimizer._around_update = _Averager(comm)


def _first_weights_for_lazy_parameters(
    link: chainer.Link, comm: Communicator
) -> contextlib.AbstractContextManager[None]:
    """A parameter that is initialised inside the block takes the first process's values."""
    lazy = {id(param) for param in link.params() if not param.is_initialized}
    ranks = Ranks(comm)

    def initialize(param: chainer.Parameter, shape: Any) -> None:
        param._initialize(shape)
        if id(param) in lazy:
            own = CpuDevice().send(param.raw_array) if ranks.rank == 0 else None
            first = ranks.gather(f"the initialisation of {param.name} as {shape}", own)[0]
            with chainer.using_device(param.device):
                param.raw_array[...] = param.device.send(first)

    return chainer.using_config("_initialize_hook", initialize if lazy else None)


class _Averager:
    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._exchange = RankExchange(comm)
        self._ranks = Ranks(comm)
        self._n_initialised: int | None = None
        self._number = next(_optimizer_numbers)  # tells apart two optimizers of like models

    def __call__(
        self, update: Stock, optimizer: Any, /, lossfun: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        self._agree_on_weights(optimizer)
        if lossfun is not None:
            with _first_weights_for_lazy_parameters(optimizer.target, self._comm):
                _compute_gradients(optimizer, lossfun(*args, **kwargs))
        self._exchange.average_gradients(optimizer.target)
        update(optimizer)
        if _adds_noise(optimizer):
            self._exchange.broadcast_weights(optimizer.target)
        self._n_initialised = _count_initialised(optimizer.target)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the optimizer is a plain one

    def _agree_on_weights(self, optimizer: Any) -> None:
        """Not after a resume, when each process has its own BatchNorm statistics back."""
        has_grown = self._n_initialised not in (None, _count_initialised(optimizer.target))
        topic = f"the update of optimizer {self._number} ({type(optimizer.target).__name__})"
        if any(self._ranks.gather(topic, optimizer.t == 0 or has_grown)):
            self._exchange.broadcast_weights(optimizer.target)


def _count_initialised(link: chainer.Link) -> int:
    return sum(1 for _ in link.params(include_uninit=False))


def _compute_gradients(optimizer: Any, loss: chainer.Variable) -> None:
    if getattr(optimizer, "_use_cleargrads", True):
        optimizer.target.cleargrads()
    else:
        optimizer.target.zerograds()
    loss.backward(loss_scale=optimizer._loss_scale)


def _adds_noise(optimizer: Any) -> bool:
    """Each process draws its own, which would drive their weights apart."""
    hooks = optimizer._hookable._pre_update_hooks.values()
    return any(isinstance(hook, chainer.optimizer_hooks.GradientNoise) for hook in hooks)
