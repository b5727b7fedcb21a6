"""When one replica replays: which recordings it has, and the comparison that admits a new one."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import operator
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import chainer
import numpy as np
from chainer.backend import Device
from chainer.backends import cuda

from chainer_mgpu._cuda.graphs import CannotRecord
from chainer_mgpu._runtime import messages
from chainer_mgpu.parallel.exchange import transfer
from chainer_mgpu.parallel.exchange.buckets import fill_buckets
from chainer_mgpu.parallel.model.members import Members, specs_of
from chainer_mgpu.parallel.replica.job import Job
from chainer_mgpu.parallel.replica.recording import (
    Calls,
    RecordedGenerators,
    Recording,
    arrays_in,
    arrays_restored,
    attributes_restored,
    map_inputs,
)
from chainer_mgpu.parallel.replica.reports import Report
from chainer_mgpu.parallel.sharding import Piece

DIFFERS = "a replay has differed from the same step taken eagerly"

_MOST_RECORDINGS = 3
_SIGHTINGS = 3  # of a kind of step among the last few, before it is recorded
_RECENT_STEPS = 6
_STEPS_TO_PAY_OFF = 100
# Of an array's norm. Two eager steps differ too, unless their kernels are deterministic.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 2e-2
_NOISE = 1e-2  # of the largest norm: a gradient that should be 0 is all rounding


class Backoff:
    """Doubles the wait for the next attempt whenever the last has not lasted."""

    def __init__(self) -> None:
        self._wait = 0
        self._n_steps = 0

    def count_step(self) -> bool:
        """Returns whether the wait is over."""
        self._n_steps += 1
        return self._n_steps > self._wait

    def give_up(self) -> None:
        has_paid = self._n_steps > self._wait + _STEPS_TO_PAY_OFF
        self._wait = 0 if has_paid else 2 * self._wait + 1
        self._n_steps = 0


class Passes(NamedTuple):
    """A replica's ways to run one step's piece."""

    eager: Callable[[Any], None]  # from the inputs
    recorded: Callable[[Any], None]  # the same, while it is being recorded
    # Calls a function that runs the piece, and returns all results. It sends nothing.
    rehearse: Callable[[Callable[[], None]], list[np.ndarray]]


class Recordings:
    """One replica's. Any doubt leaves a step to the eager path.

    Attributes:
        why_eager: What has kept the last step from being replayed, if it will not pass by itself.
    """

    def __init__(self, members: Members) -> None:
        self.why_eager = ""
        self._members = members
        self._generators = RecordedGenerators()
        self._recordings: dict[Any, Recording] = {}
        self._recent: collections.deque[Any] = collections.deque(maxlen=_RECENT_STEPS)
        self._backoff = Backoff()
        self._objects: list[Any] = []  # whose addresses the recordings have
        self._settings: Any = None
        self._failure = ""

    def find(self, job: Job, piece: Piece, inputs: Any, passes: Passes) -> Recording | None:
        """The recording of this kind of step, which is made once that has come up often enough."""
        self._drop_if_stale(job)
        is_due = self._backoff.count_step()
        self.why_eager = self._failure or _obstacle(job, inputs)
        if self.why_eager:
            return None
        kind = _kind_of_step(job, piece, inputs)
        self._recent.append(kind)
        if kind in self._recordings:
            return self._recordings[kind]
        if len(set(self._recent)) > _RECENT_STEPS // 2:
            self.why_eager = "the shapes of the batches keep changing"
        is_common = self._recent.count(kind) >= _SIGHTINGS
        if not (is_due and is_common and len(self._recordings) < _MOST_RECORDINGS):
            return None
        try:
            recording = self._record(job, inputs, passes)
        except Exception as error:
            self.why_eager = self._failure = _cause(error)
            self.drop()
            return None
        if recording is None:
            self._backoff.give_up()
        else:
            self._recordings[kind] = recording
        return recording

    def drop(self) -> None:
        if self._recordings:
            self._backoff.give_up()
        for recording in self._recordings.values():
            recording.close()
        self._recordings.clear()
        self._recent.clear()

    def _drop_if_stale(self, job: Job) -> None:
        members, reporters = self._members, chainer.reporter._get_reporters()
        # A worker's variables would wait for their weights at a plain read.
        objects = [list.__getitem__(variable._data, 0) for variable in members.variables]
        objects += members.persistent_arrays()
        is_method = isinstance(job.func, types.MethodType)
        objects += (job.func.__self__, job.func.__func__) if is_method else (job.func, None)
        names = dict(reporters[-1]._observer_names) if reporters else None
        settings = job.replay, members.flags(), names, cuda.get_max_workspace_size()
        if settings != self._settings or not all(map(operator.is_, objects, self._objects)):
            self.drop()
            self._objects, self._settings = objects, settings

    def _record(self, job: Job, inputs: Any, passes: Passes) -> Recording | None:
        """None if this step's values cannot show whether a recording is right."""
        members, links, generators = self._members, self._members.links, self._generators
        with (
            generators.seeded(job.seed),
            arrays_restored(members),
            attributes_restored(links) as assigned,
            Calls() as eager,
        ):
            copies = map_inputs(cuda.cupy.copy, inputs)  # forward may edit them
            expected = passes.rehearse(functools.partial(passes.eager, copies))
        if not all(np.isfinite(array).all() for array in expected):
            return None
        assigned = [(link, name, None) for link, name, _ in assigned]  # without their graph
        with generators.seeded(job.seed + 1), Calls() as recorded:  # so that a frozen seed shows
            recording = Recording(passes.recorded, inputs, links, assigned)
        try:
            if recorded.seen != eager.seen:  # a slow drift would hide within the tolerance
                raise CannotRecord("two passes in a row differ in their functions or numbers")
            with generators.seeded(job.seed), arrays_restored(members), attributes_restored(links):
                found = passes.rehearse(functools.partial(recording.replay, inputs))
            if not _agree(found, expected, self._tolerance):
                raise CannotRecord(DIFFERS)
        except BaseException:
            recording.close()
            raise
        return recording

    @property
    def _tolerance(self) -> float:
        if chainer.config.cudnn_deterministic:
            return 0.0
        has_halves = any(getattr(own, "dtype", None) == np.float16 for own in self._objects)
        return _HALF_TOLERANCE if has_halves else _TOLERANCE


