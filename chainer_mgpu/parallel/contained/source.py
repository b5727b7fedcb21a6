"""What one function of the user's names and does, read from its source."""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import linecache
import types
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from chainer_mgpu.parallel.contained import allowed
from chainer_mgpu.parallel.contained.flow import Flow, root_of

_Definition = ast.FunctionDef | ast.Lambda


class Use(NamedTuple):
    """A global or a closure's cell, with the attributes after it, as in ``F.relu``."""

    names: list[str]
    line: int
    is_called: bool


class Source:
    """The facts about a function, those of its inner functions included.

    Attributes:
        attributes: The lines at which it names attributes of its arguments and locals.
        stores: The lines at which it assigns to attributes of ``self``, or edits them.
        own_reads: Attributes of ``self`` that it may read before it assigns to them.
        other_reads: Attributes that it reads of other objects.
        lookups: What it gets by a computed name: ``"data"`` or ``"methods"`` of ``self``, or
            ``"anything"``.
        imports: Names of which some may be modules that it imports.
        outer_edits: The lines at which it edits a global or a closure's cell, each with its name.
        needs_thread: The lines that no process may run, each with what it does.
        needs_eager: The same for a recording.
    """

    def __init__(self, code: types.CodeType, filename: str) -> None:
        self.uses: list[Use] = []
        self.attributes: dict[str, int] = {}
        self.stores: dict[str, int] = {}
        self.own_reads: set[str] = set()
        self.other_reads: set[str] = set()
        self.lookups: set[str] = set()
        self.imports: list[str] = []
        self.outer_edits: list[tuple[int, str]] = []
        self.needs_thread: list[tuple[int, str]] = []
        self.needs_eager: list[tuple[int, str]] = []
        self._assigned: set[str] = set()
        outer, first = set(code.co_freevars), code.co_firstlineno
        for inner in _codes(code):
            for instruction in dis.get_instructions(inner):
                if instruction.opname == "LOAD_GLOBAL":
                    outer.add(instruction.argval)
                elif instruction.opname in ("IMPORT_NAME", "IMPORT_FROM"):
                    self.imports.append(instruction.argval)
        definitions = _definitions(code, filename)
        if not definitions:
            self.needs_thread.append((first, "has a function whose source is gone or has changed"))
            self.uses = [Use([name], first, True) for name in sorted(outer)]
        for name in names_in(code):
            is_renamed = "__" in name.strip("_")  # as Python does with self.__private
            if is_renamed or name in self.imports or not definitions:
                self.attributes[name] = first
        for definition in definitions:
            self._flow = Flow(definition, outer)
            body = definition.body
            self._visit_apart(body if isinstance(body, list) else [body])

    def _visit(self, node: Any) -> None:
        match node:
            case ast.Name() | ast.Attribute() if isinstance(node.ctx, ast.Load):
                self._read(node, is_called=False)
            case ast.Attribute(ast.Name("self"), name):
                self.stores.setdefault(name, node.lineno)
                self._assigned.add(name)
            case ast.Attribute(holder):
                self._edit(holder, is_item=False)
                self._visit(holder)
            case ast.Subscript(holder, index, context):
                if not isinstance(context, ast.Load):
                    self._edit(holder, is_item=True)
                elif ast.unparse(holder) == "self":  # a chain's child
                    self.lookups.add("data")
                self._visit_all([holder, index])
            case ast.Assign(targets, value):
                self._visit_all([value, *targets])
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._visit_all([value, target])
            case ast.AugAssign(target, _, value):
                self._edit(target, is_item=True)
                self._visit_all([value, target])
            case ast.Call():
                self._call(node)
            case ast.If(test, body, orelse):
                self._visit_test(test)
                self._assigned = self._visit_apart(body) & self._visit_apart(orelse)
            case ast.Import() | ast.ImportFrom():
                self.needs_thread.append((node.lineno, f"has a `{ast.unparse(node)}`"))
            case ast.Nonlocal(names) if not self._flow.outer.intersection(names):
                pass
            case ast.Global(names) | ast.Nonlocal(names):
                self.needs_thread.append((node.lineno, f"has a `{ast.unparse(node)}`"))
                self.outer_edits.append((node.lineno, names[0]))
            case ast.Raise():  # it ends the step, whatever it takes to word the error
                pass
            case ast.With(items, body):
                self._visit_all([*items, *body])
            case _:
                for test in _tests(node):
                    self._visit_test(test)
                self._visit_apart(list(ast.iter_child_nodes(node)))

    def _visit_all(self, nodes: list[Any]) -> None:
        for node in nodes:
            self._visit(node)

    def _visit_apart(self, nodes: list[Any]) -> set[str]:
        """Visit code that may not run. Returns the attributes that are assigned if it does."""
        before = set(self._assigned)
        self._visit_all(nodes)
        after, self._assigned = self._assigned, before
        return after

    def _visit_test(self, test: ast.expr) -> None:
        self._visit(test)
        if self._flow.may_decide_by_value(test):
            self.needs_eager.append((test.lineno, "may branch on the value of an array"))

    def _read(self, node: ast.expr, is_called: bool) -> None:
        root, names = root_of(node)
        for name in names:
            if allowed.is_special(name) and name not in allowed.SPECIAL_ATTRIBUTES:
                self.needs_thread.append((node.lineno, f"uses {name}"))
        if isinstance(root, ast.Name) and root.id in self._flow.outer and root.id != "self":
            self.uses.append(Use([root.id, *names], node.lineno, is_called))
            return
        for name in names:
            self._mention(name, node.lineno)
        if isinstance(root, ast.Name) and root.id == "self":
            if "self" in self._flow.outer:
                self.uses.append(Use(["self"], node.lineno, False))
            self.own_reads.update(set(names[:1]) - self._assigned)
            names = names[1:]
        elif not isinstance(root, ast.Name):
            self._visit(root)
        self.other_reads.update(names[:-1] if is_called else names)

    def _mention(self, name: str, line: int) -> None:
        self.attributes.setdefault(name, line)
        if name == "__dict__":
            self.lookups.add("data")
        elif name == "random":
            self.needs_eager.append((line, "draws random numbers"))

    def _edit(self, target: ast.expr, is_item: bool) -> None:
        holder = self._flow.holder_of(target, is_item)
        if holder is None:
            return
        if holder.startswith("self."):
            self.stores.setdefault(name := holder.removeprefix("self."), target.lineno)
            self.own_reads.update({name} - self._assigned)
        else:
            self.needs_thread.append((target.lineno, f"edits {holder}"))
            if holder.partition(".")[0] in self._flow.outer:
                self.outer_edits.append((target.lineno, holder))

    def _call(self, node: ast.Call) -> None:
        function, arguments = node.func, [*node.args, *(word.value for word in node.keywords)]
        name = getattr(function, "attr", None) or getattr(function, "id", "")
        self._read(function, is_called=True)
        if name != "super":  # which names a class without making one
            self._visit_all(arguments)
        if name in allowed.FILE_CALLS:
            self.needs_thread.append((node.lineno, f"calls {name}"))
        if isinstance(function, ast.Attribute):
            is_function = self._flow.is_outer(function.value) and len(arguments) > 1  # F.add(a, b)
            if name in allowed.EDITING_CALLS and not is_function:
                self._edit(function.value, is_item=True)
            is_on_host = name in allowed.HOST_CALLS or (name == "get" and not arguments)
        else:
            is_reading = name in allowed.READING_BUILTINS and any(map(self._flow.varies, arguments))
            is_on_host = name in allowed.HOST_CALLS or is_reading
        if is_on_host:
            self.needs_eager.append((node.lineno, f"takes an array to or from the host, by {name}"))
        for word in node.keywords:
            if word.arg == "out":
                self._edit(word.value, is_item=True)
        match name, node.args:
            case "getattr" | "hasattr", [holder, ast.Constant(str(attribute)), *_]:
                spelled = ast.Attribute(holder, attribute, ast.Load())
                self._read(ast.copy_location(spelled, node), is_called=False)
            case "getattr" | "hasattr", [ast.Name("self"), *_]:
                self.lookups.update(("data", "methods"))
            case "getattr" | "hasattr", _:
                self.lookups.add("anything")


