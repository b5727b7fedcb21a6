"""Find the state that no ``serialize`` covers: attributes, closures, globals and a data set's.

The rule: plain data can be saved, wherever in the user's objects it lies. Anything else is only
marked, so that a change in it refuses a resume.
"""

from __future__ import annotations

import collections
import contextlib
import dis
import enum
import itertools
import types
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

import chainer
from chainer.training import extensions

from chainer_mgpu._runtime import walker
from chainer_mgpu._runtime.walker import Address
from chainer_mgpu.checkpoint.state import marks, scope
from chainer_mgpu.checkpoint.state.scope import Known, is_ours, kind_of
from chainer_mgpu.checkpoint.state.serializers import ARRAYS, Lister
from chainer_mgpu.checkpoint.storage.values import SCALARS, NotPlain, digest

_CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)
_MOST_ITEMS = 1000  # of a container that is not plain; a longer one is marked as a whole
_MOST_STEPS = 50  # of an address; what lies deeper is marked as a whole too
_MOST_BYTES_OF_DATA = 256 << 20  # a larger value in a data set is not copied at every save
_ever_changing = itertools.count()


class Slot(NamedTuple):
    """One value. ``mark`` changes when it does, and ``how`` says how it is saved, if it is."""

    value: Any
    mark: str
    how: Literal["plain", "log", "serialize", "reference", "never"]


