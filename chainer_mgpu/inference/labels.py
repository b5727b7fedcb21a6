"""Detections as labels for a person to correct. No label is ever replaced, hidden or changed."""

from __future__ import annotations

import io
import json
import os
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from PIL import Image

from chainer_mgpu._runtime.files import make_folder, replacing
from chainer_mgpu._runtime.messages import printable
from chainer_mgpu.detection.detecting import Detections
from chainer_mgpu.detection.drawing import Prediction
from chainer_mgpu.errors import InputError
from chainer_mgpu.inference.labelled_folder import LabelledFolder
from chainer_mgpu.inference.videos import Frame

_FORMATS = {"yolo": "YOLO", "voc": "Pascal VOC"}
_SUFFIXES = {"YOLO": ".txt", "Pascal VOC": ".xml", "LabelMe": ".json"}


class LabelWriter:
    """Labels the files ``paths`` in ``folder``, and counts ``n_written`` and ``n_kept``.

    Where there are labels already, their ``format`` and class numbers go before ``kind`` and the
    model's. A video gets a folder of labelled frames. ``is_apart`` says that ``folder`` is no part
    of a data set.
    """

    def __init__(
        self,
        kind: str,
        folder: Path,
        paths: Sequence[str],
        label_names: Sequence[str],
        is_apart: bool,
    ) -> None:
        if kind not in _FORMATS:
            raise InputError(f"Labels cannot be written as {kind!r}. Use yolo or voc.")
        self.folder = folder
        self.n_written = self.n_kept = 0
        self._label_names = label_names
        self._there = LabelledFolder(folder, paths, is_apart)
        self.format = self._there.format or _FORMATS[kind]
        if self.format not in _SUFFIXES:
            raise InputError(
                f"--labels-dir {folder} belongs to data with {self.format} labels, to which none "
                "can be added. Name a folder outside that data, and import the new labels in your "
                "labelling tool."
            )
        self._numbers: dict[Path, list[int] | None] = {}
        if self.format == "YOLO":  # a list that does not fit is refused before any work
            for parent in {place.parent for place in self._there.places.values()}:
                self._numbers[parent] = self._there.class_numbers(parent, label_names)

    def add(self, prediction: Prediction, frame: Frame | None) -> None:
        """Labelling tools open no videos, so a frame is saved too."""
        place, picture = self._there.places[prediction.path], Path(prediction.path)
        if frame is not None:
            place = place.with_name(f"{place.name}_{frame.number:06}")
            picture = Path(f"{place}.jpg")
        label = Path(f"{place}{_SUFFIXES[self.format]}")
        if self._there.has_label(picture) or os.path.lexists(label):
            self.n_kept += 1
            return
        make_folder(place.parent, "--labels-dir")
        if frame is not None:
            jpeg = io.BytesIO()
            Image.fromarray(frame.pixels).save(jpeg, "JPEG", quality=95)
            _create(picture, jpeg.getvalue())
        _create(label, self._content(place.parent, picture, prediction))
        self.n_written += 1

    def _content(self, folder: Path, picture: Path, prediction: Prediction) -> bytes:
        _, shape, found = prediction
        if self.format == "Pascal VOC":
            return _as_voc(picture.name, shape, found, self._label_names)
        if self.format == "LabelMe":
            return _as_labelme(os.path.relpath(picture, folder), shape, found, self._label_names)
        numbers = self._numbers[folder]
        if numbers is None:
            names = "".join(f"{name}\n" for name in self._label_names)
            _create(folder / "classes.txt", names.encode("utf-8", "backslashreplace"))
        return _as_yolo(shape, found, numbers or range(len(self._label_names)))


def _create(path: Path, content: bytes) -> None:
    if not os.path.lexists(path):
        with replacing(path) as file:
            file.write(content)


def _as_yolo(shape: tuple[int, int], found: Detections, numbers: Sequence[int]) -> bytes:
    lines = []
    for (top, left, bottom, right), label in zip(
        found.bbox / (shape * 2), found.label, strict=True
    ):
        values = (left + right) / 2, (top + bottom) / 2, right - left, bottom - top
        lines.append(" ".join([str(numbers[label]), *(f"{value:.6f}" for value in values)]) + "\n")
    return "".join(lines).encode()


def _as_labelme(
    file_name: str, shape: tuple[int, int], found: Detections, label_names: Sequence[str]
) -> bytes:
    shapes: list[object] = []
    for (top, left, bottom, right), label in zip(found.bbox.tolist(), found.label, strict=True):
        outline = {"shape_type": "rectangle", "points": [[left, top], [right, bottom]]}
        shapes.append({"label": label_names[label], **outline, "group_id": None, "flags": {}})
    picture = {"imagePath": file_name, "imageData": None}
    size = {"imageHeight": shape[0], "imageWidth": shape[1]}
    content: dict[str, object] = {
        "version": "5.0.0",
        "flags": {},
        "shapes": shapes,
        **picture,
        **size,
    }
    return json.dumps(content, indent=2).encode()


def _as_voc(
    file_name: str, shape: tuple[int, int], found: Detections, label_names: Sequence[str]
) -> bytes:
    def add(parent: ElementTree.Element, tag: str, **fields: object) -> ElementTree.Element:
        element = ElementTree.SubElement(parent, tag)
        for key, value in fields.items():
            ElementTree.SubElement(element, key).text = printable(str(value))
        return element

    height, width = shape
    root = ElementTree.Element("annotation")
    ElementTree.SubElement(root, "filename").text = printable(file_name)
    add(root, "size", width=width, height=height, depth=3)
    corners = np.minimum(np.rint(found.bbox).astype(int) + 1, shape * 2)  # VOC counts from 1
    for (top, left, bottom, right), label in zip(corners, found.label, strict=True):
        name = label_names[label]
        element = add(root, "object", name=name, pose="Unspecified", truncated=0, difficult=0)
        add(element, "bndbox", xmin=left, ymin=top, xmax=right, ymax=bottom)
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="utf-8") + b"\n"
