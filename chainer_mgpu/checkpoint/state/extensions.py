"""Extensions and their triggers: saved one by one, and matched by what they are, not by order."""

from __future__ import annotations

import itertools
import re
from typing import Any

from chainer_mgpu.checkpoint.state.parts import Part


class ExtensionState:
    """One entry of the trainer."""

    def __init__(self, name: str, extension: Part, trigger: Part) -> None:
        self.name = name
        self.extension = extension
        self.trigger = trigger
        # A shift of lr must never take over the state of a shift of momentum.
        shifted = getattr(extension.target, "_attr", None)
        self._identity = self.extension.kind + (f"({shifted})" if isinstance(shifted, str) else "")
        self._signature = [
            *self.extension.attributes.signature(),
            f"trigger={self.trigger.kind}",
            *(f"trigger.{item}" for item in self.trigger.attributes.signature()),
        ]
        usual = getattr(extension.target, "default_name", None) or self.extension.kind
        self._is_named = not re.fullmatch(re.escape(usual) + r"(_\d+)*", name)

    def capture(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "identity": self._identity,
            "signature": self._signature,
            "extension": self.extension.capture(),
            "trigger": self.trigger.capture(),
        }

    def likeness(self, saved: dict[str, Any]) -> tuple[bool, int, bool] | None:
        """None if it is another extension. A name that the user chose counts most."""
        if saved["identity"] != self._identity:
            return None
        same_name = saved["name"] == self.name
        differences = len(set(saved["signature"]) ^ set(self._signature))
        return same_name and self._is_named, -differences, same_name


def match(current: list[ExtensionState], saved: list[dict[str, Any]]) -> dict[int, int]:
    """Pair the indices of current and saved extensions, the most alike first."""
    pairs = []
    for (i, extension), (j, state) in itertools.product(enumerate(current), enumerate(saved)):
        likeness = extension.likeness(state)
        if likeness is not None:
            pairs.append((likeness, -i, -j))
    matched: dict[int, int] = {}
    for _, i, j in sorted(pairs, reverse=True):
        if -i not in matched and -j not in matched.values():
            matched[-i] = -j
    return dict(sorted(matched.items()))
