"""Give a child process what the script has set in imported modules, as a fork would.

A child imports each module afresh. Afterwards it takes every value that differs from the parent's:
all of the user's own modules, and of libraries the upper-case options, the attributes of Chainer's
classes and the user's patches.
"""

from __future__ import annotations

import contextlib
import functools
import importlib._bootstrap
import operator
import os
import pickle
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator
from typing import Any

from chainer_mgpu._runtime import walker
from chainer_mgpu._runtime.spawn import Pickler, dumps
from chainer_mgpu._runtime.walker import Address
from chainer_mgpu.errors import InputError

Settings = dict[str, dict[Address, bytes]]  # by module

_OUR_STACK = ("chainer", "chainercv", "chainermn", "chainerx", "chainer_mgpu", "onnx_chainer")
_NUMERIC = {*_OUR_STACK, "numpy", "cupy", "cupyx", "cupy_backends"}
_WHAT = "a setting"
_CODE = (type, types.FunctionType)
_NO_SETTINGS = (types.ModuleType, classmethod, property)


def libraries() -> set[str]:
    """The imported packages that are not the user's: installed, and not built on Chainer."""
    # A .pth file or PYTHONPATH may add the packages of another environment.
    folders = [os.path.abspath(folder) for folder in map(str, sys.path)]
    folders = [sysconfig.get_path("stdlib"), *(f for f in folders if f.endswith("-packages"))]
    starts = tuple(os.path.normcase(folder + os.sep) for folder in folders)
    installed, users = {*_NUMERIC, *sys.stdlib_module_names}, {"__main__", "__mp_main__"}
    for name, attributes in _modules():
        package, file = name.partition(".")[0], str(attributes.get("__file__"))
        if package in _NUMERIC:
            continue
        if "chainer" in attributes:
            users.add(package)
        elif os.path.normcase(file).startswith(starts):
            installed.add(package)
        elif package in sys.stdlib_module_names and file.endswith(".py"):
            users.add(package)  # the user's own, as a statistics.py
    return installed - users


def capture() -> Settings:
    installed, settings = libraries(), {}
    for name, attributes in _modules():
        package = name.partition(".")[0]
        if package not in installed and attributes.get("__file__") and name != "__main__":
            values = _own_values(name, attributes, ())
        elif package in installed and package not in sys.stdlib_module_names:
            values = _library_values(name, attributes, installed)
        else:
            continue
        settings[name] = {at: data for found in values for at, data in _pickles(*found)}
    return {name: values for name, values in settings.items() if values}


def patches(installed: set[str]) -> Iterator[tuple[str, types.FunctionType]]:
    """The user's functions that stand in Chainer and ChainerCV, each with its name there."""
    for name, attributes in _modules():
        if name.partition(".")[0] in ("chainer", "chainercv"):
            for address, patch in _library_values(name, attributes, installed):
                if isinstance(patch, _Patch):
                    yield walker.spell((name, *address)), patch.function


def run_with(
    connection: Any, settings: Settings, target: Callable[..., object], *args: Any
) -> None:
    """As the target of a ``Child``: run ``target`` with the parent's settings."""
    # What is imported before the work has come, as a debugger is, has a state of its own here.
    tools = {name.partition(".")[0] for name in sys.modules} - libraries()
    settings = {name: own for name, own in settings.items() if name.partition(".")[0] not in tools}
    load: Any = importlib._bootstrap._find_and_load  # type: ignore[attr-defined]
    n_loading = 0

    def load_and_set(name: str, *arguments: Any) -> Any:
        nonlocal n_loading
        n_loading += 1
        try:
            module = load(name, *arguments)
        finally:
            n_loading -= 1
        # A value that needs a class of a half-imported module waits for the outermost import.
        _apply(settings, [name] if n_loading else list(settings), may_wait=n_loading > 0)
        return module

    importlib._bootstrap._find_and_load = load_and_set  # type: ignore[attr-defined]
    _apply(settings, list(settings), may_wait=False)
    target(connection, *args)


def _modules() -> Iterator[tuple[str, dict[str, Any]]]:
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), types.ModuleType):
            attributes = dict(object.__getattribute__(module, "__dict__"))  # wakes no lazy module
            if attributes.get("__name__") == name:
                yield name, attributes


