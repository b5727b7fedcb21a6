"""Update many small parameters as one, with the optimizer's own rule and hooks.

Small parameters that would be treated alike are gathered into one flat stand-in. Chainer's
``update`` runs on the stand-ins and on everything else, and the results are scattered back.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import operator
import sys
from collections.abc import Iterator
from typing import Any

import chainer
import numpy as np
from chainer import optimizer_hooks as hooks
from chainer import optimizers
from chainer.backend import Device
from chainer.backends import cuda

from chainer_mgpu.parallel.exchange import transfer
from chainer_mgpu.parallel.exchange.buckets import Bucket, fill_buckets
from chainer_mgpu.parallel.model.members import specs_of

# Above these sizes, gathering and scattering a parameter cost more than the calls that they save.
_MAX_CPU_ELEMENTS = 1 << 14
_MAX_GPU_ELEMENTS = 1 << 19
_MIN_GROUP = 8  # below this, gathering costs more than the calls that it saves
_RULES = frozenset(
    (
        optimizers.sgd.SGDRule,
        optimizers.momentum_sgd.MomentumSGDRule,
        optimizers.corrected_momentum_sgd.CorrectedMomentumSGDRule,
        optimizers.nesterov_ag.NesterovAGRule,
        optimizers.adam.AdamRule,
        optimizers.rmsprop.RMSpropRule,
    )
)
_DTYPES = (np.dtype(np.float32), np.dtype(np.float64))


class _FusedParameters:
    """Parameters whose optimizer states are views of one flat state."""

    def __init__(self, bucket: Bucket, members: list[chainer.Parameter], device: Device) -> None:
        self._bucket = bucket
        self._members = members
        self._rules = [member.update_rule for member in members]
        self._device = device
        for rule, member in zip(self._rules, members, strict=True):
            rule._init_states(member)
        self._state = {}
        for key in self._rules[0].state:
            flat = transfer.gather(bucket, [rule.state[key] for rule in self._rules], device)
            self._state[key] = flat
            for rule, view in zip(self._rules, bucket.views(flat), strict=True):
                rule.state[key] = view
        self._views = self._member_states()

    def owns_the_states(self) -> bool:
        states = self._member_states()
        return len(states) == len(self._views) and all(map(operator.is_, states, self._views))

    def gather(self) -> chainer.Parameter:
        bucket, members, device = self._bucket, self._members, self._device
        stand_in = chainer.Parameter(transfer.gather(bucket, [m._data[0] for m in members], device))
        stand_in._grad = transfer.gather(bucket, [m._grad for m in members], device)
        stand_in.update_rule = copy.copy(self._rules[0])
        stand_in.update_rule._state = dict(self._state)
        return stand_in

    def scatter(self, stand_in: chainer.Parameter) -> None:
        bucket, t = self._bucket, stand_in.update_rule.t
        transfer.scatter(bucket, stand_in.array, [member._data[0] for member in self._members])
        # The gradients go back too, as the hooks left them. One kernel is quicker than the views.
        gradients = [member._grad for member in self._members]
        if all(isinstance(g, cuda.ndarray) and g._c_contiguous for g in gradients):
            transfer.scatter(bucket, stand_in.grad, gradients)
        else:
            gradients = bucket.views(stand_in.grad)
        for member, gradient in zip(self._members, gradients, strict=True):
            member._grad, member._grad_var = gradient, None
            member.update_rule.t = t

    def _member_states(self) -> list[Any]:
        return [array for rule in self._rules for array in (rule._state or {}).values()]


class FusedUpdate:
    """``optimizer.update()``, with equal results."""

    def __init__(self) -> None:
        self._plan: list[Any] = []
        self._groups: list[_FusedParameters] = []
        self._others: list[chainer.Parameter] = []

    def __call__(
        self, optimizer: chainer.Optimizer, parameters: list[chainer.Parameter], device: Device
    ) -> None:
        """``parameters`` are those of the optimizer's target."""
        if not _is_plain(optimizer):
            optimizer.update()
        elif all(map(_takes_stand_ins, _hooks(optimizer))):
            with self._fused(optimizer, parameters, device):
                optimizer.update()
        else:  # hooks that may look at single parameters get the real ones
            optimizer._begin_update()
            with self._fused(optimizer, list(optimizer.target.params()), device):
                optimizer._apply_rules()
            optimizer._end_update()

    @contextlib.contextmanager
    def _fused(
        self, optimizer: chainer.GradientMethod, parameters: list[chainer.Parameter], device: Device
    ) -> Iterator[None]:
        self._regroup(parameters, device)
        stand_ins = [group.gather() for group in self._groups]
        optimizer._stand_ins = self._others + stand_ins
        try:
            yield
        finally:
            del optimizer._stand_ins
        for group, stand_in in zip(self._groups, stand_ins, strict=True):
            group.scatter(stand_in)

    def _regroup(self, parameters: list[chainer.Parameter], device: Device) -> None:
        kinds: dict[Any, int] = {None: -1}
        numbers = [kinds.setdefault(_kind(parameter), len(kinds)) for parameter in parameters]
        # Holding the objects themselves keeps their ids from being reused.
        objects = [x for p in parameters for x in (p, p._data[0], p.update_rule)]
        plan = [numbers, list(map(id, objects)), objects]
        if plan[:2] == self._plan[:2] and all(group.owns_the_states() for group in self._groups):
            return
        self._plan = plan
        tied = _tied(parameters)
        alike = collections.defaultdict(list)
        for i, number in enumerate(numbers):
            if number >= 0 and i not in tied:
                alike[number].append(i)
        specs = specs_of(parameter._data[0] for parameter in parameters)
        buckets = [
            b for group in alike.values() for b in fill_buckets((i, specs[i]) for i in group)
        ]
        buckets = [bucket for bucket in buckets if len(bucket.indices) >= _MIN_GROUP]
        self._groups = [
            _FusedParameters(bucket, bucket.pick(parameters), device) for bucket in buckets
        ]
        fused = {i for bucket in buckets for i in bucket.indices}
        self._others = [parameter for i, parameter in enumerate(parameters) if i not in fused]


