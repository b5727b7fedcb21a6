"""What hangs on one link, and whether any of it has changed since."""

from __future__ import annotations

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

from chainer_mgpu._runtime import walker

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

_ATOMS = walker.ATOMS | {types.FunctionType, chainer.backend.CpuDevice}
_NOT_ENTERED = (*FOREIGN, chainer.Link, chainer.Variable, types.FunctionType)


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
        views: list[Iterable[Any]] = []
        arrays = []
        for part in {id(part): part for _, part in walker.walk(value, _is_entered)}.values():
            if isinstance(part, chainer.Link | chainer.Variable):
                self.members.append(part)
            elif _is_entered(part):
                views += walker.views(part)
            # Comparing on a GPU means waiting for it, so only the link's own arrays are compared.
            if isinstance(part, np.ndarray) or (isinstance(part, cuda.ndarray) and part is value):
                arrays.append(part)
        self.contents = _Contents(views, arrays if watch_arrays else [])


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


def _is_entered(value: Any) -> bool:
    return not isinstance(value, _NOT_ENTERED)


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
