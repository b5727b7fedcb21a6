"""COCO JSON: one file for a split, or one for everything."""

from __future__ import annotations

import posixpath
import re
from typing import Any

from chainer_mgpu._runtime.messages import quote
from chainer_mgpu.data.files.splits import split_tags, usual_split
from chainer_mgpu.data.files.text import clean, parse_integer, reading, to_number
from chainer_mgpu.data.files.tree import Tree, stem
from chainer_mgpu.data.formats.boxes import Box, Labels, Record, is_set, refuse_angle, stated_size
from chainer_mgpu.data.formats.documents import objects_under, read_json
from chainer_mgpu.errors import InputError

_OTHER_TASKS = ("captions", "person_keypoints", "stuff", "panoptic", "image_info")
OUR_PREDICTIONS = re.compile(rb'\{\s*"info": \{\s*"model": [^}]*"score_thresh"')  # are no labels


def find_files(tree: Tree) -> list[str]:
    files = [path for path in tree.files(".json") if _may_be_coco(tree, path)]
    of_boxes = [path for path in files if not stem(path).lower().startswith(_OTHER_TASKS)]
    return files if tree.entry or not of_boxes else of_boxes


def read(tree: Tree, files: list[str]) -> Labels:
    labels = Labels([], [])
    # Ids may differ between files, so classes are matched by name; the training file leads.
    for path in sorted(files, key=lambda path: "train" not in _tags(tree, path)):
        with tree.problems.collecting():
            content = read_json(tree, path, _drop_masks)
            if "annotations" not in content and len(files) > 1:
                tree.problems.note(f'{tree.show(path)}: has no "annotations". It was left out.')
                continue
            categories = _categories(content, tree.show(path))
            found = _records(tree, path, content, categories)
            # Roboflow adds the project's name as a category that is only the others' parent.
            parents = {_text(item.get("supercategory")) for item in content["categories"]}
            for item in content["categories"]:
                if item.get("name") == item.get("supercategory"):
                    parents.discard(_text(item.get("name")))
            parents -= {box.name for record in found for box in record.boxes}
            labels.names += [name for name in categories.values() if name not in parents]
            labels.records += found
    return labels


