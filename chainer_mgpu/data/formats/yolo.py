"""YOLO: a text file for each image, with ``data.yaml`` or ``classes.txt`` for the names."""

from __future__ import annotations

import functools
import os
import posixpath
import re
from collections.abc import Iterator
from typing import Any

from chainer_mgpu._runtime.messages import quote
from chainer_mgpu.data.files import limits
from chainer_mgpu.data.files.images import has_image_extension
from chainer_mgpu.data.files.splits import split_tags, usual_split
from chainer_mgpu.data.files.text import clean, content_lines, parse_integer, to_number
from chainer_mgpu.data.files.tree import Tree, absolute
from chainer_mgpu.data.formats.boxes import Box, Labels, Record
from chainer_mgpu.data.formats.documents import read_yaml
from chainer_mgpu.data.formats.image_lists import find_lists, read_list
from chainer_mgpu.data.formats.names import is_names_file
from chainer_mgpu.data.formats.yolo_names import ClassNames
from chainer_mgpu.errors import InputError

_LARGEST_FRACTION = 2  # a sloppy box may pass 1; one in pixels passes this


def find_files(tree: Tree) -> list[str]:
    """The label files and the ``data.yaml``, which may point to labels elsewhere."""
    return [*ClassNames(tree).settings, *label_files(tree)]


def read(tree: Tree, files: list[str]) -> Labels:
    splits: dict[str, frozenset[str]] = {}
    for path in ClassNames(tree).settings:
        for image, tags in _yaml_splits(tree, path, read_yaml(tree, path)):
            splits[image] = tags.union(splits.get(image, ()))
    names = ClassNames(tree)  # the splits may have added folders
    listed = {path: names.read(path) for path in names.files}
    if not listed:
        tree.problems.note(
            f"{tree.name}: has no data.yaml or classes.txt, so the classes are named by their "
            "numbers. Add a classes.txt with one name on each line."
        )
    records, file_for = [], functools.cache(names.file_for)
    for path in label_files(tree, with_lost=True):
        with tree.problems.collecting():
            if own := tree.image_of(path):
                file = file_for(posixpath.dirname(path))
                known = None if file is None else listed.setdefault(file, names.read(file))
                boxes = _read_labels(tree, path, known, names.has_keypoints(file))
                records.append(Record(own, tree.show(path), boxes, relative=True))
    in_order = [name for in_file in listed.values() for name in in_file]
    return Labels(records, in_order, splits, has_background=True)


def label_files(tree: Tree, *, with_lost: bool = False) -> list[str]:
    """Text files named after an image or in ``labels``, and perhaps all that read like labels."""
    lists = find_lists(tree)
    return [
        path
        for path in tree.files(".txt")
        if tree.has_stem(path)
        or ("/labels/" in f"/{tree.relative(path).lower()}" and not is_names_file(path))
        or (with_lost and re.match(r"\s*\d+([ \t]+[01]?\.\d+){4}", tree.head(path)))
        if path not in lists
    ]


def _yaml_splits(
    tree: Tree, path: str, settings: dict[str, Any]
) -> Iterator[tuple[str, frozenset[str]]]:
    base = settings["path"] if isinstance(settings.get("path"), str) else ""
    for key in filter(usual_split, settings):
        for entry in settings[key] if isinstance(settings[key], list) else [settings[key]]:
            if not isinstance(entry, str) or entry.lower() in ("", "~", "null", "none"):
                continue
            images = _images_of_entry(tree, path, base, entry)
            if not images:
                tree.problems.note(
                    f"{tree.show(path)}: {quote(key)} is {quote(entry)}, where no picture was "
                    "found. Correct the path."
                )
            yield from ((image, split_tags(key)) for image in images)


def _images_of_entry(tree: Tree, path: str, base: str, entry: str) -> list[str]:
    """An entry of ``data.yaml`` is an image, a list of images or a folder."""
    if has_image_extension(entry):
        return list(filter(None, [tree.find_image(entry, path)]))
    place = _locate(tree, posixpath.dirname(path), base, entry)
    if place is None:
        return []
    if not os.path.isdir(place):
        tree.include(posixpath.dirname(place))
        return list(read_list(tree, place))
    for folder in filter(os.path.isdir, (place, "/labels".join(place.rsplit("/images", 1)))):
        tree.include(folder)
    return [image for image in tree.images if image.lower().startswith(place.lower() + "/")]


