"""Labels that state another size than their picture has."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Iterable

import numpy as np

from chainer_mgpu.data.files.images import ImageHeader
from chainer_mgpu.data.files.problems import Problems
from chainer_mgpu.data.formats.boxes import Record

_OVERHANG = 1.05  # of a side; a sloppy box reaches this far, and proves nothing
_SAME_SHAPE = 0.02  # resizing rounds the sides
_MOST_BY_CHANCE = 10  # pictures whose boxes all lie in the top left that a smaller one covers


def states_other_size(record: Record, header: ImageHeader) -> bool:
    is_other = record.size not in (None, header.stored_size, header.upright_size)
    return is_other and bool(record.boxes) and not record.relative


def usual_size(pairs: Iterable[tuple[Record, ImageHeader]]) -> str | None:
    """Whether the boxes of such records are mostly in the ``stated`` size or the ``picture``'s."""
    votes, reaches = collections.Counter[str | None](), set()
    for record, header in pairs:
        votes[_proven_size(record, header)] += 1
        if math.prod(header.stored_size) < 0.7 * math.prod(record.size or ()):
            reaches.add(tuple(_reach(record) / header.upright_size))
    if votes["picture"] > votes["stated"]:
        return "picture"
    if votes["stated"] or len(reaches) < _MOST_BY_CHANCE:
        return "stated"
    # A script may have scaled the boxes too, and left the size. They then come up to the edges.
    return "picture" if np.max(list(reaches), axis=0).min() > 0.85 else None


def follow(
    record: Record, header: ImageHeader, usual: str | None, problems: Problems
) -> Record | None:
    """The record with its boxes on the picture as it is now, or None if that is in doubt."""
    size = _proven_size(record, header) or usual
    result = _scaled(record, header) if size == "stated" else None
    outcome = "The boxes were scaled with it."
    if size == "picture":
        result, outcome = record, "The boxes fit the picture, so they were not scaled."
    elif result is None:
        outcome = (
            "Nothing shows where its boxes belong now, so it was left out. Resize it to the stated "
            "size if it was only scaled, or correct that size if the boxes fit."
        )
    stated, real = ("{1}x{0}".format(*size) for size in (record.size or (), header.upright_size))
    note = f"{record.source}: gives the size {stated}, but the picture is {real}. {outcome}"
    problems.note(note, kind=outcome)
    return result


def _proven_size(record: Record, header: ImageHeader) -> str | None:
    """``stated`` or ``picture``, if the boxes fit only that size."""
    sizes = np.array([record.size, header.upright_size, header.stored_size])
    in_stated, *in_picture = (_reach(record) <= sizes * _OVERHANG).all(axis=1).tolist()
    if in_stated == any(in_picture):
        return None
    return "stated" if in_stated else "picture"


def _reach(record: Record) -> np.ndarray:
    """How far down and right the boxes go."""
    corners = [(box.ymax, box.xmax) for box in record.boxes]
    return np.nan_to_num(corners, posinf=0).max(axis=0) - record.origin


def _scaled(record: Record, header: ImageHeader) -> Record | None:
    """None if the shape differs too: the picture may have been stretched, cropped or padded."""
    assert record.size is not None
    for size in (header.upright_size, header.stored_size):
        down, across = size[0] / record.size[0], size[1] / record.size[1]
        if math.isclose(down, across, rel_tol=max(_SAME_SHAPE, 1 / min(size))):
            boxes, origin = [], record.origin
            for box in record.boxes:
                xs = [(x - origin) * across + origin for x in (box.xmin, box.xmax)]
                ys = [(y - origin) * down + origin for y in (box.ymin, box.ymax)]
                boxes.append(box._replace(xmin=xs[0], ymin=ys[0], xmax=xs[1], ymax=ys[1]))
            return dataclasses.replace(record, boxes=boxes, size=size)
    return None
