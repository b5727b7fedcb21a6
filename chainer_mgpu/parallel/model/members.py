"""The links, variables and persistent arrays of a model, numbered alike on every replica."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from dataclasses import dataclass

import chainer
import numpy as np
from chainer.backends import cuda

from chainer_mgpu._cuda.devices import Array

ARRAY_TYPES = (np.ndarray, cuda.ndarray)
Spec = tuple[tuple[int, ...], np.dtype] | None  # None: not initialised
Place = tuple[int, str]  # a link's number and the name of an attribute


@dataclass
class Members:
    """One copy of the model. Shared links, parameters and arrays are listed once."""

    links: list[chainer.Link]
    variables: list[chainer.Variable]
    persistents: list[list[Place]]

    def arrays(self) -> list[Array | None]:
        """The variables' arrays (None while uninitialised), then the persistent ones."""
        return [variable._data[0] for variable in self.variables] + self.persistent_arrays()

    def gradients(self) -> list[Array | None]:
        return [variable._grad for variable in self.variables]

    def persistent_arrays(self) -> list[Array | None]:
        places = map(operator.itemgetter(0), self.persistents)
        return [self.links[i].__dict__.get(name) for i, name in places]

    def clear_gradients(self) -> None:
        for variable in self.variables:
            variable._grad = variable._grad_var = None
            variable._grad_valid = True

    def flags(self) -> list[tuple[bool, bool, bool]]:
        """Every way to freeze a variable; forward may look at any of them."""
        return [
            (
                variable._requires_grad,
                variable._node._requires_grad,
                getattr(getattr(variable, "update_rule", None), "enabled", False),
            )
            for variable in self.variables
        ]

    def set_flags(self, flags: list[tuple[bool, bool, bool]]) -> None:
        for variable, own in zip(self.variables, flags, strict=True):
            variable._requires_grad, variable._node._requires_grad, enabled = own
            if isinstance(variable, chainer.Parameter):
                variable.update_rule.enabled = enabled


def specs_of(arrays: Iterable[Array | None]) -> list[Spec]:
    return [None if array is None else (array.shape, array.dtype) for array in arrays]


def is_persistent_array(link: chainer.Link, name: str) -> bool:
    is_persistent = name in vars(link).get("_persistent", ())
    return is_persistent and isinstance(vars(link).get(name), ARRAY_TYPES)


def is_recurrent_state(link: chainer.Link, name: str) -> bool:
    """Whether an attribute is state between steps, by the convention of Chainer's RNN links."""
    return name in ("h", "c") and hasattr(link, "reset_state")
