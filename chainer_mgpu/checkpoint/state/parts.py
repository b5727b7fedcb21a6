"""One object of a run, saved by its own ``serialize``, by its attributes, or by both."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from chainer.backend import Device
from chainer.training import Updater, triggers

from chainer_mgpu.checkpoint.state import scope
from chainer_mgpu.checkpoint.state.attribute_scan import AttributeScan
from chainer_mgpu.checkpoint.state.attributes import AFTER, BEFORE, Attributes
from chainer_mgpu.checkpoint.state.serializers import Loader, Recorder, Undo, record

Look = Callable[[AttributeScan, Any], None]


class Part:
    """An extension, a trigger, a model, a data set, an update rule or the like.

    Args:
        label: What messages and checkpoints call it.
        name: What the names of its attributes start with.
        look: The method of the scan that finds its state, if not among its own attributes.

    Attributes:
        lost: The names of what the last capture could not save.
    """

    def __init__(
        self,
        label: str,
        name: str,
        target: Any,
        known: scope.Known,
        calls_serialize: bool = True,
        look: Look | None = None,
    ) -> None:
        self.label = label
        self.name = re.sub(r"[^\w./-]", "", name)  # so that a shell takes it as it is
        self.target = target
        self.kind = scope.kind_of(target)
        self.lost: list[str] = []
        self._serializes = calls_serialize and scope.has_own_serialize(target)
        self._is_scanned = look is not None or scope.needs_scan(target)
        fill = look or AttributeScan.attributes
        self.attributes = Attributes(lambda scan: fill(scan, target), known)

    def name_of(self, address: Sequence[Any]) -> str:
        """As in ``main/predictor.beta``. It always has a dot, which no hyperparameter has."""
        name = self.name
        for step in map(str, address):
            if step.startswith("/"):  # the path of a link
                name += step.rstrip("/")
            elif step not in ("__self__", "__func__", "<module __main__>"):
                name += "." + re.sub(r"^<\w+ |[^\w.-]", "", step.rpartition("<locals>.")[2])
        return name

    def mark_initialized(self) -> None:
        if self._is_scanned:
            self.attributes.mark_initialized()

    def can_be_undone(self) -> bool:
        return not self._is_scanned or self.attributes.has_only_rebound()

    def capture(self) -> dict[str, Any]:
        state: dict[str, Any] = {"kind": self.kind}
        lost: list[Any] = []
        if self._is_scanned:
            state["attributes"], lost = self.attributes.capture()
        if self._serializes:
            recorder = Recorder()
            self.target.serialize(recorder)
            state["values"] = recorder.values
            lost += [(key,) for key in recorder.skipped]
        if lost:
            state["lost"] = lost
        self.lost = list(map(self.name_of, lost))
        return state

    def without(self, state: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
        """The saved state, less the attributes whose value the script is to keep."""
        entries = state.get("attributes", [])
        kept = [each for each in entries if not is_among(self.name_of(each["address"]), names)]
        return {**state, "attributes": kept}

    def remember(self, undo: Undo, device: Device | None) -> None:
        for target in self.attributes.first.holders.values():
            if isinstance(getattr(target, "__dict__", None), dict):
                undo.remember(vars(target))
        if self._serializes:
            # Some can only be saved after initialize(); those have nothing to put back yet.
            with contextlib.suppress(Exception):
                before = record(self.target)
                undo.add(lambda: self.target.serialize(Loader(before, Undo(), device)))

    def load(self, state: dict[str, Any], undo: Undo, device: Device | None) -> None:
        if self._serializes and "values" in state:
            self.remember(undo, device)
            self.target.serialize(Loader(state["values"], undo, device))
        self.attributes.restore(state["attributes"], BEFORE, undo, device)

    def finish(self, state: dict[str, Any], device: Device | None) -> list[str]:
        """Undo what ``initialize`` reset, and return the attributes that have no place here."""
        missing = self.attributes.restore(state["attributes"], AFTER, Undo(), device)
        return list(map(self.name_of, missing))

    def start_here(self, updater: Updater, undo: Undo) -> None:
        """Tell new triggers where the run stands, or they would fire for the past at once."""
        for target in self.attributes.first.holders.values():
            if isinstance(target, (triggers.IntervalTrigger, triggers.ManualScheduleTrigger)):
                undo.remember(target)
                target._previous_iteration = updater.iteration
                target._previous_epoch_detail = getattr(updater, "epoch_detail", 0.0)


def is_among(name: str, names: Collection[str]) -> bool:
    """Whether it is one of the attributes in ``names``, or a part of one."""
    return any("." in each and f"{name}.".startswith(f"{each}.") for each in names)
