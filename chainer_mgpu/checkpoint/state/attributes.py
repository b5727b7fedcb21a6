"""Save and restore the attributes of an object that have changed since the first run began."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Callable, Iterable
from typing import Any

import chainer
import numpy as np
from chainer.backend import Device

from chainer_mgpu._runtime.walker import Address, follow, put, spell
from chainer_mgpu.checkpoint.state.attribute_scan import AttributeScan, Slot, own_values
from chainer_mgpu.checkpoint.state.scope import Known, is_ours
from chainer_mgpu.checkpoint.state.serializers import ARRAYS, Loader, Recorder, Undo, record
from chainer_mgpu.checkpoint.storage import values
from chainer_mgpu.checkpoint.storage.values import NotPlain, digest, fill, freeze, thaw

# An attribute is put back at each moment since which it has changed: before the extensions'
# ``initialize``, which may read it, and after, as ``initialize`` may have reset it.
BEFORE, AFTER = "before_initialize", "after_initialize"
_ROWS_OF_A_BLOCK = 200
_ABSENT = object()


class Attributes:
    """Tracks one object. What never changed is the script's to decide, so it is not saved.

    Args:
        look: Fills a scan, as one of its public methods does.
    """

    def __init__(self, look: Callable[[AttributeScan], None], known: Known) -> None:
        self._look = look
        self._known = known
        self.first = self._scan()
        self._baselines = {BEFORE: self.first, AFTER: self.first}
        self._restored: dict[str, dict[Address, bool]] = {BEFORE: {}, AFTER: {}}
        self._logs: dict[Address, _FrozenLog] = {}

    @property
    def gpu_generators(self) -> list[Any]:
        return self._baselines[AFTER].gpu_generators

    def _scan(self) -> AttributeScan:
        scan = AttributeScan(self._known)
        self._look(scan)
        return scan

    def signature(self) -> list[str]:
        """The object's settings, which tell two of one class apart."""
        slots = self.first.slots
        return [f"{spell(at)}={slot.mark}" for at, slot in slots.items() if at != ("name",)][:100]

    def mark_initialized(self) -> None:
        if self._baselines[AFTER] is self.first:  # a trainer may run again
            self._baselines[AFTER] = self._scan()
        for address, slot in self._baselines[AFTER].slots.items():
            if slot.how == "log":  # now, so that the first save has only new rows to freeze
                with contextlib.suppress(NotPlain):
                    self._freeze(address, slot)

    def capture(self) -> tuple[list[dict[str, Any]], list[Address]]:
        """The changed attributes, and the addresses of those that cannot be saved."""
        scan, baseline = self._scan(), self._baselines[AFTER]
        entries: list[dict[str, Any]] = []
        lost = []
        for address, slot in scan.slots.items():
            if address[:-1] in baseline.holders:  # else it is inside an object that the run made
                try:
                    entries += self._entries(address, slot, scan.holders[address[:-1]])
                except NotPlain:
                    lost.append(address)
        for address in baseline.slots:
            holder = scan.holders.get(address[:-1]) if address not in scan.slots else None
            if holder is not None and _get(holder, address[-1:]) is _ABSENT:
                lost.append(address)  # it was deleted
        return entries, lost

    def _entries(self, address: Address, slot: Slot, holder: Any) -> list[dict[str, Any]]:
        """None or one. Raises ``NotPlain`` for a change that cannot be saved."""
        first = self._baselines[AFTER].slots.get(address)
        details: dict[str, Any] = self._moments(address, slot)
        if slot.how == "never":
            if slot.mark and AFTER in details and not is_ours(slot.value):
                raise NotPlain
            return []
        if slot.how == "serialize" and (first is None or first.how != "serialize"):
            # A resumed run has nothing to load it into, unless it is a copy of a trained link.
            original = self._known.original_of(slot.value)
            if self._known.is_a_view(slot.value) or (is_ours(slot.value) and not original):
                return []  # it has no state, or is replicas that an evaluator starts again
            if original is None:
                raise NotPlain
            details = {AFTER: False, "copy_of": original}
        if isinstance(holder, tuple) and details.get(AFTER) is False:
            raise NotPlain
        if not details:
            return []
        value = self._freeze(address, slot)
        return [{"address": address, "how": slot.how, "value": value, **details}]

    def has_only_rebound(self) -> bool:
        """Whether all changes are ones that putting back a few objects' ``__dict__`` undoes."""
        scan = self._scan()
        for address, slot in scan.slots.items():
            if slot.mark and self._moments(address, slot).get(AFTER) is not None:
                kinds = (chainer.Link, chainer.training.Updater, chainer.dataset.Iterator)
                is_shallow = isinstance(scan.holders[address[:-1]], kinds)
                is_fixed = isinstance(slot.value, (*values.SCALARS, np.generic, chainer.Variable))
                if not (is_shallow and (is_fixed or slot.how == "reference")):
                    return False
        return True

    def _freeze(self, address: Address, slot: Slot) -> Any:
        if slot.how == "log":
            return self._logs.setdefault(address, _FrozenLog()).freeze(slot.value)
        if slot.how == "reference":
            return self._known.reference(slot.value)
        if slot.how == "serialize":
            recorder = Recorder()
            for key, value in own_values(slot.value, self._known).items():
                recorder(key, value)
            return recorder.values
        return freeze(slot.value)

    def _moments(self, address: Address, slot: Slot) -> dict[str, bool]:
        """The moments since which a slot changed, each with whether it did so in place."""
        moments = {}
        for moment, baseline in self._baselines.items():
            first, restored = baseline.slots.get(address), self._restored[moment].get(address)
            if first is None or first.mark != slot.mark or restored is not None:
                is_same_object = first is not None and first.value is slot.value
                moments[moment] = is_same_object and restored is not False
        return moments

    def restore(
        self, entries: Iterable[dict[str, Any]], moment: str, undo: Undo, device: Device | None
    ) -> list[Address]:
        """Put saved attributes back, and return those for which the object has no place."""
        missing = []
        for entry in entries:
            address = tuple(entry["address"])
            if moment in entry:
                self._restored[moment][address] = entry[moment]
                holder = self._holder(address[:-1], moment)
                if holder is _ABSENT or not self._put(holder, entry, moment, undo, device):
                    missing.append(address)
        return missing

    def _holder(self, address: Address, moment: str) -> Any:
        holders = self._baselines[moment].holders
        if address in holders:
            return holders[address]
        return _get(holders.get(()), address)  # format 1 may have taken another way to it

    def _put(
        self, holder: Any, entry: dict[str, Any], moment: str, undo: Undo, device: Device | None
    ) -> bool:
        step, how = entry["address"][-1], entry["how"]
        current = _get(holder, (step,))
        if how == "reference":
            value = self._known.by_reference.get(entry["value"])
            return value is not None and _set(holder, step, value, undo)
        if how == "serialize":
            if "copy_of" in entry and not isinstance(current, chainer.Link):
                current = self._known.by_reference[entry["copy_of"]].copy("copy")
                _set(holder, step, current, undo)
            if not hasattr(current, "serialize"):
                return False
            _load(current, entry["value"], self._known, undo, device)
            return True
        value = thaw(entry["value"], device)
        if entry[moment] and _fill(current, value, undo, device):
            return True
        if isinstance(current, ARRAYS) and isinstance(value, ARRAYS):
            value = chainer.backend.get_device_from_array(current).send(value)
        return _set(holder, step, value, undo)


