"""Refuse a loss that would compute every shard on the first replica's model."""

from __future__ import annotations

import dis
import types
from typing import Any

import chainer

from chainer_mgpu.errors import InputError
from chainer_mgpu.parallel.cloning import closure_values
from chainer_mgpu.parallel.inventory import Members


def refuse_named_model(loss_func: Any, model: chainer.Link, role: str = "loss_func") -> None:
    """Catch the plain case before any work: the function itself names the model."""
    if isinstance(loss_func, types.FunctionType):
        loads = (op for op in dis.get_instructions(loss_func) if op.opname == "LOAD_GLOBAL")
        named = [loss_func.__globals__.get(op.argval) for op in loads]
        values = (*closure_values(loss_func), *(loss_func.__defaults__ or ()), *named)
        member_ids = {*map(id, model.links()), *map(id, model.params())}
        if any(id(value) in member_ids for value in values):
            raise InputError(f"{role} {loss_func.__name__} is closed over the model, {_fix(role)}")


class MainModelGuard(chainer.FunctionHook):
    """Catches the rest in threads, before a kernel is given another device's memory."""

    name = "chainer_mgpu.MainModelGuard"

    def __init__(self, main: Members) -> None:
        self._weights = {id(variable.raw_array) for variable in main.variables} - {id(None)}

    def forward_preprocess(self, function: Any, in_data: tuple[Any, ...]) -> None:
        if not self._weights.isdisjoint(map(id, in_data)):
            raise InputError(
                f"the loss reaches the main model by a closure or a global, {_fix('loss_func')}"
            )


def refuse_foreign_graph(loss: chainer.Variable, members: Members) -> None:
    """Catch the rest in processes, where a module's global model is a stranger."""
    own = {id(variable) for variable in members.variables}
    leaves, seen, pending = [], set(), [loss.node]
    while pending:
        node = pending.pop()
        if node.creator_node is None:
            leaves.append(node.get_variable_or_none())
        elif id(node.creator_node) not in seen:
            seen.add(id(node.creator_node))
            pending.extend(node.creator_node.inputs)
    if own.isdisjoint(map(id, leaves)) and any(isinstance(v, chainer.Parameter) for v in leaves):
        raise InputError(
            f"the loss reaches the main model by a closure or a global, {_fix('loss_func')}"
        )


def _fix(role: str) -> str:
    return (
        "so every device would compute on that one copy. Make it a method of the model and pass "
        f"{role}=model.method, or let it take the model as an argument and pass "
        f"{role}=functools.partial(function, model)."
    )
