"""Find the state of an object that has no ``serialize``, or only a stock one with gaps.

The rule: instance attributes that are plain data can be saved, following nested triggers and other
callables. Anything else is only watched, so that a change in it can be reported.
"""

from __future__ import annotations

import argparse
import contextlib
import datetime
import enum
import functools
import io
import itertools
import logging
import numbers
import types
from collections import deque
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import chainer
import numpy as np
from chainer import training
from chainer.training import extensions
from chainer.training.extensions import variable_statistics_plot

from chainer_mgpu._runtime import walker
from chainer_mgpu._runtime.walker import Address
from chainer_mgpu.checkpoint.state.serializers import Recorder
from chainer_mgpu.checkpoint.storage.values import SCALARS, NotPlain, digest, freeze

_NOT_STATE = (
    type, types.ModuleType, io.IOBase, logging.Logger, training.Trainer, training.Updater,
    chainer.backend.Device, chainer.optimizer.Hyperparameter, chainer.dataset.DatasetMixin,
    extensions.snapshot_writers.Writer,
)  # fmt: skip
_SHOWN_BY_REPR = (np.generic, numbers.Number, enum.Enum, datetime.date, datetime.timedelta, range)
_MARKED_WHOLE = (
    *SCALARS, *_SHOWN_BY_REPR, Path, argparse.Namespace, Iterator, chainer.dataset.Iterator,
    chainer.Variable,
)  # fmt: skip
_STOCK_HELPERS = (variable_statistics_plot.Reservoir, chainer.optimizer._Hookable)
_POSITION = {"_state", "_previous_epoch_detail", "order_sampler"}
# Attributes that belong to one process, or that are saved another way.
_SKIPPED: dict[Any, Collection[str]] = {
    extensions.PrintReport: {"_header"},
    extensions.ProgressBar: {"_pbar", "_recent_timing"},
    training.triggers.OnceTrigger: {"_flag_resumed"},
    chainer.UpdateRule: {"_state", "_fp32_param", "t"},
    chainer.Optimizer: {"t", "epoch"},
    training.Updater: {"_iterators", "_optimizers", "iteration"},
    chainer.dataset.Iterator: {"dataset", "_orders_ahead"},
    chainer.iterators.SerialIterator: _POSITION,
    chainer.iterators.MultithreadIterator: {*_POSITION, "_next", "_next_state", "_pool"},
    chainer.iterators.MultiprocessIterator: {*_POSITION, "_comm", "_prefetch_loop", "_finalized"},
}
_ever_changing = itertools.count()


class Slot(NamedTuple):
    """One value. ``mark`` changes when it does, and ``how`` says how it is saved."""

    value: Any
    mark: str
    how: Literal["plain", "serialize", "watch"]


def has_own_serialize(target: Any) -> bool:
    """Whether someone other than Chainer wrote the object's ``serialize``."""
    method = getattr(target, "serialize", None)
    return callable(method) and not getattr(method, "__module__", "").startswith("chainer.")


def _inherits_our_serialize(kind: Any) -> bool:
    """Our updater and iterator save their own state, but not what a subclass adds."""
    if not issubclass(kind, (training.Updater, chainer.dataset.Iterator)):
        return False
    return getattr(kind.serialize, "__module__", "").startswith("chainer_mgpu.")


def needs_scan(target: Any) -> bool:
    """False where the object's own ``serialize`` is trusted to be complete."""
    if not has_own_serialize(target) or _inherits_our_serialize(type(target)):
        return True
    return any(
        kind.__module__.startswith(("chainer.training.extensions.", "chainer.training.triggers."))
        and "serialize" in vars(kind)
        for kind in type(target).__mro__
    )


@functools.cache
def unsaved_attributes(kind: type) -> frozenset[str]:
    """The attributes that a scan leaves out. Our classes list theirs in ``_unsaved_attributes``."""
    names: set[str] = set()
    for base in kind.__mro__:
        names.update(_SKIPPED.get(base, ()), vars(base).get("_unsaved_attributes", ()))
    return frozenset(names)


