"""Save and restore the attributes of an object that have changed since the first run began."""

from __future__ import annotations

from typing import Any

import chainer
from chainer.backend import Device

from chainer_mgpu._runtime.walker import Address, follow, put, spell
from chainer_mgpu.checkpoint.state.attribute_scan import (
    AttributeScan,
    Slot,
    is_ours,
    record,
)
from chainer_mgpu.checkpoint.state.serializers import Loader, Undo
from chainer_mgpu.checkpoint.storage.values import digest, fill, freeze, thaw

# An attribute is put back at each moment since which it has changed: before the extensions'
# ``initialize``, which may read it, and after, as ``initialize`` may have reset it.
BEFORE, AFTER = "before_initialize", "after_initialize"


class Attributes:
    """Tracks one object. What never changed is the script's to decide, so it is not saved."""

    def __init__(self, root: Any, known: dict[int, str]) -> None:
        self.root = root
        self._known = known
        scan = AttributeScan(root, known)
        self.objects = scan.objects
        self._baselines = {BEFORE: scan.slots, AFTER: scan.slots}
        self._restored: dict[str, dict[Address, bool]] = {BEFORE: {}, AFTER: {}}
        self.lost: list[str] = []

    def signature(self) -> list[str]:
        """The object's settings, which tell two of one class apart."""
        slots = self._baselines[BEFORE]
        return [f"{spell(at)}={slot.mark}" for at, slot in slots.items() if at != ("name",)][:100]

    def mark_initialized(self) -> None:
        self._baselines[AFTER] = AttributeScan(self.root, self._known).slots

    def capture(self) -> list[dict[str, Any]]:
        """Return the changed attributes, and list in ``lost`` those that cannot be saved."""
        entries = []
        self.lost = []
        for address, slot in AttributeScan(self.root, self._known).slots.items():
            first = self._baselines[AFTER].get(address)
            if slot.how == "serialize" and (first is None or first.how != "serialize"):
                # Made in mid-run, so a resumed run has nothing to load it into. Replicas that an
                # evaluator starts on first use are simply started again.
                if not is_ours(slot.value):
                    self.lost.append(spell(address))
                continue
            if slot.how == "watch":
                if slot.mark and (first is None or first.mark != slot.mark):
                    self.lost.append(spell(address))
                continue
            moments = self._moments(address, slot)
            if moments:
                value = freeze(slot.value) if slot.how == "plain" else record(slot.value)
                entries.append({"address": address, "how": slot.how, "value": value, **moments})
        return entries

    def _moments(self, address: Address, slot: Slot) -> dict[str, bool]:
        """The moments since which a slot changed, each with whether it did so in place."""
        moments = {}
        for moment, baseline in self._baselines.items():
            first, restored = baseline.get(address), self._restored[moment].get(address)
            if first is None or first.mark != slot.mark or restored is not None:
                is_same_object = first is not None and first.value is slot.value
                moments[moment] = is_same_object and restored is not False
        return moments

    def restore(
        self, entries: list[dict[str, Any]], moment: str, undo: Undo, device: Device | None
    ) -> list[str]:
        """Put saved attributes back, and return those for which the object has no place."""
        missing = []
        for entry in entries:
            address = tuple(entry["address"])
            if moment not in entry:
                continue
            self._restored[moment][address] = entry[moment]
            holder = _get(self.root, address[:-1])
            current = _get(holder, address[-1:])
            if entry["how"] == "serialize" and hasattr(current, "serialize"):
                _load(current, entry["value"], undo, device)
            elif entry["how"] == "plain" and holder is not None:
                value = thaw(entry["value"], device)
                is_filled = entry[moment] and _fill(current, value, undo, device)
                if not (is_filled or _set(holder, address[-1], value, undo)):
                    missing.append(spell(address))
            else:
                missing.append(spell(address))
        return missing


def _get(holder: Any, address: Address) -> Any:
    try:
        return follow(holder, address)
    except LookupError:
        return None


def _set(holder: Any, step: Any, value: Any, undo: Undo) -> bool:
    if isinstance(holder, dict) or (hasattr(holder, "__dict__") and not isinstance(step, int)):
        undo.remember(holder)
    before = _get(holder, (step,))
    is_set = put(holder, step, value)
    if is_set:
        undo.add(lambda: put(holder, step, before))
    return is_set


def _fill(target: Any, value: Any, undo: Undo, device: Device | None) -> bool:
    """Keep the object itself where it was changed in place: the script may hold it too."""
    try:
        before = freeze(target)
    except TypeError:
        return False
    if digest(before) == digest(freeze(value, copy=False)):
        return True
    undo.add(lambda: fill(target, thaw(before, device)))
    return fill(target, value)


def _load(target: Any, values: dict[str, Any], undo: Undo, device: Device | None) -> None:
    optional = ("",) if isinstance(target, chainer.Optimizer) else ()
    serialize, before = target.serialize, record(target)
    undo.add(lambda: serialize(Loader(before, Undo(), device, optional=optional)))
    serialize(Loader(values, undo, device, optional=optional))
