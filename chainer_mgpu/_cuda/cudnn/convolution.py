"""The three passes of a convolution in 2 or 3 dimensions. Each fills its last array."""

from __future__ import annotations

import functools
from typing import NamedTuple, TypeAlias

import cupy
import numpy as np

from chainer_mgpu._cuda.cudnn import algorithms, api, descriptors, handles
from chainer_mgpu._cuda.cudnn.algorithms import Algorithm, Preferences, Problem
from chainer_mgpu._cuda.cudnn.descriptors import Geometry, Shape, dense

Array: TypeAlias = cupy.ndarray


class Options(NamedTuple):
    geometry: Geometry
    preferences: Preferences
    layout: int = api.CUDNN_TENSOR_NCHW
    filter_layout: int = api.CUDNN_TENSOR_NCHW


class _Plan:
    """One problem on one device, and the algorithms that are left for it, the fastest first."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.function = f"cudnnConvolution{problem.name}"
        self.algorithms: list[Algorithm] | None = None  # ranked at the first call


def forward(x: Array, w: Array, bias: Array | None, y: Array, options: Options) -> None:
    _run("Forward", x, w, y, options)
    if bias is not None:
        _add_bias(bias, y, options.layout)


def backward_data(w: Array, gy: Array, bias: Array | None, gx: Array, options: Options) -> None:
    """With ``bias``, this is the forward pass of a deconvolution."""
    _run("BackwardData", w, gy, gx, options)
    if bias is not None:
        _add_bias(bias, gx, options.layout)


def backward_filter(x: Array, gy: Array, gw: Array, options: Options) -> None:
    _run("BackwardFilter", x, gy, gw, options)


def _run(name: str, first: Array, second: Array, output: Array, options: Options) -> None:
    dtype, device_id = output.dtype, output.data.device_id
    if first.dtype != dtype or second.dtype != dtype:
        raise api.Unsupported("cuDNN convolves arrays of one dtype only")
    plan = _plan(name, first.shape, second.shape, output.shape, dtype, options, device_id)
    problem = plan.problem
    first, second = dense(first, device_id), dense(second, device_id)
    addresses = first.data.ptr, second.data.ptr, output.data.ptr
    handle = handles.current(device_id)
    if plan.algorithms is None:
        plan.algorithms = algorithms.rank(handle, problem, options.preferences, addresses)

    one, zero = descriptors.one_and_zero(dtype)
    while remaining := plan.algorithms:
        algorithm = remaining[0]
        try:
            # The pool lends memory to one stream, so it can go back as soon as the call is queued.
            workspace = cupy.cuda.alloc(algorithm.workspace)
        except MemoryError:
            smaller = [other for other in remaining if other.workspace < algorithm.workspace]
            if options.preferences.deterministic or not smaller:  # another one rounds differently
                raise
            _refuse_in_capture()
            plan.algorithms = smaller
            continue
        try:
            api.call(
                plan.function,
                handle,
                one,
                problem.first,
                addresses[0],
                problem.second,
                addresses[1],
                algorithm.convolution,
                algorithm.number,
                workspace.ptr,
                algorithm.workspace,
                zero,
                problem.output,
                addresses[2],
            )
            return
        except (api.Unsupported, api.InternalError):  # the heuristics do list such algorithms
            _refuse_in_capture()
            plan.algorithms = remaining[1:]
    raise api.Refused(f"{plan.function} has no algorithm for these shapes and settings")


def _refuse_in_capture() -> None:
    """What fails only in a capture must not cost the eager steps their algorithm."""
    if cupy.cuda.get_current_stream().is_capturing():
        raise RuntimeError("cuDNN could not record a convolution")


@functools.lru_cache(descriptors.CACHE_SIZE)
def _plan(
    name: str,
    first: Shape,
    second: Shape,
    output: Shape,
    dtype: np.dtype,
    options: Options,
    device_id: int,  # cards differ in their best algorithms
) -> _Plan:
    tensor = functools.partial(descriptors.tensor, dtype=dtype, layout=options.layout)
    filters = functools.partial(descriptors.filters, dtype=dtype, layout=options.filter_layout)
    operands = {
        "Forward": (tensor, filters, tensor),
        "BackwardData": (filters, tensor, tensor),
        "BackwardFilter": (tensor, tensor, filters),
    }[name]
    problem = Problem(
        name, operands[0](first), operands[1](second), operands[2](output), options.geometry, dtype
    )
    return _Plan(problem)


def _add_bias(bias: Array, y: Array, layout: int) -> None:
    dtype, device_id = y.dtype, y.data.device_id
    bias = dense(bias.astype(dtype, copy=False), device_id)
    one, _ = descriptors.one_and_zero(dtype)
    api.call(
        "cudnnAddTensor",
        handles.current(device_id),
        one,
        descriptors.per_channel(bias.size, y.ndim, dtype),
        bias.data.ptr,
        one,
        descriptors.tensor(y.shape, dtype, layout),
        y.data.ptr,
    )
