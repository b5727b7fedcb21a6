"""Leave the summed buckets on the user's model, with the loss's divisor and scale taken out."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from chainer.backend import Device

from chainer_mgpu._cuda.devices import Array
from chainer_mgpu.parallel.exchange.buckets import Bucket, Layout
from chainer_mgpu.parallel.model.members import Members


class _Views(NamedTuple):
    """The gradients of one bucket's variables."""

    flat: Array  # in the variables' dtype. Unless that is the sum's, it is empty so far.
    own: list[Array]
    wide: list[Array]  # of the sum, if that has another dtype

    @classmethod
    def of(cls, bucket: Bucket, total: Array) -> _Views:
        if total.dtype == bucket.dtype:
            return cls(total, bucket.views(total), [])
        flat = np.empty_like(total, bucket.dtype)
        return cls(flat, bucket.views(flat), bucket.views(total))


class Flats(dict[int, Array]):
    """The summed buckets by number."""

    def __init__(self) -> None:
        self.views: dict[int, _Views] = {}

    def cut(self, k: int, bucket: Bucket) -> None:
        """Cut the views of a sum that is yet to come, while the host has nothing else to do."""
        self.views[k] = _Views.of(bucket, self[k])


def divide(flats: dict[int, Array], divisor: float) -> None:
    for flat in flats.values():
        flat /= divisor


def are_finite(flats: dict[int, Array], device: Device) -> Array:
    """The answer stays on the device."""
    finite = device.xp.ones((), bool)
    for flat in flats.values():
        finite &= device.xp.isfinite(flat).all()
    return finite


def assign(
    members: Members, layout: Layout, flats: dict[int, Array], has_gradient: np.ndarray
) -> dict[int, Array]:
    """Make each ``grad`` a view of ``flats``, which no later step writes to.

    Returns the float32 gradients of float16 variables, by ``id``: small ones vanish in float16.
    """
    members.clear_gradients()
    present = has_gradient.tolist()
    ready = flats.views if isinstance(flats, Flats) else {}
    wide: dict[int, Array] = {}
    for k, flat in flats.items():
        bucket = layout.gradients[k]
        variables = bucket.pick(members.variables)
        views = ready.get(k) or _Views.of(bucket, flat)
        if views.wide:
            wide.update(zip(map(id, variables), views.wide, strict=True))
            with np.errstate(over="ignore"):
                views.flat[...] = flat
        for i, variable, view in zip(bucket.indices, variables, views.own, strict=True):
            variable._loss_scale = None
            if present[i]:
                variable._grad = view
    return wide
