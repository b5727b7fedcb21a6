"""Pascal VOC XML in each tool's dialect."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from chainer_mgpu._runtime.messages import quote
from chainer_mgpu.data.files.text import to_number
from chainer_mgpu.data.files.tree import Tree
from chainer_mgpu.data.formats.boxes import (
    Box,
    Labels,
    Record,
    is_set,
    read_each,
    refuse_angle,
    stated_size,
)
from chainer_mgpu.data.formats.documents import Element, field, read_xml
from chainer_mgpu.errors import InputError


def find_files(tree: Tree) -> list[str]:
    return [path for path in tree.files(".xml") if _is_annotation(tree, path)]


def read(tree: Tree, files: list[str]) -> Labels:
    return read_each(tree, files, _read_file)


def _is_annotation(tree: Tree, path: str) -> bool:
    head = tree.head(path)
    if re.search(r"<(\w+:)?(annotations?|bndbox)\b", head):
        return True
    # Beside its image, even an empty or broken file is meant as one; a GIS sidecar is not.
    return tree.has_stem(path) and "<pamdataset" not in head


def _read_file(tree: Tree, path: str) -> Iterator[Record]:
    root, shown = read_xml(tree, path), tree.show(path)
    # The <annotation> in a <source> is only a credit.
    annotations = root.xpath("//annotation[*][not(ancestor::source)]") or [root]
    for annotation in annotations:
        filename = field(annotation, "filename") or field(annotation, "path")
        if len(annotations) == 1:
            image = tree.image_of(path, filename)
        else:
            image = tree.listed_image(filename, path, f"line {annotation.sourceline}")
        if image is None:
            continue
        boxes: list[Box] = []
        for number, element in enumerate(_objects(annotation), 1):
            with tree.problems.collecting():
                boxes += _read_object(tree, element, shown, f"object {number}")
        size = annotation.find("size")
        stated = None if size is None else stated_size(field(size, "height"), field(size, "width"))
        yield Record(image, shown, boxes, tree.tags(path), stated, origin=1)


def _objects(root: Element) -> Iterator[Element]:
    """Every object, however it is wrapped. An object's parts, such as hands, are not objects."""
    for element in root.iter("object"):
        if (len(element) or element.attrib) and not is_set(field(element, "deleted")):
            yield from list(element.iterchildren("item")) or [element]


def _read_object(tree: Tree, element: Element, shown: str, place: str) -> Iterator[Box]:
    name = field(element, "name") or field(element, "class") or field(element, "label")
    where = f"{shown}, {place}"
    if not name:
        raise InputError(f"{where}: has no <name>. Give it a class, or remove it.")
    difficult = is_set(field(element, "difficult"))

    def numbers(shape: Element, *tags: str) -> list[float]:
        return [to_number(field(shape, tag), f"{where}, {tag}") for tag in tags]

    upright = element.findall("bndbox") or element.findall("bbox")
    if upright or field(element, "xmin"):
        refuse_angle(tree, where, lambda key: element.findtext(f".//{key}"))
        rotation = element.findtext("attributes/attribute[name='rotation']/value")  # CVAT's
        for shape in upright or [element]:
            x0, y0, x1, y1 = numbers(shape, "xmin", "ymin", "xmax", "ymax")
            box = Box(place, name, x0, y0, x1, y1, difficult)
            yield box.rotated(to_number(rotation or 0, where))
    elif (rotated := element.find("robndbox")) is not None:
        x, y, w, h, angle = numbers(rotated, "cx", "cy", "w", "h", "angle")
        box = Box(place, name, x - w / 2, y - h / 2, x + w / 2, y + h / 2, difficult)
        yield box.rotated(math.degrees(angle))
    elif points := element.findall("polygon/pt"):
        xs, ys = zip(*(numbers(point, "x", "y") for point in points), strict=True)
        yield Box.around(place, name, xs, ys, difficult)
    else:
        tree.problems.note(f"{where} ({quote(name)}): has no <bndbox>. The object was skipped.")
