"""Read a loss or a reported value from its graph, as a sum of terms that each have divisors.

``CE(y, t) + 0.1 * F.sum(z) / n`` has two: the cross entropy, which has divided by the count that
it states, and the sum of ``z``, which is then divided by 10 and by ``n``.
"""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import chainer
import numpy as np
from chainer.backends import cuda
from chainer.variable import VariableNode

from chainer_mgpu.parallel.model.graphs import functions_behind

LOSS = ""  # its name among the reported values

# Beyond these, a part of the value is one term. A graph that is kept from step to step has no end.
_MOST_DIVISORS = 8
_MOST_TERMS = 4096
_ADDING = frozenset(("Add", "MultiAdd", "Cast", "Identity", "Reshape", "Sum", "Mean"))


class Divisor(NamedTuple):
    """A factor of a term counts as its inverse. Until its download, a number may be an array."""

    number: Any
    least: float | None = None  # of a stated divisor; a user's own has None
    is_applied: bool = False  # whether the term's function has divided by it already

    @property
    def floored(self) -> Any:
        if not self.least:
            return self.number
        if isinstance(self.number, cuda.ndarray):
            return cuda.cupy.maximum(self.number, self.least)
        return max(self.number, self.least)


class Term(NamedTuple):
    form: str  # a "/" for each divisor that is still to apply, and where the value comes from
    value: Any
    divisors: tuple[Divisor, ...]
    has_gradient: bool

    @property
    def coefficient(self) -> float:
        """What the pass has multiplied ``value`` by."""
        return math.prod(inverse(d.floored) for d in self.divisors if not d.is_applied)


class Lead(NamedTuple):
    """The divisors that backward starts from, so that the gradient is that of a plain sum."""

    form: str  # of the first term that has it
    positions: tuple[int, ...]

    def factor(self, terms: list[Term]) -> Any:
        for term in terms:
            if term.form == self.form:
                return math.prod(term.divisors[k].floored for k in self.positions)
        return 0.0


