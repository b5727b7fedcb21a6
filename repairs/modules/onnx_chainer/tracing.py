"""The functions that one forward pass calls, with their values and the lines that called them."""

from __future__ import annotations

import contextlib
import dataclasses
import linecache
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import chainer
import numpy as np
from chainer import FunctionNode, Variable
from chainer.functions.util import forget
from onnx_chainer import mapping
from onnx_chainer.errors import ExportError
from onnx_chainer.sizes import Shape, Sizes

# These functions keep an argument as an attribute, although it may come from the model's input.
HIDDEN_INPUTS = {"Where": "condition", "Permutate": "indices", "Upsampling2D": "indexes"}
# As constants, their results would be large, and would fix the size of the batch.
_ENLARGING = ("Broadcast", "BroadcastTo")
# NumPy's functions that Chainer has too, with the same name and the same positional arguments.
_TWINS = (np.broadcast_to, np.expand_dims, np.repeat, np.reshape, np.squeeze, np.tile, np.transpose)


class MaxPoolingIndices(FunctionNode):
    """Stands for the second result of a max pooling, which Chainer returns as a plain array."""

    def __init__(self, pooling: FunctionNode) -> None:
        self.pooling = pooling


@dataclasses.dataclass(eq=False)
class Call:
    """One call of a function. ``settings`` are its attributes from before it ran."""

    node: FunctionNode
    inputs: list[Variable]
    outputs: list[Variable]
    settings: dict[str, Any]
    file: str
    line: int

    @property
    def name(self) -> str:
        function = getattr(self.node, "function", self.node)  # an old-style function's adapter
        return getattr(function, "custom_function_node_name", type(function).__name__)

    @property
    def values(self) -> list[Variable]:
        return self.inputs + self.outputs

    def error(self, problem: str) -> ExportError:
        if not self.file:
            return ExportError(f"An output of the model {problem}")
        code = linecache.getline(self.file, self.line).strip()
        return ExportError(f"{self.file}, line {self.line}: {self.name} {problem}\n    {code}")


class Trace:
    """Runs ``model`` once, and leaves its recurrent state as it was.

    Attributes:
        args: Copies of the arguments as variables, in the form in which they were given.
        result: What the model returned.
        calls: Those that the outputs need, in order.
        other_shapes: By ``id`` of a variable, its shape when each free size is doubled.
    """

    def __init__(self, model: chainer.Link, args: Any) -> None:
        self.args = map_values(_own_variable, args)
        self.inputs = values_of(self.args)
        self.calls: list[Call] = []
        self.other_shapes: dict[int, list[Shape]] = {}
        self._known: dict[Any, Variable] = {}
        self._constants: set[int] = set()
        self._kept: list[Any] = []  # so that no id or address is used twice
        self._is_inside_a_function = False
        for variable in [*self.inputs, *model.params(include_uninit=False)]:
            self._remember(variable)

        with self._recording(), mapping.patch_functions(), _variables_as_arrays():
            result = call_model(model, self.args)
        self.outputs: list[Variable] = []
        self.result = map_values(self._add_output, result)
        self.calls = self._needed_calls()

    def is_constant(self, variable: Variable) -> bool:
        """Whether it is a value from outside Chainer's functions, and no input or parameter."""
        return id(variable) in self._constants

    def sizes(self, variable: Variable) -> list[Sizes]:
        """For each axis. Those of a variable that no other pass had are fixed."""
        fixed = [variable.shape] * len(self.other_shapes.get(id(self.inputs[0]), []))
        return list(zip(variable.shape, *self.other_shapes.get(id(variable), fixed), strict=True))

    def constant_for(self, value: Any) -> Variable | None:
        """The constant that ``value`` became, if it is an array that a function was given."""
        if not isinstance(value, chainer.get_array_types()):
            return None
        variable = self._known.get(_place_of(value))
        return variable if self.is_constant(variable) else None

    def fold_constants(self) -> None:
        """Leave out the calls that depend on no input. Their results become weights."""
        varying, calls = set(map(id, self.inputs)), []
        outputs = set(map(id, self.outputs))
        for call in self.calls:
            must_stay = call.name in _ENLARGING or outputs.intersection(map(id, call.outputs))
            if must_stay or varying.intersection(map(id, call.inputs)):
                varying.update(map(id, call.outputs))
                calls.append(call)
        self.calls = calls

    @contextlib.contextmanager
    def connected(self) -> Iterator[None]:
        """Give each function the inputs and outputs of its call, for the converters to read."""
        before = [(call.node, call.node.inputs, call.node.outputs) for call in self.calls]
        for call in self.calls:
            call.node.inputs = tuple(variable.node for variable in call.inputs)
            call.node.outputs = tuple(weakref.ref(variable.node) for variable in call.outputs)
        try:
            yield
        finally:
            for node, inputs, outputs in before:
                node.inputs, node.outputs = inputs, outputs

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        apply, thread = FunctionNode.apply, threading.get_ident()

        def recorded_apply(node: FunctionNode, inputs: Any) -> tuple[Variable, ...]:
            if threading.get_ident() != thread or self._is_inside_a_function:
                return apply(node, inputs)
            if isinstance(node, forget.Forget):
                return forget._call_func(node.func, inputs)
            return self._record(apply, node, inputs)

        FunctionNode.apply = recorded_apply
        try:
            with chainer.using_config("use_cudnn", "never"):  # its RNNs hide their functions
                yield
        finally:
            FunctionNode.apply = apply

    def _record(
        self, apply: Callable[..., Any], node: FunctionNode, given: Any
    ) -> tuple[Variable, ...]:
        inputs = [self._variable_for(value) for value in given]
        call = Call(node, inputs, [], dict(vars(node)), *_callers_line())
        if attribute := HIDDEN_INPUTS.get(call.name):
            inputs.append(self._variable_for(call.settings.pop(attribute)))
        self._is_inside_a_function = True
        try:
            with chainer.force_backprop_mode():
                outputs = apply(node, given)
        finally:
            self._is_inside_a_function = False
        self._add(dataclasses.replace(call, outputs=list(outputs)))
        if getattr(node, "return_indices", False):
            indices = Variable(node.indexes, requires_grad=False)
            self._add(dataclasses.replace(call, node=MaxPoolingIndices(node), outputs=[indices]))
        return outputs

    def _add(self, call: Call) -> None:
        self.calls.append(call)
        for variable in call.outputs:
            self._remember(variable)

    def _remember(self, variable: Variable) -> None:
        self._kept += [variable, variable.array]
        self._known[id(variable)] = variable
        self._known.setdefault(_place_of(variable.array), variable)

    def _variable_for(self, value: Any) -> Variable:
        """The variable that ``value`` is or is the array of, and otherwise a new constant."""
        if id(value) in self._known or isinstance(value, chainer.Parameter):
            return value
        array = chainer.as_array(value)
        place = _place_of(array)
        if place not in self._known:
            self._kept.append(array)
            self._known[place] = Variable(array.copy(), requires_grad=False)
            self._constants.add(id(self._known[place]))
        return self._known[place]

    def _add_output(self, value: Any) -> Any:
        """In ONNX, each output comes from a node, and has a name of its own."""
        if not isinstance(value, Variable):
            return value  # which the export refuses
        is_computed = any(value is output for call in self.calls for output in call.outputs)
        if not is_computed or any(value is output for output in self.outputs):
            with self._recording():
                value = chainer.functions.identity(value)
            self.calls[-1].file = ""  # no line of the user's calls it
        self.outputs.append(value)
        return value

    def _needed_calls(self) -> list[Call]:
        needed, calls = set(map(id, self.outputs)), []
        for call in reversed(self.calls):
            if needed.intersection(map(id, call.outputs)):
                needed.update(map(id, call.inputs))
                calls.append(call)
        return calls[::-1]


