"""The folder that new labels go to, read as training will read it."""

from __future__ import annotations

import collections
import functools
import os
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path

from chainer_mgpu._runtime.messages import quote
from chainer_mgpu.data.detection import find_formats
from chainer_mgpu.data.files.images import has_image_extension, is_video
from chainer_mgpu.data.files.problems import Problems
from chainer_mgpu.data.files.splits import is_generic
from chainer_mgpu.data.files.tree import Tree, absolute, name_key
from chainer_mgpu.data.formats import yolo
from chainer_mgpu.data.formats.names import is_names_file
from chainer_mgpu.data.formats.readers import BOX_READERS
from chainer_mgpu.data.formats.yolo_names import ClassNames, is_settings_file
from chainer_mgpu.data.picture_files import mirrored_names
from chainer_mgpu.errors import InputError

_DEEPEST = 3  # folders from the top of a data set to its labels, as in labels/train/monday


class LabelledFolder:
    """``folder``, with the data set around it unless it ``is_apart``.

    Attributes:
        places: For each of ``paths``, its label's path without the suffix.
        format: That of the labels in ``folder`` or among these pictures, if there are any.
    """

    def __init__(self, folder: Path, paths: Sequence[str], is_apart: bool) -> None:
        folder = Path(os.path.realpath(folder))
        self._real_folder = functools.cache(os.path.realpath)
        pictures = [self._real(path) for path in paths]
        self.places = dict(zip(paths, _place_labels(folder, pictures), strict=True))
        self.format: str | None = None
        self._labelled: set[str] = set()
        self._numbered: set[str] = set()  # the folders that hold YOLO labels
        self._names: ClassNames | None = None
        root = folder if is_apart else _top_of_data(folder, pictures)
        if root.is_dir():
            self._read(Tree(root, Problems()), absolute(str(folder)), pictures)

    def _read(self, tree: Tree, folder: str, pictures: list[Path]) -> None:
        homes = {absolute(str(picture.parent)) for picture in pictures}
        formats = find_formats(tree)
        if numbered := yolo.label_files(tree, with_lost=True):  # their pictures may be elsewhere
            formats["YOLO"] = numbered
        self._numbered = set(map(posixpath.dirname, numbered))
        for format, files in formats.items():
            records = BOX_READERS[format].read(tree, files).records
            self._labelled.update(os.path.normcase(record.image) for record in records)
            is_inside = any(path.startswith(folder + "/") for path in files)
            if is_inside or any(posixpath.dirname(record.image) in homes for record in records):
                self.format = self.format or format
        self._names = ClassNames(tree)

    def _real(self, path: str | Path) -> Path:
        """A picture that is a link keeps its own name and folder."""
        folder, name = os.path.split(path)
        return Path(self._real_folder(folder), name)

    def has_label(self, picture: Path) -> bool:
        return os.path.normcase(self._real(picture).as_posix()) in self._labelled

    def class_numbers(self, folder: Path, label_names: Sequence[str]) -> list[int] | None:
        """The number that each class has in ``folder``, or None if that has no numbers yet."""
        if self._names is None:
            return None
        place = folder.as_posix()
        has_labels = any(f"{other}/".startswith(f"{place}/") for other in self._numbered)
        path = self._names.file_for(place) if has_labels else self._names.file_above(place)
        if path is None and has_labels:
            if all(name.isdecimal() for name in label_names):  # as training names them
                return list(map(int, label_names))
            raise InputError(
                f"{folder} has YOLO labels, but nothing names their class numbers. Add a "
                "classes.txt with one name on each line, or pass another --labels-dir."
            )
        if path is None:
            return None
        numbers = {name: number for number, name in enumerate(self._names.read(path))}
        for name in label_names:
            if name not in numbers:
                raise InputError(
                    f"{path} has no line for the model's class {quote(name)}. Add it as the last "
                    "class, or pass another --labels-dir."
                )
        return [numbers[name] for name in label_names]


def _top_of_data(folder: Path, pictures: list[Path]) -> Path:
    """Go up to the class names, and out of ``labels`` or ``train`` as far as the pictures lie."""
    top = below = folder
    for above in folder.parents[:_DEEPEST]:
        if above in (above.parent, Path(os.path.expanduser("~"))):
            break
        has_names = any(is_names_file(name) or is_settings_file(name) for name in _list(above))
        if has_names or (is_generic(below.name) and any(above in p.parents for p in pictures)):
            top = above
        if has_names:
            break
        below = above
    return top


def _place_labels(folder: Path, pictures: list[Path]) -> list[Path]:
    """Beside the picture, in the ``labels`` of its ``images``, or where its drawing is."""
    places, count_names = [], functools.cache(_count_names)
    for picture, name in zip(pictures, mirrored_names(list(map(str, pictures))), strict=True):
        twin = Path(re.sub(r"(.*)/images/", r"\1/labels/", picture.as_posix()))
        place = next((path for path in (picture, twin) if folder in path.parents), folder / name)
        if is_video(picture):
            place = place.with_name(f"{place.name}-frames") / place.stem
        elif count_names(picture.parent)[name_key(picture.name)] < 2:
            place = place.with_suffix("")
        places.append(place)  # a.jpg beside a.png gets a.jpg.txt
    return places


def _count_names(folder: Path) -> collections.Counter[str]:
    return collections.Counter(map(name_key, filter(has_image_extension, _list(folder))))


def _list(folder: Path) -> list[str]:
    return next(os.walk(folder), (folder, [], []))[2]
