"""The probe's passes, on throwaway copies of the model with BatchNorm and noise held still."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import itertools
import numbers
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import chainer
import numpy as np
from chainer.backend import CpuDevice, Device

from chainer_mgpu._runtime import walker
from chainer_mgpu.parallel.exchange.buckets import Layout
from chainer_mgpu.parallel.exchange.persistents import BATCHNORM_LINKS
from chainer_mgpu.parallel.model.members import ARRAY_TYPES, Members, specs_of
from chainer_mgpu.parallel.model.watcher import Watcher
from chainer_mgpu.parallel.replica.job import Job
from chainer_mgpu.parallel.replica.randomness import Generators
from chainer_mgpu.parallel.replica.replica import Destinations, Replica
from chainer_mgpu.parallel.replica.reports import Report
from chainer_mgpu.parallel.replica.scratch import Scratch
from chainer_mgpu.parallel.replica.terms import Divisor, Term
from chainer_mgpu.parallel.replica.thread_state import added
from chainer_mgpu.parallel.sharding import ShardWeight, copied, weigh

_KINKS = frozenset(("Absolute", "Clip", "LeakyReLU", "Maximum", "Minimum", "ReLU", "Where"))
_LARGEST_STATISTIC = 4096  # elements


class Pass(NamedTuple):
    report: Report
    gradient: dict[int, np.ndarray]  # by the number of the variable
    state: dict[str, np.ndarray]  # the weights and persistents afterwards, by path
    written: set[str]  # the paths of those that have changed
    squares: set[Any]  # the places in the graph at which an array has a row and a column for each
    kinks: dict[Any, np.ndarray]  # the small inputs of functions that are linear in pieces
    kept: dict[str, list[np.ndarray]]  # the numbers in plain attributes that forward reads again


class HeldPasses:
    """Every pass gets a new copy of the model as it is now.

    Attributes:
        edits_examples: Whether a pass has changed the arrays of its examples in place.
        state_names: The attributes that forward may read before it assigns to them.
    """

    def __init__(
        self, watcher: Watcher, device: Device, job: Job, shard_weight: ShardWeight | None
    ) -> None:
        members = watcher.members
        self._device = device
        self.edits_examples = False
        self.state_names: set[str] = set()
        self._shard_weight = shard_weight
        self._paths = watcher.variable_paths, watcher.link_paths
        job = Job(
            job.kind,
            job.func,
            job.converter,
            holds_noise_still=True,
            reads_terms=True,
            reads_loss=job.reads_loss,
            input_device=job.input_device,
        )
        self._scratch = Scratch(members, device, job)
        reporters = chainer.reporter._get_reporters()
        self._observers = reporters[-1]._observer_names if reporters else None

    @functools.cached_property
    def _arrays(self) -> list[Any]:
        """The copies' weights and persistents, on the host."""
        members = self._scratch.members
        arrays = [a if a is None else CpuDevice().send(a) for a in members.arrays()]
        n_variables = len(members.variables)
        weights = [a if a is None else _without_zeros(a) for a in arrays[:n_variables]]
        return weights + arrays[n_variables:]

    @functools.cached_property
    def before(self) -> dict[str, np.ndarray]:
        """The state from which every pass starts."""
        return self._state(self._scratch.members, self._arrays)

    def run(
        self,
        device: Device,
        statistics: dict[int, Any],
        examples: list[Any],
        factor: Any = 0.0,
        seed: int = 0,
    ) -> Pass:
        """The first pass fills in BatchNorm's ``statistics``. Backward starts at ``factor``."""
        piece = weigh([copied(examples)], self._shard_weight)[0]._replace(factor=factor)
        squares, kinks = _Squares(len(examples)), _Kinks()
        with self._replica(device, self._arrays, statistics, seed) as (replica, job):
            with added(chainer.get_function_hooks(), {squares.name: squares, kinks.name: kinks}):
                replica.compute(job, [piece], Destinations(None, None))
            gradient = {}
            for i, array in enumerate(replica.members.gradients()):
                if array is not None:
                    gradient[i] = CpuDevice().send(array).astype(np.float32)
            written = self.written(replica.members)
            self.edits_examples |= not all(
                map(_are_equal, _arrays_in(examples), _arrays_in(piece.examples))
            )
            report = replica.outcome().reports[0]
            kept = self._kept(replica.members)
        state = self.before | written
        return Pass(report, gradient, state, set(written), squares.found, kinks.found, kept)

    def _kept(self, members: Members) -> dict[str, list[np.ndarray]]:
        """Variables are left out, as they are a recurrent state."""
        kept = {}
        for path, link in zip(self._paths[1], members.links, strict=True):
            for name, value in vars(link).items():
                if name in self.state_names and name not in link._persistent:
                    kept[f"{path}/{name}"] = _numbers_in(value)
        return kept

    def copy(
        self, device: Device, statistics: dict[int, Any]
    ) -> contextlib.AbstractContextManager[tuple[Replica, Job]]:
        """A new copy, for a pass that the caller runs."""
        return self._replica(device, self._arrays, statistics, 0)

    def written(self, members: Members) -> dict[str, np.ndarray]:
        """The weights and persistents that a pass has changed in its copy, by path."""
        state = self._state(members, members.arrays()).items()
        return {p: own for p, own in state if not np.array_equal(own, self.before.get(p, []))}

    @contextlib.contextmanager
    def _replica(
        self, device: Device, arrays: list[Any] | None, statistics: dict[int, Any], seed: int
    ) -> Iterator[tuple[Replica, Job]]:
        with self._scratch.copy(seed, device, arrays) as (members, job):
            layout = Layout(specs_of(members.arrays()), len(members.variables))
            replica = Replica(0, device, members, layout)
            replica.lazy = []
            replica.reporter = self._reporter(members)
            replica.models_generators.hold_still()
            held = _HeldBatchNorm(members, statistics)
            with (
                added(chainer._get_link_hooks(), {held.name: held}),
                chainer.using_config("train", chainer.config.train),
                chainer.using_config("_initialize_hook", _initialize_alike),
            ):
                yield replica, dataclasses.replace(job, seed=seed, models_seed=seed)

    def _reporter(self, members: Members) -> chainer.Reporter | None:
        if self._observers is None:
            return None
        reporter = chainer.Reporter()
        reporter._observer_names = dict(self._observers)
        for original, link in zip(self._scratch.members.links, members.links, strict=True):
            if id(original) in self._observers:
                reporter.add_observer(self._observers[id(original)], link)
        return reporter

    def _state(self, members: Members, arrays: list[Any]) -> dict[str, np.ndarray]:
        variable_paths, link_paths = self._paths
        values = dict(zip(variable_paths, arrays, strict=False))
        for path, link in zip(link_paths, members.links, strict=True):
            if not isinstance(link, BATCHNORM_LINKS):
                values |= {f"{path}/{name}": vars(link).get(name) for name in link._persistent}
        state = {}
        for path, value in values.items():
            if isinstance(value, ARRAY_TYPES) and value.dtype.kind in "biuf":
                state[path] = CpuDevice().send(value)
            elif isinstance(value, numbers.Real):
                state[path] = np.asarray(value)
        return state

    def recounted(self, report: Report, examples: list[Any], finds_floors: bool) -> Report:
        """``report``, in which each user's divisor of 1 that is a true count is stated as one.

        A pass with no graph takes the examples twice, and such a count then shows as 2.
        ``finds_floors``: any other 1 becomes a count of 0.
        """
        doubled: dict[str, list[Term]] = {}
        with (
            contextlib.suppress(Exception),
            chainer.no_backprop_mode(),
            self._replica(self._device, None, {}, 0) as (replica, job),
        ):
            job = dataclasses.replace(job, kind="forward")
            replica.compute(job, weigh([copied(examples * 2)], None), Destinations(None, None))
            doubled = replica.outcome().reports[0].terms
        terms: dict[str, list[Term]] = {name: [] for name in report.terms}
        for name, own in report.terms.items():
            for j, term in enumerate(own):
                twins = [twin for twin in doubled.get(name, []) if twin.form == term.form]
                twins = twins[sum(earlier.form == term.form for earlier in own[:j]) :]
                divisors = list(term.divisors)
                for k in [k for k, divisor in enumerate(divisors) if divisor == Divisor(1)]:
                    if twins and twins[0].divisors[k].number != 1:
                        divisors[k] = Divisor(1, 1)
                    elif finds_floors and (twins or not term.value):
                        divisors[k] = Divisor(0, 1)
                terms[name].append(term._replace(divisors=tuple(divisors)))
        return report._replace(terms=terms)


