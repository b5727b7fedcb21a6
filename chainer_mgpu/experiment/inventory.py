"""A run's examples: each keeps its split and its place, and none that was trained on is scored."""

from __future__ import annotations

import collections
import hashlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from chainer_mgpu._results import outputs
from chainer_mgpu._runtime.files import writing
from chainer_mgpu._runtime.messages import note, printable, warn
from chainer_mgpu.checkpoint.storage.values import digest, freeze
from chainer_mgpu.data.base import BoxedPictures, ClassifiedPictures
from chainer_mgpu.data.files.images import read_header
from chainer_mgpu.data.files.splits import usual_split
from chainer_mgpu.data.history import (
    EXAMPLES,
    Entry,
    History,
    find_again,
    find_augmented,
    list_pictures,
)
from chainer_mgpu.data.prefetch.skipping import most_skipped
from chainer_mgpu.data.selection import select
from chainer_mgpu.errors import InputError

MOST_UNREADABLE = 0.05  # of a split


class Inventory:
    """``resumed`` is the folder of the run that this one goes on from.

    ``pretrained`` is that of the weights that a new run starts from.

    Attributes:
        changes: In words, for each split that differs from the resumed run's.
        validation: A short text that changes with the validation examples, and not with their
            names. It is empty until they are tracked.
    """

    def __init__(self, resumed: Path | None, pretrained: Path | None = None) -> None:
        self.changes: list[str] = []
        self.validation = ""
        self._resumed = resumed
        self._pretrained = pretrained
        self._history: History | None = None

    def track(self, data: str | os.PathLike[str], train: Any, val: Any) -> tuple[Any, Any]:
        """Lists the examples of both splits, and returns the data sets to use."""
        root = _real_folder(data)
        saved = History.read(self._resumed)
        parent = History.read(None if self._resumed else self._pretrained)
        splits = _Splits(train, val, root, saved, parent)
        splits.leave_out_trained()
        tracked, lists = [], []
        for name, split in (("train", splits.train), ("val", splits.val)):
            gaps = split.find_gaps(root)
            if split.saved and not gaps and (change := split.describe_change()):
                self.changes.append(f"{name}: {change}")
            # The same examples keep their order, which makes a resume exact.
            is_same = bool(gaps) or split.rows == split.found
            rows = [max(row, 0) for row in split.found] if is_same else sorted(split.rows)
            tracked.append(splits.select(rows, gaps))
            lists.append(split.saved if gaps else [splits.now[row] for row in rows])
        if saved.val and _contents(splits.val.saved) == _contents(lists[1]):
            # The scores of 0.2.0 carry a mark of the names.
            self.validation = saved.validation or _mark([entry[:2] for entry in saved.val])
        else:
            self.validation = _mark(_contents(lists[1]))
        earlier = splits.trained.difference(entry.mark for entry in lists[0])
        self._history = History(lists[0], lists[1], earlier, self.validation)
        return tracked[0], tracked[1]

    def write(self, out: Path) -> None:
        if self._history is not None:
            with writing(out / EXAMPLES) as file:
                file.write(self._history.to_json())


def is_data_of(run: Path, data: str, dataset: Any) -> bool:
    """Whether ``dataset``, which is all of ``data``, has most of a run's validation pictures."""
    val = History.read(run).val
    now = list_pictures([dataset], _real_folder(data))
    known = {entry.mark for entry in now} | {entry[:2] for entry in now}
    return sum((entry.mark or entry[:2]) in known for entry in val) > len(val) / 2


def open_to_score(
    run: Path, settings: Mapping[str, Any], data: str, split: str, open_split: Callable[..., Any]
) -> Any:
    """A split of ``data`` as the run saw it. Unless it is for training, it has no trained picture.

    ``open_split`` takes a split's name, or None for ``"all"``.
    """
    dataset, history = open_split(None if split == "all" else split), History.read(run)
    if split in ("all", settings.get("train_split")) or usual_split(split) in ("train", "trainval"):
        return dataset
    if _made_side(dataset) == "val" and history.val:
        splits = _Splits(open_split("train"), dataset, _real_folder(data), history, History())
        dataset = splits.select(splits.val.rows, {}) if splits.val.rows else dataset
    root = _real_folder(data)
    trained, scored = history.trained_in(root), list_pictures([dataset], root)
    rows = [i for i, entry in enumerate(scored) if entry.mark not in trained]
    copies = set(find_augmented(history.train, scored, isinstance(dataset, BoxedPictures)))
    rows = [i for i in rows if i not in copies] or rows
    if 0 < len(rows) < len(dataset):  # with none left, the report says what its scores are worth
        note(
            f"{len(dataset) - len(rows):,} picture(s) of {split} were trained on, or are copies of "
            "such. They are left out."
        )
        return select([dataset], rows)
    return dataset