def _is_plain(optimizer: chainer.Optimizer) -> bool:
    methods = ("update", "call_hook", "call_hooks")
    stock = chainer.GradientMethod
    if not isinstance(optimizer, stock) or optimizer._around_update is not None:
        return False
    return all(
        getattr(getattr(optimizer, name), "__func__", None) is getattr(stock, name)
        for name in methods
    )


def _hooks(owner: Any) -> list[Any]:
    hookable = owner._hookable
    return [*hookable._pre_update_hooks.values(), *hookable._post_update_hooks.values()]


def _takes_stand_ins(hook: Any) -> bool:
    return type(hook) is hooks.GradientClipping or _is_elementwise(hook)


def _is_elementwise(hook: Any) -> bool:
    ssd = sys.modules.get("chainercv.links.model.ssd")
    known = (
        hooks.WeightDecay,
        hooks.Lasso,
        hooks.GradientHardClipping,
        ssd and ssd.GradientScaling,
    )
    return type(hook) in known and all(map(np.isscalar, vars(hook).values()))


def _kind(parameter: chainer.Parameter) -> tuple[Any, ...] | None:
    """Equal for parameters that the update treats alike; None for those that cannot be fused."""
    array, rule = parameter._data[0], parameter.update_rule
    max_elements = _MAX_CPU_ELEMENTS if isinstance(array, np.ndarray) else _MAX_GPU_ELEMENTS
    if (
        type(rule) not in _RULES
        or array is None
        or array.size > max_elements
        or array.dtype not in _DTYPES
        or not rule.enabled
        or parameter._loss_scale is not None
    ):
        return None
    settings: tuple[Any, ...] = tuple(vars(rule.hyperparam).items())
    if len(settings) > 1 and not all(np.isscalar(v) for k, v in settings if k != "_parent"):
        return None
    n_pre_hooks = len(rule._hookable._pre_update_hooks)
    if n_pre_hooks or rule._hookable._post_update_hooks:
        if not all(map(_is_elementwise, _hooks(rule))):
            return None
        settings += (n_pre_hooks, *((type(hook), *vars(hook).items()) for hook in _hooks(rule)))
    return type(rule), array.dtype, rule.t, getattr(rule, "initial_alpha", None), settings


def _tied(parameters: list[chainer.Parameter]) -> set[int]:
    """Positions of parameters that are listed twice or may share memory: order matters to them."""
    spans, tied = [], set()
    for i, parameter in enumerate(parameters):
        array = parameter._data[0]
        if array is not None:
            start = array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr
            spans.append((start, start + array.nbytes, i))
            if not array.flags.c_contiguous:
                tied.add(i)
    reach, holder = 0, -1
    for start, end, i in sorted(spans):
        if start < reach:
            tied.update((holder, i))
        if end > reach:
            reach, holder = end, i
    return tied
