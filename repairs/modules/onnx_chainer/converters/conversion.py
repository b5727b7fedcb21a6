"""What a converter works with: one call of a function, and the nodes that it has become so far."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import chainer
import numpy as np
from onnx import helper
from onnx_chainer import functions, onnx_helper
from onnx_chainer.functions.converter import FunctionConverter
from onnx_chainer.sizes import Shape, Sizes

Value = str | np.ndarray  # a name in the graph, or a constant
Converter = Callable[["Conversion"], str | Sequence[str]]

CONVERTERS: dict[str, Callable[[Any], list[Any]]] = {}  # by the name of the function's class
END = np.iinfo(np.int64).max  # of a slice


def converts(
    *names: str, since: int = 7, in_training: bool = True
) -> Callable[[Converter], Converter]:
    """Register a converter, which returns the names of its results.

    Args:
        names: The classes of the functions.
        since: The first opset that has the operators.
        in_training: Whether it serves ``train=True`` too, or leaves that to ONNX-Chainer's own.
    """

    def register(converter: Converter) -> Converter:
        def convert(params: Any) -> list[Any]:
            if chainer.config.train and not in_training:
                return FunctionConverter(getattr(functions, f"convert_{names[0]}"))(params)
            conversion = Conversion(params)
            conversion.require_opset(since)
            results = converter(conversion)
            results = [results] if isinstance(results, str) else results
            return conversion.nodes_giving(dict(zip(params.output_names, results, strict=True)))

        CONVERTERS.update(dict.fromkeys(names, convert))
        return converter

    return register


def ints(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


class Conversion:
    """One call of a Chainer function on its way into nodes.

    Attributes:
        inputs: The names of its inputs. ``x``, ``shape`` and ``dtype`` are those of the first.
        out_shape: The shape of its first output.
    """

    def __init__(self, params: Any) -> None:
        self.function = params.func
        self.opset: int = params.opset_version
        self.inputs: list[str] = list(params.input_names)
        self.x = self.inputs[0]
        self.shapes: list[Shape] = [node.shape for node in self.function.inputs]
        self.shape = self.shapes[0]
        self.dtype = self.function.inputs[0].dtype
        self.out_shape: Shape = self.function.outputs[0]().shape
        self._context = params.context
        self._nodes: list[Any] = []

    def require_opset(self, opset: int) -> None:
        if self.opset < opset:
            raise ValueError(f"it needs opset_version={opset} or later, not {self.opset}.")

    def add(self, operator: str, *inputs: Value, **attributes: Any) -> str:
        """Add a node, and return the name of its output."""
        return self.add_with_outputs(operator, 1, *inputs, **attributes)[0]

    def add_with_outputs(
        self, operator: str, n_outputs: int, *inputs: Value, **attributes: Any
    ) -> list[str]:
        name = f"{onnx_helper.get_func_name()}_node_{len(self._nodes)}"
        names = []
        for i, value in enumerate(inputs):
            if not isinstance(value, str):
                value = self._context.add_const(np.asarray(value), f"{len(self._nodes)}_{i}")
            names.append(value)
        outputs = [f"{name}_{i}" for i in range(n_outputs)]
        self._nodes.append(helper.make_node(operator, names, outputs, name, **attributes))
        return outputs

    def constant(self, value: Any) -> np.ndarray:
        return np.asarray(value, self.dtype)

    def cast(self, value: Value, dtype: Any) -> str:
        return self.add("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, value: Value, *shape: int) -> str:
        return self.add("Reshape", value, ints(*shape))

    def reduce(self, kind: str, value: str, axes: Sequence[int], keepdims: bool = True) -> str:
        """``value`` has the first input's axes. Two go at a time: OpenCV 4 is wrong for more."""
        axes = sorted(axis % len(self.shape) for axis in axes)
        while axes:
            value = self.add(f"Reduce{kind}", value, axes=axes[-2:], keepdims=int(keepdims))
            axes = axes[:-2]
        return value

    def slice(self, value: str, axes: Sequence[int], starts: Any, ends: Any) -> str:
        if self.opset < 10:
            return self.add("Slice", value, starts=list(starts), ends=list(ends), axes=list(axes))
        return self.add("Slice", value, ints(*starts), ints(*ends), ints(*axes))

    def pad(self, value: str, before: Any, after: Any, mode: str, fill: Any = 0) -> str:
        pads = [*map(int, before), *map(int, after)]
        if self.opset < 11:
            return self.add("Pad", value, pads=pads, mode=mode, value=float(fill))
        return self.add("Pad", value, ints(*pads), self.constant(fill), mode=mode)

    def in_sizes(self, index: int = 0) -> list[Sizes]:
        return self._context.trace.sizes(self.function.inputs[index].get_variable())

    def out_sizes(self, index: int = 0) -> list[Sizes]:
        return self._context.trace.sizes(self.function.outputs[index]().get_variable())

    def derive_size(self, wanted: Sizes) -> str | None:
        """Compute a free size, if it is in proportion to one of the model's inputs'."""
        for variable in self._context.trace.inputs:
            for axis, sizes in enumerate(self._context.trace.sizes(variable)):
                if [n * sizes[0] for n in wanted] == [n * wanted[0] for n in sizes]:
                    shape = self.add("Shape", self._context.get_name(variable))
                    size = self.add("Gather", shape, ints(axis))
                    if sizes == wanted:
                        return size
                    return self.add("Div", self.add("Mul", size, ints(wanted[0])), ints(sizes[0]))
        return None

    def nodes_giving(self, results: dict[str, str]) -> list[Any]:
        """All nodes, with each result under the name that is its key."""
        renamed = {}
        for name, result in results.items():
            if result in self.inputs or result in renamed:
                result = self.add("Identity", result)
            renamed[result] = name
        for node in self._nodes:
            node.input[:] = [renamed.get(name, name) for name in node.input]
            node.output[:] = [renamed.get(name, name) for name in node.output]
        return self._nodes
