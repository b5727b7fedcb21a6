"""Give a script's plain evaluators the replicas of its updater."""

from __future__ import annotations

from typing import Any

from chainer import training

from chainer_mgpu.launch.context import Context
from chainer_mgpu.launch.patching import Stock, around
from chainer_mgpu.parallel import Evaluator


def install(context: Context) -> None:
    @around(training.Trainer, "extend")
    def extend(stock: Stock, trainer: Any, extension: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(extension, training.extensions.Evaluator) and context.comm is None:
            _divide_evaluation(extension, trainer.updater, context)
        stock(trainer, extension, *args, **kwargs)


def _divide_evaluation(evaluator: Any, updater: Any, context: Context) -> None:
    if isinstance(evaluator, Evaluator):
        return
    is_stock = type(evaluator) is training.extensions.Evaluator
    if not (is_stock and _is_plain(evaluator) and hasattr(updater, "replicas")):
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
