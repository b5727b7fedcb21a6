"""The first way: every pass computes a loss of its own, and the gradients add up to one device's.

A step is taken on what earlier ones have shown, and checked afterwards from its terms. Where they
show something new, the probe looks at it. Where backward started from wrong factors, the step is
taken again with the right ones, and later steps start in the next way that ``start`` lists.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from chainer_mgpu.errors import InputError
from chainer_mgpu.parallel.batch import Batch, Factor
from chainer_mgpu.parallel.failures import NotExact, UnequalReport, WritesWeights
from chainer_mgpu.parallel.probe import Finding, Probe
from chainer_mgpu.parallel.probe_labels import find_contrasts
from chainer_mgpu.parallel.replica.job import Job
from chainer_mgpu.parallel.replica.reports import Report, whole_loss
from chainer_mgpu.parallel.replica.terms import LOSS, Lead
from chainer_mgpu.parallel.rules import Rule
from chainer_mgpu.parallel.step import Accepted
from chainer_mgpu.parallel.weighting import Merged, Weighting
from chainer_mgpu.parallel.workers.attempt import Sums

Run = Callable[[Job, Batch], Sums]
MakeProbe = Callable[[list[Any]], Probe]  # from the examples

BY_EXAMPLES, BY_COUNT, BY_TERM = "by examples", "by count", "by term"
BESIDE_THE_LOSS = (UnequalReport, WritesWeights)

_MOST_ATTEMPTS = 4
_WRITES = "writes persistents"
_UNCLEAR = (
    "the loss has a factor or a term that differs between the devices by no rule that the probe "
    "finds. To divide the step, divide each sum over the examples by a constant or by a count."
)


class DividedLoss:
    """What is known of one function. All ranks keep the same.

    Attributes:
        start: What a pass's backward starts from. ``BY_EXAMPLES``: its share of the examples.
            ``BY_COUNT``: its own count, which may be on the device; the sum of the counts is
            divided out of the summed gradients. ``BY_TERM``: a factor for each term, which an
            attempt with no backward finds first.
        is_lenient: Whether the failures ``BESIDE_THE_LOSS`` are put up with.
    """

    def __init__(self, tolerance: float, is_lenient: bool = False) -> None:
        self.is_lenient = is_lenient
        self.weighting = Weighting(tolerance)
        self.start = BY_EXAMPLES
        self.has_probed = False
        self._seen: set[str] = set()  # the traits that have been probed
        self._uniform: list[str] | None = None  # the columns of labels that have had one value
        self._settings: int | None = None  # the last digest of the model's numbers
        self._n_changes = 0  # of that
        self._edits_examples = False
        self._lead = Lead("", ())
        self._lead_counts_examples = False
        self._unit = 1.0  # a power of two near the inverse of the largest count, for float16's sake

    def take(self, job: Job, batch: Batch, run: Run, make_probe: MakeProbe) -> Accepted:
        """Raises ``NotExact``, with the model as it was."""
        is_divided = len(batch.sizes) > 1
        if is_divided and not self.has_probed:
            self.probe(batch, batch.sizes, make_probe)
        if is_divided:
            self._probe_labels(batch, make_probe)
        batch.copies_examples = self._edits_examples
        if is_divided and job.reads_loss:
            job, batch.factor = self._planned(job, batch.loss.scale or 1.0)
        for _ in range(_MOST_ATTEMPTS):
            sums = run(job, batch)
            if len(sums.reports) == 1:
                return Accepted(sums, {})
            try:
                merged = self._merge(sums, batch, make_probe)
            except BaseException:
                sums.group.take_back()
                raise
            if not math.isfinite(merged.values.get(LOSS, math.nan)):  # or the user has stated it
                return Accepted(sums, merged.values)
            scale = batch.loss.scale or 1.0
            starts = [_start(report, job.lead, scale) for report in sums.reports]
            divisor = self._divisor(sums.reports, merged, starts)
            if not isinstance(starts[0], tuple):
                self._adapt(sums.reports, merged, divisor)
            if divisor is not None:
                return Accepted(sums, merged.values, divisor)
            sums.group.take_back()
            job = dataclasses.replace(job, lead=None, skips_backward=False)
            batch.factor = _exact_factors(sums, merged, batch)
            del sums
        raise NotExact(_UNCLEAR)

    def probe(
        self,
        batch: Batch,
        sizes: Sequence[int],
        make_probe: MakeProbe,
        is_settled: Callable[[], bool] | None = None,
    ) -> None:
        """Probe samples until ``is_settled``, or else until one shows all terms of the loss."""

        def learn(probe: Probe) -> None:
            self._learn(probe, sizes, batch.loss.is_stated, is_settled)

        self._on_first_rank(learn, batch, make_probe)

    def probe_reports(self, batch: Batch, make_probe: MakeProbe) -> None:
        """Before an evaluation, whose batches are merged by the rules even on one device."""
        try:
            self.probe(batch, batch.sizes, make_probe)
        except NotExact:
            if len(batch.sizes) > 1:
                raise
        self.has_probed = True

    def state(self) -> dict[str, Any]:
        """In values that JSON can hold."""
        return {
            "start": self.start,
            "has_probed": self.has_probed,
            "edits_examples": self._edits_examples,
            "is_lenient": self.is_lenient,
            "seen": sorted(self._seen),
            "uniform": self._uniform,
            "settings": [self._settings, self._n_changes],
            "lead": [*self._lead, self._lead_counts_examples, self._unit],
            "tolerance": self.weighting.tolerance,
            "rules": self.weighting.rules,
            "pooled": sorted(self.weighting.pooled),
            "uneven": sorted(self.weighting.uneven),
        }

    def load(self, state: dict[str, Any]) -> None:
        self.start, self.has_probed = state["start"], state["has_probed"]
        self.is_lenient, self._edits_examples = state["is_lenient"], state["edits_examples"]
        self._seen, self._uniform = set(state["seen"]), state["uniform"]
        self._settings, self._n_changes = state["settings"]
        form, positions, self._lead_counts_examples, self._unit = state["lead"]
        self._lead = Lead(form, tuple(positions))
        weighting = self.weighting
        weighting.rules = {key: [Rule(*own) for own in old] for key, old in state["rules"].items()}
        weighting.pooled, weighting.uneven = set(state["pooled"]), set(state["uneven"])

    def _on_first_rank(
        self, learn: Callable[[Probe], None], batch: Batch, make_probe: MakeProbe
    ) -> None:
        examples, failure = batch.of_all_ranks(), None
        if batch.ranks.rank == 0:
            try:
                with (
                    contextlib.suppress(InputError),  # a model that cannot be copied
                    contextlib.closing(make_probe(examples)) as probe,
                ):
                    learn(probe)
            except NotExact as reason:
                failure = reason.with_traceback(None)
        state, failure = batch.ranks.gather("the probe", (self.state(), failure))[0]
        self.load(state)
        if failure is not None:
            raise failure

    def _probe_labels(self, batch: Batch, make_probe: MakeProbe) -> None:
        """Once for each column of labels, when a batch first has two values of it."""

        def learn(probe: Probe) -> None:
            for sample in probe.contrasts(batch.sizes, positions):
                try:
                    found = probe.measure(sample, self.weighting)
                except NotExact:  # forward may need its examples in an order
                    continue
                if found is None or found.passes[0].n_examples < len(sample.examples):
                    continue  # what did fit is one example twice
                if all(map(_is_finite, found.passes)):  # so few may leave a count at 0
                    self._raise_failures(found)

        positions, uniform = find_contrasts(batch, self._uniform)
        if positions:
            self._on_first_rank(learn, batch, make_probe)
        self._uniform = uniform

    def _raise_failures(self, found: Finding) -> None:
        for failure in found.failures:
            if not (self.is_lenient and isinstance(failure, BESIDE_THE_LOSS)):
                raise failure

    def _planned(self, job: Job, scale: float) -> tuple[Job, Factor | None]:
        if self.start == BY_EXAMPLES:
            return job, None
        if self.start == BY_TERM:
            return dataclasses.replace(job, skips_backward=True), lambda *_: 0.0
        unit, power = scale * self._unit, int(self._lead_counts_examples)
        job = dataclasses.replace(job, lead=self._lead)
        return job, lambda piece, _: unit * len(piece.examples) ** power

    def _merge(self, sums: Sums, batch: Batch, make_probe: MakeProbe) -> Merged:
        reports, weighting = sums.reports, self.weighting
        merged = weighting.merge(reports)
        traits = _traits(reports, merged, sums.has_written)

        def is_settled() -> bool:
            return traits <= self._seen and not weighting.merge(reports).doubts

        is_due = self._is_due_after(sums.outcomes[0].settings)
        if is_due or merged.doubts or not (self.has_probed and traits <= self._seen):
            self.probe(batch, [report.n_examples for report in reports], make_probe, is_settled)
            self.has_probed = True
            self._seen |= traits  # what no sample shows, such as a random branch, did no harm there
            for n_kept in (1, 0):
                for key, name in weighting.merge(reports).doubts.items():
                    if name != LOSS:
                        weighting.rules[key] = weighting.rules.get(key, [])[:n_kept]
            merged = weighting.merge(reports)
        if merged.floored:
            merged = weighting.merge(_without_floors(sums, merged.floored, batch, make_probe))
        is_open = LOSS in merged.doubts.values() or LOSS not in merged.values
        if LOSS in reports[0].terms and is_open and math.isfinite(whole_loss(reports, False)):
            raise NotExact(_UNCLEAR)
        return merged

    def _is_due_after(self, settings: int) -> bool:
        """A new number on the model may turn a coupling on. Changes 1, 2, 4, 8... are probed."""
        before, self._settings = self._settings, settings
        if before in (None, settings):
            return False
        self._n_changes += 1
        return self._n_changes.bit_count() == 1

    def _learn(
        self,
        probe: Probe,
        sizes: Sequence[int],
        is_stated: bool,
        is_settled: Callable[[], bool] | None,
    ) -> None:
        samples = probe.samples(sizes)
        if is_settled is None:
            samples[2:] = probe.wider_samples(len(samples[0].examples))
        for sample in samples:
            try:
                found = probe.measure(sample, self.weighting)
            except NotExact:
                if is_settled is None and not is_stated:
                    raise
                continue
            if found is None:
                continue
            whole, *parts = found.passes
            self.has_probed = True
            self._edits_examples |= probe.passes.edits_examples
            self.weighting.rules |= found.rules
            self._raise_failures(found)
            merged = self.weighting.merge([whole])
            self._seen |= _traits(parts, merged, found.has_written) | whole.functions
            is_blind = LOSS in whole.terms and any(merged.is_zero.values() or [True])
            if is_settled() if is_settled else not is_blind:
                return

    def _divisor(self, reports: list[Report], merged: Merged, starts: list[Any]) -> float | None:
        """By what one number the gradients from ``starts`` are too large, if there is one."""
        ratios = []
        for report, weights, start in zip(reports, merged.weights, starts, strict=True):
            terms = report.terms[LOSS]
            if not isinstance(start, tuple):
                start = tuple(start * term.coefficient for term in terms)
            if len(start) != len(terms):
                return None
            for term, used, weight in zip(terms, start, weights, strict=True):
                if term.has_gradient and (used or weight):
                    ratios.append(used / weight if weight else math.inf)
        tolerance = self.weighting.tolerance / 10
        if all(math.isclose(ratio, 1, rel_tol=tolerance) for ratio in ratios):
            return 1.0
        is_usable = math.isfinite(ratios[0]) and ratios[0] != 0
        if is_usable and all(math.isclose(own, ratios[0], rel_tol=tolerance) for own in ratios):
            return ratios[0]
        return None

    def _adapt(self, reports: list[Report], merged: Merged, divisor: float | None) -> None:
        """Go on to the first start that would have served this step."""
        if self.start == BY_TERM or divisor == 1:
            return
        if self.start == BY_EXAMPLES or divisor is None:
            self._lead, self._lead_counts_examples = self.weighting.lead(reports)
            power = int(self._lead_counts_examples)
            starts = [self._lead.factor(r.terms[LOSS]) * r.n_examples**power for r in reports]
            divisor = self._divisor(reports, merged, starts)
            self.start, self._unit = BY_TERM if divisor is None else BY_COUNT, 1.0
            if divisor is not None:
                self._unit = 2.0 ** -round(math.log2(abs(divisor)))
        elif abs(divisor) > 1:
            self._unit *= 2.0 ** -round(math.log2(abs(divisor)))


def _start(report: Report, lead: Lead | None, scale: float) -> float | tuple[float, ...]:
    """What a pass's backward has started from, without the loss scale."""
    if isinstance(report.factor, tuple):
        return tuple(factor / scale for factor in report.factor)
    return float(report.factor / scale * (lead.factor(report.terms[LOSS]) if lead else 1))


