"""Boxes to training targets, and network outputs to boxes, in NumPy on the host.

A *place* is one cell of one feature map. The network gives each place a score for each class, and
the distances from the place to the top, left, bottom and right of a box, as logarithms of strides.
"""

from __future__ import annotations

import dataclasses
import functools

import numpy as np

from chainer_mgpu._runtime.sizes import Shape
from chainer_mgpu.detection.augmentation import Augmentation
from chainer_mgpu.detection.fitting import Letterbox
from chainer_mgpu.detection.fpn.crops import draw_crop

STRIDES = (8, 16, 32)
BACKGROUND, IGNORED = -1, -2  # the labels of places that have no object to learn
MAX_LOG_DISTANCE = 8.0  # beyond any input, and far from overflowing float32 as an area
PLACES_AN_OBJECT = 9
_CELLS_AN_OBJECT = 4  # an object suits the map on which its side spans so many cells


@dataclasses.dataclass(frozen=True)
class PlaceCoder:
    """The host's side of an ``FPN`` whose input is fitted thus, and which trains on such crops."""

    fitting: Letterbox
    crop: Shape
    cuts_crops = True

    def targets(
        self, pixels: np.ndarray, bbox: np.ndarray, label: np.ndarray, augmentation: Augmentation
    ) -> tuple[np.ndarray, ...]:
        """A ``(3, h, w)`` uint8 crop, and what :func:`encode` gives for it."""
        pixels, bbox, label = draw_crop(pixels, bbox, label, self.fitting, self.crop, augmentation)
        return (np.ascontiguousarray(pixels.transpose(2, 0, 1)), *encode(bbox, label, self.crop))

    def decode(self, distances: np.ndarray, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        points, strides = places(self.fitting.size)
        reach = np.exp(np.minimum(distances, MAX_LOG_DISTANCE)) * strides[:, None]
        with np.errstate(over="ignore"):
            scores = 1 / (1 + np.exp(-logits.T))
        return np.hstack((points - reach[:, :2], points + reach[:, 2:])), scores


@functools.lru_cache(maxsize=8)
def places(shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    """The ``(K, 2)`` points ``(y, x)`` and ``(K,)`` strides, map by map and row by row.

    A point is the centre of its cell's first pixel, around which a ResNet's view is centred.
    """
    grids = [np.mgrid[: shape[0] : step, : shape[1] : step].reshape(2, -1).T for step in STRIDES]
    strides = np.repeat(STRIDES, [len(grid) for grid in grids])
    return np.vstack(grids).astype(np.float32) + 0.5, strides.astype(np.float32)


def encode(bbox: np.ndarray, label: np.ndarray, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    """Give each object its places. A negative label marks a difficult object.

    Returns:
        ``(K, 4)`` float32 distances in strides, and ``(K,)`` int32 labels. The spare places within
        a difficult object are ``IGNORED``.
    """
    points, strides = places(shape)
    distances = np.ones((len(points), 4), np.float32)
    labels = np.full(len(points), BACKGROUND, np.int32)
    for box in bbox[label < 0]:
        labels[((box[:2] <= points) & (points <= box[2:])).all(axis=1)] = IGNORED

    bbox, label = bbox[label >= 0], label[label >= 0]
    owner = assign(bbox, points, strides)
    taken = np.flatnonzero(owner >= 0)
    own = bbox[owner[taken]]
    distances[taken] = np.hstack((points[taken] - own[:, :2], own[:, 2:] - points[taken]))
    distances[taken] /= strides[taken, None]
    labels[taken] = label[owner[taken]]
    return distances, labels


def assign(bbox: np.ndarray, points: np.ndarray, strides: np.ndarray) -> np.ndarray:
    """The index of each place's object, or -1.

    An object asks for the places within it that are nearest to its centre, on the maps that suit
    its size. A place that two ask for goes to the one that it suits better.
    """
    owner = np.full(len(points), -1)
    lowest = np.full(len(points), np.inf)
    for i, box in enumerate(bbox):
        half = np.maximum((box[2:] - box[:2]) / 2, STRIDES[0] / 2)  # so that it holds a place
        offsets = (points - (box[:2] + box[2:]) / 2) / half
        within = np.flatnonzero((np.abs(offsets) <= 1).all(axis=1))
        suited = np.clip(2 * np.sqrt(half.prod()) / _CELLS_AN_OBJECT, STRIDES[0], STRIDES[-1])
        cost = np.hypot(*offsets[within].T) + np.abs(np.log2(strides[within] / suited))
        best = np.argsort(cost, kind="stable")[:PLACES_AN_OBJECT]
        won = best[cost[best] < lowest[within[best]]]
        owner[within[won]], lowest[within[won]] = i, cost[won]
    return owner
