"""Layers with weights: convolutions, embeddings, normalisation and the LSTM."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx_chainer.converters.arrays import reshape_to_output
from onnx_chainer.converters.conversion import END, Conversion, converts
from onnx_chainer.converters.maths import for_each_channel
from onnx_chainer.converters.sampling import Window, window_of
from onnx_chainer.sizes import is_free


def _filter_options(c: Conversion) -> tuple[Window, dict[str, Any]]:
    f, kernel = c.function, c.shapes[1][2:]
    dilation = np.array(f.dilate if hasattr(f, "dilate") else (f.dy, f.dx))
    window = window_of(f, span=(np.array(kernel) - 1) * dilation + 1)
    return window, {"kernel_shape": kernel, "dilations": dilation.tolist(), "group": f.groups}


@converts("Convolution2DFunction", "ConvolutionND")
def convolution(c: Conversion) -> str:
    window, options = _filter_options(c)
    return c.add("Conv", *c.inputs, **options, **window.sliding(c))


@converts("Deconvolution2DFunction", "DeconvolutionND")
def deconvolution(c: Conversion) -> str:
    window, options = _filter_options(c)
    return c.add("ConvTranspose", *c.inputs, **options, **window.spreading(c))


@converts("EmbedIDFunction")
def embed_id(c: Conversion) -> str:
    ids, table = c.inputs
    if c.function.ignore_label is None:
        return c.add("Gather", table, ids, axis=0)
    counts = c.add("Not", c.add("Equal", ids, c.constant(c.function.ignore_label)))
    rows = c.add("Gather", table, c.add("Mul", ids, c.cast(counts, c.dtype)), axis=0)
    mask = c.cast(counts, c.function.inputs[1].dtype)
    return c.add("Mul", rows, c.add("Unsqueeze", mask, axes=[len(c.shape)]))


@converts("FixedBatchNormalization")
def fixed_batch_normalization(c: Conversion) -> str:
    if list(c.function.key_axis) == [1]:
        return c.add("BatchNormalization", *c.inputs, epsilon=float(c.function.eps))
    gamma, beta, mean, variance = _lined_up_with_input(c)
    return _normalised(c, c.add("Sub", c.x, mean), variance, gamma, beta)


@converts("BatchNormalization", in_training=False)
def batch_normalization(c: Conversion) -> str:
    """With the batch's own statistics, as GANs use it in prediction too."""
    return _normalised(c, *_moments(c, c.function.axis), *_lined_up_with_input(c))


@converts("LayerNormalization")
def layer_normalization(c: Conversion) -> str:
    return _normalised(c, *_moments(c, [1]), *c.inputs[1:])


def _lined_up_with_input(c: Conversion) -> list[str]:
    shape = [size if axis in c.function.key_axis else 1 for axis, size in enumerate(c.shape)]
    return [c.reshape(name, *shape) for name in c.inputs[1:]]


def _moments(c: Conversion, axes: Sequence[int]) -> tuple[str, str]:
    """The input less its mean, and its variance."""
    centred = c.add("Sub", c.x, c.reduce("Mean", c.x, axes))
    return centred, c.reduce("Mean", c.add("Mul", centred, centred), axes)


def _normalised(c: Conversion, centred: str, variance: str, gamma: str, beta: str) -> str:
    deviation = c.add("Sqrt", c.add("Add", variance, c.constant(c.function.eps)))
    return c.add("Add", c.add("Mul", c.add("Div", centred, deviation), gamma), beta)


@converts("GroupNormalization")
def group_normalization(c: Conversion) -> str:
    """As an instance normalisation of the groups, which OpenCV and TensorRT know too."""
    groups, sizes = c.function.groups, c.in_sizes()
    neutral = c.constant([1] * groups), c.constant([0] * groups)
    grouped = c.reshape(c.x, 0, groups, -1)
    normal = c.add("InstanceNormalization", grouped, *neutral, epsilon=float(c.function.eps))
    if not any(map(is_free, sizes[1:])):
        normal = reshape_to_output(c, normal, sizes[:1])
    else:
        normal = c.add("Reshape", normal, c.add("Shape", c.x))
    return c.add("Add", c.add("Mul", normal, for_each_channel(c, 1)), for_each_channel(c, 2))


@converts("NormalizeL2")
def normalize(c: Conversion) -> str:
    norm = c.add("Sqrt", c.reduce("Sum", c.add("Mul", c.x, c.x), c.function.axis))
    return c.add("Div", c.x, c.add("Add", norm, c.constant(c.function.eps)))


@converts("LSTM")
def lstm(c: Conversion) -> tuple[str, str]:
    """Chainer interleaves the four gates. Rows of the state beyond the batch stay as they are."""
    state, gates = c.inputs
    n_rows, width = c.shapes[1][:2]
    is_shorter = n_rows < c.shape[0]
    a, i, f, o = (
        c.add("Gather", gates, np.arange(first, width, 4, dtype=np.int64), axis=1)
        for first in range(4)
    )
    active = c.slice(state, [0], [0], [n_rows]) if is_shorter else state
    written = c.add("Mul", c.add("Tanh", a), c.add("Sigmoid", i))
    active = c.add("Add", written, c.add("Mul", c.add("Sigmoid", f), active))
    output = c.add("Mul", c.add("Sigmoid", o), c.add("Tanh", active))
    if is_shorter:
        active = c.add("Concat", active, c.slice(state, [0], [n_rows], [END]), axis=0)
    return active, output