def _locate(tree: Tree, folder: str, base: str, entry: str) -> str | None:
    """Paths are often those of another machine, so try their endings here first."""
    base, entry = base.strip().replace("\\", "/"), entry.strip().replace("\\", "/")
    parts = [part for part in posixpath.join(base, entry).split("/") if part not in ("", ".", "..")]
    endings = ["/".join(parts[start:]) for start in range(max(len(parts) - 30, 0), len(parts))]
    written = [os.path.join(base, entry), entry]
    # A lone "images" is the last resort, as it fits nearly any data set.
    for candidate in (*endings[:-1], *written, *endings[-1:]):
        if place := tree.locate(absolute(os.path.join(folder, candidate))):
            return place
    return None


def _read_labels(tree: Tree, path: str, names: list[str] | None, has_keypoints: bool) -> list[Box]:
    boxes = []
    for number, line in content_lines(tree.read(path, limits.ANNOTATION_BYTES)):
        line, place = line.partition("#")[0], f"line {number}"
        where = f"{tree.show(path)}, {place}"
        fields = re.sub(r"[,;](?=\s|$)|;", " ", line).split()
        fields = fields if len(fields) >= 5 else line.replace(",", " ").split()
        if not fields:
            continue
        is_polygon = len(fields) > 6 and not has_keypoints
        if is_polygon and _ends_in_keypoints(fields):
            is_polygon = False
            tree.problems.note(
                f"{where}: was read as a box followed by keypoints, which are not used. To "
                "confirm this, state kpt_shape in data.yaml.",
                kind="keypoints",
            )
        with tree.problems.collecting():
            if len(fields) < 5 or (is_polygon and len(fields) % 2 == 0):
                raise InputError(
                    f"{where}: {quote(line)} has {len(fields)} values. Write: class, centre x, "
                    "centre y, width, height."
                )
            values = [to_number(field, where) for field in fields[1 : None if is_polygon else 5]]
            if sum(_LARGEST_FRACTION < value < float("inf") for value in values) >= 3:
                raise InputError(
                    f"{where}: {quote(line)} is in pixels, but YOLO uses fractions from 0 to 1. "
                    "Divide by the picture's width and height."
                )
            if len(fields) == 6:
                _check_sixth_value(tree, to_number(fields[5], where), where)
            name = _class_name(clean(fields[0]), names, where)
            if is_polygon:
                boxes.append(Box.around(place, name, values[::2], values[1::2]))
            else:
                x, y, w, h = values
                boxes.append(Box(place, name, x - w / 2, y - h / 2, x + w / 2, y + h / 2))
    return boxes


def _check_sixth_value(tree: Tree, value: float, where: str) -> None:
    if not 0 <= value <= 1:
        raise InputError(
            f"{where}: the sixth value, {value:g}, is no score. If it is an angle, export the "
            "boxes as polygons. If not, remove it."
        )
    tree.problems.note(
        f"{where}: the sixth value was taken as a detector's score, and not used. Check such "
        "labels before you train on them.",
        kind="sixth value",
    )


def _ends_in_keypoints(fields: list[str]) -> bool:
    """A keypoint is x, y and a visibility of 0, 1 or 2. A polygon has pairs, and no 2."""
    visibilities = set(map(parse_integer, fields[7::3]))
    may_be_polygon = len(fields) % 2 == 1 and visibilities in ({0}, {1}, {0, 1})
    return len(fields) % 3 == 2 and visibilities <= {0, 1, 2} and not may_be_polygon


def _class_name(field: str, names: list[str] | None, where: str) -> str:
    number = parse_integer(field)
    if number is None and field in (names or ()):
        return field
    if number is not None and 0 <= number < (limits.CLASSES if names is None else len(names)):
        return str(number) if names is None else names[number]
    known = "a number from 0" + ("" if names is None else f" to {len(names) - 1}")
    raise InputError(
        f"{where}: the class {quote(field)} is not {known}. Correct it, or add the missing name "
        "to data.yaml or classes.txt."
    )
