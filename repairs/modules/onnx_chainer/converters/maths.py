"""Elementwise functions, sums and products."""

from __future__ import annotations

import functools
import math

import numpy as np
from onnx_chainer.converters.arrays import reshape_to_output
from onnx_chainer.converters.conversion import Conversion, converts
from onnx_chainer.sizes import Shape, is_free


@converts("Erf", since=9)
def erf(c: Conversion) -> str:
    return c.add("Erf", c.x)


@converts("Ndtr", since=9)
def ndtr(c: Conversion) -> str:
    error = c.add("Erf", c.add("Mul", c.x, c.constant(math.sqrt(0.5))))
    return c.add("Mul", c.add("Add", error, c.constant(1)), c.constant(0.5))


@converts("floor", "ceil")
def rounding(c: Conversion) -> str:
    return c.add(c.function.custom_function_node_name.title(), c.x)


@converts("Log1p")
def log1p(c: Conversion) -> str:
    return c.add("Log", c.add("Add", c.x, c.constant(1)))


@converts("Log2", "Log10")
def logarithm(c: Conversion) -> str:
    base = int(type(c.function).__name__.removeprefix("Log"))
    return c.add("Div", c.add("Log", c.x), c.constant(math.log(base)))


@converts("Expm1")
def expm1(c: Conversion) -> str:
    return c.add("Sub", c.add("Exp", c.x), c.constant(1))


@converts("Softplus")
def softplus(c: Conversion) -> str:
    if c.function.beta == 1:
        return c.add("Softplus", c.x)
    beta = c.constant(c.function.beta)
    return c.add("Div", c.add("Softplus", c.add("Mul", c.x, beta)), beta)


@converts("PReLUFunction")
def prelu(c: Conversion) -> str:
    return c.add("PRelu", c.x, for_each_channel(c, 1))


@converts("Swish")
def swish(c: Conversion) -> str:
    return c.add("Mul", c.x, c.add("Sigmoid", c.add("Mul", c.x, for_each_channel(c, 1))))


@converts("CReLU")
def crelu(c: Conversion) -> str:
    both = c.add("Concat", c.x, c.add("Neg", c.x), axis=c.function.axis % len(c.shape))
    return c.add("Relu", both)


@converts("Add")
def add(c: Conversion) -> str:
    # OpenCV 4 fuses an Add into a convolution, and computes wrongly once the input's size changes.
    is_residual = len(c.shape) == 4 and c.shapes[1] == c.shape and c.dtype.kind == "f"
    if is_residual and any(map(is_free, c.out_sizes())):
        return c.add("Sum", *c.inputs)
    return c.add("Add", *c.inputs)


@converts("MultiAdd")
def add_all(c: Conversion) -> str:
    # In pairs, as OpenCV 4 is wrong for more.
    return functools.reduce(functools.partial(c.add, "Sum"), c.inputs)


@converts("Max", "Mean", "Min", "Sum")
def reduction(c: Conversion) -> str:
    axes = range(len(c.shape)) if c.function.axis is None else c.function.axis
    if all(set(c.in_sizes()[axis]) == {1} for axis in axes):  # OpenCV 4 would keep these axes
        return reshape_to_output(c, c.x, [])
    return c.reduce(type(c.function).__name__, c.x, axes, c.function.keepdims)


@converts("SquaredError")
def squared_difference(c: Conversion) -> str:
    difference = c.add("Sub", *c.inputs)
    return c.add("Mul", difference, difference)


@converts("BatchL2NormSquared")
def batch_l2_norm_squared(c: Conversion) -> str:
    return c.reduce("Sum", c.add("Mul", c.x, c.x), range(1, len(c.shape)), keepdims=False)


@converts("Cumsum", since=11)
def cumsum(c: Conversion) -> str:
    if c.function.axis is None:
        return c.add("CumSum", c.reshape(c.x, -1), np.array(0, np.int64))
    return c.add("CumSum", c.x, np.array(c.function.axis, np.int64))


@converts("BatchMatMul")
def batch_matmul(c: Conversion) -> str:
    def matrices(name: str, shape: Shape, is_transposed: bool) -> str:
        if len(shape) == 2:
            name = c.add("Unsqueeze", name, axes=[2])
        return c.add("Transpose", name, perm=[0, 2, 1]) if is_transposed else name

    flags = c.function.transa, c.function.transb
    return c.add("MatMul", *map(matrices, c.inputs, c.shapes, flags))


def for_each_channel(c: Conversion, index: int) -> str:
    """A parameter that Chainer lines up with the axes after the batch, and ONNX with the last."""
    shape = c.shapes[index]
    n_missing = len(c.shape) - 1 - len(shape)
    if not shape or not n_missing:
        return c.inputs[index]
    return c.reshape(c.inputs[index], *shape, *[1] * n_missing)
