"""Chainer's convolution with quicker code for the CPU. On a GPU it is Chainer's own.

Stock unfolds the whole batch and then transposes that array, which takes longer than the matrix
product. Here a few pictures at a time are unfolded straight into the order that the product needs.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
from chainer.functions.connection import convolution_2d as stock
from numpy.lib.stride_tricks import sliding_window_view

_VALUES_AT_ONCE = 2**21  # unfolded; more would leave the processor's cache


class Convolution2D(L.Convolution2D):
    """``L.Convolution2D``, with the same parameters and the same results up to rounding."""

    def forward(self, x: Any) -> chainer.Variable:
        is_plain = self.groups == 1 and self.dilate == (1, 1)
        if self.xp is not np or self.W.array is None or not is_plain:
            return super().forward(x)
        inputs = (x, self.W) if self.b is None else (x, self.W, self.b)
        return Convolution2DFunction(self.stride, self.pad).apply(inputs)[0]


class Convolution2DFunction(stock.Convolution2DFunction):
    def _forward_cpu_core(self, x: np.ndarray, W: np.ndarray, b: Any) -> tuple[np.ndarray]:
        out_size = self._get_out_size(x.shape, W.shape)
        y = np.empty((len(x), len(W), *out_size), x.dtype)
        for pictures, columns in _unfold(self, x, W.shape[2:]):
            product = W.reshape(len(W), -1) @ columns
            y[pictures] = product.reshape(len(W), -1, *out_size).swapaxes(0, 1)
        if b is not None:
            y += b[:, None, None]
        return (y,)

    def backward(self, indexes: tuple[int, ...], grad_outputs: Any) -> list[chainer.Variable]:
        x, W = self.get_retained_inputs()
        (gy,) = grad_outputs
        gradients = []
        if 0 in indexes:
            stride, pad = (self.sy, self.sx), (self.ph, self.pw)
            gradients.append(F.deconvolution_2d(gy, W, None, stride, pad, x.shape[2:]))
        if 1 in indexes:
            gradients += _WeightGradient(self, W.shape, W.dtype, W.layout).apply((x, gy))
        if 2 in indexes:
            gradients.append(F.sum(gy, axis=(0, 2, 3)))
        return gradients


class _WeightGradient(stock.Convolution2DGradW):
    def _forward_cpu_core(self, x: np.ndarray, gy: np.ndarray) -> tuple[np.ndarray]:
        n_out = self.W_shape[0]
        total = np.zeros(self.W_shape, np.promote_types(self.W_dtype, np.float32))
        for pictures, columns in _unfold(self, x, self.W_shape[2:]):
            rows = gy[pictures].swapaxes(0, 1).reshape(n_out, -1)
            total += (rows @ columns.T).reshape(self.W_shape)
        return (total.astype(self.W_dtype, copy=False),)


def _unfold(
    function: Any, x: np.ndarray, kernel: tuple[int, ...]
) -> Iterator[tuple[slice, np.ndarray]]:
    """Slices of the batch, each with its ``(channels * kernel, pictures * positions)`` matrix."""
    padded = np.pad(x, ((0, 0), (0, 0), (function.ph,) * 2, (function.pw,) * 2))
    windows = sliding_window_view(padded, kernel, axis=(2, 3))[:, :, :: function.sy, :: function.sx]
    n_row = x.shape[1] * kernel[0] * kernel[1]
    at_once = max(1, _VALUES_AT_ONCE // (n_row * windows.shape[2] * windows.shape[3]))
    for first in range(0, len(x), at_once):
        pictures = slice(first, first + at_once)
        yield pictures, windows[pictures].transpose(1, 4, 5, 0, 2, 3).reshape(n_row, -1)
