"""Stock's shifts: work out what they have set by now, from their counters."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np
from chainer.training import Trainer, extensions, triggers

from chainer_mgpu._runtime.messages import warn
from chainer_mgpu.checkpoint.state.serializers import Undo

_KINDS = (
    extensions.ExponentialShift, extensions.InverseShift, extensions.LinearShift,
    extensions.MultistepShift, extensions.PolynomialShift, extensions.StepShift,
    extensions.WarmupShift,
)  # fmt: skip
# What a shift holds that follows from the script's own value.
DERIVED = ("_init", "_warmup_start", "_last_value")


def entries_of(trainer: Trainer) -> list[Any]:
    """The trainer's shifts with their triggers, in the order of their calls."""
    entries = sorted(trainer._extensions.values(), key=lambda entry: entry.priority, reverse=True)
    return [entry for entry in entries if isinstance(entry.extension, _KINDS)]


def optimizer_of(shift: Any, trainer: Trainer) -> Any:
    return shift._optimizer or trainer.updater.get_optimizer("main")


def take_first_value(shift: Any, trainer: Trainer, undo: Undo) -> None:
    """Give it the first value that it would take from the optimizer at the start of a run."""
    twin = copy.copy(shift)
    next(kind for kind in _KINDS if isinstance(shift, kind)).initialize(twin, trainer)
    undo.remember(shift)
    for name in {"_init", "_warmup_start"} & vars(twin).keys():
        setattr(shift, name, getattr(twin, name))


def set_values(entries: Iterable[Any], trainer: Trainer, afresh: bool) -> None:
    """Give each shifted hyperparameter the value of the shift that wrote it last.

    ``afresh`` computes that value from the shift's first one, instead of taking the saved one.
    """
    writes: dict[tuple[Any, str], list[tuple[float | None, Any]]] = {}
    for entry in entries:
        shift = entry.extension
        if shift._t > 0:
            n_calls, value = _last_write(shift, trainer, afresh)
            when = _iteration_of_call(entry.trigger, n_calls, trainer.updater)
            writes.setdefault((optimizer_of(shift, trainer), shift._attr), []).append((when, value))
    for (optimizer, name), candidates in writes.items():
        # Of two in one iteration, the later extension wins.
        setattr(optimizer, name, max(reversed(candidates), key=lambda c: c[0] or 0)[1])
        if len(candidates) > 1 and any(when is None for when, _ in candidates):
            warn(
                f"It is not known which of {len(candidates)} shifts set {name} last. Until the "
                f"next one fires, {name} = {getattr(optimizer, name)}."
            )


def _iteration_of_call(trigger: Any, n_calls: int, updater: Any) -> float | None:
    """When ``trigger`` fired for the n-th time, if that can be known."""
    if type(trigger) is triggers.IntervalTrigger:
        position = trigger.period * n_calls
    elif type(trigger) is triggers.ManualScheduleTrigger and n_calls <= len(trigger.points):
        position = sorted(trigger.points)[n_calls - 1]
    else:
        return None
    if trigger.unit == "epoch":
        position *= updater.iteration / updater.epoch_detail
    return float(np.ceil(round(position, 6)))


def _last_write(shift: Any, trainer: Trainer, afresh: bool) -> tuple[int, Any]:
    """The number of the shift's last call that set a value, and that value."""
    if isinstance(shift, extensions.WarmupShift):
        length = shift._warmup_iter
        t = min(shift._t, length)
        return t, (t * shift._init + (length - t) * shift._warmup_start) / length
    if isinstance(shift, extensions.MultistepShift):
        return shift._t, shift._init * pow(shift._gamma, shift._current_step)
    if afresh:
        shift._t -= 1
        shift(trainer)
    return shift._t, shift._last_value
