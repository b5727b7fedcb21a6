"""Default boxes that are fitted to the objects of a data set, and saved with the weights."""

from __future__ import annotations

import copy
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import chainer
import numpy as np
from chainercv.links.model.ssd import SSD

from chainer_mgpu._runtime.serializing import optional
from chainer_mgpu.checkpoint.storage.discovery import read_source
from chainer_mgpu.detection.coding import tile_of
from chainer_mgpu.detection.ssd.coder import BoxCoder
from chainer_mgpu.errors import InputError

Source = str | os.PathLike[str] | None

BOXES_PER_CELL = 4
_KEY = "box_shapes"
_MOST_PICTURES = 2000
_FEWEST_OBJECTS = 3  # a feature map with fewer keeps its standard boxes
_CELLS_PER_OBJECT = 2  # an object goes to the coarsest map on which its side spans so many cells
_ZOOMS = (0.8, 1.0, 1.25)  # about what augmentation does, and it keeps equal objects' boxes apart
_ROUNDS = 30


class AdjustableSSD(SSD):
    """An ``SSD`` whose default boxes can take other shapes, which it saves and loads.

    Attributes:
        box_shapes: For each feature map, four ``(height, width)`` as shares of the input's side.
            None stands for the standard boxes, and a file then holds only the weights.
    """

    optional_keys = (_KEY,)
    coder: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.box_shapes: list[Any] | None = None
        self._standard_shapes = self._shapes_in_use().tolist()

    def set_box_shapes(self, shapes: Any) -> None:
        """Use these default boxes, or the standard ones for None."""
        expected = np.shape(self._standard_shapes)
        shares = np.array(self._standard_shapes if shapes is None else shapes, np.float64)
        if shares.shape != expected or not (np.isfinite(shares) & (shares > 0)).all():
            raise InputError(f"{_KEY} must be {expected} positive numbers")
        if shapes is None and self.box_shapes is None:
            return
        self.box_shapes = None if shapes is None else shares.tolist()
        boxes = BoxCoder.of(self).default_bbox.copy()
        cells = np.square(self.extractor.grids)
        boxes[:, 2:] = np.repeat(shares * self.insize, cells, axis=0).reshape(-1, 2)
        self.coder = copy.copy(self.coder)  # Link.copy shares it
        self.coder._default_bbox = self.device.send(boxes)

    def copyparams(self, link: chainer.Link, copy_persistent: bool = True) -> None:
        super().copyparams(link, copy_persistent)
        if copy_persistent:  # the weights mean something only with their own boxes
            self.set_box_shapes(getattr(link, "box_shapes", None))

    def _shapes_in_use(self) -> np.ndarray:
        sizes = BoxCoder.of(self).default_bbox[:, 2:].reshape(-1, BOXES_PER_CELL, 2)
        cells = np.square(self.extractor.grids)
        return sizes[np.cumsum(cells) - cells] / self.insize

    def serialize(self, serializer: chainer.AbstractSerializer) -> None:
        super().serialize(serializer)
        if isinstance(serializer, chainer.Deserializer):
            self.set_box_shapes(optional(serializer, _KEY, None))
        elif self.box_shapes is not None:
            serializer(_KEY, np.array(self.box_shapes))


