"""Training crops, in which objects have about the size that prediction will see."""

from __future__ import annotations

import cv2
import numpy as np

from chainer_mgpu._runtime.sizes import Shape
from chainer_mgpu.detection.augmentation import Augmentation, turn
from chainer_mgpu.detection.fitting import Letterbox

_ON_AN_OBJECT = 0.9  # the share of crops
_LEAST_VISIBLE = 0.3  # of an object's area; a smaller part is background
_JITTER = 4  # pixels; without it, objects near an edge would always meet the grid alike


def draw_crop(
    pixels: np.ndarray,
    bbox: np.ndarray,
    label: np.ndarray,
    fitting: Letterbox,
    crop: Shape,
    augmentation: Augmentation,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A random ``(*crop, 3)`` uint8 part of the fitted picture, with its boxes and labels."""
    extent = np.array(fitting.extent(pixels.shape[:2]))
    zoom = (augmentation.max_expand / augmentation.min_crop) ** np.random.uniform(-0.5, 0.5)
    bbox = fitting.to_input(bbox, pixels.shape[:2]) * zoom
    pixels = fitting.shrink(pixels)

    n_turns = augmentation.draw_turns()
    window = np.array(crop[::-1] if n_turns % 2 else crop)
    start = _draw_start(bbox[label >= 0], extent * zoom, window)
    scale = extent * zoom / pixels.shape[:2]
    shift = (scale - 1) / 2 - start  # OpenCV counts from a pixel's centre, and boxes from its edge
    matrix = np.array([[scale[1], 0, shift[1]], [0, scale[0], shift[0]]])
    pixels = cv2.warpAffine(
        pixels, matrix, window[::-1].tolist(), borderValue=fitting.fill.tolist()
    )

    corners = bbox.reshape(-1, 2, 2) - start
    visible = corners.clip(0, window)
    kept = _area(visible) > _LEAST_VISIBLE * np.minimum(_area(corners), window.prod())
    pixels, visible = augmentation.mirror(augmentation.distort(pixels), visible[kept])
    pixels, visible = turn(pixels, visible, n_turns)
    return pixels, visible.reshape(-1, 4).astype(np.float32), label[kept]


def _draw_start(bbox: np.ndarray, extent: np.ndarray, window: np.ndarray) -> np.ndarray:
    """The window's top left corner. Most windows hold one object whole, if they can."""
    if len(bbox) and np.random.random() < _ON_AN_OBJECT:
        box = bbox[np.random.randint(len(bbox))]
        start = np.random.uniform(box[2:] - window, box[:2])
    else:  # drawn past the edges, or the outermost pixels would hardly ever be seen
        start = np.random.uniform(-window / 2, extent - window / 2)
    spare = extent - window
    start = start.clip(np.minimum(spare, 0), np.maximum(spare, 0))
    return start + np.random.uniform(-_JITTER, _JITTER, 2)


def _area(corners: np.ndarray) -> np.ndarray:
    return (corners[:, 1] - corners[:, 0]).prod(axis=1)
