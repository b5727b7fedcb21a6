"""Run the model on other inputs than the traced ones, and refuse a file that would differ."""

from __future__ import annotations

import numbers
import warnings
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import chainer
import numpy as np
import onnx
from chainer import Variable
from chainer.backends.cuda import to_cpu
from chainer.functions.array.broadcast import BroadcastTo
from onnx_chainer.errors import ExportError
from onnx_chainer.sizes import Shape, is_free
from onnx_chainer.tracing import Call, Trace, call_model, map_values, values_of

_TOLERANCE, _HALF_TOLERANCE = 1e-3, 2e-2  # of an output's largest value
# After these, rounding may change a few values by any amount.
_JUMPING = {"ArgMax", "ArgMin", "MaxPoolingIndices", "ceil", "floor", "sign"}
_SHARE_AFTER_A_JUMP = 0.1
_FROZEN = (
    "is given a value that forward computes outside Chainer's functions, from the input or at "
    "random. The file would keep this one value for ever. Compute it with Chainer's functions, "
    "without .array or .data, or make it an input of the model."
)
_BRANCHES = (
    "is not called in the same way for other inputs, and a file holds only one way. Let no `if` or "
    "loop of forward depend on the input's values, or on a size that is to stay free."
)


class OtherCalls(ExportError):
    """At other sizes, forward calls other functions."""


class Sample(NamedTuple):
    """Inputs, and what Chainer computes from them."""

    inputs: list[np.ndarray]
    outputs: list[np.ndarray]


def trace_example(model: chainer.Link, args: Any) -> Trace:
    """A forward that takes only plain arrays gets a cause, as NumPy's own errors give none."""
    try:
        return Trace(model, args)
    except ExportError:
        raise
    except Exception as error:
        failure = error
    call_model(model, map_values(lambda value: chainer.as_array(value).copy(), args))
    raise ExportError(
        "forward takes arrays, but fails on the Variables that stand for the file's inputs "
        f"({type(failure).__name__}: {failure}). Where it gives an input to NumPy or CuPy, use "
        "Chainer's functions, such as F.concat for xp.concatenate."
    ) from failure


def sample_other_values(model: chainer.Link, trace: Trace, args: Any) -> Sample:
    """Raises if the pass calls other functions than ``trace``, or with other constants."""
    other, sample = _run(model, args)
    _require_same_calls(trace, other)
    return sample


def try_extreme_values(model: chainer.Link, trace: Trace) -> None:
    """A mask such as ``x.array > 9`` may be the same for all values near the example's.

    Only the calls are compared, as the model may give NaN for these values, or refuse them.
    """

    def draw(variable: Variable) -> Any:
        if variable.dtype.kind != "f":
            return variable
        values = np.geomspace(1e4, 1e-2, variable.size, dtype=variable.dtype)
        values[1::2] *= -1
        return variable.device.send(values.reshape(variable.shape))

    try:
        with np.errstate(all="ignore"):
            other = Trace(model, map_values(draw, trace.args))
    except Exception:
        return
    _require_same_calls(trace, other)


def _require_same_calls(trace: Trace, other: Trace) -> None:
    for call, twin in _pairs(trace, other, ExportError):
        if not _are_equal(call.settings, twin.settings):
            raise call.error(_FROZEN)
        for ours, theirs in zip(call.inputs, twin.inputs, strict=True):
            if trace.is_constant(ours) and not _are_equal(ours.array, theirs.array):
                raise call.error(_FROZEN)


def sample_other_sizes(model: chainer.Link, trace: Trace, shapes: Sequence[Any]) -> list[Sample]:
    """Double each free size of ``shapes`` in turn, and tell ``trace`` which others follow it."""
    samples = []
    for name in free_sizes(trace, shapes):
        other, sample = _run(model, random_args(trace, shapes, [name]))
        twins = dict(zip(map(id, trace.inputs), other.inputs, strict=True))
        for call, twin in _pairs(trace, other, OtherCalls):
            twins.update(zip(map(id, call.values), twin.values, strict=True))
        for key, twin_value in twins.items():
            trace.other_shapes.setdefault(key, []).append(twin_value.shape)
        samples.append(sample)
        del other, twins  # each holds all of a pass's arrays
    _broadcast_growing_constants(trace)
    return samples


