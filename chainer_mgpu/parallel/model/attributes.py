"""What hangs on one link, and whether any of it has changed since."""

from __future__ import annotations

import collections
import functools
import logging
import operator
import types
import zlib
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from typing import Any

import chainer
import numpy as np
from chainer.backends import cuda

# Objects that a model may point to but does not own: never copied for a thread, never watched.
FOREIGN = (
    type,
    types.ModuleType,
    logging.Logger,
    chainer.Optimizer,
    chainer.Reporter,
    chainer.dataset.DatasetMixin,
    chainer.dataset.Iterator,
    chainer.training.Trainer,
    chainer.training.Updater,
)

# Watching costs time at every step, so edits inside larger values go unseen.
MAX_DEPTH = 5
MAX_ITEMS = 100_000
MAX_ARRAY_BYTES = 1 << 20

_ATOMS = frozenset(
    (type(None), bool, int, float, str, bytes, types.FunctionType, chainer.backend.CpuDevice)
)


class _Contents:
    """Live views of some mutable containers and arrays, with what they held at first."""

    __slots__ = ("arrays", "items", "marks", "views")

    def __init__(self, views: list[Iterable[Any]], arrays: list[Any]) -> None:
        self.views = views
        self.items = list(chain.from_iterable(views))
        self.arrays = arrays
        self.marks = [_mark(array) for array in arrays]

    def is_unchanged(self) -> bool:
        now = list(chain.from_iterable(self.views))
        return (
            len(now) == len(self.items)
            and all(map(operator.is_, now, self.items))
            and all(map(_has_mark, self.arrays, self.marks))
        )


class Watched:
    """One value, with all that can be edited inside it."""

    __slots__ = ("contents", "members", "value")

    def __init__(self, value: Any, watch_arrays: bool) -> None:
        self.value = value
        self.members: list[Any] = []  # links and variables
        self.contents = _Contents([], [])
        self._visit(value, MAX_DEPTH, set())
        # Comparing on a GPU means waiting for it, so only the link's own arrays are compared.
        arrays = [a for a in self.contents.arrays if a is value or isinstance(a, np.ndarray)]
        self.contents = _Contents(self.contents.views, arrays if watch_arrays else [])

    def _visit(self, value: Any, depth: int, seen: set[int]) -> None:
        if type(value) in _ATOMS or id(value) in seen:
            return
        seen.add(id(value))
        if isinstance(value, chainer.Link | chainer.Variable):
            self.members.append(value)
        elif isinstance(value, np.ndarray | cuda.ndarray):
            if value.nbytes <= MAX_ARRAY_BYTES:
                self.contents.arrays.append(value)
        elif depth:
            for view in _views(value):
                if len(view) <= MAX_ITEMS:
                    if not isinstance(view, tuple):
                        self.contents.views.append(view)
                    for item in view:
                        self._visit(item, depth - 1, seen)


class _SomeValues:
    """A live view of a part of a dictionary."""

    def __init__(self, source: dict[str, Any], names: list[str]) -> None:
        self._source = source
        self._names = names

    def __iter__(self) -> Iterator[Any]:
        return map(self._source.get, self._names)


class Snapshot:
    """The instance attributes of one link at one moment, but for the values of ``ignored``."""

    def __init__(self, link: chainer.Link, watch_arrays: bool, ignored: Collection[str]) -> None:
        self._live = vars(link)
        self._ignored = ignored
        self._values = {name: value for name, value in self._live.items() if name not in ignored}
        own: list[Iterable[Any]] = [self._live.values()]
        if ignored:
            own = [self._live.keys(), _SomeValues(self._live, list(self._values))]
        self._attributes = {
            name: Watched(value, watch_arrays and name not in link._persistent)
            for name, value in self._values.items()
            if type(value) not in _ATOMS
        }
        parts = [attribute.contents for attribute in self._attributes.values()]
        self._all = _Contents([*own, *(v for p in parts for v in p.views)], [])
        self._all.arrays = [array for part in parts for array in part.arrays]
        self._all.marks = [mark for part in parts for mark in part.marks]
        self.is_unchanged = self._all.is_unchanged

    def members(self) -> dict[str, list[Any]]:
        """The links and variables under each attribute that has any."""
        return {name: found.members for name, found in self._attributes.items() if found.members}

    def changed_names(self) -> list[str]:
        """Attributes that were set, edited inside or deleted."""
        names = [name for name in self._values if name not in self._live]
        for name, value in self._live.items():
            if name not in self._ignored and (
                name not in self._values
                or self._values[name] is not value
                or (name in self._attributes and not self._attributes[name].contents.is_unchanged())
            ):
                names.append(name)
        return names


def _views(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [value.keys(), value.values()]
    if isinstance(value, tuple | list | set | collections.deque):
        return [value]
    if isinstance(value, functools.partial):
        return [value.args, value.keywords.values()]
    if isinstance(value, types.MethodType):
        return [(value.__self__,)]
    if isinstance(value, FOREIGN) or not isinstance(getattr(value, "__dict__", None), dict):
        return []
    return [vars(value).values()]


def _mark(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return zlib.crc32(array.tobytes())
    with array.device:
        return array.flatten().view(np.uint8)


def _has_mark(array: Any, mark: Any) -> bool:
    if isinstance(array, np.ndarray):
        return bool(_mark(array) == mark)
    with array.device:
        return bool((_mark(array) == mark).all())
