"""Examples that cannot be read: which are skipped, and when there are too many."""

from __future__ import annotations

import math
from typing import Any

from chainer_mgpu._runtime.messages import warn
from chainer_mgpu.data.prefetch.reader import Unreadable
from chainer_mgpu.errors import InputError

_SUBSTITUTES_TO_TRY = 20  # all of them fail only if most of the data is gone


def most_skipped(share: float, size: int) -> int:
    """How many of ``size`` examples may be unreadable. One at least must be left."""
    return max(0, min(math.ceil(share * size), size - 1))


class Skipper:
    """Takes :class:`Unreadable` out of batches. With ``substitutes``, batches keep their size.

    The limit holds for each pass over the data, so faults that pass do not add up.
    """

    def __init__(self, share: float, size: int, substitutes: bool) -> None:
        if not isinstance(share, int | float) or not 0 <= share <= 0.5:
            raise InputError(
                f"skip_unreadable is {share!r}. Give a share of the data from 0 to 0.5, as in 0.05."
            )
        self._limit = most_skipped(share, size)
        self._size = size
        self._n_loaded = 0
        self._seen: set[int] = set()
        self._told: set[int] = set()
        self.n_substitutes = _SUBSTITUTES_TO_TRY if substitutes and self._limit else 0

    def clean(self, loaded: list[Any]) -> list[Any]:
        batch = []
        for item in loaded:
            if self._n_loaded % self._size == 0:
                self._seen.clear()
            self._n_loaded += 1
            if isinstance(item, Unreadable):
                self._count(item)
                batch += item.substitute
            else:
                batch.append(item)
        return batch

    def _count(self, item: Unreadable) -> None:
        first = next(iter(item.errors.values()))
        if not self._limit:
            raise InputError(first)
        if self.n_substitutes and not item.substitute:
            raise InputError(
                f"{first} The {self.n_substitutes} examples tried in its place cannot be read "
                "either. Check that the data is still there."
            )
        for index, message in item.errors.items():
            if index in self._seen:
                continue
            if len(self._seen) == self._limit:
                raise InputError(
                    f"{message} That makes {self._limit + 1} unreadable examples of {self._size}, "
                    f"and at most {self._limit} are skipped."
                )
            self._seen.add(index)
            if index not in self._told:
                self._told.add(index)
                warn(f"{message} Until then it is skipped.")
