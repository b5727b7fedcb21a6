"""CSV tables with a row for each box."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

from chainer_mgpu._runtime.messages import quote
from chainer_mgpu.data.files.text import to_number
from chainer_mgpu.data.files.tree import Tree
from chainer_mgpu.data.formats import tables
from chainer_mgpu.data.formats.boxes import (
    Box,
    Labels,
    Record,
    is_set,
    read_each,
    refuse_angle,
    stated_size,
)
from chainer_mgpu.errors import InputError

# The headings of the four numbers, and what they mean. The first that fits is used.
_COORDINATES: dict[tuple[str, ...], str] = {
    ("xmin", "ymin", "xmax", "ymax"): "corners",
    ("x1", "y1", "x2", "y2"): "corners",
    ("left", "top", "right", "bottom"): "corners",
    ("bboxx", "bboxy", "bboxwidth", "bboxheight"): "corner and size",
    ("xmin", "ymin", "w", "h"): "corner and size",
    ("xmin", "ymin", "width", "height"): "corner and size",
    ("left", "top", "width", "height"): "corner and size",
    ("xcenter", "ycenter", "w", "h"): "centre and size",
    ("xcenter", "ycenter", "width", "height"): "centre and size",
    ("x", "y", "w", "h"): "corner and size",
    ("x", "y", "width", "height"): "corner and size",
}
# Keras RetinaNet's table has no header.
_RETINANET_HEADER = ["image", "x1", "y1", "x2", "y2", "class"]
_RETINANET_ROW = re.compile(r"(?m)^[^,\n]+\.[a-z]+(, ?-?[\d.]+){4},[^,\n]+$")
_THOUSANDS = re.compile(r"[1-9]\d?\.\d{3}")
_CLASS_HEADINGS = [*(name for name in tables.LABEL_HEADINGS if name != "y"), "name"]


def find_files(tree: Tree) -> list[str]:
    found = []
    for path in tree.files(".csv", ".tsv"):
        head = tree.head(path).lstrip()
        headings = set(map(tables.heading, re.split(r"[,;|\t\r\n]", head)))
        if _coordinates(headings) or _RETINANET_ROW.match(head):
            found.append(path)
    return found


def read(tree: Tree, files: list[str]) -> Labels:
    return read_each(tree, files, _read_file)


def _coordinates(headings: Collection[str]) -> tuple[str, ...]:
    return next((four for four in _COORDINATES if all(name in headings for name in four)), ())


def _read_file(tree: Tree, path: str) -> Iterator[Record]:
    table, shown = tables.read_table(tree, path), tree.show(path)
    if table is None:
        tree.problems.note(f"{shown}: names no picture here. It was left out.")
        return
    if table.header == [""] * len(_RETINANET_HEADER):
        table = table._replace(header=_RETINANET_HEADER)
        tree.problems.note(
            f"{shown}: has no header, and was read as {','.join(table.header)}. Add that line to "
            "confirm it."
        )
    headings = list(map(tables.heading, table.header))
    four, label = _coordinates(headings), table.column(_CLASS_HEADINGS)
    if not four or label is None:
        raise InputError(
            f"{shown}: needs headings for the class and the box, as in: "
            "filename,class,xmin,ymin,xmax,ymax"
        )
    if four[0] == "x":
        raise InputError(
            f"{shown}: x and y may be each box's top left corner or its centre. Call them xmin and "
            "ymin, or x_center and y_center."
        )
    _refuse_thousands({value for key in four for value in table.values(headings.index(key))}, shown)
    names, split = table.class_names(tree, label), table.split_column()
    records: dict[str, Record] = {}
    for image, number, cells in table.images(tree):
        row = dict(zip(headings, cells, strict=False))
        record = records.setdefault(image, Record(image, shown, []))
        record.tags |= table.split_of(tree, cells, split)
        if "width" not in four:
            record.size = stated_size(row.get("height"), row.get("width"))
        refuse_angle(tree, f"{shown}, line {number}", row.get)
        if cells[label] or any(row[key] for key in four):  # else the image shows no object
            with tree.problems.collecting():
                name = names.get(cells[label], "")
                record.boxes.append(_box(row, four, name, shown, f"line {number}"))
    boxes = [box for record in records.values() for box in record.boxes]
    if boxes and all(box.xmax <= 1.5 and box.ymax <= 1.5 for box in boxes):
        tree.problems.note(f"{shown}: its boxes were taken as fractions of each picture's size.")
        for record in records.values():
            record.relative = True
    yield from records.values()


def _refuse_thousands(numbers: set[str], shown: str) -> None:
    """Beside ``950``, a German spreadsheet's ``1.200`` is no decimal."""
    with_point = sorted(number for number in numbers if "." in number)
    if 0 < len(with_point) < len(numbers) and all(map(_THOUSANDS.fullmatch, with_point)):
        raise InputError(
            f"{shown}: the point in {quote(with_point[0])} may mark thousands or decimals. Save "
            "the table with no thousands separator, or with two decimals in every number."
        )


def _box(row: dict[str, str], four: tuple[str, ...], name: str, shown: str, place: str) -> Box:
    if not name:
        raise InputError(f"{shown}, {place}: has no class. Give it one, or remove the row.")
    x, y, a, b = (to_number(row[key], f"{shown}, {place}, {key}") for key in four)
    difficult = any(is_set(row.get(key)) for key in ("difficult", "iscrowd", "isgroupof"))
    if _COORDINATES[four] == "corners":
        return Box(place, name, x, y, a, b, difficult)
    if _COORDINATES[four] == "centre and size":
        x, y = x - a / 2, y - b / 2
    return Box(place, name, x, y, x + a, y + b, difficult)
