"""Find out, on copies and a few rows, whether a call's parts give what the whole call gives."""

from __future__ import annotations

import functools
import pickle
from typing import Any, NamedTuple

import chainer
import numpy as np
from chainer.backend import CpuDevice, Device

from chainer_mgpu._cuda import memory
from chainer_mgpu._cuda.devices import is_gpu
from chainer_mgpu._runtime import walker
from chainer_mgpu.parallel.contained.survey import Survey
from chainer_mgpu.parallel.divided import calls
from chainer_mgpu.parallel.divided.calls import Call
from chainer_mgpu.parallel.divided.parts import Part
from chainer_mgpu.parallel.failures import NeedsInitialising, NotExact
from chainer_mgpu.parallel.model.attributes import FOREIGN
from chainer_mgpu.parallel.model.members import ARRAY_TYPES, Members
from chainer_mgpu.parallel.model.watcher import Watcher
from chainer_mgpu.parallel.replica import lazy
from chainer_mgpu.parallel.replica.held_passes import HeldPasses
from chainer_mgpu.parallel.replica.job import Job
from chainer_mgpu.parallel.replica.randomness import Generators

_MOST_ROWS = 5  # in parts of 2 and 3, so that rows which belong together in pairs are parted
_TOLERANCE, _HALF_TOLERANCE = 0.01, 0.05  # of a length, between passes of different sizes
_SAME = 1e-6  # between passes of one size, which run the same kernels
_ROUNDING = 1e-5  # all that is left of a gradient that cancels
_COUPLES = "couples examples"


class Finding(NamedTuple):
    traits: set[Any]
    n_multiplications: float  # for each row
    n_bytes: float  # of each row, in the arguments and the result
    edits_attributes: bool


class _Pass(NamedTuple):
    finding: Finding
    outputs: list[np.ndarray]
    row_gradients: list[np.ndarray]  # of the arguments that have rows
    summed_gradients: dict[int, np.ndarray]  # of the other arguments, and of the link's variables
    state: dict[Any, Any]  # what the pass has written
    part: Part


def probe(call: Call, watcher: Watcher, device: Device, shard_size: int) -> Finding:
    """Raises ``NotExact``, or ``NeedsInitialising`` if it is too early to tell."""
    survey = Survey(call.link, [("the link", call.link), ("the method", call.method)])
    for function in survey.functions:  # before any pass, as those on copies would do it too
        for line, name in function.facts.outer_edits:
            raise NotExact(f"edits {name}, outside the link, in {function.place(line)}")
    rows = list(range(min(max(shard_size, 2), _MOST_ROWS)))
    try:
        with chainer.using_config("autotune", False), np.errstate(all="ignore"):
            try:
                return _Probe(call, watcher, device, device).compare(rows)
            except MemoryError:  # a card may hold no more than a shard of one
                return _Probe(call, watcher, device, CpuDevice()).compare(rows)
    finally:
        memory.release([device])


class _Probe:
    def __init__(self, call: Call, watcher: Watcher, home: Device, device: Device) -> None:
        job = Job("map", functools.partial(_same, call.link))
        self._passes = HeldPasses(watcher, home, job, None)
        self._call = call
        self._home = home
        self._device = device
        self._statistics: dict[int, Any] = {}

    def compare(self, rows: list[int]) -> Finding:
        whole = self._run(rows)
        self._refuse_influence(rows, whole)
        try:
            self._refuse_unequal_parts(rows, whole)
        except NotExact:
            if not is_gpu(self._device):
                raise
            # cuDNN rounds to ten bits on RTX cards, and by another route for each size.
            with chainer.using_config("use_cudnn", "never"):
                self._refuse_unequal_parts(rows, self._run(rows))
        return whole.finding

    def _refuse_influence(self, rows: list[int], whole: _Pass) -> None:
        """Other rows beside the first must leave its result alone. This finds faint couplings."""
        other = self._run([0] * len(rows), has_backward=False)
        for wanted, found in zip(whole.outputs, other.outputs, strict=False):
            n = len(wanted) // len(rows)
            if wanted.shape == found.shape and _differ([wanted[:n]], [found[:n]], _SAME):
                raise NotExact(_COUPLES)

    def _refuse_unequal_parts(self, rows: list[int], whole: _Pass) -> None:
        n_first = 1 if len(rows) < _MOST_ROWS else 2
        first = self._run(rows[:n_first])
        second = self._run(rows[n_first:], first)
        for name in whole.state.keys() | first.state.keys() | second.state.keys():
            values = [own.state.get(name) for own in (whole, first, second)]
            if not _are_alike(values):
                raise NotExact(f"keeps {name} from its batch")
        for own in (first, second):
            own.part.refuse_other_shapes(whole.part)
            if _numbers_in(own.part.result) != _numbers_in(whole.part.result):
                raise NotExact("returns a number that depends on the batch")
        has_half = any(output.dtype == np.float16 for output in whole.outputs)
        tolerance = _HALF_TOLERANCE if has_half else _TOLERANCE
        for wanted, *found in zip(whole.outputs, first.outputs, second.outputs, strict=True):
            if _differ([wanted], [_joined(found)], tolerance):
                raise NotExact(_COUPLES)
        wanted_gradients = [*whole.row_gradients, *whole.summed_gradients.values()]
        found_gradients = list(
            map(_joined, zip(first.row_gradients, second.row_gradients, strict=True))
        )
        for i, wanted in whole.summed_gradients.items():
            a, b = (own.summed_gradients.get(i, np.zeros_like(wanted)) for own in (first, second))
            found_gradients.append(a + b)
        if _differ(wanted_gradients, found_gradients, tolerance, _ROUNDING):
            raise NotExact(f"{_COUPLES} in its backward pass")

    def _run(
        self, rows: list[int], before: _Pass | None = None, has_backward: bool = True
    ) -> _Pass:
        """One pass. ``before`` is that over the rows before these."""
        call, device = self._call, self._device
        arrays = [self._taken(value, rows) for value in call.values]
        originals = [np.array(CpuDevice().send(array)) for array in arrays]
        part = Part(call, arrays, len(rows))
        with self._passes.copy(device, self._statistics) as (replica, job):
            link, members = job.func(), replica.members
            n_lazy = len(lazy.uninitialised(members))
            watcher = Watcher(link, set(), True)
            with (
                Generators().seeded(0, holds_still=True),
                replica.models_generators.seeded(0, 0, None),
            ):
                part.run(link, device)
            if len(lazy.uninitialised(members)) < n_lazy:
                raise NeedsInitialising
            part.refuse_other_sources(members)
            part.refuse_chained_outputs()
            if any(map(_has_changed, originals, arrays)):
                raise NotExact("edits an argument in place")
            edited = _edited_attributes(watcher)
            state = self._passes.written(members) | edited
            outputs = [CpuDevice().send(calls.array_of(value)) for value in part.outputs]
            if has_backward and any(map(calls.needs_gradient, part.outputs)):
                gradients = _patterns(outputs, before.outputs if before else None)
                part.loss_for([device.send(own) for own in gradients], device).backward()
            row_gradients, summed_gradients = self._gradients(part, members)
        n_bytes = sum(array.nbytes for array in (*originals, *outputs))
        work = part.n_multiplications
        finding = Finding(part.traits, work / len(rows), n_bytes / len(rows), bool(edited))
        return _Pass(finding, outputs, row_gradients, summed_gradients, state, part)

    def _gradients(
        self, part: Part, members: Members
    ) -> tuple[list[np.ndarray], dict[int, np.ndarray]]:
        by_row, others = [], list(members.variables)
        for value, own in zip(self._call.values, part.inputs, strict=True):
            if calls.needs_gradient(value) and self._call.has_rows(value):
                by_row.append(_gradient(own))
            elif calls.needs_gradient(value):
                others.append(own)
        return by_row, {i: _gradient(own) for i, own in enumerate(others) if own.grad is not None}

    def _taken(self, value: Any, rows: list[int]) -> Any:
        array = calls.array_of(value)
        if self._call.has_rows(value):
            array = array[: max(rows) + 1]
        host = np.array(CpuDevice().send(array))
        if self._call.has_rows(value):
            host = host[rows]
        return self._device.send(host) if self._home.is_array_supported(array) else host