def results_on_host(arrays: list[Any], report: Report, device: Device) -> list[np.ndarray]:
    """What a rehearsal is compared by."""
    numbers = [report.loss, *(value.number for value in report.values.values())]
    for term in itertools.chain(*report.terms.values()):
        numbers += [term.value, *(divisor.floored for divisor in term.divisors)]
    results = list(map(np.asarray, numbers))
    for bucket in fill_buckets(enumerate(specs_of(arrays))):
        results += bucket.views(transfer.gather(bucket, bucket.pick(arrays), device).get())
    return results


def _obstacle(job: Job, inputs: Any) -> str:
    if job.sync_batchnorm:
        return "BatchNorm is synchronised"
    if chainer.get_function_hooks() or chainer._get_link_hooks():
        return "a hook watches the step"
    if chainer.is_debug() or chainer.config.keep_graph_on_report:
        return "chainer.config asks for checks or graphs"
    device_id = cuda.Device().id
    for array in arrays_in(inputs):
        if type(array) is not cuda.ndarray or array.data.device_id != device_id:
            return f"the converter gives a {type(array).__name__} that is no array on the card"
        if not array.flags.c_contiguous:
            return "the converter gives an array that is not contiguous"
    return ""


def _kind_of_step(job: Job, piece: Piece, inputs: Any) -> Any:
    """All that a recording has frozen, and that may differ from one step to the next."""
    forms = tuple((array.shape, array.dtype) for array in arrays_in(inputs))
    names = tuple(inputs) if isinstance(inputs, dict) else None
    factor = piece.factor
    starts = tuple(map(bool, factor)) if isinstance(factor, tuple) else bool(factor)
    fixed = dataclasses.replace(job, func=None, converter=None, seed=0, models_seed=None)
    return fixed, forms, names, starts, len(piece.examples)


def _agree(found: list[np.ndarray], expected: list[np.ndarray], tolerance: float) -> bool:
    if [own.shape for own in found] != [own.shape for own in expected]:
        return False
    pairs = zip(found, expected, strict=True)
    unequal = [(a, b) for a, b in pairs if not np.array_equal(a, b)]
    if not tolerance:
        return not unequal
    noise = _NOISE * max((_norm(b) for _, b in unequal), default=0.0)
    return all(_norm(a - b.astype(float)) <= tolerance * (_norm(b) + noise) for a, b in unequal)


def _norm(array: np.ndarray) -> float:
    return float(np.linalg.norm(array.astype(float)))


def _cause(error: Exception) -> str:
    if isinstance(error, CannotRecord):
        return str(error)
    text = messages.shorten(" ".join(str(error).split()), 100)
    return f"recording a step has failed ({type(error).__name__}: {text})"
