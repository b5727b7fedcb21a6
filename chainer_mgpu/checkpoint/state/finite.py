"""Whether a model's arrays are finite."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from chainer_mgpu._runtime.messages import join_few
from chainer_mgpu.checkpoint.state import links
from chainer_mgpu.checkpoint.state.serializers import ARRAYS
from chainer_mgpu.checkpoint.storage.values import to_host
from chainer_mgpu.errors import DivergenceError


def not_finite(values: Mapping[str, Any]) -> list[str]:
    """The keys of the arrays that hold NaN or an infinity."""
    found = []
    for key, value in values.items():
        is_float = isinstance(value, ARRAYS) and value.dtype.kind in "fc"
        if is_float and not np.isfinite(to_host(value, copy=False)).all():
            found.append(key)
    return found


def diverged(iteration: int, names: list[str]) -> DivergenceError:
    return DivergenceError(
        f"The run has diverged: at iteration {iteration}, {join_few(names, 3)} "
        f"{'is' if len(names) == 1 else 'are'} not finite. This state was not saved. Start it "
        "again with a lower learning rate or a longer warm-up."
    )


class FiniteCheck:
    """Make it before training. What is not finite then, such as a mask, is meant to be so.

    Args:
        models: By the prefix of their keys in the values that will be checked.
    """

    def __init__(self, models: Mapping[str, Any]) -> None:
        self._meant = {prefix: not_finite(links.list_values(m)) for prefix, m in models.items()}

    def faults(self, values: dict[str, Any]) -> list[str]:
        found = []
        for prefix, meant in self._meant.items():
            found += [key for key in not_finite(links.under(values, prefix)) if key not in meant]
        return found