def _may_be_coco(tree: Tree, path: str) -> bool:
    """Look at both ends of the file, as one list may fill most of it."""
    with reading(tree.show(path)), open(path, "rb") as file:
        ends = file.read(65536)
        file.seek(max(file.seek(0, 2) - 65536, len(ends)))
        ends = (ends + file.read()).replace(b"\0", b"")
    if ends.lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n").startswith(b"["):
        return False  # a detector's results, or another tool's export
    if OUR_PREDICTIONS.match(ends) and path != tree.entry:
        return False
    if re.search("instances|annotations|coco", stem(path).lower()) and not tree.has_stem(path):
        return True
    return re.search(rb'"(images|annotations)"\s*:\s*\[|"category_id"', ends) is not None


def _drop_masks(item: dict[str, Any]) -> dict[str, Any]:
    """Masks are most of a COCO file, and would be most of the memory."""
    if item.get("bbox"):
        item.pop("segmentation", None)
    return item


def _by_id(content: dict[str, Any], key: str, field: str, shown: str) -> dict[int | str, Any]:
    found: dict[int | str, Any] = {}
    for number, item in enumerate(objects_under(content, key, shown), 1):
        where = f'{shown}, entry {number} of "{key}"'
        if not (_text(item.get("id")) and _text(item.get(field))):
            raise InputError(f'{where}: needs an "id" and a "{field}". Fill them in.')
        if found.setdefault(_id(item["id"]), item)[field] != item[field]:
            raise InputError(
                f"{where}: the id {quote(item['id'])} is used twice. Give each entry its own id."
            )
    return found


def _categories(content: dict[str, Any], shown: str) -> dict[int | str, str]:
    found = _by_id(content, "categories", "name", shown)
    ids = sorted(found, key=lambda key: (isinstance(key, str), key))
    return {key: _text(found[key]["name"]) for key in ids}


def _records(
    tree: Tree, path: str, content: dict[str, Any], categories: dict[int | str, str]
) -> list[Record]:
    shown, tags, problems = tree.show(path), _tags(tree, path), tree.problems
    images = _by_id(content, "images", "file_name", shown)
    boxes: dict[int | str, list[Box]] = {key: [] for key in images}
    for number, item in enumerate(objects_under(content, "annotations", shown), 1):
        place = f"annotation {number}"
        with problems.collecting():
            image_id, category_id = _id(item.get("image_id")), _id(item.get("category_id"))
            if category_id not in categories:
                raise InputError(
                    f"{shown}, {place}: the category_id {quote(item.get('category_id'))} is not "
                    'in "categories". Add it there.'
                )
            if image_id not in boxes:
                problems.note(
                    f"{shown}, {place}: the image_id {quote(item.get('image_id'))} is not in "
                    '"images". The box was skipped.'
                )
            elif box := _box(item, shown, place, categories[category_id]):
                boxes[image_id].append(box)
                refuse_angle(tree, f"{shown}, {place}", item.get)
            else:
                problems.note(f'{shown}, {place}: has no "bbox". It was skipped.')
    _refuse_fractions([box for found in boxes.values() for box in found], shown)
    records = []
    for key, item in images.items():
        name = str(item["file_name"])
        if image := tree.listed_image(name, path, f"id {quote(item['id'])}", _subset(path)):
            source = f"{shown}, picture {quote(posixpath.basename(name))}"
            size = stated_size(item.get("height"), item.get("width"))
            records.append(Record(image, source, boxes[key], tags, size))
    return records


def _box(item: dict[str, Any], shown: str, place: str, name: str) -> Box | None:
    where = f"{shown}, {place}"
    crowd = any(is_set(item.get(key)) for key in ("iscrowd", "ignore"))
    bbox, polygons = item.get("bbox"), item.get("segmentation")
    if bbox:
        if not isinstance(bbox, list) or len(bbox) != 4:
            raise InputError(f'{where}: "bbox" is {quote(bbox)}. Write [x, y, width, height].')
        x, y, width, height = (to_number(value, where) for value in bbox)
        box, more = Box(place, name, x, y, x + width, y + height, crowd), item.get("attributes")
        rotation = more.get("rotation") if isinstance(more, dict) else None  # CVAT's
        return box.rotated(to_number(rotation or 0, where))
    if isinstance(polygons, list) and all(isinstance(part, list) for part in polygons):
        values = [to_number(value, where) for part in polygons for value in part]
        if len(values) >= 4:
            return Box.around(place, name, values[::2], values[1::2], crowd)
    return None


def _refuse_fractions(boxes: list[Box], shown: str) -> None:
    if (
        boxes
        and all(box.xmax <= 1.01 and box.ymax <= 1.01 for box in boxes)
        and any(0 < box.xmax - box.xmin < 1 for box in boxes)
    ):
        raise InputError(
            f"{shown}: every box lies between 0 and 1, but COCO counts pixels. "
            "Multiply them by the picture's width and height."
        )


def _subset(path: str) -> str:
    return re.sub(r"(?i)^(instances|annotations?)[_-]", "", stem(path))


def _tags(tree: Tree, path: str) -> frozenset[str]:
    name = _subset(path)
    if usual_split(name, anywhere=True):
        return split_tags(name, anywhere=True)
    return tree.tags(path) or (split_tags(name) if name != stem(path) else frozenset())


def _text(value: object) -> str:
    return clean(str(value)) if isinstance(value, str | int | float) else ""


def _id(value: object) -> int | str:
    """``3``, ``3.0`` and ``"3"`` are one id."""
    if type(value) is int:
        return value
    number = parse_integer(_text(value))
    return _text(value) if number is None else number
