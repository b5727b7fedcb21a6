"""Where the local names of one function may come from, whatever the order of its lines."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from chainer_mgpu.parallel.contained import allowed


class Flow:
    """Any doubt counts against a name.

    Attributes:
        outer: The globals and closure cells that the function names.
    """

    def __init__(self, definition: ast.FunctionDef | ast.Lambda, outer: set[str]) -> None:
        self.outer = outer
        self._arguments = {node.arg for node in ast.walk(definition) if isinstance(node, ast.arg)}
        self._arguments.discard("self")
        self._varying = self._arguments - _options(definition.args)
        self._aliases: dict[str, str] = {}
        bindings = list(_bindings(definition))
        size = -1
        while size != (size := len(self._varying) + len(self._aliases)):
            for name, value, kind in bindings:
                if self.varies(value):
                    self._varying.add(name)
                if kind is not ast.AugAssign and (holder := self._aliased(value, kind)):
                    self._aliases.setdefault(name, holder)

    def is_outer(self, node: ast.expr) -> bool:
        root, _ = root_of(node)
        return isinstance(root, ast.Name) and root.id in self.outer

    def holder_of(self, node: ast.expr, is_item: bool) -> str | None:
        """What an edit of ``node`` would outlast the call in, such as ``"self.bank"``.

        The items of an argument may be edited: that is the batch, or a list of the caller's.
        """
        match node:
            case ast.Attribute(ast.Name("self"), name):
                return f"self.{name}"
            case ast.Attribute(inner):
                return self.holder_of(inner, is_item=False)
            case ast.Subscript(inner) | ast.Starred(inner):
                return self.holder_of(inner, is_item)
            case ast.Call(ast.Name("getattr"), [inner, *_]):
                return self.holder_of(inner, is_item=False)
            case ast.Name(name) if name in self.outer or name == "self":
                return name
            case ast.Name(name) if name in self._arguments and not is_item:
                return name
            case ast.Name(name):
                return self._aliases.get(name)
        return None

    def varies(self, node: ast.AST) -> bool:
        """Whether an expression may depend on the values in an array, and not on its form alone."""
        match node:
            case ast.Name(name):
                return name in self._varying
            case ast.Attribute(_, name) if name in allowed.FORM_ATTRIBUTES:
                return False
            case ast.Attribute(_, "array" | "data" | "grad"):
                return True
            case ast.Call(ast.Name(name) | ast.Attribute(_, name)) if name in _FORM_CALLS:
                return False
            case ast.Compare(_, [ast.Is() | ast.IsNot()]):
                return False
            case ast.Compare(_, _, [ast.Constant(str())]):
                return False
        return any(map(self.varies, ast.iter_child_nodes(node)))

    def may_decide_by_value(self, test: ast.expr) -> bool:
        """An argument that is tested by itself is taken for a flag."""
        match test:
            case ast.BoolOp(_, values):
                return any(map(self.may_decide_by_value, values))
            case ast.UnaryOp(ast.Not(), operand):
                return self.may_decide_by_value(operand)
            case ast.Name(name) if name in self._arguments:
                return False
        return self.varies(test)

    def _aliased(self, value: ast.expr, kind: type) -> str | None:
        candidates = [value, *getattr(value, "elts", [])]
        if kind is ast.For:  # as in `for p in self.params()`
            if ast.unparse(value).startswith("range("):
                return None
            candidates = [node for node in ast.walk(value) if isinstance(node, ast.expr)]
        for node in candidates:
            is_function = isinstance(node, ast.Name) and allowed.is_allowed_builtin(node.id)
            holder = self.holder_of(node, is_item=kind is not ast.For)
            if holder and not is_function and (kind is ast.For or holder not in self._arguments):
                return holder
        return None


_FORM_CALLS = {*allowed.FORM_BUILTINS, "get_array_module", "get_device_from_array"}


def root_of(node: ast.expr) -> tuple[ast.expr, list[str]]:
    """``a.b.c`` as ``a`` and its attributes."""
    names: list[str] = []
    while isinstance(node, ast.Attribute):
        names.insert(0, node.attr)
        node = node.value
    return node, names


def _options(arguments: ast.arguments) -> set[str]:
    """The arguments whose default is a number, a flag or a text."""
    names = [*reversed(arguments.kwonlyargs), *reversed(arguments.args)]
    defaults = [*reversed(arguments.kw_defaults), *reversed(arguments.defaults)]
    pairs = zip(names, defaults, strict=False)
    return {a.arg for a, v in pairs if isinstance(v, ast.Constant) and v.value is not None}


def _bindings(definition: ast.AST) -> Iterator[tuple[str, ast.expr, type]]:
    for node in ast.walk(definition):
        kind: type = type(node)
        match node:
            case ast.Assign(targets, value):
                pass
            case ast.AugAssign(target, _, value) | ast.NamedExpr(target, value):
                targets = [target]
            case ast.AnnAssign(target, _, ast.expr() as value):
                targets = [target]
            case ast.For(target, value) | ast.comprehension(target, value):
                targets, kind = [target], ast.For
                if isinstance(target, ast.Tuple) and ast.unparse(value).startswith("enumerate("):
                    targets = target.elts[1:]
            case _:
                continue
        for part in targets:
            for name in ast.walk(part):
                if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Store):
                    yield name.id, value, kind