class _Split:
    """``found`` has the row of each ``saved`` entry among those of ``now``, or -1."""

    def __init__(self, saved: list[Entry], found: list[int], now: list[Entry]) -> None:
        self.saved = [
            entry._replace(mark=now[row].mark) if row >= 0 and not entry.mark else entry
            for entry, row in zip(saved, found, strict=True)
        ]
        self.marks = {entry.mark for entry in self.saved} - {""}
        self.found = found
        self.rows = [row for row in found if row >= 0]
        self._now = now

    def find_gaps(self, root: str) -> dict[int, tuple[str, str]]:
        """The paths and labels by index, if all that changed is a few pictures going bad."""
        gone = {i: self.saved[i] for i, row in enumerate(self.found) if row < 0}
        if len(gone) > most_skipped(MOST_UNREADABLE, len(self.saved)):
            return {}
        rest = [entry for i, entry in enumerate(self.saved) if i not in gone]
        if rest != [self._now[row] for row in self.rows]:
            return {}
        gaps = {i: (os.path.join(root, entry.name), entry.label) for i, entry in gone.items()}
        return gaps if all(_is_damaged(path) for path, _ in gaps.values()) else {}

    def describe_change(self) -> str:
        names, rows = collections.defaultdict(list), set(self.rows)
        for row in sorted(rows.difference(self.found)):
            names["added"].append(self._now[row].name)
        for entry, row in zip(self.saved, self.found, strict=True):
            if row not in rows:
                names["removed"].append(entry.name)
            elif entry.mark != self._now[row].mark:
                names["replaced"].append(entry.name)
            elif entry != self._now[row]:
                names["relabelled or moved"].append(self._now[row].name)
        kinds = [k for k in ("added", "removed", "replaced", "relabelled or moved") if k in names]
        text = ", ".join(f"{len(names[kind]):,} {kind}" for kind in kinds)
        example = names[kinds[0]][0] if kinds else ""
        return f"{text}, such as {printable(example)}" if example else text


class _Splits:
    """Two data sets, arranged as the ``saved`` run had them.

    Splits that the data states hold. Where we made them, or a script did, examples keep the side
    that they had in the saved run or in the ``parent`` whose weights it starts from.
    """

    def __init__(self, train: Any, val: Any, root: str, saved: History, parent: History) -> None:
        self._datasets = [train, val]
        self._has_pictures = isinstance(train, BoxedPictures | ClassifiedPictures)
        self.now = now = (list_pictures if self._has_pictures else _list_any)(self._datasets, root)
        self._own = own_train, own_val = range(len(train)), range(len(train), len(now))
        is_made = not self._has_pictures or (_made_side(train), _made_side(val)) == ("train", "val")
        if is_made:
            found = find_again(saved.train + saved.val, now, range(len(now)))
        else:
            found = find_again(saved.train, now, own_train) + find_again(saved.val, now, own_val)
        self.train = _Split(saved.train, found[: len(saved.train)], now)
        self.val = _Split(saved.val, found[len(saved.train) :], now)
        self.trained = self.train.marks | saved.earlier | parent.trained
        validated = self.val.marks.union(entry.mark for entry in parent.val if entry.mark)
        for row in sorted(set(range(len(now))).difference(found)):
            is_val = row in own_val
            if is_made:
                is_val = now[row].mark not in self.trained and (
                    is_val or now[row].mark in validated
                )
            (self.val if is_val else self.train).rows.append(row)

    def leave_out_trained(self) -> None:
        """Equal records are normal in a table, so this is only for pictures."""
        in_train = {self.now[row].mark for row in self.train.rows} - {""}
        marks = {row: self.now[row].mark for row in self.val.rows if self._has_pictures}
        trained = self.trained | in_train
        leaked = [row for row, mark in marks.items() if mark in trained]
        # Whoever validates on the training set means it, and a run goes on as it began.
        accepted = self.train.marks & self.val.marks
        if in_train.issuperset(marks.values()):
            accepted = in_train
        left_out = {row for row in leaked if marks[row] not in accepted}
        copies = self._find_augmented()
        if not (left_out | copies).issuperset(self.val.rows):  # a name is only a hint
            left_out |= copies
        self.val.rows = [row for row in self.val.rows if row not in left_out]
        if not self.val.rows and len(self._datasets[1]):
            raise InputError(
                "The weights that this run starts from were trained on every validation example, "
                "so the scores would be too high. Validate on others, or start afresh in another "
                "--out and without those weights."
            )
        if left_out:
            warn(
                f"{len(left_out):,} validation picture(s), such as "
                f"{printable(self.now[min(left_out)].name)}, are or were trained on, or are "
                "copies of such. They are left out of the scores."
            )

    def _find_augmented(self) -> set[int]:
        """The rows of ``val`` that share a photo with ``train``, and did not in the saved run."""
        has_boxes = isinstance(self._datasets[0], BoxedPictures)
        before = find_augmented(self.train.saved, self.val.saved, has_boxes)
        train, val = ([self.now[row] for row in split.rows] for split in (self.train, self.val))
        copies = {self.val.rows[i] for i in find_augmented(train, val, has_boxes)}
        return copies.difference(self.val.found[i] for i in before)

    def select(self, rows: list[int], gaps: Mapping[int, tuple[str, str]]) -> Any:
        for dataset, own in zip(self._datasets, self._own, strict=True):
            if not gaps and rows == list(own):
                return dataset
        return select(self._datasets, rows, gaps)


def _made_side(dataset: Any) -> str | None:
    return getattr(dataset, "made_side", None)


def _real_folder(data: str | os.PathLike[str]) -> str:
    return os.path.realpath(outputs.folder_of(data)) if os.path.exists(data) else ""


def _list_any(datasets: Sequence[Any], root: str) -> list[Entry]:
    digests = (digest(freeze(d[i], copy=False)) for d in datasets for i in range(len(d)))
    return [Entry("", mark, mark) for mark in digests]


def _contents(entries: list[Entry]) -> list[tuple[str, str]]:
    return sorted((entry.mark or entry.name, entry.label) for entry in entries)


def _mark(rows: Sequence[tuple[str, ...]]) -> str:
    return hashlib.blake2b(json.dumps(sorted(rows)).encode(), digest_size=8).hexdigest()


def _is_damaged(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    try:
        read_header(path)
    except InputError:
        return True
    return False
