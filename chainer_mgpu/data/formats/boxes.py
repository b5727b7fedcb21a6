"""Boxes as a file gives them, and their way to clean ``(y_min, x_min, y_max, x_max)`` arrays."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from chainer_mgpu._runtime.messages import quote
from chainer_mgpu.data.files.images import TURNS, ImageHeader
from chainer_mgpu.data.files.problems import Problems
from chainer_mgpu.data.files.tree import Tree
from chainer_mgpu.data.formats.names import names_at_root

_SLACK = 1.001  # pixels past the edge that tools' rounding and counting from 0 or 1 explain
_SMALLEST_SIDE = 0.01  # pixels; float32 still tells the two edges apart
_NO_AREA = "it has no area"  # as a stray click leaves it


class Box(NamedTuple):
    """One box in its file's own numbers. ``place`` says where it stands, such as ``line 3``."""

    place: str
    name: str
    xmin: float
    ymin: float
    xmax: float
    ymax: float
    difficult: bool = False

    @classmethod
    def around(
        cls,
        place: str,
        name: str,
        xs: Sequence[float],
        ys: Sequence[float],
        difficult: bool = False,
    ) -> Box:
        """The box that encloses a polygon."""
        if not all(map(math.isfinite, (*xs, *ys))):
            return cls(place, name, math.nan, math.nan, math.nan, math.nan)
        return cls(place, name, min(xs), min(ys), max(xs), max(ys), difficult)

    def rotated(self, degrees: float, *, is_ellipse: bool = False) -> Box:
        """The box that encloses this one, or the ellipse in it, turned about its centre."""
        if not degrees:
            return self
        angle = math.radians(degrees) if math.isfinite(degrees) else math.nan
        cos, sin = abs(math.cos(angle)), abs(math.sin(angle))
        x, y = (self.xmin + self.xmax) / 2, (self.ymin + self.ymax) / 2
        reach = math.hypot if is_ellipse else operator.add
        dx = reach((self.xmax - x) * cos, (self.ymax - y) * sin)
        dy = reach((self.xmax - x) * sin, (self.ymax - y) * cos)
        return self._replace(xmin=x - dx, ymin=y - dy, xmax=x + dx, ymax=y + dy)


@dataclasses.dataclass(slots=True)
class Record:
    """What one annotation says of one image.

    Attributes:
        source: The annotation, for messages.
        size: The ``(height, width)`` that it states, if any.
        origin: The coordinate of the top left corner: 1 in Pascal VOC.
        relative: Whether coordinates are fractions of the image's size, as in YOLO.
    """

    image: str
    source: str
    boxes: list[Box]
    tags: frozenset[str] = frozenset()
    size: tuple[int, int] | None = None
    origin: int = 0
    relative: bool = False


@dataclasses.dataclass
class Labels:
    """What a reader found.

    Attributes:
        names: The classes whose order the data fixes.
        splits: For each image, the splits that the format's own settings put it in.
        has_background: Whether an image with no label file shows no object, as in YOLO.
    """

    records: list[Record]
    names: list[str]
    splits: dict[str, frozenset[str]] = dataclasses.field(default_factory=dict)
    has_background: bool = False


def read_each(
    tree: Tree, files: list[str], read_file: Callable[[Tree, str], Iterable[Record]]
) -> Labels:
    """Read a format whose files stand alone. An error in one does not hide those of the others."""
    records: list[Record] = []
    for path in files:
        with tree.problems.collecting():
            records += read_file(tree, path)
    return Labels(records, names_at_root(tree))


def refuse_angle(tree: Tree, where: str, value_of: Callable[[str], object]) -> None:
    """Refuse a rotation whose unit and centre the format does not define."""
    for key in ("rotation", "angle", "theta"):
        if str(value_of(key) or "").strip("-0.,"):
            tree.problems.error(
                f"{where}: its {key} cannot be applied, as tools differ on its unit and centre. If "
                "it turns the box, export the boxes as polygons. If not, give it another name."
            )


def is_set(flag: object) -> bool:
    """Whether a mark such as ``difficult`` is on, as tools and spreadsheets write it."""
    return str(flag).strip().lower() in ("1", "1.0", "1,0", "1.00", "true", "yes")