def _exact_factors(sums: Sums, merged: Merged, batch: Batch) -> Factor:
    scale, first = batch.loss.scale or 1.0, _first_own(sums, batch)
    own = [tuple(scale * weight for weight in weights) for weights in merged.weights[first:]]
    return lambda _, number: own[number] if number < len(own) else ()  # a full card cuts anew


def _first_own(sums: Sums, batch: Batch) -> int:
    """The number of this rank's first pass among all."""
    earlier = [outcome for outcome in sums.outcomes if outcome.rank < batch.ranks.rank]
    return sum(len(outcome.reports) for outcome in earlier)


def _without_floors(
    sums: Sums, floored: set[int], batch: Batch, make_probe: MakeProbe
) -> list[Report]:
    """The reports, with 0 for each count of 1 that is only a floor."""
    reports, first, start = sums.reports, _first_own(sums, batch), 0
    mended = {}
    for i, report in enumerate(reports[first:], first):
        examples = batch.examples[start : start + report.n_examples]
        start += report.n_examples
        if examples and i in floored:
            mended[i] = make_probe(examples).passes.recounted(report, examples, finds_floors=True)
    for own in batch.ranks.gather("the counts", mended):
        for i, report in own.items():
            reports[i] = report
    return reports


def _traits(reports: list[Report], merged: Merged, has_written: bool) -> set[str]:
    """What some passes show that could make a loss unequal, and its terms would not tell."""
    traits = {_WRITES} if has_written else set()
    traits.update(f"{key} is not 0" for key, is_zero in merged.is_zero.items() if not is_zero)
    for report in reports:
        traits |= report.functions
        for name, terms in report.terms.items():
            if not all(math.isfinite(term.value) for term in terms):
                traits.add(f"{name} is not finite")
        if report.shapes != reports[0].shapes:
            traits.add("examples of different shapes")
        if not _are_regular(report, reports[0]):
            traits.add("irregular scalars inside")
    return traits


def _is_finite(report: Report) -> bool:
    terms = itertools.chain(*report.terms.values())
    return all(math.isfinite(term.value * term.coefficient) for term in terms)


def _are_regular(a: Report, b: Report) -> bool:
    """Whether each inner scalar is the same in two passes, or follows the number of examples."""
    if len(a.inner_numbers) != len(b.inner_numbers):
        return False
    ratio = a.n_examples / b.n_examples
    for x, y in zip(a.inner_numbers, b.inner_numbers, strict=True):
        if x != y and not math.isclose(x, y * ratio) and not math.isclose(x * ratio, y):
            return False
    return True
