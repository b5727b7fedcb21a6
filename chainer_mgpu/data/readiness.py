"""Whether training on two splits can work, and whether its scores will mean anything."""

from __future__ import annotations

import collections
import contextlib
import os
from typing import Any

import numpy as np

from chainer_mgpu._runtime.messages import join_few, printable, quote
from chainer_mgpu._runtime.sizes import Size, shape_of
from chainer_mgpu.data.base import BoxedPictures
from chainer_mgpu.data.files.contents import find_equal_files
from chainer_mgpu.data.files.depth import FEWEST_LEVELS
from chainer_mgpu.data.files.images import has_image_extension, read_header
from chainer_mgpu.data.files.problems import Problems
from chainer_mgpu.data.history import Entry, find_augmented
from chainer_mgpu.errors import InputError

SMALLEST_SIDE = 10  # pixels at the network's input; its finest grid has cells of 8
_MOST_SMALL_SHARE = 0.25
_DEPTHS_SAMPLED = 32


def check_for_training(
    train: Any, val: Any, *, size: Size | None = None, tile: int | None = None
) -> None:
    """Refuse data that cannot train a model, and warn of data that would mislead.

    It refuses a training set with no usable box, or with one class to tell apart. It warns of
    pictures that are in both sets, of 12- and 16-bit pictures that load nearly flat, and of
    objects that are too small to be found.

    Args:
        train: A ``DetectionDataset`` or a ``ClassificationDataset``.
        val: The validation set, of the same kind.
        size: The side of a detector's input, or as in ``"640x384"`` if pictures keep their shape.
        tile: The side of the windows that it is trained on, if not on whole pictures.
    """
    problems = Problems()
    review(train, val, size, tile, problems)
    problems.tell(os.path.dirname(train.path(0)))


def review(train: Any, val: Any, size: Size | None, tile: int | None, problems: Problems) -> None:
    """:func:`check_for_training`, with what it finds added to ``problems``."""
    with problems.collecting():
        if isinstance(train, BoxedPictures):
            _check_boxes(train, val, problems)
        elif len(np.unique(train.labels)) < 2:
            raise InputError(
                f"The training split has one class to train on, "
                f"{quote(train.label_names[train.labels[0]])}. Add a folder for another."
            )
    if size is not None and isinstance(train, BoxedPictures):
        _note_small_objects(train, size, tile, problems)
    _note_flat_pictures(train, problems)
    _note_shared_pictures(_paths(train), _paths(val), problems)
    _note_copies(train, val, problems)


def _check_boxes(train: Any, val: Any, problems: Problems) -> None:
    if cause := _why_no_box(train):
        raise InputError(
            f"The training split has no usable box: {cause}. Label some objects, or give the "
            "folder that holds the finished labels."
        )
    if cause := _why_no_box(val):
        problems.note(
            f"The validation split has no usable box: {cause}. It cannot score the model, so add "
            "labelled pictures to it."
        )


def _why_no_box(dataset: Any) -> str | None:
    n_difficult = 0
    for i in range(len(dataset)):
        difficult = dataset.annotation(i)[2]
        if not difficult.all():
            return None
        n_difficult += len(difficult)
    if n_difficult:
        return f'all {n_difficult:,} are marked "difficult" or "iscrowd", and those are left out'
    return (
        f"the labels of its {len(dataset):,} picture(s), such as {printable(dataset.path(0))}, "
        "are empty or were skipped"
    )


def _note_small_objects(train: Any, size: Size, tile: int | None, problems: Problems) -> None:
    n_small, n_all = np.zeros((2, len(train.label_names)), int)
    for i in range(len(train)):
        bbox, label, difficult = train.annotation(i)
        window = train.picture_size(i)
        if tile is not None:
            window = np.minimum(window, tile)
        scale = np.divide(shape_of(size), window)
        if isinstance(size, str):
            scale = scale.min() if tile is None else min(shape_of(size)) / tile
        areas = ((bbox[:, 2:] - bbox[:, :2]) * scale).prod(axis=1)
        np.add.at(n_all, label[~difficult], 1)
        np.add.at(n_small, label[~difficult & (areas < SMALLEST_SIDE**2)], 1)
    labels = np.flatnonzero(n_small > _MOST_SMALL_SHARE * n_all)
    if len(labels):
        names = join_few(quote(train.label_names[label]) for label in labels)
        advice = f"--tile {2 * min(shape_of(size))}" if tile is None else "a smaller --tile"
        problems.note(
            f"{n_small[labels].sum():,} of the {n_all[labels].sum():,} training boxes of {names} "
            f"shrink to under {SMALLEST_SIDE} pixels a side at --size {size}, which is too small "
            f"to be found. Train on windows of the pictures with {advice}, or raise --size."
        )


def _note_flat_pictures(train: Any, problems: Problems) -> None:
    bounds = {}
    for i in np.unique(np.linspace(0, len(train) - 1, _DEPTHS_SAMPLED).astype(int)).tolist():
        path = train.path(i)
        with contextlib.suppress(InputError):  # an IDX file, or a fault that loading will report
            if read_header(path).is_deep:
                # Percentiles, as a few dead pixels would hide a narrow range.
                bounds[path] = np.percentile(train.read_pixels(i), (0.05, 99.95))
    if bounds and (levels := np.ptp(list(bounds.values())) + 1) < FEWEST_LEVELS:
        problems.note(
            f"Pictures of more than 8 bits load nearly flat: {printable(min(bounds))} and its like "
            f"get {levels:.0f} of 256 levels. Pass the --pixel-range of the "
            "values that matter; a new run with none chooses one."
        )


def _paths(dataset: Any) -> list[str]:
    """The pictures' files. An IDX file stands for many pictures, and is left out."""
    counts = collections.Counter(dataset.path(i) for i in range(len(dataset)))
    return [path for path, count in counts.items() if count == 1 or has_image_extension(path)]


def _note_shared_pictures(train: list[str], val: list[str], problems: Problems) -> None:
    same: dict[str, str] = {}  # a file of val, and one of train with its bytes
    for first, *others in map(sorted, find_equal_files(train + val)):
        if first < len(train):
            same |= {val[i - len(train)]: train[first] for i in others if i >= len(train)}
    if same:
        copy, original = map(printable, min(same.items()))
        example = copy if copy == original else f"{copy}, which is {original}"
        problems.note(
            f"{len(same):,} of the {len(val):,} validation pictures are also trained on, such as "
            f"{example}. Scores on them are too high, so a new run leaves them out if it has "
            "others. Keep each picture in one split."
        )


def _note_copies(train: Any, val: Any, problems: Problems) -> None:
    trained, scored = _list_names(train), _list_names(val)
    if copies := find_augmented(trained, scored, isinstance(train, BoxedPictures)):
        problems.note(
            f"By their names, {len(copies):,} of the {len(val):,} validation pictures are copies "
            f"of photos that are trained on, such as {printable(val.path(copies[0]))}. Scores on "
            "them are too high, so a new run leaves them out if it has others. Keep the copies of "
            "a photo in one split."
        )


def _list_names(dataset: Any) -> list[Entry]:
    labels = getattr(dataset, "labels", [""] * len(dataset))
    return [Entry(os.path.basename(dataset.path(i)), str(labels[i])) for i in range(len(dataset))]