class Reading:
    """The terms of one forward pass's values, and what else its graph shows.

    Attributes:
        nodes: For each term of the loss, where a backward pass of its own would start.
        functions: The kinds of function in the graph.
        inner_numbers: The scalars that lie deeper in the graph than the terms.
    """

    def __init__(self, values: dict[str, Any], trained: Collection[VariableNode]) -> None:
        self.terms: dict[str, list[Term]] = {}
        self.nodes: list[VariableNode | None] = []
        self.functions: set[str] = set()
        self.inner_numbers: list[Any] = []
        self._trained = trained
        self._read: set[chainer.FunctionNode] = set()
        known: dict[int, list[Term]] = {}
        for name, value in values.items():
            if id(value) not in known:
                known[id(value)] = self._terms_of(value, name == LOSS)
            self.terms[name] = known[id(value)]
        roots = [value.node for value in values.values() if isinstance(value, chainer.Variable)]
        for function in functions_behind(roots):
            self._look_at(function)
        self._read.clear()  # a micro-batch's graph must not outlive it

    def _terms_of(self, value: Any, is_loss: bool) -> list[Term]:
        array = chainer.as_array(value)
        root = value.node if isinstance(value, chainer.Variable) else None
        terms: list[Term] = []
        pending: list[tuple[Any, Any, tuple[Divisor, ...]]] = [(root, array, ())]
        while pending:
            node, array, divisors = pending.pop()
            function = node and node.creator_node
            parts = None
            if len(divisors) < _MOST_DIVISORS and len(terms) + len(pending) < _MOST_TERMS:
                parts = self._parts(function, is_loss)
            if parts is not None:
                self._read.add(function)
                pending += [(own, x, divisors + more) for own, x, more in reversed(parts)]
                continue
            form = "/" * len(divisors) + getattr(function, "origin", "number")
            if (stated := _stated(function)) is not None:
                self._read.add(function)
                divisors += (Divisor(*stated, is_applied=True),)
                form += "/"
            has_gradient = bool(node and node.requires_grad and (function or node in self._trained))
            terms.append(Term(form, array, divisors, has_gradient))
            if is_loss:
                self.nodes.append(node if has_gradient else None)
        return terms

    def _parts(self, function: Any, is_loss: bool) -> list[tuple[Any, Any, tuple[Any, ...]]] | None:
        """What a linear function of scalars adds up: each part's node, value and divisors."""
        arrays = getattr(function, "scalar_inputs", None)
        if arrays is None:
            return None
        name, nodes, minus = _name(function), function.inputs, (Divisor(-1.0),)
        if name in _ADDING:
            return [(node, array, ()) for node, array in zip(nodes, arrays, strict=True)]
        if name == "Sub":
            return [(nodes[0], arrays[0], ()), (nodes[1], arrays[1], minus)]
        if name == "Neg":
            return [(nodes[0], arrays[0], minus)]
        if name in ("AddConstant", "SubFromConstant"):
            sign = () if name == "AddConstant" else minus
            return [(nodes[0], arrays[0], sign), (None, function.value, ())]
        if name in ("Div", "MulConstant") and (stated := _stated(function)) is not None:
            return [(nodes[0], arrays[0], (Divisor(*stated),))]
        if name == "MulConstant":
            return [(nodes[0], arrays[0], (Divisor(inverse(function.value)),))]
        if name == "Div" and not (is_loss and self._is_trained(nodes[1])):
            return [(nodes[0], arrays[0], (Divisor(arrays[1]),))]
        if name == "Mul" and not all(node.requires_grad for node in nodes):
            k = 0 if nodes[1].requires_grad else 1
            return [(nodes[1 - k], arrays[1 - k], (Divisor(inverse(arrays[k])),))]
        return None

    def _is_trained(self, node: VariableNode) -> bool:
        inputs = (own for function in functions_behind([node]) for own in function.inputs)
        return node in self._trained or any(own in self._trained for own in inputs)

    def _look_at(self, function: Any) -> None:
        name = _name(function)
        if "Normali" not in name:  # BatchNorm has other functions in the probe
            self.functions.add(f"{name} {getattr(function, 'axis', '')}")
        if function in self._read:
            return
        if name == "MulConstant" and np.isscalar(function.value) and function.value:
            self.functions.add(f"{name} of {_name(function.inputs[0].creator_node)}")  # 0 hides it
        if (stated := _stated(function)) is not None:
            self.inner_numbers.append(stated[0])
        elif name in ("MulConstant", "AddConstant"):
            self.inner_numbers.append(function.value)
        elif name in ("Mul", "Div"):
            constants = [node for node in function.inputs if not node.requires_grad]
            self.inner_numbers += [node.data for node in constants if node.shape == ()]


@contextlib.contextmanager
def kept(builds_graph: bool) -> Iterator[None]:
    """Keep what a :class:`Reading` needs. ``builds_graph``: of scalars, for an evaluation."""
    with (
        chainer.using_config("_scalar_hook", functools.partial(_keep_scalars, builds_graph)),
        chainer.using_config("keep_graph_on_report", True),
    ):
        yield


def inverse(number: Any) -> Any:
    if isinstance(number, cuda.ndarray):
        return 1 / number.astype(np.float64)
    return 1 / float(number) if number else math.inf


def _keep_scalars(builds_graph: bool, function: Any, inputs: Any, outputs: Any) -> None:
    caller = sys._getframe(2)
    while caller.f_back and caller.f_globals.get("__name__", "").startswith("chainer."):
        caller = caller.f_back
    function.origin = f"line {caller.f_lineno} {_name(function)}"  # tells like terms apart
    if all(x.raw_array is not None and not x.ndim for x in inputs):
        function.scalar_inputs = [x.array for x in inputs]
    if builds_graph:
        function.inputs = tuple(x.node for x in inputs)
        outputs[0].creator_node = function


def _name(function: Any) -> str:
    return type(getattr(function, "_function", function)).__name__


def _stated(function: Any) -> tuple[Any, float] | None:
    return getattr(getattr(function, "_function", function), "stated_divisor", None)
