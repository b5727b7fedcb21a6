"""Functions that only move values."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from onnx_chainer.converters.conversion import END, Conversion, Value, converts, ints
from onnx_chainer.sizes import Sizes, is_free


@converts("Identity")
def identity(c: Conversion) -> list[str]:
    return c.inputs


@converts("Reshape")
def reshape(c: Conversion) -> str:
    if len(c.inputs) == 2:  # a replaced function, which takes its shape as a variable
        return c.add("Reshape", *c.inputs)
    return reshape_to_output(c, c.x, c.in_sizes())


def reshape_to_output(c: Conversion, value: str, sizes: list[Sizes]) -> str:
    """Chainer knows only numbers, so a size that follows a free one has to be found again.

    ``sizes`` are those of the first axes of ``value``.
    """
    wanted, shape = c.out_sizes(), [ints(size) for size in c.out_shape]
    free = [axis for axis in range(len(shape)) if is_free(wanted[axis])]
    for axis in free[:]:
        if len(free) > 1 and sizes[axis : axis + 1] == [wanted[axis]]:
            shape[axis] = ints(0)  # as in the input
            free.remove(axis)
    for axis in free[:-1]:
        shape[axis] = c.derive_size(wanted[axis]) or shape[axis]
    if free:
        shape[free[-1]] = ints(-1)
    return c.add("Reshape", value, _joined(c, shape))


@converts("BroadcastTo", "Broadcast", since=8)
def broadcast(c: Conversion) -> list[str]:
    return [_expand(c, index) for index in range(len(c.inputs))]


def _expand(c: Conversion, index: int) -> str:
    before, after = c.in_sizes(index), c.out_sizes(index)
    shape: list[Value] = []
    for old, new in zip([()] * (len(after) - len(before)) + before, after, strict=True):
        if old == new:
            shape.append(ints(1))
        elif is_free(new):  # if it cannot be derived, the next operator may still broadcast to it
            shape.append(c.derive_size(new) or ints(1))
        else:
            shape.append(ints(new[0]))
    return c.add("Expand", c.inputs[index], _joined(c, shape))


def _joined(c: Conversion, sizes: Sequence[Value]) -> Value:
    if any(isinstance(size, str) for size in sizes):
        return c.add("Concat", *sizes, axis=0)
    return np.array(sizes, np.int64).ravel()


@converts("Squeeze")
def squeeze(c: Conversion) -> str:
    axes = c.function.axis
    if axes is None:
        axes = [axis for axis, size in enumerate(c.shape) if size == 1]
    if not axes:
        return c.x
    return c.add("Squeeze", c.x, axes=[axis % len(c.shape) for axis in axes])


@converts("Transpose")
def transpose(c: Conversion) -> str:
    rank = len(c.shape)
    axes = c.function.axes or range(rank)[::-1]
    return c.add("Transpose", c.x, perm=[axis % rank for axis in axes])


@converts("Rollaxis")
def rollaxis(c: Conversion) -> str:
    numbered = np.broadcast_to(0, range(1, len(c.shape) + 1))
    order = np.rollaxis(numbered, c.function.axis, c.function.start).shape
    return c.add("Transpose", c.x, perm=[number - 1 for number in order])


@converts("Flip", "FlipLR", "FlipUD", since=10)
def flip(c: Conversion) -> str:
    axis = {"FlipLR": 1, "FlipUD": 0}.get(type(c.function).__name__)
    axis = c.function.axis % len(c.shape) if axis is None else axis
    return c.add("Slice", c.x, ints(-1), ints(-END), ints(axis), ints(-1))


@converts("Tile")
def tile(c: Conversion) -> str:
    rank, value = len(c.out_shape), c.x
    if rank > len(c.shape):
        value = c.add("Unsqueeze", value, axes=list(range(rank - len(c.shape))))
    for axis, count in enumerate(c.function.reps, rank - len(c.function.reps)):
        if count != 1:  # OpenCV 4's Tile repeats each value instead
            value = c.add("Concat", *[value] * count, axis=axis)
    return value


@converts("Repeat")
def repeat(c: Conversion) -> str:
    axis, value, counts = c.function.axis, c.x, c.function.repeats
    if axis is None:
        axis, value = 0, c.reshape(value, -1)
    axis %= len(c.out_shape)
    if not is_free(c.out_sizes()[axis]):
        length = len(counts) if len(counts) > 1 else c.out_shape[axis] // counts[0]
        return c.add("Gather", value, np.arange(length, dtype=np.int64).repeat(counts), axis=axis)
    copies = [c.add("Unsqueeze", value, axes=[axis + 1])] * counts[0]
    return reshape_to_output(c, c.add("Concat", *copies, axis=axis + 1), c.in_sizes()[:axis])


@converts("Pad")
def pad(c: Conversion) -> str:
    mode, keywords = c.function.mode, dict(c.function.keywords)
    fills = np.unique(keywords.pop("constant_values", 0))
    if mode not in ("constant", "edge", "reflect") or keywords or len(fills) > 1:
        raise ValueError("ONNX pads with one constant, with the edge or by reflection.")
    before, after = np.broadcast_to(c.function.pad_bw, (len(c.shape), 2)).T
    return c.pad(c.x, before, after, mode, fills[0])


@converts("PadSequence")
def pad_sequence(c: Conversion) -> str:
    rows, none = [], [0] * len(c.shape)
    for name, shape in zip(c.inputs, c.shapes, strict=True):
        after = [c.out_shape[1] - shape[0], *none[1:]]
        padded = c.pad(name, none, after, "constant", c.function.padding)
        rows.append(c.add("Unsqueeze", padded, axes=[0]))
    return c.add("Concat", *rows, axis=0)


@converts("TransposeSequence")
def transpose_sequence(c: Conversion) -> list[str]:
    lengths = ints(*(shape[0] for shape in c.shapes))
    starts = lengths.cumsum() - lengths
    rows = c.add("Concat", *c.inputs, axis=0)
    steps = range(len(c.function.outputs))
    return [c.add("Gather", rows, starts[lengths > step] + step, axis=0) for step in steps]


@converts("Permutate", since=9)
def permutate(c: Conversion) -> str:
    indices = c.cast(c.inputs[1], np.int64)
    if c.function.inv:
        places = ints(*range(c.shapes[1][0]))
        scatter = "Scatter" if c.opset < 11 else "ScatterElements"
        indices = c.add(scatter, places, indices, places.copy())
    return c.add("Gather", c.x, indices, axis=c.function.axis)


@converts("Where", since=9)
def where(c: Conversion) -> str:
    if_true, if_false, condition = c.inputs
    return c.add("Where", condition, if_true, if_false)