def free_sizes(trace: Trace, shapes: Sequence[Any]) -> dict[Any, int]:
    """The traced value of each size that ``shapes`` leaves free, by its name."""
    sizes: dict[Any, int] = {}
    for variable, shape in zip(trace.inputs, shapes, strict=True):
        sizes.update(zip(_size_names(shape), variable.shape, strict=True))
    sizes.pop(None, None)
    return sizes


def random_args(trace: Trace, shapes: Any = None, doubled: Collection[Any] = ()) -> Any:
    """Other arguments than those of ``trace``. A doubled size is still divided by every stride."""
    random, remaining = np.random.RandomState(0), iter(shapes or ())
    labels = [
        call.settings["ignore_label"] for call in trace.calls if call.name == "EmbedIDFunction"
    ]
    paddings = sorted({0, *labels} - {None})

    def draw(variable: Variable) -> Any:
        names = _size_names(next(remaining, variable.shape))
        pairs = zip(variable.shape, names, strict=True)
        shape = tuple(2 * size if name in doubled else size for size, name in pairs)
        return variable.device.send(_other_values(to_cpu(variable.array), shape, paddings, random))

    return map_values(draw, trace.args)


def check_file(model: onnx.ModelProto, trace: Trace, samples: Sequence[Sample]) -> None:
    """Raises unless ONNX Runtime gives each sample's outputs."""
    if not all(onnx.defs.has(node.op_type, node.domain) for node in model.graph.node):
        message = "The file has operators of your own, so ONNX Runtime has not checked it."
        warnings.warn(message, stacklevel=5)
        return
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # its errors are raised too
    runtime = f"ONNX Runtime {onnxruntime.__version__}"
    names = [value.name for value in model.graph.input]
    may_jump = any(call.name in _JUMPING for call in trace.calls)
    session = None
    for sample in samples:
        inputs = _describe(sample.inputs)
        try:
            session = session or onnxruntime.InferenceSession(
                model.SerializeToString(), options, ["CPUExecutionProvider"]
            )
            results = session.run(None, dict(zip(names, sample.inputs, strict=True)))
        except Exception as error:
            raise ExportError(
                f"{runtime} cannot run the file on {inputs}: {error} Export a float32 model, and "
                "leave no size free that forward uses as a number."
            ) from None
        for output, found, expected in zip(
            model.graph.output, results, sample.outputs, strict=True
        ):
            if difference := _difference(found, expected, may_jump):
                raise ExportError(
                    f"In {runtime}, the output {output.name} {difference} for {inputs}. Let "
                    "forward draw no random numbers and change no array in place, and leave no "
                    "size free that it uses as a number."
                )


def _run(model: chainer.Link, args: Any) -> tuple[Trace, Sample]:
    inputs = [to_cpu(chainer.as_array(value)) for value in values_of(args)]
    try:
        other = Trace(model, args)
    except Exception as error:
        raise ExportError(
            f"The file cannot be checked, as forward fails on other {_describe(inputs)} "
            f"({type(error).__name__}: {error}). If it takes no random values, give a second "
            "example as check=, and leave no size free that it cannot take."
        ) from error
    return other, Sample(inputs, [to_cpu(variable.array) for variable in other.outputs])


def _describe(inputs: list[np.ndarray]) -> str:
    return f"inputs of shape {', '.join(str(array.shape) for array in inputs)}"


