"""Detections as YOLO or VOC labels, for a person to correct. No file is ever overwritten."""

from __future__ import annotations

import io
import os
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from PIL import Image

from chainer_mgpu._runtime.files import make_folder, replacing
from chainer_mgpu._runtime.messages import printable, quote
from chainer_mgpu.data.files.problems import Problems
from chainer_mgpu.data.files.tree import Tree, absolute
from chainer_mgpu.data.formats.names import read_names
from chainer_mgpu.data.picture_files import is_video, mirrored_names
from chainer_mgpu.detection.detecting import Detections
from chainer_mgpu.detection.drawing import Prediction
from chainer_mgpu.errors import InputError
from chainer_mgpu.inference.videos import Frame

SUFFIXES = {"yolo": ".txt", "voc": ".xml"}
_CLASSES = "classes.txt"


class LabelWriter:
    """Labels the files ``paths`` in ``folder``, and counts ``n_written`` and ``n_kept``.

    A file inside ``folder`` gets its label beside it. A video gets a folder of labelled frames.
    """

    def __init__(
        self, kind: str, folder: Path, paths: Sequence[str], label_names: Sequence[str]
    ) -> None:
        if kind not in SUFFIXES:
            raise InputError(f"Labels cannot be written as {kind!r}. Use yolo or voc.")
        self.folder = folder
        self.n_written = self.n_kept = 0
        self._kind = kind
        self._label_names = label_names
        self._places: dict[str, Path] = {}
        for path, name in zip(paths, mirrored_names(paths), strict=True):
            place = Path(os.path.abspath(path))
            if folder.resolve() not in place.parent.resolve().joinpath(place.name).parents:
                place = folder / name
            if is_video(path):
                place = place.with_name(f"{place.name}-frames") / place.name
            self._places[path] = place
        self._numbers: dict[Path, list[int]] = {}
        if kind == "yolo":  # a list that does not fit is refused before any work
            for parent in {place.parent for place in self._places.values()}:
                self._numbers[parent] = self._class_numbers(parent / _CLASSES)

    def add(self, prediction: Prediction, frame: Frame | None) -> None:
        """Labelling tools open no videos, so a frame is saved too."""
        picture = self._places[prediction.path]
        if frame is not None:
            picture = picture.with_name(f"{picture.stem}_{frame.number:06}.jpg")
        if self._write(picture, prediction.shape, prediction.found) and frame is not None:
            jpeg = io.BytesIO()
            Image.fromarray(frame.pixels).save(jpeg, "JPEG", quality=95)
            _create(picture, jpeg.getvalue())

    def _write(self, picture: Path, shape: tuple[int, int], found: Detections) -> bool:
        if any(os.path.lexists(picture.with_suffix(suffix)) for suffix in SUFFIXES.values()):
            self.n_kept += 1
            return False
        make_folder(picture.parent, "--labels-dir")
        if self._kind == "yolo":
            names = "".join(f"{name}\n" for name in self._label_names)
            _create(picture.with_name(_CLASSES), names.encode("utf-8", "backslashreplace"))
            content = _as_yolo(shape, found, self._numbers[picture.parent])
        else:
            content = _as_voc(picture.name, shape, found, self._label_names)
        _create(picture.with_suffix(SUFFIXES[self._kind]), content)
        self.n_written += 1
        return True

    def _class_numbers(self, path: Path) -> list[int]:
        """Each of the model's classes in the numbering of the labels that are there already."""
        if not path.exists():
            return list(range(len(self._label_names)))
        listed = read_names(Tree(path, Problems()), absolute(str(path)))  # as training will
        numbers = {name: number for number, name in enumerate(listed)}
        for name in self._label_names:
            if name not in numbers:
                raise InputError(
                    f"{path} has no line for the model's class {quote(name)}. Add it as the last "
                    "line, or pass another --labels-dir."
                )
        return [numbers[name] for name in self._label_names]


def _create(path: Path, content: bytes) -> None:
    if not os.path.lexists(path):
        with replacing(path) as file:
            file.write(content)


def _as_yolo(shape: tuple[int, int], found: Detections, numbers: list[int]) -> bytes:
    lines = []
    for (top, left, bottom, right), label in zip(
        found.bbox / (shape * 2), found.label, strict=True
    ):
        values = (left + right) / 2, (top + bottom) / 2, right - left, bottom - top
        lines.append(" ".join([str(numbers[label]), *(f"{value:.6f}" for value in values)]) + "\n")
    return "".join(lines).encode()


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
