"""Bring what each forward pass reported to the host, and merge it into the whole batch's."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import chainer
import numpy as np
from chainer.backend import GpuDevice
from chainer.backends import cuda
from chainer.variable import VariableNode

from chainer_mgpu.parallel.exchange import transfer
from chainer_mgpu.parallel.exchange.buckets import Bucket
from chainer_mgpu.parallel.model.members import Members
from chainer_mgpu.parallel.replica.terms import LOSS, Divisor, Reading, Term
from chainer_mgpu.parallel.sharding import Piece

ATTRIBUTE = "chainer_mgpu attribute of link "


class Value(NamedTuple):
    number: float
    dtype: np.dtype
    is_variable: bool
    own_weight: float | None  # from Chainer's (value, weight) pairs


class Report(NamedTuple):
    """What one forward pass gave. All of it is on the host.

    From ``terms`` on, the fields are those of a ``Reading``, and empty where there was none.
    """

    weight: float
    n_examples: int
    factor: float | tuple[float, ...]  # as the piece had it
    loss: float | None
    values: dict[str, Value]
    terms: dict[str, list[Term]]
    functions: set[str]
    inner_numbers: list[float]
    shapes: tuple[Any, ...]  # of one example, in each input


class PendingReport:
    """Starts the download of all of a forward pass's scalars.

    Args:
        trained: The nodes of the model's variables, if the graph is to be read.
    """

    def __init__(
        self,
        piece: Piece,
        inputs: Any,
        loss: chainer.Variable | None,
        observation: dict[str, Any],
        trained: Collection[VariableNode] | None,
        reads_loss: bool,
    ) -> None:
        self.others: dict[str, Any] = {}  # what is no scalar
        self._fields = piece.weight, len(piece.examples), piece.factor
        self._shapes = () if trained is None else _example_shapes(inputs)
        self._loss = chainer.as_array(loss)
        self._rows = []
        readable = {LOSS: loss} if reads_loss else {}
        for key, reported in observation.items():
            is_pair = isinstance(reported, tuple) and len(reported) == 2
            first = reported[0] if is_pair else reported
            parts = [chainer.as_array(part) for part in (reported if is_pair else (reported,))]
            if not all(map(_is_scalar, parts)):
                self.others[key] = reported
                continue
            dtype = np.dtype(getattr(parts[0], "dtype", type(parts[0])))
            self._rows.append((key, dtype, isinstance(first, chainer.Variable), parts))
            if not is_pair:
                readable[key] = reported
        self.reading = Reading({} if trained is None else readable, trained or ())
        scalars = [self._loss, *self.reading.inner_numbers]
        scalars += [part for *_, parts in self._rows for part in parts]
        for term in itertools.chain(*self.reading.terms.values()):
            scalars += [term.value, *(divisor.number for divisor in term.divisors)]
        self._downloads = _download(scalars)

    def wait(self) -> Report:
        found: dict[int, float] = {}
        for arrays, download in self._downloads:
            found.update(zip(map(id, arrays), download.wait().tolist(), strict=True))

        def number(scalar: Any) -> float:
            return float(found[id(scalar)] if id(scalar) in found else np.asarray(scalar).item())

        def on_host(term: Term) -> Term:
            divisors = tuple(
                Divisor(number(d.number), d.least, d.is_applied) for d in term.divisors
            )
            return Term(term.form, number(term.value), divisors, term.has_gradient)

        values = {}
        for key, dtype, is_variable, (value, *weight) in self._rows:
            own_weight = number(weight[0]) if weight else None
            values[key] = Value(number(value), dtype, is_variable, own_weight)
        reading = self.reading
        return Report(
            *self._fields,
            None if self._loss is None else number(self._loss),
            values,
            {name: list(map(on_host, terms)) for name, terms in reading.terms.items()},
            reading.functions,
            list(map(number, reading.inner_numbers)),
            self._shapes,
        )


def _download(scalars: list[Any]) -> list[tuple[list[Any], transfer.Download]]:
    """One kernel and one copy for each dtype among the scalars that are on a GPU."""
    by_dtype: dict[np.dtype, dict[int, Any]] = {}
    for scalar in scalars:
        if isinstance(scalar, cuda.ndarray):
            by_dtype.setdefault(scalar.dtype, {})[id(scalar)] = scalar
    downloads = []
    for dtype, by_id in by_dtype.items():
        arrays = list(by_id.values())
        bucket = Bucket(tuple(range(len(arrays))), ((),) * len(arrays), dtype)
        flat = transfer.gather(bucket, arrays, GpuDevice(arrays[0].device))
        downloads.append((arrays, transfer.download(flat)))
    return downloads


def _example_shapes(inputs: Any) -> tuple[Any, ...]:
    if isinstance(inputs, dict):
        inputs = tuple(inputs.values())
    columns = inputs if isinstance(inputs, tuple) else (inputs,)
    return tuple(getattr(column, "shape", ())[1:] for column in columns)


def silent_reporter() -> chainer.Reporter:
    """Inside ``with``, what any link reports goes nowhere."""
    reporter = chainer.Reporter()
    reporter.report = lambda *_, **__: None
    return reporter


def read_attributes(members: Members) -> dict[str, chainer.Variable]:
    """Each ``loss`` and ``accuracy`` that forward has left on a link, as if it were reported."""
    found = {}
    for i, link in enumerate(members.links):
        for name in ("loss", "accuracy"):
            value = vars(link).get(name)
            if type(value) is chainer.Variable and value.creator_node and not value.ndim:
                found[f"{ATTRIBUTE}{i}/{name}"] = value
    return found


def write_attributes(members: Members, merged: dict[str, Any]) -> None:
    """Move the merged values of :func:`read_attributes` from ``merged`` to the links."""
    for key in [key for key in merged if key.startswith(ATTRIBUTE)]:
        number = merged.pop(key).item()
        i, name = key.removeprefix(ATTRIBUTE).split("/")
        value = vars(members.links[int(i)]).get(name)
        if type(value) is chainer.Variable and value.creator_node:
            with chainer.using_device(value.device):
                value.array = value.xp.full_like(value.array, number)


def whole_loss(reports: Sequence[Report], is_summed: bool) -> float:
    if is_summed:
        return sum(report.loss or 0.0 for report in reports)
    total = sum(report.weight for report in reports)
    # Shards of weight 0 do not count: their loss may be 0 / 0.
    return sum(((r.loss or 0.0) * r.weight / total for r in reports if r.weight), 0.0)


def merge(
    reports: Sequence[Report],
    adds_up: Callable[[str], bool],
    known: Mapping[str, float] | None = None,
) -> dict[str, Any]:
    """The whole batch's values, in the types that were reported.

    One that is not ``known`` is averaged by weight, or added up if it is an integer or ``adds_up``.
    """
    rows: dict[str, list[tuple[Report, Value]]] = {}
    for report in reports:
        for key, value in report.values.items():
            rows.setdefault(key, []).append((report, value))
    return {key: _merge(own, adds_up(key), (known or {}).get(key)) for key, own in rows.items()}


def _merge(rows: list[tuple[Report, Value]], adds_up: bool, known: float | None) -> Any:
    first = rows[0][1]
    weights = [r.weight if v.own_weight is None else v.own_weight for r, v in rows]
    own_weight = None if first.own_weight is None else sum(weights)
    is_integer = first.dtype.kind in "iu" and own_weight is None
    if known is not None and is_integer and math.isclose(known, np.rint(known)):
        number = np.asarray(round(known))
    elif known is not None:
        number = np.asarray(known, _wide(first.dtype, "f"))
    elif adds_up or is_integer:
        number = np.asarray(sum(value.number for _, value in rows), _wide(first.dtype, "iuf"))
    else:
        if not any(weights):
            weights = [report.n_examples for report, _ in rows]
        total = sum(weights)
        mean = sum(v.number * w / total for (_, v), w in zip(rows, weights, strict=True) if w)
        number = np.asarray(mean, _wide(first.dtype, "f"))
    merged = chainer.Variable(number, requires_grad=False) if first.is_variable else number[()]
    return merged if own_weight is None else (merged, own_weight)


def _wide(dtype: np.dtype, kinds: str) -> np.dtype:
    if dtype.kind not in kinds:
        return np.dtype(np.float64)
    return np.promote_types(dtype, np.float32) if dtype.kind == "f" else np.dtype(np.int64)


def _is_scalar(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic | cuda.ndarray):
        return bool(value.ndim == 0 and value.dtype.kind in "biuf")
    return isinstance(value, numbers.Real)
