"""Refuse a loss that would compute every shard on the first replica's model."""

from __future__ import annotations

import dis
import functools
import types
from typing import Any

import chainer

from chainer_mgpu.errors import InputError
from chainer_mgpu.parallel.model import graphs, guards
from chainer_mgpu.parallel.model.members import Members


def refuse_named_model(loss_func: Any, model: chainer.Link, role: str = "loss_func") -> None:
    """Catch the plain case before any work: the function itself names the model.

    One that holds it in a cell, as a method's inner function does, is copied with the replica's.
    """
    if isinstance(loss_func, types.FunctionType):
        loads = (op for op in dis.get_instructions(loss_func) if op.opname == "LOAD_GLOBAL")
        named = [loss_func.__globals__.get(op.argval) for op in loads]
        values = (*(loss_func.__defaults__ or ()), *named)
        member_ids = {*map(id, model.links()), *map(id, model.params())}
        if any(id(value) in member_ids for value in values):
            raise InputError(f"{role} {loss_func.__name__} is closed over the model, {_fix(role)}")


def main_model_guard(main: Members) -> guards.Forbid:
    """Catches the rest in threads, before a kernel is given another device's memory."""
    return guards.Forbid("main model", (v.raw_array for v in main.variables), _indirect())


def refuse_foreign_graph(loss: chainer.Variable, members: Members) -> None:
    """Catch the rest in processes, where a module's global model is a stranger."""
    own, leaves = set(map(id, members.variables)), graphs.leaves(loss.node)
    if own.isdisjoint(map(id, leaves)) and any(isinstance(v, chainer.Parameter) for v in leaves):
        raise InputError(_indirect())


def _indirect() -> str:
    return f"the loss reaches the main model by a closure or a global, {_fix('loss_func')}"


def _fix(role: str) -> str:
    return (
        "so every device would compute on that one copy. Make it a method of the model and pass "
        f"{role}=model.method, or let it take the model as an argument and pass "
        f"{role}=functools.partial(function, model)."
    )


def kind_of(func: Any) -> object:
    """What stays the same when a loop makes its loss function anew for every step."""
    while isinstance(func, functools.partial):
        func = func.func
    return getattr(func, "__code__", None) or type(func)
