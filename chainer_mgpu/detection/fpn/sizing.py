"""The input's size and the training crop, from the pictures' shapes and their boxes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from chainer_mgpu._runtime.sizes import Shape

CPU_CROP, CPU_PIXELS = 192, 448**2  # what a CPU affords in a run of minutes
_MULTIPLE = 32  # the coarsest stride
_SMALLEST, _LARGEST = 64, 4096
_LARGE, _SMALL = 0.9, 0.25  # the quantiles that stand for the large and for the small objects
_SHARE_OF_CROP = 0.75  # that a large object takes, which leaves room for its surroundings
_ENOUGH_PIXELS = 16  # a side, for a small object
_MOST_GROWTH = 4 / 3  # of the crop, for the sake of small objects
_MOST_ENLARGING = 1.25


def choose_size(dataset: Any, crop: int = CPU_CROP, most_pixels: int = CPU_PIXELS) -> Shape:
    """The pictures' shape, at the scale at which large objects just fit a crop of that side.

    Small objects can raise the scale somewhat. It is held to ``most_pixels``, and pictures are
    not much enlarged.
    """
    shapes, sides, weights = _objects(dataset)
    if not len(sides):
        return crop, crop
    proportions = np.quantile(shapes / shapes.max(axis=1, keepdims=True), _LARGE, axis=0)
    scales = (proportions / shapes).min(axis=1)  # of each object, at a long side of one pixel
    sides = sides * scales[:, None]

    for_large = _SHARE_OF_CROP * crop / _quantile(sides.max(axis=1), weights, _LARGE)
    for_small = _ENOUGH_PIXELS / _quantile(np.sqrt(sides.prod(axis=1)), weights, _SMALL)
    long_side = np.clip(for_small, for_large, _MOST_GROWTH * for_large)
    enlarged = max(_MOST_ENLARGING / np.median(scales), crop * _SHARE_OF_CROP)
    long_side = min(long_side, enlarged, math.sqrt(most_pixels / proportions.prod()), _LARGEST)
    height, width = (_round(side) for side in long_side * proportions)
    return height, width


def choose_crop(dataset: Any, size: Shape, tile: int | None, crop: int) -> Shape:
    """A crop of that side, or a larger one if the objects need it, but within ``size``."""
    shapes, sides, weights = _objects(dataset)
    if len(sides):
        scales = min(size) / tile if tile else (size / shapes).min(axis=1)
        large = _quantile(sides.max(axis=1) * scales, weights, _LARGE)
        crop = max(crop, _MULTIPLE * int(large / _SHARE_OF_CROP / _MULTIPLE))
    return min(crop, size[0]), min(crop, size[1])


def _objects(dataset: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each object: its picture's shape, its own, and a weight that evens classes."""
    shapes, sides, labels = [], [], []
    for i in range(len(dataset)):
        bbox, label, difficult = dataset.annotation(i)
        sides.append((bbox[:, 2:] - bbox[:, :2])[~difficult])
        shapes.append(np.broadcast_to(dataset.picture_size(i), sides[-1].shape))
        labels.append(label[~difficult])
    label = np.concatenate(labels)
    return np.vstack(shapes), np.vstack(sides), 1 / np.bincount(label)[label]


def _quantile(values: np.ndarray, weights: np.ndarray, share: float) -> float:
    order = np.argsort(values)
    return values[order[np.searchsorted(np.cumsum(weights[order]), share * weights.sum())]]


def _round(side: float) -> int:
    return max(_SMALLEST, _MULTIPLE * round(side / _MULTIPLE))