def stated_size(height: object, width: object) -> tuple[int, int] | None:
    """Tools write 0, nothing or nonsense when they do not know the size."""
    try:
        size = round(float(height)), round(float(width))  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        return None
    return size if min(size) > 0 else None


def proven_frame(record: Record, header: ImageHeader) -> str | None:
    """Whether a turned photo was labelled ``stored`` or ``upright``, if the record shows it."""
    sizes = {"stored": header.stored_size, "upright": header.upright_size}
    if record.relative or sizes["stored"] == sizes["upright"]:
        return None
    stated = [frame for frame, size in sizes.items() if size == record.size]
    fitting = []
    for frame, (height, width) in sizes.items():
        if all(box.ymax - _SLACK <= height and box.xmax - _SLACK <= width for box in record.boxes):
            fitting.append(frame)
    # The boxes outrank the size, which converters often take from the stored image.
    return fitting[0] if len(fitting) == 1 else next(iter(stated), None)


def to_arrays(
    record: Record, header: ImageHeader, frame: str, numbers: Mapping[str, int], problems: Problems
) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """Return ``(R, 4)`` float32 boxes on the upright image, int32 labels and difficult flags.

    None is for a picture whose objects were all lost, which must not pass for one that has none.
    """
    height, width = header.stored_size if frame == "stored" else header.upright_size
    rows, kept, has_objects = [], [], False
    for box in record.boxes:
        row, fault = _fit(box, record, height, width)
        has_objects |= fault != _NO_AREA
        if fault:
            outcome = "clipped" if row else "skipped"
            where = f"{record.source}, {box.place} ({quote(box.name)})"
            problems.note(f"{where}: {fault}. The box was {outcome}.")
        if row:
            rows.append(row)
            kept.append(box)
    if has_objects and not rows:
        note = f"{record.source}: none of a picture's boxes is usable, so it was left out."
        problems.note(note, kind="no usable box")
        return None
    bbox = np.array(rows, np.float64).reshape(-1, 4)
    if frame == "stored":
        bbox = _turn_upright(bbox, header)
    label = np.array([numbers[box.name] for box in kept], np.int32)
    return bbox.astype(np.float32), label, np.array([box.difficult for box in kept], bool)


def _fit(box: Box, record: Record, height: int, width: int) -> tuple[list[float], str]:
    """Return the part of a box that lies in the image, if any, and what was wrong with it."""
    scales = (height, width) * 2 if record.relative else (1,) * 4
    given = (box.ymin, box.xmin, box.ymax, box.xmax)
    edges = [value * scale - record.origin for value, scale in zip(given, scales, strict=True)]
    if not all(map(math.isfinite, edges)):
        return [], "a coordinate is not a finite number"
    if box.xmin > box.xmax:
        return [], f"xmin {box.xmin:g} is right of xmax {box.xmax:g}"
    if box.ymin > box.ymax:
        return [], f"ymin {box.ymin:g} is below ymax {box.ymax:g}"
    inside = [min(max(e, 0), top) for e, top in zip(edges, (height, width) * 2, strict=True)]
    if min(inside[2] - inside[0], inside[3] - inside[1]) < _SMALLEST_SIDE:
        if min(edges[2] - edges[0], edges[3] - edges[1]) < _SMALLEST_SIDE:
            return [], _NO_AREA
        return [], f"it lies outside the {width}x{height} picture"
    excess = max(abs(a - b) for a, b in zip(edges, inside, strict=True))
    if excess > _SLACK:
        return inside, f"it sticks {excess:.4g} pixels out of the {width}x{height} picture"
    return inside, ""


def _turn_upright(bbox: np.ndarray, header: ImageHeader) -> np.ndarray:
    transpose, *flips = TURNS[header.orientation]
    if transpose:
        bbox = bbox[:, [1, 0, 3, 2]]
    for axis, flip in enumerate(flips):
        if flip:
            bbox[:, [axis, axis + 2]] = header.upright_size[axis] - bbox[:, [axis + 2, axis]]
    return np.ascontiguousarray(bbox)