def choose_default_boxes(
    model: Any,
    dataset: Any,
    choice: str | None = None,
    *,
    quarter_turns: bool = False,
    resume_from: Sequence[Source] = (),
    pretrained: Source = None,
) -> str:
    """Fit the default boxes of ``ssd-tiny`` or ``ssd-resnet18`` to the data, if the run is new.

    Call it before making the ``TrainingSet``. The model's files keep the boxes.

    Args:
        model: From ``build_model``. Other networks keep their own boxes.
        dataset: A ``DetectionDataset``.
        choice: ``"fitted"``, ``"standard"`` or None for the usual choice.
        quarter_turns: Whether training also turns the pictures on their side.
        resume_from: Checkpoints or their folders. The first that exists gives its boxes.
        pretrained: What ``load_pretrained`` has loaded. An earlier run's boxes then stay, unless
            there is a ``choice``.

    Returns:
        ``"fitted"`` or ``"standard"``: what the model has now.
    """
    if choice not in (None, "fitted", "standard"):
        raise InputError(f"The default boxes cannot be {choice!r}. Use fitted or standard.")
    if not isinstance(model, AdjustableSSD):
        if choice == "fitted":
            raise InputError(
                "Only ssd-tiny and ssd-resnet18 can fit their default boxes. Use one of them, or "
                "leave out --default-boxes."
            )
        return "standard"

    if any(_take_saved_boxes(model, source) for source in resume_from):
        if choice not in (None, _kind_of_boxes(model)):
            raise InputError(
                f"--default-boxes {choice}: the run to resume has {_kind_of_boxes(model)} ones. "
                "Leave out the flag, or start afresh in another --out."
            )
    elif choice == "standard":
        model.set_box_shapes(None)
    elif choice == "fitted" or not _is_whole_network(pretrained):
        _fit(model, dataset, quarter_turns)
    return _kind_of_boxes(model)


def _kind_of_boxes(model: AdjustableSSD) -> str:
    return "standard" if model.box_shapes is None else "fitted"


def _is_whole_network(pretrained: Source) -> bool:
    if pretrained is None or pretrained in ("none", "imagenet"):
        return False
    return Path(pretrained).suffix.lower() != ".safetensors"


def _fit(model: AdjustableSSD, dataset: Any, quarter_turns: bool) -> None:
    shares, label = object_shares(dataset, tile_of(model))
    weight = 1 / np.bincount(label)[label]  # a rare class counts as much as a common one
    if quarter_turns:
        shares, weight = np.vstack((shares, shares[:, ::-1])), np.tile(weight, 2)

    side = np.sqrt(shares.prod(axis=1))
    smallest_sides = _CELLS_PER_OBJECT / np.array(model.extractor.grids[1:])
    level = np.searchsorted(smallest_sides, side, side="right")
    shapes = np.array(model._standard_shapes)
    for number in range(len(shapes)):
        own = level == number
        if own.sum() >= _FEWEST_OBJECTS:
            zoomed = np.vstack([shares[own] * zoom for zoom in _ZOOMS])
            shapes[number] = np.exp(_cluster(np.log(zoomed), np.tile(weight[own], len(_ZOOMS))))
    model.set_box_shapes(shapes.round(6))


def object_shares(dataset: Any, tile: int | None) -> tuple[np.ndarray, np.ndarray]:
    """The ``(N, 2)`` sizes of the objects as shares of what the network sees, and their labels."""
    shares, labels = [], []
    for i in range(0, len(dataset), len(dataset) // _MOST_PICTURES + 1):
        bbox, label, difficult = dataset.annotation(i)
        size = bbox[~difficult, 2:] - bbox[~difficult, :2]
        shares.append(size / np.array(tile or dataset.picture_size(i), np.float64))
        labels.append(label[~difficult])
    return np.vstack(shares).clip(1e-4, 1), np.concatenate(labels)


def _cluster(points: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Weighted k-means of log sizes, smallest first. It draws no random number."""
    order = np.argsort(points.sum(axis=1), kind="stable")
    quantiles = (np.arange(BOXES_PER_CELL) + 0.5) / BOXES_PER_CELL
    centers = points[order[np.searchsorted(np.cumsum(weight[order]), quantiles * weight.sum())]]
    for _ in range(_ROUNDS):
        nearest = np.square(points[:, None] - centers).sum(axis=2).argmin(axis=1)
        for number in np.unique(nearest):
            own = nearest == number
            centers[number] = np.average(points[own], axis=0, weights=weight[own])
    return centers[np.argsort(centers.sum(axis=1), kind="stable")]


def _take_saved_boxes(model: AdjustableSSD, source: Source) -> bool:
    """Give ``model`` the default boxes of a file or a run, and say whether that has any."""
    if not source:
        return False
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the Checkpointer reports damaged files
            values = read_source(Path(source)).values
    except InputError:  # nothing to resume, or a wrong file, which the Checkpointer refuses
        return False
    saved = (value for key, value in values.items() if key.split("/")[-1] == _KEY)
    model.set_box_shapes(next(saved, None))
    return True