@functools.lru_cache(maxsize=1024)
def read(code: types.CodeType, filename: str) -> Source:
    """``filename`` is the code's own, which is no part of its equality."""
    return Source(code, filename)


def names_in(code: types.CodeType) -> list[str]:
    """The attributes that a function reads, and the names that it imports."""
    steps = (step for inner in _codes(code) for step in dis.get_instructions(inner))
    named = (step for step in steps if step.opcode in dis.hasname)
    return [step.argval for step in named if not step.opname.startswith(("STORE", "LOAD_GLOBAL"))]


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _definitions(code: types.CodeType, filename: str) -> list[_Definition]:
    """None unless the file still compiles to ``code``. Lambdas on one line come together."""
    for unit, codes in _compiled("".join(linecache.getlines(filename))):
        if code in codes:
            found = [node for node in ast.walk(unit) if isinstance(node, _Definition)]
            return [node for node in found if _start(node) == (code.co_name, code.co_firstlineno)]
    return []


def _start(node: _Definition) -> tuple[str, int]:
    if isinstance(node, ast.Lambda):
        return "<lambda>", node.lineno
    return node.name, min([node.lineno, *(part.lineno for part in node.decorator_list)])


@functools.lru_cache(maxsize=32)
def _compiled(text: str) -> list[tuple[ast.Module, list[types.CodeType]]]:
    """The text as a whole, and then statement by statement, as a notebook compiles it."""
    units = []
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        whole = ast.parse(text)
        for unit in [whole, *(ast.Module([statement], []) for statement in whole.body)]:
            units.append((unit, list(_codes(compile(unit, "", "exec", dont_inherit=True)))))
    return units


def _tests(node: ast.AST) -> list[ast.expr]:
    """The expressions whose truth a node asks for."""
    match node:
        case ast.While(test) | ast.IfExp(test) | ast.Assert(test) | ast.Match(test):
            return [test]
        case ast.UnaryOp(ast.Not(), test):
            return [test]
        case ast.BoolOp(_, values):
            return values[:-1]
        case ast.comprehension():
            return node.ifs
    return []
