"""Find all code and values that a step can reach, in branches that have never run too."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import os
import random
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import chainer
import numpy as np
from chainer.backends import cuda

from chainer_mgpu._runtime import module_settings, walker
from chainer_mgpu.parallel.contained import allowed, source
from chainer_mgpu.parallel.contained.names import Names
from chainer_mgpu.parallel.model.attributes import BUFFERS, FOREIGN, VARIABLES_OWN
from chainer_mgpu.parallel.model.members import is_persistent_array

LIBRARY = "Chainer"  # the place of what no line of the user's names
KEYS = "__dict__"  # stands for the names of a link's attributes

_CONFIGS = (chainer.configuration.GlobalConfig, chainer.configuration.LocalConfig)
_CONSTANTS = (np.generic, np.dtype, np.ufunc, chainer.backend.Device, *_CONFIGS)
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
_RANDOM_MODULES = (random, np.random)


class Origin(NamedTuple):
    """How a value was reached."""

    label: str  # such as "Net.beta"
    place: str  # the first line that has the last name
    is_outside: bool  # the way led through a function, class or module, so no order carries it
    attribute: tuple[int, str] = (0, "")  # of the last link on the way: its id, and the name

    def __str__(self) -> str:
        return f"{self.place} reads {self.label}"


class Function(NamedTuple):
    """One of the user's."""

    facts: source.Source
    owner: str  # the name of the class in whose body it stands
    file: str

    def place(self, line: int) -> str:
        return f"{self.file}:{line}"


class _Parts(collections.UserDict[str, Any]):
    """A function's defaults, cells and attributes, as a live table."""

    def __init__(self, function: types.FunctionType) -> None:
        self._function = function

    @property
    def data(self) -> dict[Any, Any]:  # type: ignore[override]
        return dict(walker.parts(self._function))


