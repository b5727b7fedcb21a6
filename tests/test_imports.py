"""Imports run one way: each part of a package imports only parts on the rows below its own."""

import ast
import functools
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
ROWS = {
    "chainer_mgpu": [
        "__main__",
        "cli",
        "bench check_data doctor launch tasks",
        "experiment",
        "inference",
        "classification detection",
        "_results _scoring datasets pretrained",
        "checkpoint data parallel",
        "_cpu _cuda _drawing mpi",
        "_runtime",
        "errors",
    ],
    "chainer_mgpu.checkpoint": [
        "loop",
        "checkpointer export weights",
        "lifecycle",
        "rescue",
        "saver signals stock_snapshot",
        "state",
        "storage",
    ],
    "chainer_mgpu.parallel": [
        "evaluator step_times updater",
        "replicas",
        "stepper",
        "ways",
        "batchnorm_choice",
        "divided divided_loss retries",
        "probe probe_labels step",
        "batch between_ranks weighting workers",
        "rules",
        "contained options replica update",
        "exchange",
        "divisors epochs failures model sharding",
    ],
    "chainer_mgpu.data": [
        "readiness",
        "classification detection history json_lines picture_files prefetch selection",
        "base formats line_index",
        "files",
    ],
}


def imports_in(source, package):
    """Every dotted name that a module of ``package`` imports, inside functions too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package.rsplit(".", node.level - 1)[0] if node.level else None
            module = ".".join(filter(None, [start, node.module]))
            yield from (at_home(f"{module}.{alias.name}") for alias in node.names)
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "mgpu":
            yield at_home(f"chainer_mgpu.{node.attr}")


@functools.cache
def homes_in(package):
    """The module that each name of a package's ``__init__.pyi`` comes from."""
    stub = ROOT.joinpath(*package.split("."), "__init__.pyi")
    homes = {}
    for node in ast.parse(stub.read_text(encoding="utf-8") if stub.exists() else "").body:
        if isinstance(node, ast.ImportFrom) and node.module:
            homes |= {alias.name: f"{package}.{node.module}" for alias in node.names}
    return homes


def at_home(name):
    """``chainer_mgpu.Replicas`` is an import of ``chainer_mgpu.parallel``."""
    package, _, member = name.rpartition(".")
    return homes_in(package).get(member, name)


def part_of(name, package):
    if not name.startswith(f"{package}."):
        return None
    return name.removeprefix(f"{package}.").partition(".")[0]


def modules_of(package):
    for path in sorted(ROOT.joinpath(*package.split(".")).rglob("*.py")):
        yield ".".join(path.relative_to(ROOT).with_suffix("").parts), path


def row_numbers(package):
    numbers = {}
    for number, row in enumerate(ROWS[package]):
        numbers |= dict.fromkeys(row.split(), number)
    return numbers


def wrong_way(module, source, package):
    rows, own = row_numbers(package), part_of(module, package)
    for name in imports_in(source, module.rpartition(".")[0]):
        other = part_of(name, package)
        if own != other and {own, other} <= rows.keys() and rows[other] <= rows[own]:
            yield f"{module} imports {name}"


@pytest.mark.parametrize("package", ROWS)
def test_imports_run_one_way(package):
    found = []
    for module, path in modules_of(package):
        found += wrong_way(module, path.read_text(encoding="utf-8"), package)
    assert found == []


@pytest.mark.parametrize("package", ROWS)
def test_every_part_has_a_row(package):
    parts = {part_of(module, package) for module, _ in modules_of(package)} - {"__init__"}
    assert parts == row_numbers(package).keys()


def test_no_modules_import_each_other_in_a_circle():
    paths = {name.removesuffix(".__init__"): path for name, path in modules_of("chainer_mgpu")}
    graph = {}
    for module, path in paths.items():
        package = module if path.stem == "__init__" else module.rpartition(".")[0]
        names = imports_in(path.read_text(encoding="utf-8"), package)
        homes = {name if name in paths else name.rpartition(".")[0] for name in names}
        graph[module] = (homes & paths.keys()) - {module}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(paths)


@pytest.mark.parametrize(
    "source",
    [
        "import chainer_mgpu.experiment.run",
        "def late():\n    from chainer_mgpu.checkpoint import load_weights",
        "from chainer_mgpu import Replicas",
        "from ... import detection",
        "mgpu.Checkpointer()",
    ],
)
def test_an_import_from_above_or_beside_is_noticed(source):
    assert list(wrong_way("chainer_mgpu.data.files.tree", source, "chainer_mgpu"))
