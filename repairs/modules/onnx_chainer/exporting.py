"""What the repaired ``export`` does before and after ONNX-Chainer's own conversion."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import chainer
import onnx
from onnx import helper, version_converter
from onnx_chainer import checking
from onnx_chainer.context import Context
from onnx_chainer.converters import CONVERTERS
from onnx_chainer.errors import ExportError
from onnx_chainer.onnx_helper import cleanse_param_name
from onnx_chainer.sizes import Sizes, is_free
from onnx_chainer.tracing import HIDDEN_INPUTS, Call

_FIRST_IR_WITH_PLAIN_WEIGHTS = 4  # before it, each had to be an input too


class Export:
    """One call of ``export``. ``shapes`` has one for each input, or is None."""

    def __init__(
        self, model: chainer.Link, args: Any, shapes: Any, export_params: bool, check: Any
    ) -> None:
        self._shapes = shapes
        self._export_params = export_params
        self._check = check is not False and not chainer.config.train
        self._samples: list[checking.Sample] = []
        if check is not False and chainer.config.train:
            message = "With train=True the file is not checked, and keeps this batch's statistics."
            warnings.warn(message, stacklevel=4)
        try:
            self._trace_and_sample(model, args, check)
        except checking.OtherCalls:
            # Chainer skips a broadcast or a reshape that changes nothing, as for a batch of one.
            ones = [name for name, n in checking.free_sizes(self.trace, shapes).items() if n == 1]
            if not ones:
                raise
            self._trace_and_sample(model, checking.random_args(self.trace, shapes, ones), True)
        if export_params:
            self.trace.fold_constants()

    def _trace_and_sample(self, model: chainer.Link, args: Any, check: Any) -> None:
        self.trace = checking.trace_example(model, args)
        if self._check:
            other_args = checking.random_args(self.trace) if check is True else check
            self._samples.append(checking.sample_other_values(model, self.trace, other_args))
        if self._check and check is True:
            checking.try_extreme_values(model, self.trace)
        if self._shapes is not None:
            self._samples += checking.sample_other_sizes(model, self.trace, self._shapes)

    def context(self, model: chainer.Link) -> Context:
        """The names of the values. BatchNorm's statistics are named as its parameters are."""
        context = Context(model)
        context.trace = self.trace
        for path, link in model.namedlinks():
            for name in link._persistent:
                if (constant := self.trace.constant_for(getattr(link, name))) is not None:
                    context.set_name(constant, cleanse_param_name(f"{path.rstrip('/')}/{name}"))
        return context

    def finish(self, model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
        """The file for today's runtimes, once ONNX Runtime agrees with Chainer on it."""
        _tidy_weights(model.graph)
        if self._shapes is not None:
            self._free_output_sizes(model.graph.output)
        model.ir_version = _ir_version(opset)
        if opset > model.opset_import[0].version:
            model = version_converter.convert_version(model, opset)
        if self._check:
            checking.check_file(model, self.trace, self._samples)
        if not self._export_params:
            for weight in model.graph.initializer:
                value = helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims)
                model.graph.input.append(value)
            del model.graph.initializer[:]
        return model

    def _free_output_sizes(self, outputs: Sequence[onnx.ValueInfoProto]) -> None:
        names: dict[Sizes, Any] = {}
        for variable, shape in zip(self.trace.inputs, self._shapes, strict=True):
            names.update(zip(self.trace.sizes(variable), shape, strict=True))
        for variable, output in zip(self.trace.outputs, outputs, strict=True):
            dims = output.type.tensor_type.shape.dim
            for sizes, dim in zip(self.trace.sizes(variable), dims, strict=True):
                if is_free(sizes):
                    dim.Clear()
                    if name := names.get(sizes):
                        dim.dim_param = name


def convert_all(calls: list[Call], convert: Callable[[Any], None], converters: Any) -> None:
    """Whatever stops a conversion becomes one error, with the function and the user's line."""
    for call in calls:
        if call.name not in converters:
            raise call.error("cannot be exported to ONNX. Compute it with other functions.")
        if call.name in HIDDEN_INPUTS and converters[call.name] is not CONVERTERS[call.name]:
            call.node.inputs = call.node.inputs[:-1]  # the user's converter reads the attribute
        try:
            convert(call.node)
        except (ValueError, RuntimeError) as error:
            raise call.error(f"cannot be exported with these arguments: {error}") from error


def _ir_version(opset: int) -> int:
    """The opset's own. A later one would only shut out older runtimes."""
    try:
        version = helper.find_min_ir_version_for([helper.make_opsetid("", opset)])
    except ValueError:
        raise ExportError(f"onnx {onnx.__version__} has no opset {opset}. Use 11 or 18.") from None
    return max(version, _FIRST_IR_WITH_PLAIN_WEIGHTS)


def _tidy_weights(graph: onnx.GraphProto) -> None:
    """Each weight that is used stays once, and none is an input: runtimes would not fold those."""
    weights = {weight.name for weight in graph.initializer}
    for index in reversed(range(len(graph.input))):
        if graph.input[index].name in weights:
            del graph.input[index]
    wanted = {name for node in graph.node for name in node.input}
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name in wanted:
            wanted.remove(graph.initializer[index].name)
        else:
            del graph.initializer[index]