def _same(link: chainer.Link) -> chainer.Link:
    return link


def _numbers_in(result: Any) -> Any:
    return calls.replaced(result, lambda leaf: None if calls.is_value(leaf) else leaf)


def _edited_attributes(watcher: Watcher) -> dict[str, bytes]:
    """Their numbers and arrays. If no row decides those, the replicas' copies stay alike."""
    edited = {}
    for edit in watcher.before_forward():
        name, contents = f"{watcher.link_paths[edit.link]}/{edit.name}", []
        for _, value in walker.walk(edit.value, _is_entered, atoms=True):
            if type(value) is chainer.Variable:
                raise NotExact(f"keeps {name} from its batch")
            if isinstance(value, ARRAY_TYPES):
                contents.append(CpuDevice().send(value))
            elif type(value) in walker.ATOMS:
                contents.append(value)
        edited[name] = pickle.dumps(contents)
    return edited


def _is_entered(value: Any) -> bool:
    return not isinstance(value, (*FOREIGN, chainer.Link, chainer.Variable))


def _patterns(outputs: list[np.ndarray], before: list[np.ndarray] | None) -> list[np.ndarray]:
    """Gradients to start from, which depend on an element's place in the whole result."""
    patterns = []
    for k, output in enumerate(outputs):
        start = before[k].size if before else 0
        pattern = np.cos(np.arange(start, start + output.size) + k) / max(output[0].size, 1) ** 0.5
        patterns.append(pattern.reshape(output.shape).astype(output.dtype))
    return patterns


def _gradient(variable: chainer.Variable) -> np.ndarray:
    if variable.grad is None:
        return np.zeros(variable.shape, np.float32)
    return np.asarray(CpuDevice().send(variable.grad), np.float32)


def _has_changed(original: np.ndarray, array: Any) -> bool:
    return bool(original.tobytes() != CpuDevice().send(array).tobytes())


def _joined(arrays: Any) -> np.ndarray:
    if arrays[0].shape[1:] != arrays[1].shape[1:]:
        raise NotExact("gives results whose shape depends on the batch")
    return np.concatenate(arrays)


def _are_alike(values: list[Any]) -> bool:
    if all(isinstance(value, np.ndarray) for value in values):
        return not any(_differ(values[:1], [value], _SAME) for value in values[1:])
    return all(isinstance(value, bytes) and value == values[0] for value in values)


def _differ(
    wanted: list[np.ndarray], found: list[np.ndarray], tolerance: float, slack: float = 0
) -> bool:
    """By more than ``tolerance`` of the length of ``wanted``. An overflow shows nothing."""
    error = length = 0.0
    for a, b in zip(wanted, found, strict=True):
        if a.shape != b.shape:
            return True
        is_finite = np.isfinite(a) & np.isfinite(b)
        error += float(np.square(np.subtract(a, b, dtype=np.float64)[is_finite]).sum())
        length += float(np.square(a[is_finite], dtype=np.float64).sum())
    return bool(error**0.5 > tolerance * length**0.5 + slack)