class _FrozenLog:
    """Keeps a log's older rows as blocks of JSON, so that a save costs the same however many."""

    def __init__(self) -> None:
        self._blocks: list[np.ndarray] = []
        self._last_row: Any = None

    def freeze(self, rows: list[Any]) -> Any:
        done = len(self._blocks) * _ROWS_OF_A_BLOCK
        if done and (len(rows) < done or rows[done - 1] is not self._last_row):
            self._blocks, done = [], 0
        while done + _ROWS_OF_A_BLOCK < len(rows):  # the last row may still be edited
            try:
                text = json.dumps(freeze(rows[done : done + _ROWS_OF_A_BLOCK]))
            except TypeError:  # a row holds an array
                break
            self._blocks.append(np.frombuffer(text.encode(), np.uint8))
            done += _ROWS_OF_A_BLOCK
            self._last_row = rows[done - 1]
        return values.tagged("log", freeze(rows[done:]), blocks=list(self._blocks))


def _get(holder: Any, address: Address) -> Any:
    if isinstance(holder, type | chainer.Variable) and len(address) == 1:
        return getattr(holder, str(address[0]), _ABSENT)
    try:
        return follow(holder, address)
    except LookupError:
        return _ABSENT


def _set(holder: Any, step: Any, value: Any, undo: Undo) -> bool:
    before = _get(holder, (step,))
    is_set = put(holder, step, value)
    if not is_set and step in getattr(holder, "__dict__", ()):  # a frozen dataclass
        return _set(vars(holder), step, value, undo)
    if is_set and before is not _ABSENT:
        undo.add(lambda: put(holder, step, before))
    elif is_set and not str(step).startswith("<"):
        is_dict = isinstance(holder, dict)
        undo.add(functools.partial(holder.pop, step) if is_dict else lambda: delattr(holder, step))
    return is_set


def _fill(target: Any, value: Any, undo: Undo, device: Device | None) -> bool:
    """Keep the object itself where it was changed in place: the script may hold it too."""
    if type(target) is type(value) is tuple and len(target) == len(value):
        return all(_fill(*pair, undo, device) for pair in zip(target, value, strict=True))
    try:
        before = freeze(target)
    except TypeError:
        return False
    if digest(before) == digest(freeze(value, copy=False)):
        return True
    undo.add(lambda: fill(target, thaw(before, device)))
    return fill(target, value)


def _load(
    target: Any, saved: dict[str, Any], known: Known, undo: Undo, device: Device | None
) -> None:
    before = record(target)
    optional = tuple(before.keys() - own_values(target, known).keys())  # shared parameters
    if isinstance(target, chainer.Optimizer):  # a rule that has not stepped saves no state
        optional = ("",)
    undo.add(lambda: target.serialize(Loader(before, Undo(), device, optional=optional)))
    target.serialize(Loader(saved, undo, device, optional=optional))
