"""Replace Chainer's updaters and evaluator, and warn of training that bypasses them."""

from __future__ import annotations

import threading
from typing import Any

import chainer
from chainer import training

from chainer_mgpu._runtime.messages import warn
from chainer_mgpu.launch.context import Context
from chainer_mgpu.launch.one_process.updaters import (
    MultiprocessParallelUpdater,
    ParallelUpdater,
    StandardUpdater,
)
from chainer_mgpu.launch.patching import Stock, around, replace
from chainer_mgpu.parallel import Evaluator, Replicas


def install(context: Context) -> None:
    for ours in (StandardUpdater, ParallelUpdater, MultiprocessParallelUpdater):
        replace(getattr(training.updaters, ours.__name__), ours)
    if len(context.devices) > 1:
        _warn_of_other_updates()

    @around(training.Trainer, "extend")
    def extend(stock: Stock, trainer: Any, extension: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(extension, training.extensions.Evaluator):
            _divide_evaluation(extension, context)
        stock(trainer, extension, *args, **kwargs)


def _divide_evaluation(evaluator: Any, context: Context) -> None:
    if isinstance(evaluator, Evaluator):
        return
    if type(evaluator) is not training.extensions.Evaluator or not _is_plain(evaluator):
        context.tell(f"{type(evaluator).__name__} stays, on one device.")
        return
    evaluator.__class__ = Evaluator  # the script may still set its attributes
    evaluator.__init__(
        evaluator._iterators,
        evaluator._targets,
        evaluator.converter,
        eval_hook=evaluator.eval_hook,
        eval_func=evaluator.eval_func,
        progress_bar=evaluator._progress_bar,
    )
    evaluator._weighs_batches = False
    context.tell("Evaluator is replaced by chainer_mgpu.Evaluator.")


def _is_plain(evaluator: Any) -> bool:
    """A free function, or another link, would reach only the first device's model."""
    func, target = evaluator.eval_func, evaluator._targets.get("main")
    is_of_target = func is None or getattr(func, "__self__", func) is target
    return is_of_target and len(evaluator._targets) == 1 and "evaluate" not in vars(evaluator)


def _warn_of_other_updates() -> None:
    """Once any replicas exist, an update may be theirs."""
    has_warned = threading.Event()

    @around(chainer.GradientMethod, "update")
    def update(stock: Stock, *args: Any, **kwargs: Any) -> None:
        if not (Replicas._is_in_use or has_warned.is_set()):
            has_warned.set()
            warn(
                "The script calls optimizer.update in a loop of its own, so it trains on one "
                "device. To use all, compute the gradient with chainer_mgpu.Replicas.",
                stacklevel=3,
            )
        stock(*args, **kwargs)
