"""Walk a user's objects: all that Python lets one read in them, at any depth and of any size.

An address is the steps from a root to a value: attribute names, indices, dict keys, and names in
angle brackets for the rest, such as ``"<closure rate>"``. Checkpoints store addresses.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

Address = tuple[str | int, ...]

ATOMS = frozenset((type(None), bool, int, float, complex, str, bytes))
_COLLECTIONS = (list, tuple, collections.deque, set, frozenset)
_BUILT_IN_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.FunctionType: ("__defaults__", "__kwdefaults__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
}


def walk(
    root: Any, enters: Callable[[Any], bool], atoms: bool = False
) -> Iterator[tuple[Address, Any]]:
    """Yield ``root`` and what it holds, depth first and in a stable order but for sets.

    An object comes once for each place that holds it, and is entered at the first.

    Args:
        enters: Whether to look into an object. Modules and classes are never entered.
        atoms: Whether numbers, texts and None are yielded too.
    """
    entered: dict[int, Any] = {}
    pending: list[tuple[Address, Any]] = [((), root)]
    while pending:
        address, value = pending.pop()
        yield address, value
        if type(value) in ATOMS or id(value) in entered or not enters(value):
            continue
        entered[id(value)] = value
        for step, part in reversed(parts(value)):
            if atoms or type(part) not in ATOMS:
                pending.append(((*address, step), part))


def parts(value: Any) -> list[tuple[str | int, Any]]:
    """What ``value`` holds directly, each with the step to it.

    An object that is written in C, such as an array of numbers or a lock, has no parts.
    """
    found: list[tuple[str | int, Any]] = []
    if isinstance(value, dict):
        for key, item in list(value.items()):
            if type(key) in (str, int):
                found.append((key, item))
            else:
                found += [(f"<key {key!r}>", key), (f"<{key!r}>", item)]
    elif isinstance(value, _COLLECTIONS):
        found += enumerate(list(value))
    elif _holds_objects(value):
        found += enumerate(value.flat)
    elif (own := attributes(value)) is not None:
        found += own.items()
    return found + list(_hidden_parts(value))


def views(value: Any) -> list[Iterable[Any]]:
    """Live iterables of the names and values that :func:`parts` lists, for comparing quickly."""
    found: list[Iterable[Any]] = []
    if isinstance(value, dict):
        found += [value.keys(), value.values()]
    elif isinstance(value, list | collections.deque | set):
        found.append(value)
    elif _holds_objects(value):
        found.append(_Live(lambda: value.flat))
    elif (own := attributes(value)) is not None:
        found += [own.keys(), own.values()]
    if _hidden_names(type(value)) or _is_container_with_attributes(value):  # type: ignore[arg-type]
        found.append(_Live(lambda: (part for _, part in _hidden_parts(value))))
    return found


def attributes(value: Any) -> dict[str, Any] | None:
    """An object's live ``__dict__``, found without running the user's ``__getattr__``."""
    if isinstance(value, type | types.ModuleType | types.MethodType):
        return None
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None
    return found if isinstance(found, dict) else None


def follow(root: Any, address: Iterable[str | int]) -> Any:
    """The value at an address. Raises ``LookupError`` if there is none."""
    for step in address:
        is_key = isinstance(root, dict) and step in root
        is_index = isinstance(root, list | tuple) and isinstance(step, int)
        root = root[step] if is_key or is_index else dict(parts(root))[step]
    return root


def put(holder: Any, step: str | int, value: Any) -> bool:
    """Replace or add one part of ``holder``, and say whether that was possible."""
    if isinstance(holder, dict):
        keys: dict[str | int, Any] = {}
        if step not in holder:
            keys = {f"<{key!r}>": key for key in holder}
        holder[keys.get(step, step)] = value
    elif isinstance(step, int):
        target = holder.flat if _holds_objects(holder) else holder
        try:
            target[step] = value
        except (TypeError, IndexError):  # a tuple or a set; a shorter list
            return False
    elif step in _cells(holder):
        _cells(holder)[step].cell_contents = value
    elif step.startswith("<"):
        return False
    else:
        try:
            setattr(holder, step, value)
        except AttributeError:
            return False
    return True


def spell(address: Address) -> str:
    return ".".join(map(str, address))


class _Live:
    def __init__(self, read: Callable[[], Iterable[Any]]) -> None:
        self._read = read

    def __iter__(self) -> Iterator[Any]:
        return iter(self._read())


def _holds_objects(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object


def _is_container_with_attributes(value: Any) -> bool:
    return isinstance(value, (dict, *_COLLECTIONS)) and bool(attributes(value))


def _hidden_parts(value: Any) -> Iterator[tuple[str, Any]]:
    for name in _hidden_names(type(value)):  # type: ignore[arg-type]
        with contextlib.suppress(AttributeError):  # an empty slot
            yield name, object.__getattribute__(value, name)
    for step, cell in _cells(value).items():
        with contextlib.suppress(ValueError):  # not assigned yet
            yield step, cell.cell_contents
    if _is_container_with_attributes(value):
        yield "<attributes>", vars(value)


@functools.cache
def _hidden_names(kind: type) -> list[str]:
    """The attributes of a class's objects that are not in their ``__dict__``."""
    names: list[str] = []
    for base in kind.__mro__:
        members = vars(base)
        if base in _BUILT_IN_ATTRIBUTES:
            names += _BUILT_IN_ATTRIBUTES[base]
        elif "__slots__" in members:
            names += [n for n, m in members.items() if isinstance(m, types.MemberDescriptorType)]
    return names


def _cells(value: Any) -> dict[str, types.CellType]:
    if not isinstance(value, types.FunctionType):
        return {}
    pairs = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
    return {f"<closure {name}>": cell for name, cell in pairs}