def _other_values(
    given: np.ndarray, shape: Shape, paddings: list[int], random: np.random.RandomState
) -> np.ndarray:
    """Values that the model should take as it takes ``given``, but with other statistics."""
    finite = given[np.isfinite(given)]
    low, high = (finite.min().item(), finite.max().item()) if finite.size else (0, 0)
    if given.dtype.kind == "f":
        values = low + ((high - low) or 1) * random.uniform(0.05, 0.8, shape)
    elif shape == given.shape and given.ndim == 1 and _is_permutation(given):
        values = np.roll(given, 1)
    else:
        values = random.randint(min(low, 0), max(high, 1) + 1, shape, np.int64)
        if given.dtype.kind == "i" and values.size > len(paddings):
            values.flat[-len(paddings) :] = paddings  # so that a mask of them changes
    return np.asarray(values, given.dtype)


def _is_permutation(values: np.ndarray) -> bool:
    return len(values) > 1 and sorted(values.tolist()) == list(range(len(values)))


def _size_names(shape: Sequence[Any]) -> list[Any]:
    """None for a fixed size. A free one that has no name goes by its axis."""
    names: list[Any] = []
    for axis, size in enumerate(shape):
        names.append(None if isinstance(size, numbers.Integral) else size or axis)
    return names


def _pairs(trace: Trace, other: Trace, error: type[ExportError]) -> Iterator[tuple[Call, Call]]:
    for call, twin in zip(trace.calls, other.calls, strict=False):
        if _form(call) != _form(twin):
            raise error(*call.error(_BRANCHES).args)
        yield call, twin
    if len(trace.calls) != len(other.calls):
        raise error(*trace.calls[-1].error(_BRANCHES).args)


def _form(call: Call) -> tuple[Any, ...]:
    return call.name, len(call.inputs), [value.ndim for value in call.values]


def _broadcast_growing_constants(trace: Trace) -> None:
    """A constant that grows with a free size, such as an LSTM's first state, comes from one row."""
    users = {}
    for call in trace.calls:
        for constant in filter(trace.is_constant, call.inputs):
            users[id(constant)] = constant, call
    for constant, user in users.values():
        grows = [is_free(sizes) for sizes in trace.sizes(constant)]
        if not any(grows):
            continue
        row = constant.array[tuple(slice(1 if free else None) for free in grows)]
        if not (constant.array == row).all():
            raise user.error(
                "is given an array that forward builds for a size that is to stay free. Fix that "
                "size, or make the array an input of the model."
            )
        node, inputs = BroadcastTo(constant.shape), [Variable(row.copy())]
        trace.calls.insert(0, Call(node, inputs, [constant], {}, user.file, user.line))


def _are_equal(first: Any, second: Any) -> bool:
    """Compares numbers and arrays, and those in containers. All else counts as equal."""
    if isinstance(first, dict):
        return all(_are_equal(value, second.get(key)) for key, value in first.items())
    if isinstance(first, (list, tuple)) and isinstance(second, (list, tuple)):
        return len(first) == len(second) and all(map(_are_equal, first, second))
    if isinstance(first, slice):
        return first == second
    if isinstance(first, (numbers.Number, *chainer.get_array_types())):
        first, second = chainer.backend.CpuDevice().send([first, second])
        return np.array_equal(first, second, equal_nan=np.asarray(first).dtype.kind == "f")
    return True


def _difference(found: np.ndarray, expected: np.ndarray, may_jump: bool) -> str:
    if found.shape != expected.shape:
        return f"has the shape {found.shape}, and in Chainer {expected.shape},"
    tolerance = _HALF_TOLERANCE if expected.dtype == np.float16 else _TOLERANCE
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    is_off = ~np.isclose(found, expected, 0, tolerance * largest + 1e-7, equal_nan=True)
    if np.count_nonzero(is_off) <= may_jump * _SHARE_AFTER_A_JUMP * is_off.size:
        return ""
    return f"differs from Chainer's by up to {np.abs(found[is_off] - expected[is_off]).max():.3g}"