def call_model(model: chainer.Link, args: Any) -> Any:
    with _state_restored(model):
        return model(**args) if isinstance(args, dict) else model(*values_of(args))


def map_values(function: Callable[[Any], Any], values: Any) -> Any:
    """Apply ``function`` to one value, or to those of a list, a tuple or a dictionary."""
    if isinstance(values, dict):
        return {key: function(value) for key, value in values.items()}
    if isinstance(values, (list, tuple)):
        return [function(value) for value in values]
    return function(values)


def values_of(values: Any) -> list[Any]:
    if isinstance(values, dict):
        return list(values.values())
    return list(values) if isinstance(values, (list, tuple)) else [values]


def _own_variable(value: Any) -> Variable:
    if not isinstance(value, (Variable, *chainer.get_array_types())):
        raise ExportError(
            f"An input is a {type(value).__name__}. The inputs of an ONNX file are arrays, so give "
            "one array, or a list or dictionary of them. If forward takes anything else, export "
            "a Chain that calls it."
        )
    return Variable(chainer.as_array(value).copy())


def _place_of(array: Any) -> tuple[Any, ...]:
    """Equal for two arrays that are the same view of the same memory."""
    address = array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr
    return address, array.shape, array.strides, array.dtype


def _callers_line() -> tuple[str, int]:
    frame = sys._getframe()
    while frame.f_back is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("chainer", "onnx_chainer"):
            break
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


@contextlib.contextmanager
def _variables_as_arrays() -> Iterator[None]:
    """A forward that is written for arrays, such as a mask, gets variables here."""

    def astype(variable: Variable, dtype: Any, copy: bool = True) -> Variable:
        return chainer.functions.cast(variable, dtype)

    def array_function(variable: Variable, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if function in _TWINS:
            return getattr(chainer.functions, function.__name__)(*args, **kwargs)
        return np.empty(0).__array_function__(function, (np.ndarray,), args, kwargs)  # as usual

    Variable.astype, Variable.__array_function__ = astype, array_function
    try:
        yield
    finally:
        del Variable.astype, Variable.__array_function__


@contextlib.contextmanager
def _state_restored(model: chainer.Link) -> Iterator[None]:
    """Put back the variables that links carry from call to call, such as an LSTM's."""
    before = [(vars(link), dict(vars(link))) for link in model.links()]
    try:
        yield
    finally:
        for now, earlier in before:
            for name, value in earlier.items():
                if type(now.get(name)) is Variable:
                    now[name] = value
