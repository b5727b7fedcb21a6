"""The rules by which one term's values in several forward passes may give the whole batch's."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from chainer_mgpu.parallel.replica.reports import Report
from chainer_mgpu.parallel.replica.terms import LOSS, Divisor, Term, inverse

# What a divisor does, as one letter.
_ONE = "1"  # has always been 1, which a count that is floored at 1 can also be
_SAME = "s"
COUNT = "c"  # adds up
FACTOR = "f"  # its inverse adds up
_OWN = "o"  # belongs to the value, as an example's own length does

# What the passes' values are weighted by. Any other base is the key of a term, for its count.
SUM, _EXAMPLES, _WEIGHT = "sum", "examples", "shard_weight"

# How a reported value comes from the passes' values and weights. A loss can only be the first.
PLAIN = "plain"
_MEANS: dict[str, Callable[[np.ndarray, np.ndarray], Any]] = {
    "root mean square": lambda x, w: np.sqrt(w @ x**2),
    "geometric": lambda x, w: np.exp(w @ np.log(x)),
    "decibels": lambda x, w: -10 * np.log10(w @ 10 ** (-x / 10)),
    "largest": lambda x, w: x.max(),
    "smallest": lambda x, w: x.min(),
}
_EPSILON = 1e-3  # the most that a user may have added to a count, so as not to divide by 0


class Rule(NamedTuple):
    kinds: str  # a letter for each divisor
    base: str
    mean: str
    counts_absent: bool  # whether the examples of a pass that lacks the term still count


class Column(NamedTuple):
    """One term through all passes. A term for each example makes one column with longer rows."""

    name: str
    rows: list[dict[int, Term]]  # for each pass, by position among its value's terms

    @property
    def terms(self) -> list[Term]:
        return [term for row in self.rows for term in row.values()]


class Bases:
    """For each base, a number for each pass."""

    def __init__(self, reports: Sequence[Report], columns: dict[str, Column]) -> None:
        self.sizes = [report.n_examples for report in reports]
        self.weights = [report.weight for report in reports]
        self.columns = columns

    def has(self, base: str) -> bool:
        return base in (SUM, _EXAMPLES, _WEIGHT) or base in self.columns

    def numbers(self, base: str) -> Sequence[float]:
        if base in (_EXAMPLES, _WEIGHT):
            return self.sizes if base == _EXAMPLES else self.weights
        return [first_of(row).divisors[-1].number if row else 0 for row in self.columns[base].rows]

    def further(self) -> list[str]:
        """Those that a value may be a mean by, as an accuracy by the labels that a loss counts."""
        counted = [key for key, column in self.columns.items() if _may_count(column)]
        return [_WEIGHT] * (self.weights != self.sizes) + counted[:2]


class Fit:
    """Tries rules on one term of the probe. ``wanted`` is that term in the pass over all."""

    def __init__(self, wanted: list[Term], column: Column, bases: Bases, tolerance: float) -> None:
        self._wanted = wanted
        self._column = column
        self._both = Column(column.name, [dict(enumerate(wanted)), *column.rows])
        self._bases = bases
        self._tolerance = tolerance

    def of(self, rules: list[Rule], slack: float = 0) -> list[Rule]:
        wanted = value_of(self._wanted)
        errors = {}
        for rule in rules:
            kinds = enumerate(rule.kinds)
            if self._bases.has(rule.base) and all(self._fits(c, k, rule) for k, c in kinds):
                errors[rule] = abs(total_of(rule, self._column, self.weights(rule)) - wanted)
        allowed = self._tolerance * size_of(self._both)
        exact = [rule for rule, error in errors.items() if error <= allowed]
        near = [rule for rule, error in errors.items() if error <= slack and rule.mean == PLAIN]
        # A rule that takes no divisor for what it seems to be is the last resort.
        explaining = [rule for rule in exact if set(rule.kinds) != {_OWN}]
        return explaining or exact or sorted(near, key=errors.__getitem__)[:1]

    def weights(self, rule: Rule) -> dict[tuple[int, int], float]:
        return weights_of(rule, self._column, self._bases, self._wanted[0].divisors)

    def candidates(self, adds_up: bool) -> list[Rule]:
        term, rules = self._wanted[0], []
        for counts_absent in (False, True):
            choices = []
            for k in range(len(term.divisors)):
                rule = Rule("", SUM, PLAIN, counts_absent)
                kinds = [c for c in (_ONE, _SAME, COUNT, FACTOR) if self._fits(c, k, rule)]
                if _ONE in kinds:
                    kinds = [_ONE]
                elif COUNT in kinds and term.divisors[k].least is not None:
                    kinds = [COUNT]
                choices.append(kinds or [_OWN])
            for letters in [*itertools.product(*choices), _OWN * len(choices)]:
                for base, mean in self._bases_and_means("".join(letters), adds_up):
                    rules.append(Rule("".join(letters), base, mean, counts_absent))
        return list(dict.fromkeys(rules))

    def _bases_and_means(self, kinds: str, adds_up: bool) -> Iterator[tuple[str, str]]:
        form = self._wanted[0].form
        if form.endswith("/") and kinds[-1] == COUNT:
            yield SUM, PLAIN
            return
        is_sum = adds_up or COUNT in kinds or form.endswith("Sum")
        bases = [SUM, _EXAMPLES] if is_sum else [_EXAMPLES, SUM]
        is_free = self._column.name != LOSS and not {COUNT, FACTOR} & set(kinds)
        if is_free:
            bases += self._bases.further()
            if _WEIGHT in bases and not is_sum:  # the user's word comes first
                bases.insert(0, _WEIGHT)
        for mean in [PLAIN, *_MEANS] if is_free else [PLAIN]:
            yield from ((base, mean) for base in bases)

    def _fits(self, kind: str, k: int, rule: Rule) -> bool:
        if not holds(kind, k, self._both):
            return False
        whole, own = self._wanted[0].divisors[k], _divisors(self._column, k)
        if kind not in (COUNT, FACTOR):
            return kind != _ONE or whole.least is None
        found = _add(kind, own, _stretch(rule, self._column, self._bases))
        if kind == FACTOR:
            return math.isclose(found, whole.floored, rel_tol=self._tolerance)
        n_floors = sum(divisor == Divisor(1) for divisor in own)  # at most
        possible = [found, *(max(found - n, 1) for n in range(1, n_floors + 1))]
        tolerances = {"rel_tol": self._tolerance, "abs_tol": _EPSILON}
        return any(math.isclose(count, whole.floored, **tolerances) for count in possible)


def weights_of(
    rule: Rule, column: Column, bases: Bases, known: Sequence[Divisor] = ()
) -> dict[tuple[int, int], float]:
    """What each term's value counts, by pass and position. ``known``: the whole's divisors."""
    stretch = _stretch(rule, column, bases)
    wholes = {}
    for k, kind in enumerate(rule.kinds):
        if kind in (COUNT, FACTOR):
            wholes[k] = known[k].floored if known else _add(kind, _divisors(column, k), stretch)
    shares: Sequence[float] = [1.0] * len(column.rows)
    if rule.base != SUM:
        numbers = bases.numbers(rule.base)
        total = stretch * sum(itertools.compress(numbers, column.rows))
        shares = [number / total if total else 0.0 for number in numbers]
    weights = {}
    for i, row in enumerate(column.rows):
        for j, term in row.items():
            weight = shares[i]
            for k, divisor in enumerate(term.divisors):
                if k in wholes:
                    weight *= inverse(wholes[k]) * (divisor.floored if divisor.is_applied else 1)
                elif not divisor.is_applied:
                    weight *= inverse(divisor.floored)
            weights[i, j] = weight
    return weights


def total_of(rule: Rule, column: Column, weights: dict[tuple[int, int], float]) -> float:
    # A term that counts nothing may be 0 / 0.
    pairs = [(column.rows[i][j].value, weight) for (i, j), weight in weights.items() if weight]
    if rule.mean == PLAIN or not pairs:
        return sum(value * weight for value, weight in pairs)
    coefficient = column.terms[0].coefficient
    values, shares = np.array(pairs).T
    with np.errstate(all="ignore"):
        return coefficient * float(_MEANS[rule.mean](values, shares / coefficient))


def holds(kind: str, k: int, column: Column) -> bool:
    if kind == _OWN:
        return True
    groups = [column.terms] if kind in (_ONE, _SAME) else [row.values() for row in column.rows]
    for terms in groups:
        if len({term.divisors[k].floored for term in terms}) > 1:
            return False
    return kind != _ONE or column.terms[0].divisors[k].floored == 1


def _add(kind: str, divisors: list[Divisor], stretch: float) -> float:
    if kind == FACTOR:
        return float(inverse(stretch * sum(inverse(divisor.number) for divisor in divisors)))
    floors = [divisor.least for divisor in divisors if divisor.least is not None]
    return float(max([stretch * sum(divisor.number for divisor in divisors), *floors]))


def _stretch(rule: Rule, column: Column, bases: Bases) -> float:
    if not rule.counts_absent:
        return 1.0
    return sum(bases.sizes) / sum(itertools.compress(bases.sizes, column.rows))


def _may_count(column: Column) -> bool:
    """Whether its last divisor differs between the passes, or is stated."""
    last = [term.divisors[-1] for term in column.terms if term.divisors]
    return len({divisor.number for divisor in last}) > 1 or any(d.least for d in last)


def is_nothing(column: Column) -> bool:
    """Such as the 0 with which a sum starts, or that a loss returns for a shard with no labels."""
    return not any(term.value or term.has_gradient for term in column.terms)


def value_of(terms: list[Term]) -> float:
    return sum(term.value * term.coefficient for term in terms)


def size_of(column: Column) -> float:
    """What errors are measured against. A value near 0 may be the rest of larger ones."""
    sizes = [abs(value_of(list(row.values()))) for row in column.rows]
    sizes.append(0.01 * abs(column.terms[0].coefficient))
    return max(filter(math.isfinite, sizes), default=0.0)


def _divisors(column: Column, k: int) -> list[Divisor]:
    return [first_of(row).divisors[k] for row in column.rows if row]


def first_of(row: dict[int, Term]) -> Term:
    return next(iter(row.values()))
