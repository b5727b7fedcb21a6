"""CVAT's one XML file for a task, in its forms for images and for video."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator

from chainer_mgpu._runtime.messages import quote
from chainer_mgpu.data.files.splits import split_tags
from chainer_mgpu.data.files.text import to_number
from chainer_mgpu.data.files.tree import Tree
from chainer_mgpu.data.formats.boxes import Box, Labels, Record, read_each, stated_size
from chainer_mgpu.data.formats.documents import Element, field, read_xml
from chainer_mgpu.errors import InputError

_SIGNS = re.compile(r"(?s)<annotations\b.*<(meta>|track\s|image\s[^>]*name\s*=)")


def find_files(tree: Tree) -> list[str]:
    return [path for path in tree.files(".xml") if _SIGNS.search(tree.head(path))]


def read(tree: Tree, files: list[str]) -> Labels:
    return read_each(tree, files, _read_file)


def _read_file(tree: Tree, path: str) -> Iterator[Record]:
    root = read_xml(tree, path)
    _refuse_gaps(tree, path, root)
    frames = _frames_of_tracks(root)
    if frames and not tree.images:
        raise InputError(
            f"{tree.show(path)}: holds the tracks of a video, but none of its frames is here. "
            'Export it from CVAT again, with "Save images".'
        )
    for position, entry in enumerate((*root.iterchildren("image"), *frames), 1):
        name, subset = entry.get("name", ""), field(entry, "subset")
        source = f"{tree.show(path)}, picture {quote(name)}"
        image = tree.listed_image(name, path, f"entry {position}", subset)
        if image is None:
            continue
        boxes: list[Box] = []
        for number, shape in enumerate(entry, 1):
            if shape.tag in ("box", "polygon", "ellipse", "mask"):
                boxes.append(_box(shape, source, f"shape {number}"))
            else:
                note = f"{source}: a {quote(shape.tag)} encloses no object. It was skipped."
                tree.problems.note(note, kind=f"CVAT {shape.tag}")
        size = stated_size(entry.get("height"), entry.get("width"))
        yield Record(image, source, boxes, split_tags(subset) if subset else tree.tags(path), size)


def _refuse_gaps(tree: Tree, path: str, root: Element) -> None:
    """CVAT writes a track's shape in every frame. Some converters write only its key frames."""
    numbers = sorted({frame.zfill(9) for frame in root.xpath("track/*/@frame")})
    following = dict(itertools.pairwise(numbers))
    for shape in root.xpath("track/*[@frame][not(@outside='1')]"):
        after = shape.getnext()
        own = shape.get("frame").zfill(9)
        if after is not None and after.get("frame", "").zfill(9) not in (own, following.get(own)):
            raise InputError(
                f"{tree.show(path)}, line {shape.sourceline}: the track skips frames, which would "
                'get no box for it. Export the task as "CVAT for images".'
            )


def _frames_of_tracks(root: Element) -> list[Element]:
    """Sort the shapes of tracks into an ``<image>`` for each frame."""
    frames: dict[tuple[str, str], Element] = {}
    for track in root.iterchildren("track"):
        for shape in list(track):
            name, subset = f"frame_{shape.get('frame', ''):0>6}", track.get("subset", "")
            blank = root.makeelement("image", name=name, subset=subset)
            frames.setdefault((name, subset), blank)
            if shape.get("outside") != "1":  # which marks where the object has left
                shape.set("label", track.get("label", ""))
                frames[name, subset].append(shape)
    return list(frames.values())


def _box(shape: Element, source: str, place: str) -> Box:
    name, where = field(shape, "label"), f"{source}, {place}"
    if not name:
        raise InputError(f"{where}: has no label. Give it a class, or remove it.")

    def numbers(*keys: str) -> list[float]:
        return [to_number(shape.get(key), f"{where}, {key}") for key in keys]

    if shape.tag == "polygon":
        values = [to_number(value, where) for value in re.split("[,;]", field(shape, "points"))]
        return Box.around(place, name, values[::2], values[1::2] or [math.nan])
    if shape.tag == "mask":
        x, y, width, height = numbers("left", "top", "width", "height")
        return Box(place, name, x, y, x + width, y + height)
    rotation = to_number(shape.get("rotation", 0), where)
    if shape.tag == "ellipse":
        x, y, rx, ry = numbers("cx", "cy", "rx", "ry")
        return Box(place, name, x - rx, y - ry, x + rx, y + ry).rotated(rotation, is_ellipse=True)
    x0, y0, x1, y1 = numbers("xtl", "ytl", "xbr", "ybr")
    return Box(place, name, x0, y0, x1, y1).rotated(rotation)