def _own_values(module: str, attributes: Any, address: Address) -> Iterator[tuple[Address, Any]]:
    """With the attributes of the module's classes, and the defaults of its functions."""
    for name, value in list(attributes.items()):  # pickling an instance adds to its class
        path, kind = (*address, name), type(value)
        is_defined_here = issubclass(kind, _CODE) and value.__module__ == module
        if is_defined_here and value.__qualname__ == walker.spell(path):
            if kind is types.FunctionType:
                for step, part in walker.parts(value):
                    # Other attributes of a function are what decorators leave there.
                    if part is not None and (step not in vars(value) or type(part) in walker.ATOMS):
                        yield (*path, step), part
            else:
                yield from _own_values(module, vars(value), path)
        elif not (name.startswith("__") or issubclass(kind, _NO_SETTINGS)):
            yield path, value


def _library_values(
    module: str, attributes: dict[str, Any], installed: set[str]
) -> Iterator[tuple[Address, Any]]:
    package = module.partition(".")[0]
    found: list[tuple[Address, Any]] = [((name,), value) for name, value in attributes.items()]
    for address, value in found:
        name, kind = str(address[-1]), type(value)
        if kind in walker.ATOMS:
            is_option = len(address) > 1 or (name.isupper() and package not in _NUMERIC)
            if is_option and not name.startswith("_"):
                yield address, value
        elif kind is types.FunctionType:
            home = value.__globals__.get("__name__", "")
            # Outside Chainer, other modules' patches are tools', such as a debugger's.
            is_users = "__file__" in value.__globals__ and home.partition(".")[0] not in installed
            if home == "__main__" or (is_users and package in _OUR_STACK):
                yield address, _Patch(value, home)
        elif (
            package in _OUR_STACK
            and issubclass(kind, type)
            and value.__module__ == module
            and len(address) == 1
        ):
            found += [((name, member), part) for member, part in vars(value).items()]


class _Patch:
    """A user's function in a library. Its own module goes first, as that may apply it too."""

    def __init__(self, function: types.FunctionType, home: str) -> None:
        self.function = function
        self._home = None if home == "__main__" else sys.modules.get(home)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy: the function itself may bear the name of the one that it replaces.
        old = self.function
        new = types.FunctionType(
            old.__code__, old.__globals__, None, old.__defaults__, old.__closure__
        )
        new.__kwdefaults__ = old.__kwdefaults__
        return operator.getitem, ((self._home, new), 1)


def _pickles(address: Address, value: Any) -> list[tuple[Address, bytes]]:
    """Of a value that holds a file or a lock, the other parts."""
    with contextlib.suppress(InputError):
        return [(address, dumps(value, _WHAT))]
    failed: set[int] = set()
    found = []

    class GivingUpEarly(Pickler):
        """Parts that point back to their holder would each pickle all of it again."""

        def reducer_override(self, obj: Any) -> Any:
            if id(obj) in failed:
                raise pickle.PicklingError
            return super().reducer_override(obj)

    pending = [(address, value)]
    while pending:
        address, value = pending.pop()
        if id(value) in failed:
            continue
        try:
            found.append((address, dumps(value, _WHAT, kind=GivingUpEarly)))
        except InputError:
            failed.add(id(value))
            pending += [((*address, step), part) for step, part in reversed(walker.parts(value))]
    return found


def _apply(settings: Settings, names: list[str], may_wait: bool) -> None:
    for name in sys.modules.keys() & names:
        for address, data in settings.pop(name, {}).items():
            try:
                _set(sys.modules[name], address, data)
            except Exception:  # also a CuPy array, in a loader
                if may_wait:
                    settings.setdefault(name, {})[address] = data


def _set(holder: Any, address: Address, data: bytes) -> None:
    holder = functools.reduce(_part, address[:-1], holder)
    with contextlib.suppress(LookupError, InputError):
        old = _part(holder, address[-1])
        if dumps(old, _WHAT) == data:
            return  # it may be known by its identity
    new = pickle.loads(data)
    if address[-1] == "__defaults__":  # as may each of these
        new = tuple(
            a if dumps(a, _WHAT) == dumps(b, _WHAT) else b for a, b in zip(old, new, strict=True)
        )
    walker.put(holder, address[-1], new)


def _part(holder: Any, step: Any) -> Any:
    if isinstance(holder, type | types.ModuleType):
        return vars(holder)[step]
    return walker.follow(holder, [step])
