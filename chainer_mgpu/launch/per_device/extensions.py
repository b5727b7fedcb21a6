"""Only the first process reports. What may change the training runs in all."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import chainer
from chainer import training
from chainer.training import extensions, triggers
from chainer.training.extensions._snapshot import _Snapshot

from chainer_mgpu._runtime.ranks import Ranks
from chainer_mgpu.launch.context import Context
from chainer_mgpu.launch.patching import Stock, around
from chainer_mgpu.launch.per_device import observations
from chainer_mgpu.launch.per_device.batches import Batches
from chainer_mgpu.launch.processes.communicator import LocalCommunicator

_REPORTS = (
    *(_Snapshot, extensions.DumpGraph, extensions.PlotReport, extensions.PrintReport),
    *(extensions.ProgressBar, extensions.VariableStatisticsPlot),
)
_ALIKE_EVERYWHERE = (triggers.IntervalTrigger, triggers.ManualScheduleTrigger, triggers.OnceTrigger)


def install(context: Context, comm: LocalCommunicator, batches: Batches) -> None:
    if comm.size == 1:
        return
    ranks = Ranks(comm)
    is_training = threading.Event()

    @around(training.Trainer, "_run")  # once a checkpointer has seen the script's own objects
    def run(stock: Stock, trainer: training.Trainer, *args: Any, **kwargs: Any) -> None:
        with contextlib.ExitStack() as undo:
            is_training.set()
            undo.callback(is_training.clear)
            if not context.uses_chainermn:
                context.tell("Only the first process prints, and writes reports and snapshots.")
                for name, entry in trainer._extensions.items():
                    _adapt(name, entry, ranks, batches, undo)
            stock(trainer, *args, **kwargs)

    def save(stock: Stock, *args: Any, **kwargs: Any) -> None:
        if is_training.is_set() or context.uses_chainermn:
            stock(*args, **kwargs)
        else:
            _in_turns(ranks, stock.__name__, stock, *args, **kwargs)

    around(chainer.serializers.npz, "save_npz")(save)
    around(chainer.serializers.hdf5, "save_hdf5")(save)


class _StandIn:
    """An extension or trigger that is called another way."""

    def __init__(self, target: Any, call: Callable[[training.Trainer], Any]) -> None:
        self._stood_in_for = target
        self._call = call

    def __call__(self, trainer: training.Trainer) -> Any:
        return self._call(trainer)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stood_in_for, name)


def _adapt(
    name: str, entry: Any, ranks: Ranks, batches: Batches, undo: contextlib.ExitStack
) -> None:
    extension, trigger = entry.extension, entry.trigger
    package = getattr(extension, "__module__", "").partition(".")[0]
    call: Callable[..., Any] | None = None
    if isinstance(extension, extensions.LogReport):
        if ranks.rank > 0:
            extension._log_name = None  # the script's own extensions may read its log
    elif isinstance(extension, _REPORTS):
        if ranks.rank > 0:
            call = _do_nothing
            extension._snapshot_on_error = False
    elif isinstance(extension, extensions.Evaluator):
        call = functools.partial(_evaluate, ranks, name, extension)
    elif package == "chainer_mgpu":
        return
    elif package != "chainer":
        in_turns = functools.partial(_in_turns, ranks, f'extension "{name}"', extension)
        call = batches.whole()(in_turns)
    if call is not None:
        undo.callback(setattr, entry, "extension", extension)
        entry.extension = _StandIn(extension, call)
    if trigger is not None and not isinstance(trigger, _ALIKE_EVERYWHERE):
        undo.callback(setattr, entry, "trigger", trigger)
        entry.trigger = _StandIn(trigger, functools.partial(_ask_the_first, ranks, name, trigger))


def _do_nothing(trainer: training.Trainer) -> None:
    pass


def _ask_the_first(ranks: Ranks, name: str, trigger: Any, trainer: training.Trainer) -> bool:
    return ranks.gather(f'the trigger of "{name}"', bool(trigger(trainer)))[0]


def _evaluate(ranks: Ranks, name: str, evaluator: Any, trainer: training.Trainer) -> None:
    """A hook may reset the model, so all evaluate. A subclass may write files, so only one does."""
    if ranks.rank == 0 or type(evaluator) is extensions.Evaluator:
        evaluator(trainer)
    first = ranks.gather(f'extension "{name}"', observations.scalars(trainer.observation))[0]
    if ranks.rank > 0:
        for key, value in first.items():
            observations.put(trainer.observation, key, value)


def _in_turns(ranks: Ranks, topic: str, action: Stock, /, *args: Any, **kwargs: Any) -> None:
    """No two write a file at once, and the first process's stays."""
    for rank in reversed(range(ranks.size)):
        if rank == ranks.rank:
            action(*args, **kwargs)
        ranks.gather(topic, None)
