"""Which examples a run has, kept in ``examples.json``, so that a resume can say what changed."""

from __future__ import annotations

import collections
import functools
import hashlib
import json
import os
import posixpath
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from chainer_mgpu._results import outputs
from chainer_mgpu._runtime.files import writing
from chainer_mgpu._runtime.messages import printable
from chainer_mgpu.checkpoint.storage.values import digest, freeze
from chainer_mgpu.data.base import BoxedPictures, ClassifiedPictures
from chainer_mgpu.data.files.images import read_header
from chainer_mgpu.data.prefetch.skipping import most_skipped
from chainer_mgpu.data.selection import select
from chainer_mgpu.errors import InputError

MOST_UNREADABLE = 0.05  # of a split
Entry = tuple[str, str]  # a file's path within the data, and its class or a checksum of its boxes


class Inventory:
    """``resumed`` is the folder of the run that this one goes on from.

    Attributes:
        changes: In words, for each split that differs from that run's.
    """

    def __init__(self, resumed: Path | None) -> None:
        self.changes: list[str] = []
        self._resumed = resumed
        self._splits: dict[str, list[Entry]] = {}

    def track(self, data: str | os.PathLike[str], **datasets: Any) -> list[Any]:
        """Lists the examples of each split, and returns the data sets to use."""
        root = os.path.realpath(outputs.folder_of(data)) if os.path.exists(data) else None
        saved, tracked = self._read_saved(), []
        for split, dataset in datasets.items():
            now = _list_examples(dataset, root)
            before = saved.get(split, now)
            if before != now and root is not None and (gaps := _find_gaps(before, now, root)):
                rows = np.cumsum([i not in gaps for i in range(len(before))]) - 1
                dataset = select([dataset], rows.clip(0).tolist(), gaps)
                now = before
            if before != now:
                self.changes.append(f"{split}: {_describe_change(before, now)}")
            self._splits[split] = now
            tracked.append(dataset)
        return tracked

    def mark_of(self, split: str) -> str | None:
        """A short text that changes with the examples of a split, and not with their place."""
        if split not in self._splits:
            return None
        text = json.dumps(sorted(self._splits[split]))
        return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()

    def write(self, out: Path) -> None:
        if self._splits:
            with writing(out / outputs.EXAMPLES) as file:
                file.write(json.dumps(self._splits).encode())

    def _read_saved(self) -> dict[str, list[Entry]]:
        """The list is only an aid, so a run goes on without one that is missing or damaged."""
        if self._resumed is None:
            return {}
        saved = {}
        try:
            for split, entries in json.loads(
                (self._resumed / outputs.EXAMPLES).read_bytes()
            ).items():
                saved[split] = [(str(name), str(label)) for name, label in entries]
        except (OSError, ValueError, TypeError, AttributeError, RecursionError):
            return {}
        return saved


def _list_examples(dataset: Any, root: str | None) -> list[Entry]:
    indices = range(len(dataset))
    if isinstance(dataset, BoxedPictures):
        labels = [_checksum(dataset.annotation(i)) for i in indices]
    elif isinstance(dataset, ClassifiedPictures):
        labels = [dataset.label_names[label] for label in dataset.labels]
    else:
        return [("", digest(freeze(dataset[i], copy=False))) for i in indices]
    name = _namer(root)
    return [(name(dataset.path(i)), labels[i]) for i in indices]


def _checksum(arrays: tuple[np.ndarray, ...]) -> str:
    return f"{zlib.crc32(b''.join(array.tobytes() for array in arrays)):08x}"


def _namer(root: str | None) -> Callable[[str], str]:
    @functools.cache
    def within_root(folder: str) -> str:
        folder = Path(os.path.realpath(folder)).as_posix() + "/"
        return "" if root is None else folder.removeprefix(Path(root).as_posix().rstrip("/") + "/")

    def name(path: str) -> str:
        folder, file = os.path.split(path)
        return within_root(folder) + file

    return name


def _find_gaps(before: list[Entry], now: list[Entry], root: str) -> dict[int, Entry]:
    """The paths and labels by index, if all that changed is a few pictures going bad."""
    present = set(now)
    gone = {i: entry for i, entry in enumerate(before) if entry not in present}
    if len(gone) > most_skipped(MOST_UNREADABLE, len(before)):
        return {}
    if [entry for entry in before if entry in present] != now:
        return {}
    gaps = {i: (os.path.join(root, name), label) for i, (name, label) in gone.items()}
    return gaps if all(_is_damaged(path) for path, _ in gaps.values()) else {}


def _is_damaged(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    try:
        read_header(path)
    except InputError:
        return True
    return False


def _describe_change(before: list[Entry], now: list[Entry]) -> str:
    old, new = collections.Counter(before), collections.Counter(now)
    removed, added = list((old - new).elements()), list((new - old).elements())
    if not removed and not added:
        return "in another order"
    # A picture that moves to another class folder keeps the name of its file.
    both = _file_names(removed) & _file_names(added)
    n_relabelled = sum(count for name, count in both.items() if name)
    counts = {
        "added": len(added) - n_relabelled,
        "removed": len(removed) - n_relabelled,
        "relabelled or moved": n_relabelled,
    }
    text = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
    example = (added or removed)[0][0]
    return f"{text}, such as {printable(example)}" if example else text


def _file_names(entries: list[Entry]) -> collections.Counter[str]:
    return collections.Counter(posixpath.basename(name) for name, _ in entries)