class Survey:
    """All that ``roots`` reach, each of which comes with its name for messages.

    Attributes:
        slots: Each name that is looked up in a table of attributes or globals.
        contents: Live views of containers, and arrays.
        objects: Those that outlast a step and have attributes.
        classes: The names of the user's classes.
    """

    def __init__(self, model: chainer.Link, roots: list[tuple[str, Any]]) -> None:
        self.slots: list[tuple[Mapping[str, Any], str, Origin]] = []
        self.contents: list[tuple[list[Iterable[Any]], list[Any], Origin]] = []
        self.objects: list[Any] = []
        self.classes: set[str] = set()
        self.functions: list[Function] = []
        self.needs_thread: list[str] = []
        self.needs_eager: list[str] = []
        self._members = {*map(id, model.links()), *map(id, model.params())}
        self._libraries = module_settings.libraries()
        self._names = Names()
        self._tables: list[tuple[Mapping[str, Any], Origin]] = []
        self._seen: dict[Any, Any] = {}
        self._pending = collections.deque((v, Origin(k, LIBRARY, False)) for k, v in roots)
        for label, function in module_settings.patches(self._libraries):
            self._pending.append((function, Origin(label, LIBRARY, True)))
        while self._pending:
            self._visit(*self._pending.popleft())
        for table, origin in self._tables:  # a class or module may gain a name later
            for name in self._names.own - table.keys():
                self._follow(table, name, origin)

    def _is_users(self, module: object) -> bool:
        return str(module).partition(".")[0] not in self._libraries

    def _is_unknown(self, module: object) -> bool:
        return not (self._is_users(module) or allowed.is_known(str(module)))

    def _is_new(self, key: Any, kept: Any = None) -> bool:
        is_new = key not in self._seen
        self._seen[key] = kept  # so that no other object gets its id
        return is_new

    def _parts(self, function: types.FunctionType) -> Mapping[str, Any]:
        return self._seen.setdefault((function, "table"), _Parts(function))

    def _follow(self, table: Mapping[str, Any], name: str, holder: Origin, place: str = "") -> None:
        if self._is_new((id(table), name, holder.is_outside), table):
            link, attribute = holder.attribute
            label = f"{holder.label}.{name}"
            origin = Origin(
                label, place or holder.place, holder.is_outside, (link, attribute or name)
            )
            self.slots.append((table, name, origin))
            self._pending.append((table.get(name), origin))

    def _follow_if_named(
        self, table: Mapping[str, Any], name: str, kind: type, holder: Origin
    ) -> None:
        lookup = "methods" if hasattr(type(table[name]), "__get__") else "data"
        action = functools.partial(self._follow, table, name, holder)
        self._names.when_named(name, kind, lookup, action)

    def _visit(self, value: Any, origin: Origin) -> None:
        if type(value) in walker.ATOMS or isinstance(value, _CONSTANTS):
            return
        if not self._is_new((id(value), origin.is_outside), value):
            return
        if isinstance(value, types.ModuleType):
            self._visit_module(value, origin)
        elif isinstance(value, type):
            self._visit_class(value, origin, is_made=not issubclass(value, chainer.Link))
        elif isinstance(value, types.FunctionType) and self._is_users(_home(value)):
            self._visit_function(value)
        elif isinstance(
            value, types.FunctionType | types.BuiltinFunctionType
        ) or allowed.is_compiled(value):
            if not allowed.is_known_function(value, _home(value)):
                self.needs_thread.append(f"{origin.place} uses {origin.label}")
            for _, part in walker.parts(value):  # what a decorator wraps
                if isinstance(part, functools.partial) or (
                    callable(part) and self._is_users(_home(part) or "builtins")
                ):
                    self._pending.append((part, origin))
        else:
            self._visit_object(value, origin)

    def _visit_module(self, module: types.ModuleType, origin: Origin) -> None:
        if self._is_users(module.__name__):
            origin = Origin(module.__name__, origin.place, True)
            self._tables.append((vars(module), origin))
            for name in [name for name in vars(module) if not name.startswith("__")]:
                self._follow_if_named(vars(module), name, object, origin)
        elif self._is_unknown(module.__name__):
            self.needs_thread.append(f"{origin.place} uses {module.__name__}")
        elif module in _RANDOM_MODULES:
            self.needs_eager.append(f"{origin.place} draws random numbers on the host")

    def _visit_class(self, kind: type, origin: Origin, is_made: bool) -> None:
        if not self._is_new((kind, is_made)):
            return
        self._names.mention_library(kind)
        for base in kind.__mro__:
            here = Origin(base.__name__, origin.place, True)
            table = self._seen.setdefault((base, "table"), vars(base))  # each call gives another
            if self._is_users(_home(base)):
                self.classes.add(base.__qualname__)
                self._tables.append((table, here))
            elif self._is_unknown(base.__module__):
                self.needs_thread.append(f"{origin}, a {kind.__name__}")
                continue
            elif not base.__module__.startswith("chainer"):
                continue
            for name, member in list(table.items()):
                if not allowed.is_special(name):
                    self._follow_if_named(table, name, kind, here)
                elif _may_run_unnamed(base, name, member, is_made):
                    self._follow(table, name, here)

    def _visit_object(self, value: Any, origin: Origin) -> None:
        kind = type(value)
        is_copied = isinstance(value, (chainer.Link, chainer.Variable, cuda.ndarray))
        is_generator = isinstance(value, _GENERATORS) or kind.__module__.startswith("cupy.random")
        if hasattr(kind, "cache_info"):  # it may free an array whose address a recording has
            self.needs_eager.append(f"{origin}, a cache")
        if isinstance(value, (*FOREIGN, Iterator)):
            self.needs_thread.append(f"{origin}, a {kind.__name__}")
        elif (is_copied or is_generator) and origin.is_outside:
            self.needs_thread.append(f"{origin}, a {kind.__name__} outside the model")
        elif is_generator:  # each replica's is seeded at every step, if the model holds it
            reasons = self.needs_eager if origin.attribute[0] else self.needs_thread
            reasons.append(f"{origin}, a {kind.__name__}")
            return
        if isinstance(value, (*BUFFERS, cuda.ndarray)):
            self.contents.append(([], [value], origin))
        if kind not in (chainer.Variable, chainer.Parameter):
            self._visit_class(kind, origin, is_made=False)
        elif origin.is_outside or id(value) not in self._members:
            self._pending.append((value._data, origin))
        views, attributes = walker.views(value), walker.attributes(value)
        if isinstance(value, _CONTAINERS) or attributes is None:
            attributes = {}
        else:
            self._visit_attributes(value, attributes, origin)
            del views[:2]  # of the names and the values
        self.contents.append((views, [], origin))
        for step, part in walker.parts(value):
            if step not in attributes:
                self._pending.append((part, origin))

    def _visit_attributes(self, value: Any, attributes: dict[str, Any], origin: Origin) -> None:
        self.objects.append(value)
        origin = origin._replace(is_outside=origin.is_outside or isinstance(value, FOREIGN))
        if isinstance(value, chainer.Link):
            origin = origin._replace(label=type(value).__name__, attribute=(id(value), ""))
        names = list(attributes)
        if isinstance(value, chainer.Variable):
            names = [name for name in names if name not in VARIABLES_OWN]
        else:
            link, attribute = origin.attribute
            keys = origin._replace(attribute=(link, attribute or KEYS))
            self.contents.append(([attributes.keys()], [], keys))
        for name in names:
            if is_persistent_array(value, name) and not origin.is_outside:
                continue
            if callable(attributes[name]) or self._is_unknown(type(value).__module__):
                self._follow(attributes, name, origin)
            else:
                self._follow_if_named(attributes, name, type(value), origin)

    def _visit_function(self, value: types.FunctionType) -> None:
        if not self._is_new((value, "read")):
            return
        code = value.__code__
        facts = source.read(code, code.co_filename)
        owner = value.__qualname__.rpartition(".")[0]
        self.functions.append(
            function := Function(facts, owner, os.path.basename(code.co_filename))
        )
        self.needs_thread += [f"{function.place(line)} {deed}" for line, deed in facts.needs_thread]
        n_eager = len(self.needs_eager)
        self.needs_eager += [f"{function.place(line)} {deed}" for line, deed in facts.needs_eager]
        here = Origin(code.co_name, function.place(code.co_firstlineno), True)
        for step in self._parts(value):
            if not step.startswith("<closure"):
                self._follow(self._parts(value), step, here)
        for name, line in facts.attributes.items():
            self._names.mention(name, function.place(line))
        for lookup in facts.lookups:
            is_own = lookup != "anything" and owner in self.classes
            self._names.mention_all(lookup, owner if is_own else None, here.place)
        for use in facts.uses:
            self._visit_use(value, use, function.place(use.line))
        for name in facts.imports:
            for module in (name, f"{value.__globals__.get('__package__')}.{name}"):
                self._pending.append((sys.modules.get(module), here))
        if code.co_name.endswith("_cpu"):  # a FunctionNode's other half
            del self.needs_eager[n_eager:]

    def _visit_use(self, function: types.FunctionType, use: source.Use, place: str) -> None:
        name, *rest = use.names
        origin, value = Origin(name, place, True), function.__globals__.get(name)
        if name in function.__code__.co_freevars:
            cells, step = self._parts(function), f"<closure {name}>"
            self.slots.append((cells, step, origin))
            value = cells.get(step)
            origin = origin._replace(is_outside=id(value) not in self._members)
        else:
            self.slots.append((function.__globals__, name, origin))
            if name not in function.__globals__ and not allowed.is_allowed_builtin(name):
                self.needs_thread.append(f"{place} uses {name}")
        while rest and isinstance(value, types.ModuleType) and not self._is_users(value.__name__):
            origin = origin._replace(label=f"{origin.label}.{rest[0]}")
            self._visit(value, origin)
            if value in _RANDOM_MODULES:  # in a step, their functions draw for the calling replica
                return
            with contextlib.suppress(Exception):  # a module may load its names on first use
                getattr(value, rest[0])
            self.slots.append((vars(value), rest[0], origin))
            value = vars(value).get(rest.pop(0))
        if not isinstance(value, _CONFIGS):
            for attribute in rest:
                self._names.mention(attribute, place)
        if allowed.makes_host_arrays(value):
            self.needs_eager.append(f"{place} makes an array on the host, by {origin.label}")
        if isinstance(value, type) and (rest or use.is_called):
            self._visit_class(value, origin, is_made=rest in ([], ["__init__"]))
        else:
            self._pending.append((value, origin))


def _home(code: Any) -> Any:
    """The module of a function or class. ``__module__`` may be that of a wrapper or a metaclass."""
    if isinstance(code, types.FunctionType):
        return code.__globals__.get("__name__")
    module = getattr(code, "__module__", None)
    if module in ("abc", "types") and isinstance(code, type):  # as after a call of type()
        return module if hasattr(sys.modules[module], code.__name__) else "__main__"
    return module


def _may_run_unnamed(kind: type, name: str, member: Any, is_made: bool) -> bool:
    """Whether a special method may run in a step, which ``is_made`` says makes objects too."""
    if not isinstance(member, types.FunctionType) or name in allowed.NOT_IN_A_STEP:
        return False
    if dataclasses.is_dataclass(kind) and member.__code__.co_filename == "<string>":
        return False  # it was generated
    return is_made or name not in allowed.IN_MAKING
