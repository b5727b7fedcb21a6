"""LabelMe: a JSON file of shapes for each image."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any

from chainer_mgpu._runtime.messages import quote
from chainer_mgpu.data.files.text import clean, to_number
from chainer_mgpu.data.files.tree import Tree
from chainer_mgpu.data.formats.boxes import Box, Labels, Record, is_set, read_each, stated_size
from chainer_mgpu.data.formats.documents import objects_under, read_json
from chainer_mgpu.errors import InputError

_KEYS = re.compile(r'"(shapes|imagepath|imagedata)"\s*:')
_OUTLINES = ("rectangle", "polygon", "oriented_rectangle", "rotation", "circle", "mask")


def find_files(tree: Tree) -> list[str]:
    files = [path for path in tree.files(".json") if _KEYS.search(tree.head(path))]
    # Beside them, an empty or broken file that is named after an image is one too.
    return sorted({*files, *filter(tree.has_stem, tree.files(".json"))}) if files else []


def read(tree: Tree, files: list[str]) -> Labels:
    return read_each(tree, files, _read_file)


def _read_file(tree: Tree, path: str) -> Iterator[Record]:
    content, shown = read_json(tree, path), tree.show(path)
    if image := tree.image_of(path, str(content.get("imagePath") or "")):
        size = stated_size(content.get("imageHeight"), content.get("imageWidth"))
        yield Record(image, shown, _boxes(tree, content, shown), tree.tags(path), size)


def _boxes(tree: Tree, content: dict[str, Any], shown: str) -> list[Box]:
    boxes: dict[object, Box] = {}
    for number, shape in enumerate(objects_under(content, "shapes", shown), 1):
        place, kind = f"shape {number}", clean(str(shape.get("shape_type") or "polygon")).lower()
        where, label = f"{shown}, {place}", shape.get("label")
        if kind not in _OUTLINES:
            note = f"{where}: a {quote(kind)} encloses no object. It was skipped."
            tree.problems.note(note, kind=f"LabelMe {kind}")
            continue
        if not isinstance(label, str | int) or not clean(str(label)):
            raise InputError(f"{where}: has no label. Give it a class, or remove it.")
        xs, ys = _outline(kind, shape.get("points"), where)
        # Polygons of one class and group are the parts of one object.
        is_part = kind == "polygon" and shape.get("group_id") is not None
        key = (label, str(shape["group_id"])) if is_part else number
        if other := boxes.get(key):
            xs, ys = [*xs, other.xmin, other.xmax], [*ys, other.ymin, other.ymax]
        boxes[key] = Box.around(place, clean(str(label)), xs, ys, is_set(shape.get("difficult")))
    return list(boxes.values())


def _outline(kind: str, points: Any, where: str) -> tuple[list[float], list[float]]:
    are_pairs = isinstance(points, list) and all(
        isinstance(point, list) and len(point) == 2 for point in points
    )
    if not are_pairs or len(points) < 2:
        raise InputError(f'{where}: needs two or more [x, y] under "points". Draw it again.')
    xs = [to_number(x, where) for x, _ in points]
    ys = [to_number(y, where) for _, y in points]
    if kind == "circle":  # its centre, then a point on it
        radius = math.hypot(xs[1] - xs[0], ys[1] - ys[0])
        return [xs[0] - radius, xs[0] + radius], [ys[0] - radius, ys[0] + radius]
    if kind == "mask":  # its first and last pixel
        return [xs[0], xs[1] + 1], [ys[0], ys[1] + 1]
    return xs, ys