class AttributeScan:
    """Fill it with one of the three public methods.

    Attributes:
        holders: The objects whose parts have slots.
        code: The user's functions and classes that were met.
        gpu_generators: CuPy's, whose state cannot be read.
    """

    def __init__(self, known: Known) -> None:
        self.slots: dict[Address, Slot] = {}
        self.holders: dict[Address, Any] = {}
        self.code: list[Any] = []
        self.gpu_generators: list[Any] = []
        self._known = known
        self._seen: set[int] = set()

    def attributes(self, target: Any, address: Address = ()) -> None:
        self._seen.add(id(target))
        self.holders[address] = target
        if isinstance(target, chainer.Link):
            self._links(target, address)
        elif isinstance(target, chainer.Variable):
            self._visit(target.array, (*address, "array"))
        else:
            self._parts(target, address, walker.parts(target))

    def data(self, iterator: Any, address: Address = ()) -> None:
        self.holders[address] = iterator
        if hasattr(iterator, "dataset"):
            self._visit(iterator.dataset, (*address, "dataset"), is_root=not address)

    def globals(self, code: Iterable[Any]) -> None:
        """The attributes of these classes, and the globals that they and these functions name."""
        self.code += dict.fromkeys(code)
        for each in self.code:  # which grows
            if isinstance(each, type):
                self._class(each)
            else:
                self._named(each.__globals__, *_names_in(each.__code__))

    def _links(self, model: chainer.Link, address: Address) -> None:
        known = self._known.names
        found = [pair for pair in model.namedlinks() if not address or id(pair[1]) not in known]
        self._seen.update(id(link) for _, link in found)
        for path, link in found:
            saved = {*link._params, *link._persistent}
            parts = [(name, part) for name, part in walker.parts(link) if name not in saved]
            if id(link) in known:  # its variables are its recurrent state
                parts = [pair for pair in parts if type(pair[1]) is not chainer.Variable]
            self.holders[(*address, path)] = link
            self._parts(link, (*address, path), parts)

    def _parts(self, holder: Any, address: Address, parts: list[tuple[Any, Any]]) -> None:
        self._note_code(holder)
        skipped = scope.unsaved_attributes(type(holder))  # type: ignore[arg-type]
        is_in_data = "dataset" in address
        keeps_no_state = is_ours(holder) and (is_in_data or isinstance(holder, chainer.Link))
        for name, part in parts:
            if name in skipped or (is_in_data and "cache" in str(name).lower()):
                continue
            if keeps_no_state and not _may_be_the_users(name, part):
                continue
            if name == "_log" and isinstance(holder, extensions.LogReport):
                mark = f"{len(part)} {marks.mark_object(part[-1:], self._known.is_left_out)}"
                self.slots[(*address, name)] = Slot(part, mark, "log")
            else:
                self._visit(part, (*address, name))

    def _visit(self, value: Any, address: Address, is_root: bool = False) -> None:
        if type(value) in SCALARS:
            self.slots[address] = Slot(value, digest(value), "plain")
            return
        if not is_root and self._is_left_out(value, address):
            name = self._known.names.get(id(value), "")
            self.slots[address] = Slot(value, name, "reference" if name else "never")
            return
        with contextlib.suppress(NotPlain, RecursionError):
            mark, size = marks.mark_plain(value)
            is_too_large = size > _MOST_BYTES_OF_DATA and "dataset" in address
            if not (is_too_large and isinstance(value, tuple)):
                is_unfit = is_too_large or self._has_ids_for_keys(value)
                self.slots[address] = Slot(value, mark, "never" if is_unfit else "plain")
                return
        if len(address) > _MOST_STEPS:
            mark = marks.mark_object(value, self._known.is_left_out)
            self.slots[address] = Slot(value, mark, "never")
            return
        self.slots[address] = Slot(value, self._mark(value), "never")
        if id(value) not in self._seen:
            self._seen.add(id(value))
            self._enter(value, address)

    def _mark(self, value: Any) -> str:
        """For what is not plain. If its parts get slots, they are left out."""
        if isinstance(value, _CONTAINERS):
            if len(value) > _MOST_ITEMS or isinstance(value, set | frozenset):
                return marks.mark_object(value, self._known.is_left_out) or f"{len(value)} items"
            return "a dict" if isinstance(value, dict) else f"{len(value)} items"
        if isinstance(value, enum.Enum):
            return repr(value)
        if self._known.is_open(value):
            return kind_of(value)
        is_on_gpu = scope.package_of(value) == "cupy"
        if is_on_gpu and kind_of(value) == "RandomState":
            self.gpu_generators.append(value)
            return ""
        mark = marks.mark_object(value, self._known.is_left_out)
        if not mark and (isinstance(value, Iterator) or (is_on_gpu and hasattr(value, "random"))):
            return f"#{next(_ever_changing)}"  # its position cannot be seen
        return mark

    def _enter(self, value: Any, address: Address) -> None:
        if isinstance(value, _CONTAINERS):
            if len(value) <= _MOST_ITEMS and not isinstance(value, set | frozenset):
                self.attributes(value, address)
        elif isinstance(value, chainer.dataset.Iterator):
            self.data(value, address)
            if getattr(value, "repeat", False):  # the others are reset before each pass
                self._record(value, address)
            if hasattr(value, "order_sampler"):
                self._visit(value.order_sampler, (*address, "order_sampler"))
        else:
            is_stock = isinstance(value, (chainer.Link, chainer.Optimizer))
            has_own = hasattr(type(value), "serialize") and scope.has_own_serialize(value)
            is_recorded = (is_stock or has_own) and self._record(value, address)
            if is_recorded and not scope.needs_scan(value):
                return
            if self._known.is_open(value) and not isinstance(value, enum.Enum):
                self.attributes(value, address)

    def _record(self, value: Any, address: Address) -> bool:
        """False if its ``serialize`` is another library's idea of that word, or is not ready."""
        try:
            values = own_values(value, self._known)
        except Exception:
            return False
        mark = marks.mark_object(values, self._known.is_left_out)
        self.slots[address] = Slot(value, mark, "serialize")
        return True

    def _is_left_out(self, value: Any, address: Address) -> bool:
        if isinstance(value, type) and self._known.is_users(value.__module__):
            self._add_code(value)
        if self._known.is_left_out(value):
            return True
        if is_ours(value) and "dataset" not in address:  # replicas, workers, buffers
            return not callable(value) and not hasattr(value, "serialize")
        return False

    def _has_ids_for_keys(self, value: Any) -> bool:
        """As an average by ``id(param)`` has. They mean nothing to another process."""
        return isinstance(value, dict) and next(iter(value), None) in self._known.names

    def _note_code(self, holder: Any) -> None:
        if isinstance(holder, types.FunctionType):
            if self._known.is_users(holder.__globals__.get("__name__")):
                self.code.append(holder)
            return
        for kind in type(holder).__mro__:
            if self._known.is_users(kind.__module__):
                self._add_code(kind)

    def _add_code(self, kind: type) -> None:
        if kind not in self.code:
            self.code.append(kind)

    def _class(self, kind: type) -> None:
        address = (f"<class {kind.__qualname__}>",)
        self.holders[address] = kind
        for name, member in vars(kind).items():
            member = member.fget if isinstance(member, property) else member
            member = member.__func__ if isinstance(member, staticmethod | classmethod) else member
            if isinstance(member, types.FunctionType) or not name.startswith("__"):
                self._visit(member, (*address, name))

    def _named(self, namespace: dict[str, Any], names: set[str], attributes: set[str]) -> None:
        address = (f"<module {namespace.get('__name__')}>",)
        self.holders.setdefault(address, namespace)
        for name in sorted(names & namespace.keys()):
            value = namespace[name]
            if isinstance(value, types.ModuleType):
                if self._known.is_users(value.__name__):
                    self._named(vars(value), attributes, attributes - {name})
            elif (*address, name) not in self.slots:
                self._visit(value, (*address, name))


def own_values(target: Any, known: Known) -> dict[str, Any]:
    """What its ``serialize`` gives, without the parameters that it shares with a trained model."""
    lister = Lister()
    target.serialize(lister)
    if isinstance(target, chainer.Link):
        for name, param in target.namedparams():
            if id(param._data) in known.names:
                lister.values.pop(name.lstrip("/"), None)
    return lister.values


def _may_be_the_users(name: Any, part: Any) -> bool:
    """Of a part of one of our links or data sets: a setting, a transform or a wrapped data set."""
    if type(part) in SCALARS:
        return not str(name).startswith("_")
    if isinstance(part, (*_CONTAINERS, *ARRAYS)):
        return False
    return callable(part) or hasattr(type(part), "__getitem__")


def _names_in(code: types.CodeType) -> tuple[set[str], set[str]]:
    """The globals that a function names, and all its names, which may be a module's attributes."""
    names: set[str] = set()
    attributes: set[str] = set()
    for each in _code_objects(code):
        attributes.update(each.co_names)
        names.update(i.argval for i in dis.get_instructions(each) if i.opname.endswith("_GLOBAL"))
    return names, attributes


def _code_objects(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _code_objects(constant)
