"""One call of a link, and the arrays in its arguments and its result."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import chainer
import numpy as np
from chainer.backend import Device

from chainer_mgpu._cuda.devices import Array
from chainer_mgpu.parallel.model.members import ARRAY_TYPES

_PLAIN = (type(None), bool, int, float, str, np.generic, np.dtype)


@dataclass(eq=False)
class Call:
    link: chainer.Link
    name: str
    method: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    place: str  # the caller's function and line

    def run(self) -> Any:
        args, kwargs = self.arguments
        return self.method(self.link, *args, **kwargs)

    @functools.cached_property
    def values(self) -> list[Any]:
        """The variables and arrays among the arguments."""
        return values_in(self.arguments)

    @functools.cached_property
    def n_rows(self) -> int:
        """The first argument with an axis tells how many examples there are."""
        return next((len(value) for value in self.values if value.ndim), 0)

    def has_rows(self, value: Any) -> bool:
        return bool(value.shape[:1] == (self.n_rows,))

    def lies_on(self, device: Device) -> bool:
        """Whether the arguments are plain values, and arrays on ``device`` or the host."""
        arrays = map(array_of, self.values)
        are_here = all(type(own) is np.ndarray or device.is_array_supported(own) for own in arrays)
        return is_plain(self.arguments) and are_here

    @property
    def is_forward(self) -> bool:
        return self.name in ("__call__", "forward")

    @property
    def label(self) -> str:
        label = type(self.link).__name__
        if not self.is_forward:
            label += f".{self.name}"
        return f"{self.link.name} ({label})" if self.link.name else label

    @functools.cached_property
    def key(self) -> str:
        """What calls of one kind have in common, in any process."""
        config = chainer.config
        form = replaced(self.arguments, self._describe)
        switches = []  # such as self.collects, which may turn on what no probe has seen
        for link in self.link.links():
            switches += [name for name, value in vars(link).items() if value is True]
        modes = bool(config.train), bool(config.enable_backprop), sorted(set(switches))
        return f"{self.label} {form} {modes}"

    def _describe(self, value: Any) -> Any:
        if is_value(value):
            return f"{value.dtype} {value.ndim} {self.has_rows(value)}"
        return value if isinstance(value, bool | str | None) else "number"


def is_value(value: Any) -> bool:
    return isinstance(array_of(value), ARRAY_TYPES)


def array_of(value: Any) -> Array:
    return value.raw_array if isinstance(value, chainer.Variable) else value


def needs_gradient(value: Any) -> bool:
    return isinstance(value, chainer.Variable) and value.requires_grad and value.dtype.kind == "f"


def replaced(structure: Any, replace: Callable[[Any], Any]) -> Any:
    """Nested tuples, lists and dicts, with ``replace`` of everything else in them."""
    if type(structure) in (tuple, list):
        return type(structure)([replaced(item, replace) for item in structure])
    if type(structure) is dict:
        return {key: replaced(item, replace) for key, item in structure.items()}
    return replace(structure)


def values_in(structure: Any) -> list[Any]:
    return list(filter(is_value, _leaves(structure)))


def with_values(structure: Any, values: Iterable[Any]) -> Any:
    """The inverse of :func:`values_in`."""
    remaining = iter(values)
    return replaced(structure, lambda leaf: next(remaining) if is_value(leaf) else leaf)


def is_plain(structure: Any) -> bool:
    return all(is_value(leaf) or isinstance(leaf, _PLAIN) for leaf in _leaves(structure))


def _leaves(structure: Any) -> list[Any]:
    leaves: list[Any] = []
    replaced(structure, leaves.append)
    return leaves
