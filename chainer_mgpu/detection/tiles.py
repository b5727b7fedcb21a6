"""Windows of a full-size picture: drawn at random to train on, and in a grid to predict on."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from chainer_mgpu.detection.boxes import iou_matrix

OVERLAP = 0.25  # of a window's side, at least
LARGEST_OBJECT = 0.4  # of a window's side; the parts of a larger one may not merge
_MARGIN = 0.1  # of a window's side: a box centred nearer to an inner edge is the neighbour's
_AT_THE_EDGE = 0.03  # of a window's side: a box that ends nearer to an edge may be cut by it
_SAME_OBJECT = 0.5  # the IoU of two windows' boxes, within what both windows show
_ON_AN_OBJECT = 0.75  # the share of training windows


def window_starts(length: int, tile: int) -> list[int]:
    """Where the windows begin along one side: evenly spread, from edge to edge."""
    if length <= tile:
        return [0]
    steps = math.ceil((length - tile) / (tile * (1 - OVERLAP)))
    return [i * (length - tile) // steps for i in range(steps + 1)]


def window_corners(shape: tuple[int, int], tile: int) -> list[tuple[int, int]]:
    """The ``(top, left)`` of the windows that cover a picture."""
    return list(itertools.product(window_starts(shape[0], tile), window_starts(shape[1], tile)))


def cut(pixels: np.ndarray, corner: tuple[int, int], tile: int, fill: np.ndarray) -> np.ndarray:
    """A ``(tile, tile, 3)`` window of ``(H, W, 3)`` pixels. ``fill`` pads a smaller picture."""
    top, left = corner
    part = pixels[top : top + tile, left : left + tile]
    window = np.empty((tile, tile, 3), pixels.dtype)
    window[:] = np.rint(fill)
    window[: part.shape[0], : part.shape[1]] = part
    return window


def belongs_to_window(
    bbox: np.ndarray, corner: tuple[int, int], tile: int, shape: tuple[int, int]
) -> np.ndarray:
    """Which ``(R, 4)`` boxes, in the picture's pixels, no other window sees more of."""
    start, end = np.array(corner), np.array(corner) + tile
    low = np.where(start > 0, start + _MARGIN * tile, 0)
    high = np.where(end < shape, end - _MARGIN * tile, shape)
    center = (bbox[:, :2] + bbox[:, 2:]) / 2
    return ((low <= center) & (center <= high)).all(axis=1)


def complete_cut_boxes(
    found: Sequence[tuple[np.ndarray, np.ndarray, np.ndarray]],
    corners: Sequence[tuple[int, int]],
    tile: int,
) -> list[np.ndarray]:
    """Each window's boxes, where a side that its edge cuts reaches as far as a neighbour sees it.

    ``found`` has ``(bbox, label, score)`` for each window, in the picture's pixels. The parts of an
    object thus become equal boxes, of which suppression keeps one.
    """
    windows = np.hstack((corners, np.add(corners, tile))).astype(np.float32)
    outwards = np.array([-1, -1, 1, 1])
    completed = [bbox.copy() for bbox, _, _ in found]
    for window, (bbox, label, _), whole in zip(windows, found, completed, strict=True):
        is_cut = (window - bbox) * outwards < _AT_THE_EDGE * tile
        for other in np.flatnonzero((abs(windows - window) < tile).all(axis=1)).tolist():
            sides = is_cut & ((windows[other] - window) * outwards > 0)
            rows = np.flatnonzero(sides.any(axis=1))
            theirs, their_label, their_score = found[other]
            if not len(rows) or not len(theirs):
                continue
            low = np.tile(np.maximum(window[:2], windows[other, :2]), 2)
            high = np.tile(np.minimum(window[2:], windows[other, 2:]), 2)
            agree = iou_matrix(bbox[rows].clip(low, high), theirs.clip(low, high)) >= _SAME_OBJECT
            agree &= label[rows, None] == their_label
            best = theirs[(agree * their_score).argmax(axis=1)]
            grows = (
                sides[rows]
                & agree.any(axis=1, keepdims=True)
                & ((best - whole[rows]) * outwards > 0)
            )
            whole[rows] = np.where(grows, best, whole[rows])
    return completed


def draw_window(
    pixels: np.ndarray, bbox: np.ndarray, label: np.ndarray, tile: int, fill: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A random window with the objects whose centres it holds. Most are drawn around an object."""
    last = np.maximum(np.array(pixels.shape[:2]) - tile, 0)
    center = (bbox[:, :2] + bbox[:, 2:]) / 2
    if len(bbox) and np.random.random() < _ON_AN_OBJECT:
        start = center[np.random.randint(len(bbox))] - np.random.uniform(0.05, 0.95, 2) * tile
    else:  # drawn past the edges, or the outermost pixels would hardly ever be seen
        start = np.random.uniform(-tile / 2, last + tile / 2)
    top, left = np.clip(start, 0, last).astype(int).tolist()

    inside = ((center >= (top, left)) & (center < (top + tile, left + tile))).all(axis=1)
    moved = np.clip(bbox[inside] - (top, left, top, left), 0, tile).astype(np.float32)
    return cut(pixels, (top, left), tile, fill), moved, label[inside]