class _HeldBatchNorm(chainer.LinkHook):
    """Every pass normalises with the statistics that each layer first met, as constants."""

    name = "chainer_mgpu.HeldBatchNorm"

    def __init__(self, members: Members, statistics: dict[int, Any]) -> None:
        self._numbers = {id(link): i for i, link in enumerate(members.links)}
        self._statistics = statistics
        self._modes: list[bool] = []

    def forward_preprocess(self, args: Any) -> None:
        link = args.link
        if not isinstance(link, BATCHNORM_LINKS):
            return
        self._modes.append(chainer.config.train)
        is_ready = getattr(link, "avg_var", None) is not None and id(link) in self._numbers
        if chainer.config.train and is_ready and args.args:
            x, shape = chainer.as_array(args.args[0]), link.avg_var.shape
            axes = link.axis or (0, *range(len(shape) + 1, x.ndim))
            own = x.mean(axes, np.float32), x.var(axes, np.float32)
            mean, var = self._statistics.setdefault(self._numbers[id(link)], own)
            if mean.shape == shape:
                link.avg_mean[...], link.avg_var[...] = mean, var + 0.1 * var.mean()
        chainer.config.train = False

    def forward_postprocess(self, args: Any) -> None:
        if isinstance(args.link, BATCHNORM_LINKS):
            chainer.config.train = self._modes.pop()


