"""Roboflow's ``_classes.csv``: a column for each class, with a 1 under the image's own."""

from __future__ import annotations

from chainer_mgpu._runtime.messages import quote
from chainer_mgpu.data.files.text import clean, parse_integer
from chainer_mgpu.data.files.tree import Tree
from chainer_mgpu.data.formats.class_folders import Item
from chainer_mgpu.data.formats.tables import Table, read_table
from chainer_mgpu.errors import InputError

_NO_CLASS = "Unlabeled"  # Roboflow's column for images that nobody has labelled


def read(tree: Tree) -> tuple[list[Item], set[str]]:
    items: list[Item] = []
    names: set[str] = set()
    for path in tree.named("_classes.csv"):
        with tree.problems.collecting():
            if table := read_table(tree, path):
                columns = _class_columns(tree, table)
                names.update(columns.values())
                items += _read_rows(tree, table, columns)
    return items, names - {_NO_CLASS}


def _class_columns(tree: Tree, table: Table) -> dict[int, str]:
    columns = {}
    for column, name in enumerate(map(clean, table.header)):
        values = table.values(column)
        if column == table.path_column or not (name or values):
            continue
        if not name or not set(map(parse_integer, values)) <= {0, 1}:
            raise InputError(
                f"{tree.show(table.path)}: column {column + 1} needs a class as its heading, and "
                "only 0 or 1 below it. Correct or remove it."
            )
        columns[column] = name
    return columns


def _read_rows(tree: Tree, table: Table, columns: dict[int, str]) -> list[Item]:
    items = []
    for image, number, cells in table.images(tree):
        marked = {name for column, name in columns.items() if parse_integer(cells[column])}
        marked.discard(_NO_CLASS)
        if len(marked) == 1:
            items.append(Item(image, marked.pop(), tree.tags(table.path)))
            continue
        fault = "has several classes, but a classifier learns one" if marked else "has no class"
        tree.problems.note(
            f"{tree.show(table.path)}, line {number}: {quote(cells[table.path_column])} {fault}. "
            "It was skipped.",
            kind=fault,
        )
    return items
