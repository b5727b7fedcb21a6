"""Which examples a run has trained and validated on, and where each of them is now."""

from __future__ import annotations

import collections
import dataclasses
import functools
import json
import os
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from chainer_mgpu._runtime import files
from chainer_mgpu.data.base import BoxedPictures, Pictures
from chainer_mgpu.data.files.contents import mark_files, mark_of
from chainer_mgpu.data.files.copies import find_copies
from chainer_mgpu.data.files.images import has_image_extension
from chainer_mgpu.data.files.text import reading
from chainer_mgpu.data.files.tree import name_key
from chainer_mgpu.errors import InputError

EXAMPLES = "examples.json"


class Entry(NamedTuple):
    """One example. One that is no picture has no name, and a digest as its label and mark.

    Attributes:
        name: Its file's path within the data.
        label: Its class, or a checksum of its boxes.
        mark: Equal for equal contents. The lists of 0.2.0 have none.
    """

    name: str
    label: str
    mark: str = ""


@dataclasses.dataclass
class History:
    """What ``examples.json`` holds.

    Attributes:
        earlier: The marks of examples that the weights have learned from, beyond ``train``.
        validation: The mark that the scores on ``val`` carry.
    """

    train: list[Entry] = dataclasses.field(default_factory=list)
    val: list[Entry] = dataclasses.field(default_factory=list)
    earlier: set[str] = dataclasses.field(default_factory=set)
    validation: str = ""

    @classmethod
    def read(cls, folder: Path | None) -> History:
        """It is empty for a folder that has none."""
        if folder is None or not (folder / EXAMPLES).is_file():
            return cls()
        path = folder / EXAMPLES
        with reading(str(path)):
            content = files.patiently(path.read_bytes, files.patience_to_read)
        try:
            saved = json.loads(content)
            train, val = (
                [_entry(*map(str, row)) for row in saved[key]] for key in ("train", "val")
            )
            validation = str(saved.get("marks", {}).get("val", ""))
            return cls(train, val, set(saved.get("earlier", ())), validation)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise InputError(
                f"{path} is damaged, so what was trained on is not known. Restore it from a copy. "
                "If no picture was renamed or moved since the run began, you can delete it instead."
            ) from None

    def to_json(self) -> bytes:
        lists = {"train": self.train, "val": self.val, "earlier": sorted(self.earlier)}
        return json.dumps({**lists, "marks": {"val": self.validation}}).encode()

    @property
    def trained(self) -> set[str]:
        """The marks of all that the weights have learned from."""
        return self.earlier.union(entry.mark for entry in self.train) - {""}

    def trained_in(self, root: str) -> set[str]:
        """:attr:`trained`. A list with no marks goes by its files, if ``root`` has them all."""
        paths = [os.path.join(root, entry.name) for entry in self.train if not entry.mark]
        if not all(map(os.path.isfile, paths)):
            return self.trained
        return self.trained.union(mark_files(paths)) - {""}


def _entry(name: str, label: str, mark: str = "") -> Entry:
    return Entry(name, label, mark if name else label)


def find_augmented(trained: Sequence[Entry], scored: Sequence[Entry], has_boxes: bool) -> list[int]:
    """The positions of the ``scored`` pictures that by name share a photo with ``trained`` ones."""

    def name_of(entry: Entry) -> str:
        name = name_key(entry.name)
        return name if has_boxes else f"{entry.label}/{name}"

    return find_copies(list(map(name_of, trained)), list(map(name_of, scored)))


def list_pictures(datasets: Sequence[Any], root: str) -> list[Entry]:
    """The entries of data sets of pictures, end to end. ``root`` is the data's real folder."""

    @functools.cache
    def within_root(folder: str) -> str:
        folder = Path(os.path.realpath(folder)).as_posix() + "/"
        return folder.removeprefix(Path(root).as_posix().rstrip("/") + "/") if root else ""

    entries, marks = [], iter(mark_pictures(datasets))
    for dataset in datasets:
        has_boxes = isinstance(dataset, BoxedPictures)
        for i in range(len(dataset)):
            if has_boxes:
                content = b"".join(array.tobytes() for array in dataset.annotation(i))
                label = f"{zlib.crc32(content):08x}"
            else:
                label = dataset.label_names[dataset.labels[i]]
            folder, file = os.path.split(dataset.path(i))
            entries.append(Entry(within_root(folder) + file, label, next(marks)))
    return entries


def mark_pictures(datasets: Sequence[Pictures]) -> list[str]:
    """A mark for each picture of the data sets, end to end."""
    paths = [dataset.path(i) for dataset in datasets for i in range(len(dataset))]
    if len(set(paths)) < len(paths) and not any(map(has_image_extension, paths)):  # IDX files
        return [mark_of(d.read_pixels(i).tobytes()) for d in datasets for i in range(len(d))]
    return mark_files(paths)


def find_again(saved: Sequence[Entry], now: Sequence[Entry], rows: Iterable[int]) -> list[int]:
    """For each saved entry the one of ``rows`` in ``now`` that it has become, or -1.

    Content goes before the name, as pictures may have been numbered afresh.
    """
    keys: list[Callable[[Entry], object]] = [lambda e: e, lambda e: e.mark, lambda e: e.name]
    found, free = [-1] * len(saved), set(rows)
    for key in keys:
        waiting = collections.defaultdict(list)
        for row in sorted(free, reverse=True):
            waiting[key(now[row])].append(row)
        for i, entry in enumerate(saved):
            if found[i] < 0 and key(entry) and waiting.get(key(entry)):
                found[i] = waiting[key(entry)].pop()
                free.remove(found[i])
    return found
