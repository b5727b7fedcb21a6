"""One replica's rows of a call: its forward pass, whose graph it keeps, and what that has done."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import chainer
import numpy as np
from chainer.backend import Device

from chainer_mgpu._cuda.devices import Array
from chainer_mgpu.parallel.divided import calls
from chainer_mgpu.parallel.divided.calls import Call
from chainer_mgpu.parallel.exchange import transfer
from chainer_mgpu.parallel.failures import NotExact
from chainer_mgpu.parallel.model.members import Members
from chainer_mgpu.parallel.replica.thread_state import added


class Part:
    """``arrays`` stand for the call's values. A ``Download`` among them goes to the replica.

    Attributes:
        traits: Which function followed which, and which attributes were assigned. A call that
            shows a new one may couple examples where the probe's did not.
        shapes: Those of each function's inputs, in order.
        n_multiplications: In the layers with weights.
    """

    def __init__(self, call: Call, arrays: list[Any], n_rows: int) -> None:
        self._method = call.method
        self._arguments = calls.with_values(call.arguments, [_NOTHING] * len(arrays))
        self._wrappers = [_wrapper_of(value) for value in call.values]
        self._arrays = arrays
        self._n_rows = n_rows
        self.inputs: list[Any] = []
        self.result: Any = None
        self.outputs: list[Any] = []
        self.functions: list[chainer.FunctionNode] = []
        self.traits: set[Any] = set()
        self.shapes: list[tuple[int, ...]] = []
        self.n_multiplications = 0

    def __len__(self) -> int:
        return self._n_rows

    def run(self, link: chainer.Link, device: Device) -> None:
        """Raises ``NotExact`` if the call does more than compute rows from rows."""
        pairs = zip(self._wrappers, self._arrays, strict=True)
        self.inputs = [wrap(arrived(array, device)) for wrap, array in pairs]
        args, kwargs = calls.with_values(self._arguments, self.inputs)
        links = list(link.links())
        before = [dict(vars(own)) for own in links]
        trace, given = _Trace(self), calls.replaced((args, kwargs), id)
        with (
            added(chainer.get_function_hooks(), {trace.name: trace}),
            chainer.using_config("_scalar_hook", None),
            _NoReports(),
        ):
            self.result = self._method(link, *args, **kwargs)
        if calls.replaced((args, kwargs), id) != given:
            raise NotExact("edits an argument in place")
        self.outputs = calls.values_in(self.result)
        has_rows = bool(self.outputs) and all(value.ndim for value in self.outputs)
        if not (has_rows and calls.is_plain(self.result)):
            raise NotExact("returns something other than a row for each example")
        for i, (own, old) in enumerate(zip(links, before, strict=True)):
            new = vars(own)
            if len(new) != len(old) or not all(map(operator.is_, new.values(), old.values())):
                self.traits.update((i, name) for name in new if new[name] is not old.get(name))

    def refuse_other_sources(self, members: Members) -> None:
        """Gradients go back only to the arguments and to the link's own variables."""
        own = {id(variable) for variable in (*members.variables, *self.inputs)}
        functions = set(self.functions)
        for function in functions:
            for node in function.inputs or ():
                if not node.requires_grad or node.creator_node in functions:
                    continue
                variable = node.get_variable_or_none()
                if node.creator_node or not (variable is None or id(variable) in own):
                    raise NotExact("uses a Variable that is neither its own nor an argument")

    def refuse_chained_outputs(self) -> None:
        """In the user's graph, no result lies behind another, as ``chainer.grad`` would need."""
        used = {node for function in self.functions for node in function.inputs or ()}
        if any(output.node in used for output in filter(calls.needs_gradient, self.outputs)):
            raise NotExact("returns a Variable from which it computes another")

    def refuse_other_shapes(self, other: Part) -> None:
        """One axis of an array may grow with the rows. Any other change comes from their values."""
        if len(self.shapes) != len(other.shapes):
            raise NotExact(_OWN_WAY)
        for ours, theirs in zip(self.shapes, other.shapes, strict=True):
            unequal = [(a, b) for a, b in zip(ours, theirs, strict=False) if a != b]
            if len(unequal) > 1:
                raise NotExact("couples examples")
            if any(a * len(other) != b * len(self) for a, b in unequal):
                raise NotExact(_OWN_WAY)

    def forget_arrays(self) -> None:
        """Once the device has read them."""
        self._arrays = []
        self.functions = []

    def loss_for(self, gradients: Sequence[Any], device: Device) -> chainer.Variable:
        """A scalar whose backward pass starts the outputs with ``gradients``, where not None."""
        for value in filter(calls.needs_gradient, self.inputs):
            value.cleargrad()
        outputs, arrays = [], []
        for output, gradient in zip(self.outputs, gradients, strict=True):
            if gradient is not None and calls.needs_gradient(output):
                outputs.append(output)
                arrays.append(arrived(gradient, device))
        with chainer.force_backprop_mode():
            return _Start(arrays, device).apply(outputs)[0]


def arrived(array: Any, device: Device) -> Array:
    """``array`` on ``device`` if it is on its way there, and else as it is."""
    if isinstance(array, transfer.Download):
        return transfer.on_device(array.wait(), device)
    return array


def leaving(array: Array) -> transfer.Download:
    """Start ``array`` on its way to another replica."""
    return transfer.download(array if array.flags.c_contiguous else array.copy("C"))


_OWN_WAY = "computes in another way for each part of the batch"
_NOTHING = np.zeros(0)  # marks a value's place, so that a part keeps no whole batch alive


def _wrapper_of(value: Any) -> Any:
    if not isinstance(value, chainer.Variable):
        return lambda array: array
    requires_grad = value.requires_grad
    return lambda array: chainer.Variable(array, requires_grad=requires_grad)


class _Start(chainer.FunctionNode):
    def __init__(self, gradients: list[Array], device: Device) -> None:
        self._gradients = gradients
        self._device = device

    def forward(self, inputs: tuple[Array, ...]) -> tuple[Array]:
        return (self._device.xp.zeros((), np.float32),)

    def backward(self, indexes: Any, grad_outputs: Any) -> list[chainer.Variable]:
        return [chainer.Variable(gradient) for gradient in self._gradients]


class _Trace(chainer.FunctionHook):
    name = "chainer_mgpu.Trace"

    def __init__(self, part: Part) -> None:
        self._part = part
        self._last: type | None = None

    def forward_preprocess(self, function: Any, in_data: tuple[Any, ...]) -> None:
        kind = type(getattr(function, "function", function))
        self._part.functions.append(function)
        self._part.shapes += [getattr(array, "shape", ()) for array in in_data]
        factor = getattr(function, "value", None)  # while it is 0, it hides a coupling
        is_zero = isinstance(factor, (int, float, np.number)) and factor == 0
        self._part.traits.add((self._last, kind, is_zero))
        self._last = kind
        if ".connection." in kind.__module__ and len(in_data) > 1 and in_data[0].ndim > 1:
            x, weights = in_data[:2]
            if x.dtype.kind == "f" and x.size:
                n_places = x.size // x.shape[1] if weights.ndim > 2 else len(x)
                self._part.n_multiplications += n_places * weights.size

    def backward_preprocess(self, *_: object) -> None:
        raise NotExact("runs a backward pass of its own")


class _NoReports(chainer.Reporter):
    def report(self, *_: object, **__: object) -> None:
        raise NotExact("reports values")
