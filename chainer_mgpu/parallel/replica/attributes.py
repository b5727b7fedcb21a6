"""Take back what a discarded forward pass has assigned, such as a counter or an LSTM's state."""

from __future__ import annotations

from typing import Any

import chainer

from chainer_mgpu._runtime.walker import ATOMS
from chainer_mgpu.parallel.model.members import ARRAY_TYPES, is_recurrent_state


class Attributes:
    """Results such as ``Classifier.y`` are left out, as they would keep a graph alive."""

    def __init__(self, links: list[chainer.Link]) -> None:
        self._links = [link for link in links if _may_keep_state(link)]
        self._remembered: list[tuple[chainer.Link, dict[str, Any]]] = []

    def remember(self) -> None:
        self._remembered = [(link, _state_of(link)) for link in self._links]

    def restore(self) -> None:
        for link, before in self._remembered:
            for name in _state_of(link).keys() - before.keys() - link._persistent:
                if type(vars(link)[name]) in (int, float, bool):
                    del vars(link)[name]
            vars(link).update(before)

    def forget(self) -> None:
        self._remembered = []


def _may_keep_state(link: chainer.Link) -> bool:
    package = type(link).__module__.partition(".")[0]
    is_known = package in ("chainer", "chainercv", "chainer_mgpu")
    counts_batches = hasattr(link, "start_finetuning")
    return not is_known or counts_batches or hasattr(link, "reset_state")


def _state_of(link: chainer.Link) -> dict[str, Any]:
    state = {}
    for name, value in vars(link).items():
        is_leaf = type(value) is chainer.Variable and value.creator_node is None
        is_plain = type(value) in ATOMS or isinstance(value, ARRAY_TYPES)
        if is_plain or is_leaf or is_recurrent_state(link, name):
            state[name] = value
    return state
