"""Hand a thread's calls of links, and of their own methods, to a handler.

Links from before Chainer 5 override ``__call__``, and scripts call methods such as ``encode``. No
hook inside Chainer sees those, so the classes are wrapped for as long as a handler is set.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import chainer

from chainer_mgpu.parallel.divided.calls import Call

Handler = Callable[[Call], Any]

_LIBRARIES = ("chainer", "chainercv")
_INHERITED = frozenset(dir(chainer.Chain)) - {"__call__"}


class _Thread(threading.local):
    handler: Handler | None = None


_thread = _Thread()
_lock = threading.Lock()
_n_handlers = 0
_stock: dict[type, dict[str, types.FunctionType]] = {}


@contextlib.contextmanager
def handled_by(handler: Handler) -> Iterator[None]:
    global _n_handlers
    with _lock:
        _n_handlers += 1
    outer, _thread.handler = _thread.handler, handler
    try:
        wrap_new_classes()
        yield
    finally:
        _thread.handler = outer
        with _lock:
            _n_handlers -= 1
            if not _n_handlers:
                _unwrap()


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    outer, _thread.handler = _thread.handler, None
    try:
        yield
    finally:
        _thread.handler = outer


@contextlib.contextmanager
def removed() -> Iterator[None]:
    """For the first way, whose check of a forward must find the user's own functions."""
    if _thread.handler is None:
        yield
        return
    with _lock:
        _unwrap()
    try:
        with suspended():
            yield
    finally:
        wrap_new_classes()


def wrap_new_classes() -> None:
    pending = [chainer.Link]
    with _lock:
        while pending:
            kind = pending.pop()
            pending += type.__subclasses__(kind)
            if kind not in _stock:
                _stock[kind] = _methods_of(kind)
                for name, method in _stock[kind].items():
                    setattr(kind, name, _wrapped(name, method))


def _unwrap() -> None:
    for kind, methods in _stock.items():
        for name, method in methods.items():
            if getattr(vars(kind).get(name), "__wrapped__", None) is method:
                setattr(kind, name, method)
    _stock.clear()


def _methods_of(kind: type) -> dict[str, types.FunctionType]:
    is_library = kind.__module__.partition(".")[0] in _LIBRARIES
    methods = {}
    for name, value in vars(kind).items():
        is_own = not (is_library or name in _INHERITED or name.startswith("__"))
        if isinstance(value, types.FunctionType) and (is_own or name == "__call__"):
            methods[name] = value
    return methods


def _wrapped(name: str, method: types.FunctionType) -> Callable[..., Any]:
    @functools.wraps(method)
    def intercepted(link: Any, /, *args: Any, **kwargs: Any) -> Any:
        handler = _thread.handler
        if handler is None:
            return method(link, *args, **kwargs)
        caller = sys._getframe(1)
        place = f"{caller.f_code.co_name}:{caller.f_lineno}"
        return handler(Call(link, name, method, (args, kwargs), place))

    return intercepted
