"""Run backward, and hand over each bucket's gradients as soon as they are final."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import chainer
from chainer import _backprop
from chainer._backprop_utils import GradTable
from chainer.variable import VariableNode

from chainer_mgpu._cuda.devices import Array
from chainer_mgpu.parallel.exchange.buckets import Layout
from chainer_mgpu.parallel.failures import LateGradient
from chainer_mgpu.parallel.model.graphs import functions_behind
from chainer_mgpu.parallel.model.members import Members

Start = tuple[VariableNode, Array, Any]  # a node, its value, and the gradient that it starts with
OnReady = Callable[[int, list["Array | None"]], None]  # a bucket's number, and its gradients


def backward(starts: list[Start], after_function: Callable[..., None] | None = None) -> None:
    """``after_function`` is an argument that ``repairs/step.py`` gives Chainer's loop."""
    outputs = []
    for node, value, factor in starts:
        device = chainer.backend.get_device_from_array(value)
        with chainer.using_device(device):
            gradient = device.xp.empty_like(value)
            gradient[...] = factor
        outputs.append((node, chainer.Variable(gradient)))
    with chainer.using_config("enable_backprop", False):
        _backprop._backprop_to_all(outputs, False, None, after_function)


class BucketedBackward:
    """Calls ``on_ready`` once for every bucket. The variables are left without gradients."""

    def __init__(self, members: Members, layout: Layout) -> None:
        self._members = members
        self._variables = [bucket.pick(members.variables) for bucket in layout.gradients]
        self._bucket_of: dict[VariableNode, int] = {}
        for k, variables in enumerate(self._variables):
            self._bucket_of.update((variable.node, k) for variable in variables)

    def run(self, starts: list[Start], on_ready: OnReady, overlap: bool) -> None:
        uses, n_uses_left = self._count_uses(starts if overlap else [])
        early: set[int] = set()

        def after_function(function: chainer.FunctionNode, table: GradTable) -> None:
            for k in uses.get(function, ()):
                n_uses_left[k] -= 1
                if not n_uses_left[k]:
                    early.add(k)
                    found = [table.pop(variable.node) for variable in self._variables[k]]
                    on_ready(k, list(map(_raw, found)))

        backward(starts, after_function if uses else None)
        for k, variables in enumerate(self._variables):
            gradients = [variable._grad for variable in variables]
            if k not in early:
                on_ready(k, gradients)
            elif any(gradient is not None for gradient in gradients):
                raise LateGradient
        self._members.clear_gradients()

    def _count_uses(
        self, starts: list[Start]
    ) -> tuple[dict[chainer.FunctionNode, list[int]], list[int]]:
        """The buckets that each function adds to, and how often each bucket is added to."""
        uses: dict[chainer.FunctionNode, list[int]] = {}
        n_uses = [0] * len(self._variables)
        unseen = {node for node in self._bucket_of if node.requires_grad}
        for function in functions_behind(node for node, _, _ in starts):
            for node in function.inputs:
                k = self._bucket_of.get(node)
                if k is not None and node.requires_grad:
                    uses.setdefault(function, []).append(k)
                    n_uses[k] += 1
                    unseen.discard(node)
        # F.forget runs a backward pass of its own, on variables that this graph does not show.
        for node in unseen:
            n_uses[self._bucket_of[node]] += 1
        return uses, n_uses


def _raw(gradient: chainer.Variable | None) -> Array | None:
    return None if gradient is None else gradient.raw_array
