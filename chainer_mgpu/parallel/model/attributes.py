"""What hangs on one link or variable, and whether any of it has changed since."""

from __future__ import annotations

import array
import logging
import operator
import types
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain, starmap
from typing import Any

import chainer
import numpy as np
from chainer.backends import cuda

from chainer_mgpu._runtime import walker
from chainer_mgpu.parallel.model.members import is_persistent_array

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

VARIABLES_OWN = frozenset((*vars(chainer.Parameter()), "_has_chainerx_array"))

_ATOMS = walker.ATOMS | {chainer.backend.CpuDevice}
_MEMBERS = (chainer.Link, chainer.Variable)
BUFFERS = (np.ndarray, bytearray, array.array)
_LONGEST_LIST_OF_LINKS = 1000


class Contents:
    """Live views of some mutable containers and host arrays, with what they held at first."""

    __slots__ = ("arrays", "items", "marks", "views")

    def __init__(self, views: list[Iterable[Any]], arrays: Iterable[Any] = ()) -> None:
        self.views = views
        self.items = list(chain.from_iterable(views))
        self.arrays = list(arrays)
        self.marks = list(map(_checksum, self.arrays))

    def is_unchanged(self) -> bool:
        now = list(chain.from_iterable(self.views))
        return (
            len(now) == len(self.items)
            and (all(map(operator.is_, now, self.items)) or all(map(is_same, now, self.items)))
            and all(map(operator.eq, map(_checksum, self.arrays), self.marks))
        )

    def include(self, other: Contents) -> None:
        self.views += other.views
        self.items += other.items
        self.arrays += other.arrays
        self.marks += other.marks


class Watched:
    """One value, with all that can be edited inside it.

    Args:
        for_copies: Without copies to keep alike, only a change of the members matters.

    Attributes:
        members: The links and variables in it, which are not looked into.
        on_gpu: Its CuPy arrays, each with a copy of its bytes.
    """

    __slots__ = ("contents", "members", "on_gpu", "value")

    def __init__(self, value: Any, for_copies: bool) -> None:
        self.value = value
        self.members: list[Any] = []
        views: list[Iterable[Any]] = []
        on_host, on_gpu = [], []
        constants: set[int] = set()
        for part in {id(part): part for _, part in walker.walk(value, _is_entered)}.values():
            if isinstance(part, _MEMBERS):
                self.members.append(part)
            elif _is_entered(part):
                views += walker.views(part)
                constants.update(map(id, _library_constants(part)))
            if for_copies and isinstance(part, BUFFERS) and getattr(part, "mode", "") != "r":
                on_host.append(part)
            elif for_copies and isinstance(part, cuda.ndarray) and id(part) not in constants:
                on_gpu.append(part)
        self.contents = Contents(views, on_host)
        self.on_gpu = [(part, _bytes_of(part, copy=True)) for part in on_gpu]
        if not (for_copies or self.members) and len(self.contents.items) > _LONGEST_LIST_OF_LINKS:
            self.contents = Contents([])

    def is_unchanged(self) -> bool:
        return self.contents.is_unchanged() and all(starmap(_has_bytes, self.on_gpu))


class SomeValues:
    """A live view of a part of a dictionary."""

    def __init__(self, source: Mapping[str, Any], names: list[str]) -> None:
        self._source = source
        self._names = names

    def __iter__(self) -> Iterator[Any]:
        return map(self._source.get, self._names)


class Snapshot:
    """The attributes of one link or variable at one moment, but for the values of ``ignored``.

    Args:
        earlier: From :meth:`without_members` of the last snapshot, to spare walking those again.
    """

    def __init__(
        self,
        owner: Any,
        for_copies: bool,
        ignored: Collection[str],
        earlier: Mapping[str, Watched] = types.MappingProxyType({}),
    ) -> None:
        self._live = vars(owner)
        self._ignored = ignored
        self._values = {name: value for name, value in self._live.items() if name not in ignored}
        own: list[Iterable[Any]] = [self._live.values()]
        if ignored:
            own = [self._live.keys(), SomeValues(self._live, list(self._values))]
        self._on_host = Contents(own)
        self.attributes: dict[str, Watched] = {}
        for name, value in self._values.items():
            if type(value) in _ATOMS or is_persistent_array(owner, name):  # those are broadcast
                continue
            watched = earlier.get(name)
            if watched is None or watched.value is not value or not watched.contents.is_unchanged():
                watched = Watched(value, for_copies)
            self.attributes[name] = watched
            self._on_host.include(watched.contents)
        self._on_gpu = [pair for found in self.attributes.values() for pair in found.on_gpu]

    def is_unchanged(self) -> bool:
        """It waits for the GPU if there are CuPy arrays to compare."""
        return self._on_host.is_unchanged() and all(starmap(_has_bytes, self._on_gpu))

    def accept_gpu_arrays(self) -> bool:
        """Take them as they are now, without waiting, and say whether the rest is unchanged."""
        for gpu_array, copy in self._on_gpu:
            with gpu_array.device:
                copy[...] = _bytes_of(gpu_array, copy=False)
        return self._on_host.is_unchanged()

    def members(self) -> dict[str, list[Any]]:
        """The links and variables under each attribute that has any."""
        return {name: found.members for name, found in self.attributes.items() if found.members}

    def without_members(self) -> dict[str, Watched]:
        return {name: found for name, found in self.attributes.items() if not found.members}

    def changed_names(self) -> list[str]:
        """Attributes that were set, edited inside or deleted."""
        names = [name for name in self._values if name not in self._live]
        for name, value in self._live.items():
            if name not in self._ignored and (
                name not in self._values
                or self._values[name] is not value
                or (name in self.attributes and not self.attributes[name].is_unchanged())
            ):
                names.append(name)
        return names


def is_same(a: Any, b: Any) -> bool:
    """A schedule may assign an equal number at every step."""
    return a is b or (type(a) is type(b) and isinstance(a, int | float | np.number) and a == b)


def _is_entered(value: Any) -> bool:
    if isinstance(value, types.FunctionType):  # threads share all other functions
        return any(isinstance(part, _MEMBERS) for _, part in walker.parts(value))
    return not isinstance(value, FOREIGN + _MEMBERS)


def _library_constants(holder: Any) -> list[Any]:
    """What is not the user's to edit, as SSD's default boxes, is not worth a wait for the GPU."""
    if not type(holder).__module__.startswith(("chainercv.", "chainer_mgpu.")):
        return []
    return [part for name, part in walker.parts(holder) if str(name).startswith("_")]


def _checksum(buffer: Any) -> int:
    if isinstance(buffer, np.ndarray) and (buffer.dtype.hasobject or not buffer.flags.c_contiguous):
        buffer = np.asarray(buffer).tobytes()
    return zlib.crc32(buffer)


def _bytes_of(gpu_array: Any, copy: bool) -> Any:
    with gpu_array.device:
        return (gpu_array.flatten() if copy else gpu_array.ravel()).view(np.uint8)


def _has_bytes(gpu_array: Any, copy: Any) -> bool:
    with gpu_array.device:
        return bool((_bytes_of(gpu_array, copy=False) == copy).all())
