"""Walk the graph that a forward pass has left behind its results."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import chainer
from chainer.variable import VariableNode


def functions_behind(nodes: Iterable[VariableNode]) -> Iterator[chainer.FunctionNode]:
    """Each function that a backward pass from ``nodes`` would visit, once."""
    seen = set()
    pending = list(nodes)
    while pending:
        node = pending.pop()
        function = node.creator_node
        if function is not None and node.requires_grad and function not in seen:
            seen.add(function)
            pending.extend(function.inputs)
            yield function


def leaves(node: VariableNode) -> list[chainer.Variable | None]:
    """The variables that ``node`` was computed from; None for those that are gone."""
    nodes = [node, *(own for function in functions_behind([node]) for own in function.inputs)]
    return [own.get_variable_or_none() for own in nodes if own.creator_node is None]
