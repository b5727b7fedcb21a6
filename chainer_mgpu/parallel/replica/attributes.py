"""Take back what a discarded forward pass has assigned, such as a counter or an LSTM's state."""

from __future__ import annotations

import zlib
from typing import Any

import chainer

from chainer_mgpu._runtime.walker import ATOMS
from chainer_mgpu.parallel.exchange.persistents import BATCHNORM_LINKS
from chainer_mgpu.parallel.model.members import ARRAY_TYPES, is_recurrent_state

_SETTINGS = (bool, int, float, str)


class Attributes:
    """Results such as ``Classifier.y`` are left out, as they would keep a graph alive."""

    def __init__(self, links: list[chainer.Link]) -> None:
        self._links = [link for link in links if _may_keep_state(link)]
        self._remembered: list[tuple[chainer.Link, dict[str, Any]]] = []
        self._batchnorms = [link for link in links if isinstance(link, BATCHNORM_LINKS)]
        self._counts: list[tuple[chainer.Link, int]] = []  # of their batches in fine-tuning

    def remember(self) -> None:
        self._remembered = [(link, _state_of(link)) for link in self._links]
        self._counts = [(link, link.N) for link in self._batchnorms]

    def digest(self) -> int:
        """Of the numbers, switches and words that the user's links had before the pass."""
        settings = []
        for _, state in self._remembered:
            settings += [value for value in state.values() if type(value) in _SETTINGS]
        return zlib.crc32(repr(settings).encode())

    def restore(self) -> None:
        for link, before in self._remembered:
            for name in _state_of(link).keys() - before.keys() - link._persistent:
                if type(vars(link)[name]) in (int, float, bool):
                    del vars(link)[name]
            vars(link).update(before)
        for link, count in self._counts:
            link.N = count

    def forget(self) -> None:
        self._remembered, self._counts = [], []


def _may_keep_state(link: chainer.Link) -> bool:
    package = type(link).__module__.partition(".")[0]
    return package not in ("chainer", "chainercv", "chainer_mgpu") or hasattr(link, "reset_state")


def _state_of(link: chainer.Link) -> dict[str, Any]:
    state = {}
    for name, value in vars(link).items():
        is_leaf = type(value) is chainer.Variable and value.creator_node is None
        is_plain = type(value) in ATOMS or isinstance(value, ARRAY_TYPES)
        if is_plain or is_leaf or is_recurrent_state(link, name):
            state[name] = value
    return state
