"""Exact saves and resumes for a training loop that has no ``Trainer``."""

from __future__ import annotations

import os
import time
import weakref
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import chainer
from chainer import training
from chainer.training import StandardUpdater  # now, as `run` replaces that name

from chainer_mgpu.checkpoint.checkpointer import Checkpointer
from chainer_mgpu.errors import InputError

# By folder. A loop that an error has left is never told, and its steps may still have a name.
_loops: weakref.WeakValueDictionary[str, Checkpointer] = weakref.WeakValueDictionary()


def resumable_steps(
    length: int | tuple[float, str],
    out: str | os.PathLike[str],
    optimizer: chainer.Optimizer | Mapping[str, chainer.Optimizer],
    iterator: chainer.dataset.Iterator | Mapping[str, chainer.dataset.Iterator] | None = None,
    *,
    replicas: Any = None,
    state: dict[str, Any] | None = None,
    every: int | tuple[float, str] | None = None,
    keep: int | None = 3,
    script_wins: Collection[str] = (),
) -> Iterator[int]:
    """Count the steps of a loop from 0, or from where the newest checkpoint in ``out`` left it.

    Between two steps it saves as :class:`Checkpointer` does: the optimizers, their models, the
    iterators and the random generators. A step that ends in ``break`` or an error is not saved.

    Args:
        length: The number of steps, or such as ``(20, "epoch")`` of the iterator.
        optimizer: One, or several by name.
        iterator: One, or several by name. Epochs are those of ``"main"``, or else of the first.
        replicas: The :class:`Replicas` that compute the gradient, if any.
        state: The loop's own plain data, such as running sums. A resume fills this very dict.
        every: When to save, in the form of ``length``. By default, as ``Checkpointer`` does.
        keep: How many of the newest checkpoints stay. None keeps all.
        script_wins: As in :meth:`Checkpointer.maybe_load`.
    """
    updater = _Loop(_by_name(iterator), _by_name(optimizer), replicas, state)
    trainer = training.Trainer(updater, _period("length", length, updater), os.fspath(out))
    checkpointer = Checkpointer(keep=keep)
    trainer.extend(
        checkpointer, trigger=None if every is None else _period("every", every, updater)
    )
    checkpointer.maybe_load(trainer, script_wins=script_wins)
    return _steps(trainer, checkpointer)


def _steps(trainer: training.Trainer, checkpointer: Checkpointer) -> Iterator[int]:
    is_due = trainer._extensions[checkpointer.name].trigger
    trainer._start_at = time.perf_counter()
    folder = os.path.realpath(trainer.out)
    if (earlier := _loops.get(folder)) is not None:
        earlier.finalize()
    _loops[folder] = checkpointer
    with checkpointer._running(trainer) as lifecycle:
        lifecycle.after_initialize()
        while not lifecycle.between_steps():
            yield int(trainer.updater.iteration)
            if lifecycle.is_closed:
                raise InputError(f"A later loop of this process has taken over {trainer.out}.")
            trainer.updater.iteration += 1
            if is_due(trainer):
                checkpointer(trainer)


class _Loop(training.Updater):
    """The loop's objects, laid out as an updater's."""

    _unsaved_attributes = ("replicas", "main_iterator")

    def __init__(
        self, iterators: dict[str, Any], optimizers: dict[str, Any], replicas: Any, state: Any
    ) -> None:
        self.iteration = 0
        self.replicas = replicas
        self.state = state  # a checkpoint saves every attribute that changes
        self.main_iterator = iterators.get("main", next(iter(iterators.values()), None))
        self._iterators = iterators
        self._optimizers = optimizers
        for name, optimizer in optimizers.items():
            if getattr(optimizer, "target", None) is None:
                raise InputError(
                    f'Optimizer "{name}" has no model. Pass an optimizer after its setup(model).'
                )

    @property
    def epoch_detail(self) -> float:
        return getattr(self.main_iterator, "epoch_detail", 0.0)

    def get_all_optimizers(self) -> dict[str, Any]:
        return dict(self._optimizers)

    def serialize(self, serializer: chainer.AbstractSerializer) -> None:
        StandardUpdater.serialize(self, serializer)
        if self.replicas is not None:
            self.replicas.serialize(serializer["mgpu"])


def _by_name(given: Any) -> dict[str, Any]:
    if given is None:
        return {}
    return dict(given) if isinstance(given, Mapping) else {"main": given}


def _period(name: str, value: Any, loop: _Loop) -> tuple[float, str]:
    is_pair = isinstance(value, tuple) and len(value) == 2
    number, unit = value if is_pair else (value, "iteration")
    if not isinstance(number, int | float) or number <= 0 or unit not in ("iteration", "epoch"):
        raise InputError(f'{name}={value!r}: give a number of steps, or such as (5, "epoch").')
    if unit == "epoch" and not hasattr(loop.main_iterator, "epoch_detail"):
        raise InputError(f"{name}={value!r} needs an iterator that counts epochs. Pass one.")
    return number, unit