class _Squares(chainer.FunctionHook):
    """Pairs couple examples, although all that the probe has met may count nothing."""

    name = "chainer_mgpu.Squares"

    def __init__(self, n_examples: int) -> None:
        self.found: set[Any] = set()
        self._n_examples = n_examples
        self._positions = itertools.count()

    def forward_preprocess(self, function: Any, in_data: tuple[Any, ...]) -> None:
        position = next(self._positions)
        for k, array in enumerate(in_data):
            axes = [i for i, n in enumerate(getattr(array, "shape", ())) if n == self._n_examples]
            self.found.update((position, k, pair) for pair in itertools.combinations(axes, 2))


class _Kinks(chainer.FunctionHook):
    """A mean over the batch adds up behind ``abs`` or ``maximum`` only while it keeps its side."""

    name = "chainer_mgpu.Kinks"

    def __init__(self) -> None:
        self.found: dict[Any, np.ndarray] = {}
        self._counts: collections.Counter[str] = collections.Counter()

    def forward_preprocess(self, function: Any, in_data: tuple[Any, ...]) -> None:
        name = type(function).__name__
        if name in _KINKS and not self._counts["backward"]:
            self._counts[name] += 1
            for k, array in enumerate(in_data):
                if array.size <= _LARGEST_STATISTIC:
                    self.found[name, self._counts[name], k] = np.array(CpuDevice().send(array))

    def backward_preprocess(self, *_: object) -> None:
        self._counts["backward"] += 1


def _is_container(value: Any) -> bool:
    return isinstance(value, list | tuple | dict | collections.deque)


def _numbers_in(value: Any) -> list[np.ndarray]:
    found = []
    for _, part in walker.walk(value, _is_container, atoms=True):
        if isinstance(part, ARRAY_TYPES):
            found.append(CpuDevice().send(part))
        elif isinstance(part, numbers.Real):
            found.append(np.asarray(part))
    return found


def _initialize_alike(parameter: chainer.Parameter, shape: Any) -> None:
    with Generators().seeded(zlib.crc32(repr((parameter.name, shape)).encode())):
        parameter._initialize(shape)
    array = parameter.raw_array
    array[...] = parameter.device.send(_without_zeros(CpuDevice().send(array)))


def _without_zeros(array: np.ndarray) -> np.ndarray:
    """A layer that starts at 0 would hide all that lies before it."""
    if array.dtype.kind != "f" or array.any():
        return array
    return (0.1 * np.cos(np.arange(array.size))).reshape(array.shape).astype(array.dtype)


def _arrays_in(examples: list[Any]) -> list[np.ndarray]:
    found = walker.walk(examples, _is_container)
    return [value for _, value in found if type(value) is np.ndarray]


def _are_equal(a: np.ndarray, b: np.ndarray) -> bool:
    return a.tobytes() == b.tobytes()
