"""The changes to ONNX-Chainer, which is a part of Chainer's source package."""

from __future__ import annotations

from repairs.kinds import Module, Repair

_ADDED = {
    "It loses values that pass through .array, F.forget or no_backprop_mode.": "tracing",
    "It freezes values that forward computes outside Chainer.": "checking errors",
    "It fixes the batch's size in every reshape and broadcast.": "sizes",
    "It stamps the newest IR version, lists weights as inputs and stops at opset 11.": "exporting",
    "It lacks common functions, and converts some to other values.": (
        "converters/__init__ converters/arrays converters/conversion converters/layers "
        "converters/maths converters/sampling"
    ),
}
_TRACE = """\
    run = exporting.Export(model, args, input_shapes, export_params, check)
    final_opset, opset_version = opset_version, min(opset_version, MAXIMUM_OPSET_VERSION)
    with run.trace.connected():
        args, outputs = run.trace.args, run.trace.result
        context = run.context(model)
        network_inputs = OrderedDict((context.get_name(x), x) for x in run.trace.inputs)
"""
_CHECK_IN_THE_DOCSTRING = """\
        check (bool, or as ``args``): ONNX Runtime runs the file on random
            inputs, or on these, and ``ExportError`` is raised unless Chainer
            agrees. False turns that off.
"""


def _modules() -> list[Module]:
    modules = []
    for reason, names in _ADDED.items():
        for name in names.split():
            modules.append(Module(reason, f"onnx_chainer/{name}.py", f"onnx_chainer/{name}.py"))
    return modules


def _in(file: str, reason: str, *edits: tuple[str, str]) -> list[Repair]:
    """Each of ``edits`` is a pattern that matches once, and its replacement."""
    return [Repair(reason, f"onnx_chainer/{file}.py", *edit) for edit in edits]


MODULES = _modules()

REPAIRS = (
    Repair(
        "onnx 1.19 has dropped onnx.mapping.",
        "onnx_chainer/*.py",
        r"from onnx\.mapping import NP_TYPE_TO_TENSOR_TYPE",
        "from onnx.helper import np_dtype_to_tensor_dtype",
        edits=3,
    ),
    Repair(
        "onnx 1.19 has dropped onnx.mapping.",
        "onnx_chainer/*.py",
        r"NP_TYPE_TO_TENSOR_TYPE\[([^]]*)\]",
        r"np_dtype_to_tensor_dtype(\1)",
        edits=6,
    ),
    *_in(
        "context",
        "onnx 1.19 has dropped onnx.mapping.",
        (r"(?s)    # Avoid `raw_data`.*?(?=    return tensor)", ""),
    ),
    *_in(
        "export",
        "It asks for an onnx that no longer installs, and calls its own documented use deprecated.",
        (r"\\'onnx<1\.7\.0\\'", "onnx onnxruntime"),
        (r"(?s)    if not no_testcase and .*?DeprecationWarning\)\n\n", ""),
    ),
    *_in(
        "export",
        "Given a pathlib.Path, it writes nothing and says nothing.",
        (r"(?m)^import warnings$", r"import os\n\g<0>"),
        (r"isinstance\(filename, str\):\n", r"isinstance(filename, (str, os.PathLike)):\n"),
        (r"filename \+ '\.txt', 'w'", "os.fspath(filename) + '.txt', 'w', encoding='utf-8'"),
    ),
    *_in(
        "export",
        "The added modules trace the model before the conversion, and check the file after it.",
        (
            r"    from onnx_chainer import mapping\n",
            r"    from onnx_chainer import exporting\n\g<0>",
        ),
        (r"no_testcase=False(?=\):)", "no_testcase=False,\n           check=True"),
        (r"Tuple of tuple is not allowed\.\n", r"\g<0>" + _CHECK_IN_THE_DOCSTRING),
        (r"external_opset_imports, input_shapes(?=\)\n)", r"\g<0>, check"),
        (r"external_opset_imports, input_shapes(?=\):)", r"\g<0>, check"),
        (r" or \\\n +opset_version > MAXIMUM_OPSET_VERSION", ""),
        (r"(?s)    with RetainInputHook\(\), .*?(?=        rename_variable_name\()", _TRACE),
        (r"    if not export_params:\n        initializers = \[\]\n\n", ""),
        (
            r"(?s)    model\.ir_version = .*?(?=\n    if filename is not None)",
            "    model = run.finish(model, final_opset)\n"
            "    check_onnx_model(model, external_converters, external_opset_imports)\n",
        ),
    ),
    *_in(
        "export",
        "Outputs come in the order of their computation, and weights in a random one.",
        (
            r"        o\.to_onnx_graph\(\)\n",
            r"\g<0>        network_outputs = OrderedDict("
            r"(context.get_name(y), y) for y in flat_outputs)\n",
        ),
        (r"set\(context\.implicit_inputs\.keys\(\)\)", "list(context.implicit_inputs)"),
    ),
    *_in(
        "graph",
        "The trace has the calls, and the line of each for an error.",
        (r"from onnx_chainer import onnx_helper\n", r"from onnx_chainer import exporting\n\g<0>"),
        (r"(?s)\n        self\.function_nodes = .*?(?=\n    def create_node)", ""),
        (
            r"(?s)(?<=def to_onnx_graph\(self\):\n).*",
            "        exporting.convert_all(\n"
            "            self.context.trace.calls, self.convert_to_onnx_node, self.converters)\n",
        ),
    ),
    *_in(
        "mapping",
        "The added converters come before its own. Rounding computes outside Chainer's graph.",
        (
            r"from onnx_chainer import functions\n",
            r"\g<0>from onnx_chainer.converters import CONVERTERS\n",
        ),
        (r"(?m)^converters = _get_converters\(\)", r"\g<0> | CONVERTERS"),
        (r"    \(F, 'sign'\),\n", r"    (F, 'ceil'),\n    (F, 'floor'),\n\g<0>"),
    ),
    *_in(
        "mapping",
        "Its GRU takes sequences of one length only. Chainer's own steps take any.",
        (r"(?s)\n    # RNN\n    \(F, 'n_step_gru'\).*?(?=})", ""),
    ),
    *_in(
        "functions/array",
        "An index that NumPy computed is refused.",
        (r"isinstance\(idx, int\)", "isinstance(idx, (int, np.integer))"),
    ),
    *_in(
        "__init__",
        "Callers need the name of the one error.",
        (r"\A", "from onnx_chainer.errors import ExportError  # NOQA\n"),
    ),
)
