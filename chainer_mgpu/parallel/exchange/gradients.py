"""Leave the summed buckets on the user's model, with the loss's divisor and scale taken out."""

from __future__ import annotations

import numpy as np
from chainer.backend import Device

from chainer_mgpu._cuda.devices import Array
from chainer_mgpu.parallel.exchange.buckets import Layout
from chainer_mgpu.parallel.model.members import Members


def divide(flats: dict[int, Array], divisor: float) -> None:
    for flat in flats.values():
        flat /= divisor


def are_finite(flats: dict[int, Array], device: Device) -> bool:
    """This waits once for a GPU."""
    finite = device.xp.ones((), bool)
    for flat in flats.values():
        finite &= device.xp.isfinite(flat).all()
    return bool(finite)


def assign(
    members: Members, layout: Layout, flats: dict[int, Array], has_gradient: np.ndarray
) -> dict[int, Array]:
    """Make each ``grad`` a view of ``flats``, which no later step writes to.

    Returns the float32 gradients of float16 variables, by ``id``: small ones vanish in float16.
    """
    members.clear_gradients()
    present = has_gradient.tolist()
    wide: dict[int, Array] = {}
    for k, flat in flats.items():
        bucket = layout.gradients[k]
        variables = bucket.pick(members.variables)
        if flat.dtype != bucket.dtype:
            wide.update(zip(map(id, variables), bucket.views(flat), strict=True))
        with np.errstate(over="ignore"):
            views = bucket.views(flat.astype(bucket.dtype, copy=False))
        for i, variable, view in zip(bucket.indices, variables, views, strict=True):
            variable._loss_scale = None
            if present[i]:
                variable._grad = view
    return wide
