"""An ONNX graph under construction around a network, whose values are known by their names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper, version_converter

OPSET = 18  # the first whose Resize can smooth as Pillow does
_IR_VERSION = 8  # that opset's own; a later one would only shut out older runtimes

Value = str | np.ndarray  # a name in the graph, or a constant


def ints(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


def floats(values: Any) -> np.ndarray:
    return np.array(values, np.float32)


def tensor_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Graph:
    def __init__(self, network: onnx.ModelProto) -> None:
        self.network = network
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []

    def input(self, name: str, dtype: Any, shape: Sequence[int | str]) -> str:
        self._inputs.append(helper.make_tensor_value_info(name, tensor_type(dtype), shape))
        return name

    def output(self, name: str, value: str, dtype: Any, shape: Sequence[int | str]) -> None:
        self._nodes.append(helper.make_node("Identity", [value], [name]))
        self._outputs.append(helper.make_tensor_value_info(name, tensor_type(dtype), shape))

    def add(self, operator: str, *inputs: Value, **attributes: Any) -> str:
        """Add a node and return its output. An input of ``""`` is one that is left out."""
        name = f"{operator}_{len(self._nodes)}"
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        self._nodes.append(helper.make_node(operator, names, [name], name, **attributes))
        return name

    def add_network(self, x: str) -> list[str]:
        """Add the network with ``x`` as its input, and return its outputs."""
        network = version_converter.convert_version(self.network, OPSET).graph
        network = onnx.compose.add_prefix_graph(network, "network/")
        self._nodes += [helper.make_node("Identity", [x], [network.input[0].name]), *network.node]
        self._constants += network.initializer
        return [output.name for output in network.output]

    def cast(self, value: Value, dtype: Any) -> str:
        return self.add("Cast", value, to=tensor_type(dtype))

    def columns(self, value: str, first: int, end: int) -> str:
        return self.add("Slice", value, ints(first), ints(end), ints(-1))

    def to_model(self, name: str, also: Sequence[str] = ()) -> onnx.ModelProto:
        """``also`` are values to give out beside the outputs."""
        outputs = [*self._outputs, *map(helper.make_empty_tensor_value_info, also)]
        return helper.make_model(
            helper.make_graph(self._nodes, name, self._inputs, outputs, self._constants),
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=_IR_VERSION,
        )

    def _constant(self, value: np.ndarray) -> str:
        name = f"constant_{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name
