"""The shard weight of the multibox loss."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from chainer_mgpu.errors import InputError


def count_positives(shard: Sequence[Any]) -> int:
    """Count the default boxes of a shard that are matched to an object.

    ``multibox_loss`` divides by this number, and tells the updater so by itself. This function is
    the ``shard_weight`` for a loss of your own that hides the same divisor in its arrays.

    Args:
        shard: Examples ``(img, mb_loc, mb_label)``, or dicts with the key ``"mb_label"``.
            ``mb_label`` is a ``(K,)`` integer array in which 0 is the background.
    """
    return sum(int(np.count_nonzero(_mb_label(example) > 0)) for example in shard)


def _mb_label(example: Any) -> Any:
    mb_label: Any
    if isinstance(example, dict):
        mb_label = example.get("mb_label")
    elif isinstance(example, (tuple, list)) and len(example) == 3:
        mb_loc, mb_label = example[1:]
        if getattr(mb_loc, "shape", None) != (*getattr(mb_label, "shape", ()), 4):
            mb_label = None
    else:
        mb_label = None
    if getattr(mb_label, "ndim", None) != 1 or mb_label.dtype.kind not in "iu":
        raise InputError(
            "count_positives needs examples (img, mb_loc, mb_label), or dicts with an 'mb_label', "
            "where mb_loc is (K, 4) and mb_label is (K,) integers. For another layout, pass your "
            "own shard_weight, such as: lambda shard: sum(int((e[0] > 0).sum()) for e in shard)"
        )
    return mb_label
