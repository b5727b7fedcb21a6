"""A divided call in the graph of the user's loss."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import chainer
import chainer.functions as F
import numpy as np

from chainer_mgpu._cuda.devices import Array
from chainer_mgpu._runtime import messages
from chainer_mgpu._runtime.seeds import derive_seed
from chainer_mgpu.errors import MgpuError, RunError
from chainer_mgpu.parallel.divided import calls, interception
from chainer_mgpu.parallel.divided.calls import Call
from chainer_mgpu.parallel.divided.shared_link import Forward, SharedLink
from chainer_mgpu.parallel.failures import NotExact, Retry
from chainer_mgpu.parallel.model.watcher import Watcher
from chainer_mgpu.parallel.replica.models_generators import ModelsGenerators
from chainer_mgpu.parallel.replica.randomness import Generators

_SETTINGS = ("train", "use_cudnn", "dtype")
_TOLERANCE = 0.02  # of the results' length, which leaves room for float16


class DividedCall(chainer.FunctionNode):
    """Its inputs are the arguments and the weights, so Chainer itself adds up their gradients.

    Args:
        give_up: Takes the reason for which calls from this place must not be divided again.

    Attributes:
        is_waiting: Whether no backward pass has come yet.
    """

    def __init__(
        self, call: Call, shared: SharedLink, forward: Forward, give_up: Callable[[str], None]
    ) -> None:
        self._call = call
        self._shared = shared
        self._forward = forward
        self._give_up = give_up
        self._config = {name: getattr(chainer.config, name) for name in _SETTINGS}
        self._input_numbers = [k for k, own in enumerate(call.values) if calls.needs_gradient(own)]
        self._output_numbers = [
            k
            for k in range(len(forward.arrays))
            if any(calls.needs_gradient(part.outputs[k]) for part in forward.parts)
        ]
        self.is_waiting = True

    @property
    def label(self) -> str:
        return self._call.label

    def result(self) -> Any:
        """What the call returns to the user."""
        forward, first = self._forward, self._forward.parts[0]
        values = list(forward.arrays)
        for k, own in enumerate(first.outputs):
            if isinstance(own, chainer.Variable):
                values[k] = chainer.Variable(values[k], requires_grad=False)
        if self._output_numbers:
            for k, output in zip(self._output_numbers, self.apply(self._sources()), strict=True):
                values[k] = output
        return calls.with_values(first.result, values)

    def forward(self, inputs: tuple[Array, ...]) -> tuple[Array, ...]:
        return tuple(self._forward.arrays[k] for k in self._output_numbers)

    def backward(self, indexes: Any, grad_outputs: tuple[Any, ...]) -> list[Any]:
        self.is_waiting = False
        with interception.suspended():
            if chainer.config.enable_backprop:
                return self._on_one_device("is differentiated twice", grad_outputs)
            gradients: list[Array | None] = [None] * len(self._forward.arrays)
            for k, gradient in zip(self._output_numbers, grad_outputs, strict=True):
                gradients[k] = calls.array_of(gradient)
            has_rows = list(map(self._call.has_rows, self._call.values))
            try:
                of_values, of_weights = self._shared.backward(self._forward, gradients, has_rows)
            except (MgpuError, Retry) as error:
                return self._on_one_device(reason_for(error), grad_outputs)
        arrays = [of_values[k] for k in self._input_numbers] + of_weights
        wrap = chainer.Variable._init_unchecked  # the cards wait meanwhile
        return [None if array is None else wrap(array, is_chainerx_array=False) for array in arrays]

    def _sources(self) -> list[chainer.Variable]:
        return [self._call.values[k] for k in self._input_numbers] + self._forward.variables

    def _on_one_device(self, reason: str, grad_outputs: tuple[Any, ...]) -> list[Any]:
        """Build the call's graph again on the first device, and differentiate that."""
        self._give_up(reason)
        call = self._call
        # New variables, at which chainer.grad stops: an argument may come from the same weights.
        with chainer.force_backprop_mode():
            values = [F.identity(v) if calls.needs_gradient(v) else v for v in call.values]
            outputs = self._recomputed(values)
        for k in self._output_numbers:
            wanted, found = (
                a.astype(np.float32) for a in (self._forward.arrays[k], outputs[k].array)
            )
            if ((wanted - found) ** 2).sum() > _TOLERANCE**2 * (wanted**2).sum():
                raise RunError(
                    f"{call.label} {reason}, so it needs one device, and there it does not repeat "
                    "its result. Give every device at least 16 examples, or train on one device."
                )
        pairs = [
            (outputs[k], g)
            for k, g in zip(self._output_numbers, grad_outputs, strict=True)
            if g is not None
        ]
        sources = [values[k] for k in self._input_numbers] + self._forward.variables
        return _gradients(pairs, sources, [values[k] for k in self._input_numbers])

    def _recomputed(self, values: list[Any]) -> list[Any]:
        """With each part's own noise and statistics, unless those were the whole batch's."""
        call, forward = self._call, self._forward
        generators = ModelsGenerators(Watcher(call.link, set(), False).members.links)
        sizes = list(map(len, forward.parts))
        if forward.job.sync_batchnorm and forward.has_batchnorm:
            sizes = [call.n_rows]
        pieces, start = [], 0
        with contextlib.ExitStack() as stack:
            for name, value in self._config.items():
                stack.enter_context(chainer.using_config(name, value))
            stack.enter_context(chainer.using_config("in_recomputing", True))
            stack.enter_context(chainer.using_config("_batch_norm_hook", None))
            for i, size in enumerate(sizes):
                own = [v[start : start + size] if call.has_rows(v) else v for v in values]
                args, kwargs = calls.with_values(call.arguments, own)
                with (
                    Generators().seeded(derive_seed(forward.job.seed, i)),
                    generators.seeded(forward.job.models_seed, i, None),
                ):
                    pieces.append(calls.values_in(call.method(call.link, *args, **kwargs)))
                start += size
        return [F.concat(column, 0) for column in zip(*pieces, strict=True)]


def _gradients(pairs: list[tuple[Any, Any]], sources: list[Any], borders: list[Any]) -> list[Any]:
    """``chainer.grad``, up to the ``borders``, from which the caller's backward goes on."""
    creators = [border.creator_node for border in borders]
    for border in borders:
        border.creator_node = None
    try:
        outputs, gradients = zip(*pairs, strict=True)
        twice = bool(chainer.config.enable_backprop)
        return list(chainer.grad(outputs, sources, gradients, enable_double_backprop=twice))
    finally:
        for border, creator in zip(borders, creators, strict=True):
            border.creator_node = creator


def reason_for(error: BaseException) -> str:
    """A clause that follows the link's name."""
    if type(error) is NotExact:
        return str(error)
    text = f"{error}".partition("\n")[0] or type(error).__name__
    return f"fails on a part of the batch ({messages.shorten(text, 160)})"
