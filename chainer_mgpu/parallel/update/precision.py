"""The optimizer's side of mixed precision: master weights, and skipping a step that overflowed."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import chainer
import numpy as np
from chainer.backend import GpuDevice

from chainer_mgpu._cuda.devices import Array
from chainer_mgpu.errors import MgpuWarning
from chainer_mgpu.parallel.exchange import transfer
from chainer_mgpu.parallel.exchange.buckets import Bucket, fill_buckets

_WIDE = np.dtype(np.float32)
_SMALL = 1 << 18  # elements; a larger array's own kernel takes longer than its launch


@contextlib.contextmanager
def master_weights(
    parameters: list[chainer.Parameter], wide_gradients: dict[int, Any]
) -> Iterator[None]:
    """Show the optimizer and its hooks the float32 weights and unscaled float32 gradients.

    Left to itself, Chainer would run the hooks on float16 values, in which small gradients
    vanish and a norm overflows.
    """
    swapped = []
    for parameter in parameters if wide_gradients else ():
        rule, half = parameter.update_rule, parameter._data[0]
        if rule is None or half is None or not rule._use_fp32_update or half.dtype != np.float16:
            continue
        if rule.enabled and (rule._fp32_param is None or rule._fp32_param.array is None):
            rule._fp32_param = chainer.Parameter(half.astype(np.float32), name=parameter.name)
        master = rule._fp32_param.array if rule.enabled else half.astype(np.float32)
        if not parameter.device.is_array_supported(master):
            master = parameter.device.send(master)
        swapped.append((parameter, half, parameter._grad))
        parameter._set_array(master, layout_check=False)
        parameter._set_grad_without_check(wide_gradients.get(id(parameter)))
    try:
        yield
    finally:
        pairs = []
        for parameter, half, half_gradient in swapped:
            master, gradient = parameter._data[0], parameter._grad
            if parameter.update_rule.enabled:
                parameter.update_rule._fp32_param.array = master
            pairs.append((master, half))
            if gradient is None:
                half_gradient = None
            else:
                half_gradient = np.empty_like(half) if half_gradient is None else half_gradient
                pairs.append((gradient, half_gradient))
            parameter._set_array(half, layout_check=False)
            parameter._set_grad_without_check(half_gradient)
        _narrow(pairs)


def _narrow(pairs: list[tuple[Array, Array]]) -> None:
    """``half[...] = wide`` for each pair. A GPU's small arrays share their kernels."""
    wides, halves = [], []
    with np.errstate(over="ignore"):
        for wide, half in pairs:
            if type(wide) is np.ndarray or wide.size > _SMALL or wide.dtype != _WIDE:
                half[...] = wide
            else:
                wides.append(wide)
                halves.append(half)
    for source, target in _buckets(tuple(half.shape for half in halves)):
        flat = transfer.gather(source, source.pick(wides), GpuDevice(halves[0].device))
        transfer.scatter(target, flat.astype(np.float16), target.pick(halves))


@functools.lru_cache(8)
def _buckets(shapes: tuple[tuple[int, ...], ...]) -> list[tuple[Bucket, Bucket]]:
    buckets = fill_buckets(enumerate((shape, _WIDE) for shape in shapes))
    return [(own, dataclasses.replace(own, dtype=np.dtype(np.float16))) for own in buckets]


@contextlib.contextmanager
def known_finite(optimizer: chainer.Optimizer) -> Iterator[None]:
    """Spare the optimizer its own check, which waits for the GPU once for each parameter."""
    optimizer._grads_are_finite = True
    try:
        yield
    finally:
        del optimizer._grads_are_finite


def skip_step(optimizer: chainer.Optimizer) -> None:
    """Count the step and lower a dynamic scale, as Chainer does after an overflow."""
    scale = optimizer._loss_scale
    if not optimizer._loss_scaling_is_dynamic or scale <= 1:
        warnings.warn(
            f"The gradients overflowed at loss scale {scale:g}, so a step was skipped. If this is "
            "frequent, lower the scale or the learning rate; optimizer.loss_scaling() finds a "
            "scale by itself.",
            MgpuWarning,
            stacklevel=2,
        )
    optimizer.t += 1
    optimizer.target.cleargrads()
    optimizer.reallocate_cleared_grads()  # extensions expect finite arrays
    if optimizer._loss_scaling_is_dynamic:
        optimizer._loss_scaling_isnan = optimizer._loss_scaling_isnan_ever = True
        optimizer.update_loss_scale()
