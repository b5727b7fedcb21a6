"""Which attributes count: those that some function which a step can reach has named."""

from __future__ import annotations

import collections
import functools
import types
from collections.abc import Callable, Hashable

import chainer

from chainer_mgpu.parallel.contained.source import names_in

_LINK_BASES = {*chainer.Chain.__mro__, *chainer.ChainList.__mro__}
_LINK_METHODS = frozenset(dir(chainer.Chain))


class Names:
    """A name counts for all objects, since it is not known which one an expression gives.

    Attributes:
        own: The names in the user's functions.
    """

    def __init__(self) -> None:
        self.own: set[str] = set()
        self._places: dict[Hashable, str] = dict.fromkeys(
            ("forward", "_children", "_local_link_hooks"), ""
        )
        self._waiting: dict[Hashable, list[Callable[[str], None]]] = collections.defaultdict(list)

    def mention(self, name: str, place: str) -> None:
        self.own.add(name)
        self._release(name, place)

    def mention_all(self, lookup: str, owner: str | None, place: str) -> None:
        """The ``"data"`` or ``"methods"`` of one class, or with None everything of all."""
        self._release((lookup, owner) if owner else None, place)

    def mention_library(self, kind: type) -> None:
        """ChainerCV's networks and ours use the methods of the parts that they are given."""
        if kind.__module__.startswith(("chainercv.", "chainer_mgpu.")):
            for name in _library_names(kind):
                self._release(name, "")

    def when_named(self, name: str, kind: type, lookup: str, action: Callable[[str], None]) -> None:
        """Once ``name`` counts for objects of ``kind``, call ``action`` with the line, if any."""
        keys = [name, None, *((lookup, base.__qualname__) for base in kind.__mro__)]
        places = [self._places[key] for key in keys if key in self._places]
        if places or name in _library_names(kind):
            action(places[0] if places else "")
        else:
            for key in keys:
                self._waiting[key].append(action)

    def _release(self, key: Hashable, place: str) -> None:
        self._places[key] = self._places.get(key) or place
        for action in self._waiting.pop(key, ()):
            action(place)


@functools.cache
def _library_names(kind: type) -> set[str]:
    """What the methods that a class inherits from a library are called, and may look up."""
    names: set[str] = set()
    for base in set(kind.__mro__) - _LINK_BASES:
        if base.__module__.startswith(("chainer.", "chainercv.", "chainer_mgpu.")):
            for name, member in vars(base).items():
                function = getattr(member, "fget", member)
                if isinstance(function, types.FunctionType):
                    names.update([name, *names_in(function.__code__)])
    return names - _LINK_METHODS
