"""Stop a forward or backward pass that is about to compute something else than one device would."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import chainer

from chainer_mgpu.errors import InputError


class Forbid(chainer.FunctionHook):
    """Raises ``message`` before any function is given one of ``arrays``."""

    def __init__(self, topic: str, arrays: Iterable[Any], message: str) -> None:
        self.name = f"chainer_mgpu.Forbid {topic}"
        self._arrays = {id(array): array for array in arrays if array is not None}
        self._message = message

    def forward_preprocess(self, function: Any, in_data: tuple[Any, ...]) -> None:
        if not self._arrays.keys().isdisjoint(map(id, in_data)):
            raise InputError(self._message)


class _Severed(chainer.FunctionNode):
    def forward(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return inputs

    def backward(self, indexes: Any, grad_outputs: Any) -> Any:
        raise InputError(
            "the loss uses a Variable that was computed from the weights before this step, and "
            "its graph is on the first device only. Compute it inside forward, or call unchain() "
            "on it."
        )


def severed(variable: chainer.Variable) -> chainer.Variable:
    """A copy of a computed variable: its value is good, but no gradient can pass through it."""
    with chainer.force_backprop_mode():
        return _Severed().apply((variable,))[0]
