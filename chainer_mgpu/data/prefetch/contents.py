"""What a user's data set holds beside its examples: generators, and values that the run edits."""

from __future__ import annotations

import collections
import operator
import random
from collections.abc import Iterable
from typing import Any

import numpy as np

from chainer_mgpu._runtime import module_settings, walker

# This much is compared before every batch, and the rest before every epoch.
_MOST_ITEMS = 1000
_MOST_BYTES = 1 << 20
_CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)
_WATCHED_PACKAGES = {
    *("argparse", "builtins", "collections", "functools", "types"),
    *("chainer", "chainercv", "chainer_mgpu"),
}


def find_generators(dataset: Any) -> list[Any]:
    """Its own random generators, in the same order in every copy of it."""
    found = {}
    for _, value in walker.walk(dataset, _is_small):
        is_stock = type(value) in (random.Random, np.random.Generator, np.random.RandomState)
        if is_stock and value is not np.random.mtrand._rand:
            found[id(value)] = value
    return list(found.values())


class Edits:
    """Notices that a data set is no longer as it was when the loaders got their copies."""

    def __init__(self, dataset: Any) -> None:
        libraries = module_settings.libraries() - _WATCHED_PACKAGES

        def is_watched(value: Any) -> bool:
            return _is_small(value) and type(value).__module__.partition(".")[0] not in libraries

        self._dataset = dataset
        self._items: list[tuple[Iterable[Any], list[Any]]] = []
        self._arrays: list[tuple[np.ndarray, bytes]] = []
        n_bytes = 0
        for address, value in walker.walk(dataset, is_watched):
            if "cache" in walker.spell(address).lower():
                continue
            if type(value) is np.ndarray and n_bytes + value.nbytes <= _MOST_BYTES:
                self._arrays.append((value, value.tobytes()))
                n_bytes += value.nbytes
            elif is_watched(value):
                self._items += [(view, list(view)) for view in walker.views(value)]

    def are_in(self, dataset: Any) -> bool:
        for view, before in self._items:
            now = list(view)
            if len(now) != len(before) or not all(map(operator.is_, now, before)):
                return True
        return dataset is not self._dataset or any(a.tobytes() != b for a, b in self._arrays)


def _is_small(value: Any) -> bool:
    if isinstance(value, _CONTAINERS):
        return len(value) <= _MOST_ITEMS
    is_a_link = hasattr(type(value), "namedparams")  # a loader need not import Chainer
    return not (is_a_link or isinstance(value, np.ndarray))