class AttributeScan:
    """The slots of ``root`` by address.

    Args:
        known: Names of the objects that are saved elsewhere, by ``id``.
    """

    def __init__(self, root: Any, known: dict[int, str]) -> None:
        self.slots: dict[Address, Slot] = {}
        self.objects: list[Any] = []
        self._known = known
        self._seen: set[int] = set()
        self._descend(root, ())

    def _watch(self, address: Address, value: Any, mark: str) -> None:
        self.slots[address] = Slot(value, mark, "watch")

    def _descend(self, target: Any, address: Address) -> None:
        self._seen.add(id(target))
        self.objects.append(target)
        if isinstance(target, types.MethodType):
            if not self._is_elsewhere(target.__self__) and id(target.__self__) not in self._seen:
                self._descend(target.__self__, (*address, "__self__"))
            return
        skipped = unsaved_attributes(type(target))  # type: ignore[arg-type]
        for name, value in walker.parts(target):
            if _is_hidden(target, name):
                if value is not None:
                    self._watch((*address, name), value, self._outline(value))
            elif name not in skipped:
                self._visit(value, (*address, name))

    def _visit(self, value: Any, address: Address) -> None:
        if type(value) in SCALARS:
            self.slots[address] = Slot(value, digest(value), "plain")
            return
        if self._is_elsewhere(value):
            self._watch(address, value, self._known.get(id(value), ""))
            return
        with contextlib.suppress(NotPlain):
            self.slots[address] = Slot(value, digest(freeze(value, copy=False)), "plain")
            return
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, (list, tuple, dict)):
            self._watch(address, value, f"{len(value)} items")
            for key, item in walker.parts(value):
                is_fixed = isinstance(value, tuple) and isinstance(item, (*SCALARS, np.generic))
                if is_fixed or _is_hidden(value, key):
                    self._watch((*address, key), item, self._outline(item))
                else:
                    self._visit(item, (*address, key))
        elif isinstance(value, chainer.dataset.Iterator):
            if getattr(value, "repeat", False):  # the others are reset before each pass
                self._record(value, address)
            if hasattr(value, "order_sampler"):
                self._visit(value.order_sampler, (*address, "order_sampler"))
        elif isinstance(value, (chainer.Link, chainer.Optimizer)):
            self._record(value, address)
        elif has_own_serialize(value):
            self._record(value, address)
            if needs_scan(value):
                self._descend(value, address)
        elif callable(value) or isinstance(value, _STOCK_HELPERS):
            self._watch(address, value, kind_of(value))
            self._descend(value, address)
        else:
            self._watch(address, value, self._outline(value))

    def _record(self, value: Any, address: Address) -> None:
        self.slots[address] = Slot(value, digest(record(value)), "serialize")

    def _is_elsewhere(self, value: Any) -> bool:
        if id(value) in self._known or isinstance(value, _NOT_STATE):
            return True
        if isinstance(value, chainer.Link):  # a wrapper or a shallow copy of the trained model
            return all(id(param._data) in self._known for param in value.params())
        if is_ours(value):  # replicas, workers, buffers
            return not callable(value) and not hasattr(value, "serialize")
        return False

    def _outline(self, root: Any) -> str:
        """A mark for a value that cannot be saved."""
        if not self._is_outlined_by_parts(root):
            return self._mark(root)
        found = walker.walk(root, self._is_outlined_by_parts, atoms=True)
        return digest(" ".join(self._mark(value) for _, value in found))

    def _is_outlined_by_parts(self, value: Any) -> bool:
        return not (isinstance(value, _MARKED_WHOLE) or self._is_elsewhere(value))

    def _mark(self, value: Any) -> str:
        """A mark for a value without its parts."""
        if type(value) in SCALARS or isinstance(value, _SHOWN_BY_REPR):
            return repr(value)
        if self._is_elsewhere(value) or isinstance(value, argparse.Namespace):
            return self._known.get(id(value), "")
        if isinstance(value, chainer.dataset.Iterator):
            return str(getattr(value, "epoch_detail", "")) if getattr(value, "repeat", 0) else ""
        if isinstance(value, Iterator):  # a generator's position cannot be seen
            return "" if hasattr(value, "write") else f"#{next(_ever_changing)}"
        if isinstance(value, (list, tuple, set, deque, dict)):
            return str(len(value))
        if isinstance(value, np.ndarray):
            is_on_disk = isinstance(value, np.memmap) and value.mode == "r"
            value = value.shape if is_on_disk else np.asarray(value)
        with contextlib.suppress(NotPlain):
            return digest(freeze(chainer.as_array(value), copy=False))
        return kind_of(value)


def is_ours(value: Any) -> bool:
    return type(value).__module__.startswith("chainer_mgpu.")


def kind_of(target: Any) -> str:
    """The name of a function, or of an object's class."""
    is_function = isinstance(target, (types.FunctionType, types.MethodType))
    return target.__name__ if is_function else type(target).__name__


def record(target: Any) -> dict[str, Any]:
    recorder = Recorder()
    target.serialize(recorder)
    return recorder.values


def _is_hidden(holder: Any, step: str | int) -> bool:
    """Whether a part is no attribute, index or plain key: a closure, a default, an argument."""
    is_argument = isinstance(holder, functools.partial) and step not in vars(holder)
    return is_argument or str(step).startswith(("<", "__defaults__", "__kwdefaults__"))
