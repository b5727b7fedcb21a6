"""Measure how a few examples in two uneven parts give what one pass over all of them gives."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import chainer
import numpy as np
from chainer.backend import CpuDevice, Device

from chainer_mgpu._cuda import memory
from chainer_mgpu._cuda.devices import is_gpu
from chainer_mgpu.errors import InputError
from chainer_mgpu.parallel.contained.survey import Survey
from chainer_mgpu.parallel.failures import NotExact, UnequalReport, WritesWeights
from chainer_mgpu.parallel.model.watcher import Watcher
from chainer_mgpu.parallel.options import Loss
from chainer_mgpu.parallel.replica.held_passes import HeldPasses, Pass
from chainer_mgpu.parallel.replica.job import Job
from chainer_mgpu.parallel.replica.reports import ATTRIBUTE, Report
from chainer_mgpu.parallel.replica.terms import LOSS, Divisor
from chainer_mgpu.parallel.rules import Rule, value_of
from chainer_mgpu.parallel.weighting import Weighting

_MOST_EXAMPLES = 16
_MOST_SAMPLES = 16
_EXAMPLES_FOR_PAIRS = 8
_VALUE_TOLERANCE, _HALF_VALUE_TOLERANCE = 1e-4, 0.01
_GRADIENT_TOLERANCE = 0.01  # of its length
_HALF_GRADIENT_TOLERANCE = 0.05
_ROUNDING = 1e-5  # all that is left of a gradient that cancels
_AVERAGE = "or pass shard_weight=len to average the devices' own losses."
_COUPLES = (
    "the loss couples examples, as pairs, ratios and statistics of the batch do. To divide the "
    f"step, keep coupled examples together in one example, {_AVERAGE}"
)
_PADS = (
    "the padding to the batch's largest example reaches the loss. To divide the step, pad all "
    "examples to one size, or mask the padding."
)
_WRITES = (
    "forward writes {} from the whole batch. To divide the step, write it between steps, in an "
    "extension."
)
_OUTER_STATE = (
    "{} changes {}, which lies outside the model, and reads it again. To divide the step, make it "
    "an attribute of the model, or return it."
)
_REPORT = (
    'the reported value "{}" is no sum or mean over the examples. To divide the work, report the '
    "sums that it is made of."
)


class Sample(NamedTuple):
    device: Device
    examples: list[Any]
    n_first: int  # in the first part

    @property
    def parts(self) -> list[list[Any]]:
        return [self.examples[: self.n_first], self.examples[self.n_first :]]


class Finding(NamedTuple):
    passes: list[Report]  # over the whole sample, and then over its parts
    rules: dict[str, list[Rule]]
    has_written: bool
    failures: list[NotExact]


class Probe:
    """For the model as it is now. ``examples`` are the whole batch, of all ranks."""

    def __init__(
        self, watcher: Watcher, device: Device, job: Job, loss: Loss, examples: list[Any]
    ) -> None:
        self.passes = HeldPasses(watcher, device, job, loss.shard_weight)
        model = watcher.members.links[0]
        survey = Survey(model, [("the model", model), ("the loss function", job.func)])
        for function in survey.functions:
            self.passes.state_names |= function.facts.own_reads
        self._outer_state = next(_outer_state(survey), None)
        self._device = device
        self._loss = loss
        self._examples = examples
        self._variable_paths = watcher.variable_paths
        self._is_half = tolerance_for(watcher.members.links[0]) == _HALF_VALUE_TOLERANCE

    def samples(self, sizes: Sequence[int]) -> list[Sample]:
        """Runs of examples that cover the batch, the first of them across the ends of pieces.

        ``sizes`` are those of the step's passes. No sample on a card has more than the first.
        """
        n_examples, device = min(sizes[0], _MOST_EXAMPLES), self._device
        if n_examples < 2:  # NumPy takes far too long in float16
            n_examples, device = (2, device) if self._is_half else (3, CpuDevice())
        n_first = max(n_examples // 4, 1)
        starts = [end - n_first for end in itertools.accumulate(sizes[:-1][:4])]
        starts[1:1] = range(0, len(self._examples), n_examples)
        return [self._sample(device, start, n_examples) for start in starts[:_MOST_SAMPLES]]

    def wider_samples(self, n_examples: int) -> list[Sample]:
        """For a term that was 0 in samples of ``n_examples``: it may need more, as triplets do."""
        if n_examples >= min(_EXAMPLES_FOR_PAIRS, len(self._examples)) or self._is_half:
            return []
        return [self._sample(CpuDevice(), 0, _EXAMPLES_FOR_PAIRS)]

    def contrasts(self, sizes: Sequence[int], positions: Sequence[int]) -> list[Sample]:
        """The first example, twice, with each of those: its share then differs in every pass."""
        device, first = self._device, self._examples[0]
        if sizes[0] < 3 and is_gpu(device):
            if self._is_half:
                return []
            device = CpuDevice()
        return [Sample(device, [first, first, self._examples[i]], 1) for i in positions]

    def measure(self, sample: Sample, weighting: Weighting) -> Finding | None:
        """None where nothing can be told: the step itself will say what is wrong.

        Raises ``NotExact`` if forward fails on the sample.
        """
        if self._outer_state:  # before any pass, as those on copies would change it too
            raise NotExact(_OUTER_STATE.format(*self._outer_state))
        # Fewer examples may fit, and even parts suit a model that squeezes or pairs its rows.
        n_even = 4 if len(sample.examples) >= 4 else 2
        for own in (sample, Sample(self._device, sample.examples[:n_even], n_even // 2)):
            try:
                with chainer.using_config("autotune", False), np.errstate(all="ignore"):
                    return self._measure(own, weighting)
            except InputError:
                return None
            except Exception as error:
                failure = None if isinstance(error, MemoryError) else NotExact.after(error)
        if failure is not None:
            raise failure
        return None

    def close(self) -> None:
        """The copies' memory is in blocks that a step's buckets cannot use."""
        memory.release([self._device])

    def _sample(self, device: Device, start: int, n_examples: int) -> Sample:
        examples = (self._examples[start:] + self._examples[:start])[:n_examples]
        return Sample(device, examples, max(len(examples) // 4, 1))

    def _measure(self, sample: Sample, weighting: Weighting) -> Finding | None:
        found = self._compare(sample, weighting, allows_noise=False)
        if found is None or not found.failures:
            return found
        # cuDNN rounds to ten bits on RTX cards, and by another route for each size.
        with chainer.using_config("use_cudnn", "never" if is_gpu(sample.device) else "auto"):
            return self._compare(sample, weighting, allows_noise=True)

    def _noise(
        self, sample: Sample, whole: Pass, run: Callable[..., Pass], weighting: Weighting
    ) -> tuple[dict[str, float], float]:
        """How far each term and the gradient may be off, for noise that could not be held still.

        Such noise follows both the seed and an example's position. A number that is drawn once for
        a pass follows only the first, and a loss over neighbours only the second.
        """
        examples, lengths = sample.examples, []
        slacks: list[dict[str, float]] = []
        reseeded = [(examples, seed) for seed in (1, 2, 3)]
        turned = [(examples[k:] + examples[:k], 0) for k in (1, -1, len(examples) // 2)]
        for repeats in (reseeded, turned):
            reports, length = [whole.report], 0.0
            for own, seed in repeats:
                repeat = run(own, seed=seed)
                reports.append(repeat.report)
                length = max(length, _distance(whole.gradient, [repeat.gradient]))
            slacks.append({})
            lengths.append(3 * length)
            for key, column in weighting.columns(reports).items():
                values = [value_of(list(row.values())) for row in column.rows]
                slacks[-1][key] = 10 * float(np.ptp(values))
                if self._is_half and column.name != LOSS and 0 <= values[0] <= 1:
                    slacks[-1][key] += 1.01 / len(examples)  # a prediction that rounding turns
        slack = {key: min(own, slacks[1].get(key, 0)) for key, own in slacks[0].items()}
        return slack, min(lengths)

    def _compare(self, sample: Sample, weighting: Weighting, allows_noise: bool) -> Finding | None:
        factor = 0.0 if self._loss.is_stated else self._loss.scale or 1.0
        run = functools.partial(self.passes.run, sample.device, {}, factor=factor)
        whole = run(sample.examples)
        if not math.isfinite(whole.report.loss or 0):
            return None
        slack, noise = self._noise(sample, whole, run, weighting) if allows_noise else ({}, 0.0)
        parts = [run(examples, factor=0.0) for examples in sample.parts]
        reports = [part.report for part in parts]
        wanted = whole.report
        if any(Divisor(1) in term.divisors for term in itertools.chain(*wanted.terms.values())):
            wanted = self.passes.recounted(wanted, sample.examples, finds_floors=False)
        rules, weights = weighting.learn(wanted, reports, self._loss.adds_up, slack)
        unequal = {key.rpartition(":")[0] for key, own in rules.items() if not own}
        has_pairs = bool(whole.squares.intersection(*(part.squares for part in parts)))
        has_pairs |= _bends_a_statistic(whole, parts[0])
        is_coupled = LOSS in unequal or (has_pairs and LOSS in whole.report.terms)
        if whole.gradient and not is_coupled:
            gradients = []
            for examples, own in zip(sample.parts, weights, strict=True):
                factors = tuple(factor * weight for weight in own)
                gradients.append(run(examples, factor=factors).gradient)
            tolerance = _HALF_GRADIENT_TOLERANCE if self._is_half else _GRADIENT_TOLERANCE
            allowed = tolerance * _distance(whole.gradient, []) + noise + _ROUNDING * factor
            is_coupled = _distance(whole.gradient, gradients) > allowed  # an overflow shows nothing

        written = [path for path in whole.state if any(path in p.written for p in (whole, *parts))]
        failures = self._unequal_writes(written, whole, parts)
        for path in whole.kept:
            if not all(_keeps_the_same(whole, part, path) for part in parts):
                failures.append(WritesWeights(_WRITES.format(path)))
        if is_coupled:
            is_padded = len({report.shapes for report in reports}) > 1
            failures.append(NotExact(_PADS if is_padded else _COUPLES))
        for name in sorted(unequal - {LOSS}):
            if not (name.startswith(ATTRIBUTE) or self._loss.shard_weight):
                failures.append(UnequalReport(_REPORT.format(name)))
        return Finding([whole.report, *reports], rules, bool(written), failures)

    def _unequal_writes(self, paths: list[str], whole: Pass, parts: list[Pass]) -> list[NotExact]:
        """A step averages persistent floats, and keeps the first replica's values of all else."""
        for path in paths:
            wanted = whole.state[path]
            found = [part.state.get(path, wanted) for part in parts]  # lazy, in a branch
            if {own.shape for own in found} == {wanted.shape}:
                merged = found[0]
                if path not in self._variable_paths and wanted.dtype.kind == "f" and wanted.ndim:
                    sizes = [part.report.n_examples for part in parts]
                    merged = np.average(np.array(found, np.float64), 0, sizes)
                before = self.passes.before.get(path, np.zeros(()))
                change = _length(wanted, before if before.shape == wanted.shape else 0)
                if not _length(wanted, merged) > _GRADIENT_TOLERANCE * change:
                    continue
            return [WritesWeights(_WRITES.format(path))]
        return []


