"""BatchNorm over the whole batch: replicas add up their sums at every layer, both ways."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import chainer
import numpy as np
from chainer.backend import CpuDevice
from chainer.functions.normalization import (
    batch_normalization,
    batch_renormalization,
    decorrelated_batch_normalization,
)

from chainer_mgpu._cuda.channel_sums import sum_over
from chainer_mgpu.errors import InputError
from chainer_mgpu.parallel.failures import LoneValue
from chainer_mgpu.parallel.replica.thread_state import added

# Where a replica stands: a phase and a link's number. All must stand at the same place.
Position = tuple[str, int]
END_OF_FORWARD: Position = ("the end of forward", -1)
END_OF_STEP: Position = ("the end of backward", -1)
SECOND_DERIVATIVE: Position = ("a second derivative", -1)
AddUp = Callable[[Position, np.ndarray], np.ndarray]  # float64 in, the sum over replicas out

ENOUGH_EXAMPLES = 16  # for statistics that train well, as in the published recipes

_NOTHING = np.zeros(0)


class SyncBatchNorm:
    """The BatchNorm layers of one replica during one forward and backward pass.

    Args:
        add_up: None leaves each layer its own statistics.
        is_auto: A layer that cannot be synchronised keeps its own too, and is not refused.
    """

    def __init__(self, links: list[chainer.Link], add_up: AddUp | None, is_auto: bool) -> None:
        self._numbers = {id(link): i for i, link in enumerate(links)} if add_up else {}
        self._add_up = add_up
        self._is_auto = is_auto
        self.was_called = False
        # Each layer takes the token of the one before. Backward from the last token so visits
        # every layer, in one order on all replicas, even where the loss ignores it.
        self.token: chainer.Variable | None = None

    @contextlib.contextmanager
    def in_forward(self, n_examples: int) -> Iterator[None]:
        needs_guard = n_examples == 1 if self._is_auto else self._add_up is not None
        guards = {_Guard.name: _Guard(self._is_auto)} if needs_guard else {}
        with (
            added(chainer.get_function_hooks(), guards),
            chainer.using_config("_batch_norm_hook", self.normalise),
        ):
            yield
        if self._add_up is not None:
            self._add_up(END_OF_FORWARD, _NOTHING)

    def finish(self) -> None:
        if self._add_up is not None:
            self._add_up(END_OF_STEP, _NOTHING)

    def normalise(self, link: Any, x: Any, gamma: Any, beta: Any, decay: float) -> Any:
        """The hook that a BatchNorm link calls in training. None lets the link go on."""
        self.was_called = True
        if self._add_up is None or (chainer.config._will_recompute and self._is_auto):
            return None
        if chainer.config._will_recompute:
            raise InputError("sync_batchnorm cannot run inside F.forget. Leave out one of the two.")
        index, token = self._numbers.get(id(link), -1), self.token
        if token is None:
            token = chainer.Variable(link.xp.zeros((), np.float32))
        y, token = _Normalise(link, index, decay, self._add_up).apply((x, gamma, beta, token))
        if chainer.config.enable_backprop:
            self.token = token
        return y


class _Guard(chainer.FunctionHook):
    """Sees the layers that take their own statistics."""

    name = "chainer_mgpu.SyncBatchNorm"

    def __init__(self, is_auto: bool) -> None:
        self._is_auto = is_auto

    def forward_preprocess(self, function: Any, in_data: Any) -> None:
        if not isinstance(
            getattr(function, "function", function),
            batch_normalization.BatchNormalization
            | batch_renormalization.BatchRenormalizationFunction
            | decorrelated_batch_normalization.DecorrelatedBatchNormalization,
        ):
            return
        if not self._is_auto:
            raise InputError(
                f"sync_batchnorm cannot synchronise this use of {function.label}. It serves "
                "L.BatchNormalization with Chainer's own forward. Use that link, or leave out "
                "sync_batchnorm."
            )
        x = in_data[0]
        if x.size == (in_data[1].size if in_data[1:] else x.shape[1]):
            raise LoneValue(
                f"{function.label} cannot be synchronised here, and would take its statistics "
                "from one value. Give every forward pass at least two examples, by a larger batch "
                "or micro_batch."
            )


class _Normalise(chainer.FunctionNode):
    def __init__(self, link: Any, index: int, decay: float, add_up: AddUp) -> None:
        self._link = link
        self._index = index
        self._decay = decay
        self._add_up = add_up

    def forward(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        self.retain_inputs((0, 1))
        x, gamma, beta, token = inputs
        link = self._link
        self._axis = tuple(link.axis or (0, *range(gamma.ndim + 1, x.ndim)))
        self._shape = tuple(1 if i in self._axis else n for i, n in enumerate(x.shape))
        self._dtype = np.promote_types(np.promote_types(x.dtype, gamma.dtype), np.float32)

        count = x.size // gamma.size
        own_mean = sum_over(x, self._axis, self._dtype) / count
        deviations = link.xp.square(x - own_mean.reshape(self._shape))
        mean, var = self._to_host([own_mean, sum_over(deviations, self._axis) / count])
        mine = count * np.stack([np.ones_like(mean), mean, var + mean**2])
        counts, sums, squares = self._add_up(("forward", self._index), mine)
        self._count = float(counts.flat[0])
        mean = sums / counts
        var = np.maximum(squares / counts - mean**2, 0)
        unbiased = var * self._count / max(self._count - 1, 1)
        self._mean, self._inv_std, unbiased = self._send([mean, (var + link.eps) ** -0.5, unbiased])

        for running, value in ((link.avg_mean, self._mean), (link.avg_var, unbiased)):
            running *= self._decay
            running += (1 - self._decay) * value.reshape(running.shape)
        y = self._normalised(x) * gamma.reshape(self._shape) + beta.reshape(self._shape)
        return y.astype(x.dtype, copy=False), token.copy()

    def backward(self, indexes: Any, grad_outputs: tuple[Any, ...]) -> tuple[Any, ...]:
        if chainer.config.enable_backprop:
            self._add_up(SECOND_DERIVATIVE, _NOTHING)  # which stops all replicas
        x, gamma = (variable.array for variable in self.get_retained_inputs())
        xp = self._link.xp
        gy = xp.zeros_like(x) if grad_outputs[0] is None else grad_outputs[0].array
        x_hat = self._normalised(x)
        gbeta = sum_over(gy, self._axis, self._dtype)
        ggamma = sum_over(gy * x_hat, self._axis, self._dtype)
        sums = self._add_up(("backward", self._index), self._to_host([gbeta, ggamma]))
        mean_gy, mean_gy_x_hat = self._send(sums / self._count)
        gx = gamma.reshape(self._shape) * self._inv_std * (gy - mean_gy - x_hat * mean_gy_x_hat)
        arrays = gx.astype(x.dtype), ggamma.astype(gamma.dtype), gbeta.astype(gamma.dtype)
        return tuple(map(chainer.Variable, (*arrays, xp.zeros((), np.float32))))

    def _normalised(self, x: Any) -> Any:
        return (x - self._mean) * self._inv_std

    def _to_host(self, rows: list[Any]) -> np.ndarray:
        return np.asarray(CpuDevice().send(self._link.xp.stack(rows)), np.float64)

    def _send(self, rows: Any) -> Any:
        return self._link.device.send(np.asarray(rows, self._dtype).reshape(-1, *self._shape))
