"""Muon for the hidden convolutions, and Adam for the rest.

Muon (Jordan and others, 2024) evens out the singular values of a kernel's momentum, so that a step
goes as far in the rare directions as in the common ones. Here it works on blocks of 64 output
channels, which is cheap, and lets one batch of small products serve all layers.
"""

from __future__ import annotations

import itertools
import math
from typing import Any

import chainer
import numpy as np

from chainer_mgpu.detection.fpn.network import Hidden

BLOCK = 64
_MOMENTUM = 0.9
_STEP_SIZE = 0.2  # the root mean square of a step at rate 1, which is about Adam's
_POLYNOMIAL = (3.4445, -4.775, 2.0315)  # of Muon's Newton-Schulz iteration
_ROUNDS = 4
# As multiples of the optimizer's rate.
_BACKBONE_KERNEL_RATE, _BACKBONE_RATE, _OUTPUT_RATE = 0.3, 0.15, 3.0


def use_muon(optimizer: chainer.optimizers.Adam, model: Any) -> None:
    """Call it after ``optimizer.setup``. Both kinds of rule follow the optimizer's ``alpha``."""
    for link in model.links():
        if isinstance(link, Hidden):
            _give_muon(link.conv.W, optimizer, 1.0)
    for param in model.extractor.resnet.params():
        if param.ndim == 4:
            _give_muon(param, optimizer, _BACKBONE_KERNEL_RATE)
        else:
            param.update_rule.hyperparam.eta = _BACKBONE_RATE
    for param in (model.head.classes.W, model.head.distances.W):
        param.update_rule.hyperparam.eta = _OUTPUT_RATE
    optimizer.add_hook(find_steps, name="find_steps", timing="pre")


def _give_muon(param: chainer.Parameter, optimizer: chainer.Optimizer, rate: float) -> None:
    rule = MuonRule(optimizer.hyperparam)
    rule.hyperparam.eta = rate
    rule.use_fp32_update(param.update_rule._use_fp32_update)
    param.update_rule = rule


class MuonRule(chainer.UpdateRule):
    """Takes the step that :func:`find_steps` has left it."""

    step: tuple[Any, Any]

    def init_state(self, param: chainer.Variable) -> None:
        self.state["m"] = param.xp.zeros(param.shape, np.promote_types(param.dtype, np.float32))

    def direction(self, param: chainer.Parameter) -> Any:
        """Nesterov's momentum with this gradient added, as ``(blocks, BLOCK, inputs)``."""
        self._init_states(param)
        momentum = self.state["m"]
        momentum *= _MOMENTUM
        momentum += param.grad
        return (param.grad + _MOMENTUM * momentum).reshape(-1, BLOCK, momentum[0].size)

    def update_core(self, param: chainer.Parameter) -> None:
        whitening, direction = self.step
        del self.step
        rate = self.hyperparam.alpha * self.hyperparam.eta
        scaled = whitening * (rate * _STEP_SIZE * math.sqrt(direction.shape[2]))
        param.array -= (scaled @ direction).reshape(param.shape)


def find_steps(optimizer: chainer.Optimizer) -> None:
    params = [param for param in optimizer.target.params() if param.update_rule.enabled]
    params = [param for param in params if isinstance(param.update_rule, MuonRule)]
    device = optimizer.target.device
    with chainer.using_device(device):
        directions = [param.update_rule.direction(param) for param in params]
        whitenings = whiten(device.xp.concatenate([d @ d.swapaxes(1, 2) for d in directions]))
    ends = itertools.accumulate(map(len, directions))
    for param, direction, end in zip(params, directions, ends, strict=True):
        param.update_rule.step = whitenings[end - len(direction) : end], direction


def whiten(grams: Any) -> Any:
    """For each ``X @ X.T``, a ``Q`` such that the singular values of ``Q @ X`` are near 1."""
    xp = chainer.backend.get_array_module(grams)
    identity = xp.eye(grams.shape[1], dtype=grams.dtype)
    size = grams.trace(axis1=1, axis2=2)[:, None, None] + 1e-30
    grams = grams / size
    # This norm bounds the largest eigenvalue more tightly. The floor is for a block of zeros.
    norm = xp.maximum(xp.sqrt((grams * grams).sum(axis=(1, 2), keepdims=True)), 1 / BLOCK)
    grams = grams / norm + 1e-6 * identity  # rounding must not leave an eigenvalue below zero
    whitening = identity / xp.sqrt(size * norm)
    for _ in range(_ROUNDS):
        factor = _POLYNOMIAL[0] * identity + _POLYNOMIAL[1] * grams + _POLYNOMIAL[2] * grams @ grams
        whitening = factor @ whitening
        grams = factor @ grams @ factor
    return whitening