def tolerance_for(model: chainer.Link) -> float:
    """For values: wider if the model computes in float16, or will once it has its parameters."""
    for parameter in model.params():
        lazy = getattr(parameter.initializer, "dtype", None) or chainer.get_dtype()
        if (lazy if parameter.raw_array is None else parameter.dtype) == np.float16:
            return _HALF_VALUE_TOLERANCE
    return _VALUE_TOLERANCE


def _outer_state(survey: Survey) -> Iterator[tuple[str, str]]:
    """The places and names of the edits of globals whose values the step also uses."""
    for function in survey.functions:
        for line, name in function.facts.outer_edits:
            for other in survey.functions:
                editing = {own for own, _ in other.facts.outer_edits}
                if any(
                    use.names[0] == name and use.line not in editing for use in other.facts.uses
                ):
                    yield function.place(line), name


def _bends_a_statistic(whole: Pass, first: Pass) -> bool:
    """Whether a kink's input has no axis of examples, and yet depends on them."""
    for place, wanted in whole.kinks.items():
        found = first.kinks.get(place, wanted)
        if found.shape == wanted.shape and _is_off(wanted, found):
            return True
    return False


def _keeps_the_same(whole: Pass, part: Pass, path: str) -> bool:
    wanted, found = whole.kept[path], part.kept.get(path, [])
    return len(wanted) == len(found) and not any(map(_is_off, wanted, found))


def _is_off(wanted: np.ndarray, found: np.ndarray) -> bool:
    if wanted.shape != found.shape:
        return True
    return _length(wanted, found) > _VALUE_TOLERANCE * _length(wanted, 0)


def _distance(whole: dict[int, np.ndarray], parts: list[dict[int, np.ndarray]]) -> float:
    indices = set(whole).union(*parts)
    lengths = [_length(whole.get(i, 0), sum(part.get(i, 0) for part in parts)) for i in indices]
    return math.hypot(*lengths)


def _length(a: Any, b: Any) -> float:
    return float(np.linalg.norm(np.subtract(a, b, dtype=np.float64).ravel()))
