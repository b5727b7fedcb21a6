"""How the terms of several forward passes give the value that one pass over all examples would.

The probe shows which rules fit each term. All that fit are kept, so a step at which they disagree
is known to need another probe.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from chainer_mgpu.parallel.replica.reports import Report
from chainer_mgpu.parallel.replica.terms import LOSS, Lead, Term
from chainer_mgpu.parallel.rules import (
    COUNT,
    FACTOR,
    PLAIN,
    SUM,
    Bases,
    Column,
    Fit,
    Rule,
    first_of,
    holds,
    is_nothing,
    size_of,
    total_of,
    weights_of,
)

_FEW = 8  # more terms from one line are a loop, whose length may change from step to step


class Merged(NamedTuple):
    values: dict[str, float]  # by name, but for those that have no rule
    weights: list[list[float]]  # for each pass and each term of its loss: what it must count
    doubts: dict[str, str]  # the names of terms that no rule settles, by key
    floored: set[int]  # passes in which a user's count of 1 may stand for 0, as in max(count, 1)
    is_zero: dict[str, bool]  # by key, for the terms of the loss that have a gradient


class Weighting:
    """The rules of one function's loss and reports.

    Attributes:
        rules: By the key of a term, the likeliest first. None has fitted where the list is empty.
        pooled: Forms of which passes have different numbers of terms.
        uneven: Keys of terms whose user's count has been something else than that of the examples.
    """

    def __init__(self, tolerance: float) -> None:
        self.tolerance = tolerance
        self.rules: dict[str, list[Rule]] = {}
        self.pooled: set[str] = set()
        self.uneven: set[str] = set()

    def columns(self, reports: Sequence[Report]) -> dict[str, Column]:
        forms: dict[tuple[str, str], list[dict[int, Term]]] = {}
        for i, report in enumerate(reports):
            for name, terms in report.terms.items():
                for j, term in enumerate(terms):
                    if (name, term.form) not in forms:
                        forms[name, term.form] = [{} for _ in reports]
                    forms[name, term.form][i][j] = term
        columns = {}
        for (name, form), rows in forms.items():
            key, lengths = f"{name}:{form}", {len(row) for row in rows if row}
            if len(lengths) > 1:
                self.pooled.add(key)
            if key in self.pooled or lengths == {1}:
                columns[key] = Column(name, rows)
                continue
            items, total = [list(row.items()) for row in rows], min(*lengths, _FEW)
            for k in range(*lengths):
                columns[f"{key} {k}/{total}"] = Column(name, [dict(r[k : k + 1]) for r in items])
        return columns

    def merge(self, reports: Sequence[Report]) -> Merged:
        columns = self.columns(reports)
        bases = Bases(reports, columns)
        weights = [[0.0] * len(report.terms.get(LOSS, ())) for report in reports]
        merged, lacking = Merged({}, weights, {}, set(), {}), set()
        for key, column in columns.items():
            name, terms = column.name, column.terms
            if name == LOSS and terms[0].has_gradient:
                merged.is_zero[key] = not any(term.value for term in terms)
            merged.values.setdefault(name, 0.0)
            rules = self._holding(key, column, bases)
            if not rules:
                if self.rules.get(key) == []:
                    lacking.add(name)
                elif not is_nothing(column):
                    lacking.add(name)
                    merged.doubts[key] = name
                continue
            own = weights_of(rules[0], column, bases)
            total = total_of(rules[0], column, own)
            merged.values[name] += total
            merged.floored.update(self._floored(key, rules[0], column, reports))
            is_constant = len({term.value for term in terms}) == 1  # so all means agree
            for rule in [rule for rule in rules[1:] if rule.mean == PLAIN or not is_constant]:
                other = total_of(rule, column, weights_of(rule, column, bases))
                if abs(other - total) > 3 * self.tolerance * size_of(column):
                    merged.doubts[key] = name
            if name == LOSS:
                for (i, j), weight in own.items():
                    weights[i][j] = weight
        for name in lacking:
            del merged.values[name]
        return merged

    def learn(
        self,
        whole: Report,
        parts: list[Report],
        adds_up: Callable[[str], bool],
        slack: dict[str, float],
    ) -> tuple[dict[str, list[Rule]], list[list[float]]]:
        """The rules by which ``parts`` give ``whole``, and the weights of the parts' losses.

        Args:
            adds_up: Whether a name is taken for a sum where the numbers fit a mean as well.
            slack: By key, how far from ``whole`` the nearest rule may be if none fits.
        """
        both = self.columns([whole, *parts])
        columns = {key: Column(column.name, column.rows[1:]) for key, column in both.items()}
        bases = Bases(parts, {key: column for key, column in columns.items() if column.terms})
        found: dict[str, list[Rule]] = {}
        weights = [[0.0] * len(part.terms.get(LOSS, ())) for part in parts]
        for key, column in columns.items():
            wanted = list(both[key].rows[0].values())
            if not wanted or not column.terms or is_nothing(both[key]):
                if any(term.value for term in both[key].terms):
                    found[key] = []
                continue
            fit = Fit(wanted, column, bases, self.tolerance)
            rules = fit.of(self.rules.get(key, []))
            rules = rules or fit.of(fit.candidates(adds_up(column.name)), slack.get(key, 0))
            found[key] = rules
            if rules:
                self._floored(key, rules[0], both[key], [whole, *parts])
            if rules and column.name == LOSS:
                for (i, j), weight in fit.weights(rules[0]).items():
                    weights[i][j] = weight
        return found, weights

    def lead(self, reports: Sequence[Report]) -> tuple[Lead, bool]:
        """The counts of the first term with a gradient, and whether the examples weigh it too."""
        for key, column in self.columns(reports).items():
            term = column.terms[0]
            if column.name == LOSS and term.has_gradient and self.rules.get(key):
                rule = self.rules[key][0]
                positions = [k for k, kind in enumerate(rule.kinds) if kind in (COUNT, FACTOR)]
                return Lead(term.form, tuple(positions)), rule.base != SUM
        return Lead("", ()), False

    def _floored(self, key: str, rule: Rule, column: Column, reports: Sequence[Report]) -> set[int]:
        """A count that has always been that of the examples is trusted, unless its sum is 0."""
        ones = {}
        for k, kind in enumerate(rule.kinds):
            for i, row in enumerate(column.rows):
                if kind != COUNT or not row or first_of(row).divisors[k].least is not None:
                    continue
                count = first_of(row).divisors[k].number
                if not math.isclose(count, reports[i].n_examples):
                    self.uneven.add(key)
                if count == 1:
                    ones[i] = column.name == LOSS and not first_of(row).value
        return {i for i, is_empty in ones.items() if is_empty or key in self.uneven}

    def _holding(self, key: str, column: Column, bases: Bases) -> list[Rule]:
        """The rules that this step's divisors do not contradict."""
        is_complete = all(column.rows)
        rules: dict[Rule, None] = {}
        for rule in self.rules.get(key, []):
            kinds = enumerate(rule.kinds)
            if bases.has(rule.base) and all(holds(kind, k, column) for k, kind in kinds):
                rules[Rule(*rule[:3], False) if is_complete else rule] = None
        return list(rules)
