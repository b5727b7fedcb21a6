"""Images in, detections out, on whatever device the model is."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import chainer
import numpy as np
from chainercv.links.model.ssd import SSD

from chainer_mgpu._runtime.messages import warn
from chainer_mgpu.detection import tiles
from chainer_mgpu.detection.boxes import choose_boxes, suppress_by_class
from chainer_mgpu.detection.coding import coder_of, fitting_of, tile_of
from chainer_mgpu.detection.fpn.network import FPN
from chainer_mgpu.detection.ssd.default_boxes import object_shares
from chainer_mgpu.detection.ssd.loss import weight_dtype

# Far above what a trained model passes at a score of 0.01. An untrained SSD300 passes 170,000.
MAX_CANDIDATES = 20_000
_FEWEST_CANDIDATES = 200  # of one window, however many windows share the picture's limit
_PIXELS_AT_ONCE = 2**19  # of windows, in one forward pass


class Detections(NamedTuple):
    """The objects found in one image.

    Attributes:
        bbox: ``(R, 4)`` float32 ``(y_min, x_min, y_max, x_max)`` in the image's pixels.
        label: ``(R,)`` int32.
        score: ``(R,)`` float32.
    """

    bbox: np.ndarray
    label: np.ndarray
    score: np.ndarray

    def select(self, rows: np.ndarray) -> Detections:
        """The objects that a mask or an array of indices picks."""
        return Detections(self.bbox[rows], self.label[rows], self.score[rows])


def detect(
    model: Any, imgs: Sequence[np.ndarray], max_candidates: int | None = MAX_CANDIDATES
) -> list[Detections]:
    """Do what ``SSD.predict`` does, with the model's thresholds, but decode on the host.

    Unlike ``predict`` it works after ``to_device`` and in half precision, and keeps detections
    whose logits overflow a plain softmax. A detector with a ``predict`` of its own uses that.
    After :func:`use_tiles`, each image is searched in overlapping windows.

    Args:
        model: From ``build_model``, or a ChainerCV detector.
        imgs: ``(3, H, W)`` RGB images with values from 0 to 255.
        max_candidates: How many (box, class) pairs of an image enter non-maximum suppression,
            best first, or None for all. A score above 0.5 always does.
    """
    if len(imgs) == 0:
        return []
    tile = tile_of(model)
    if tile:
        return [_detect_in_windows(model, img, tile, max_candidates) for img in imgs]
    return _detect_whole(model, imgs, max_candidates)


def use_tiles(model: Any, tile: int | None, dataset: Any = None) -> None:
    """Have ``model`` work on windows of ``tile`` pixels, or on whole pictures for None.

    ``TrainingSet``, :func:`detect` and ``DetectionEvaluator`` follow it. With the training
    ``dataset``, it warns of objects that are too large for the windows.
    """
    model.tile = tile
    if not tile or dataset is None:
        return
    longest = object_shares(dataset, tile)[0].max(axis=1)
    too_large = np.count_nonzero(longest > tiles.LARGEST_OBJECT)
    if too_large:
        warn(
            f"--tile {tile}: {too_large} of {len(longest)} objects are longer than "
            f"{tiles.LARGEST_OBJECT * tile:.0f} px, so they may be found in parts. Use a larger "
            "--tile, with a --size to scale it down to."
        )


def _detect_in_windows(
    model: Any, img: np.ndarray, tile: int, max_candidates: int | None
) -> Detections:
    pixels, shape = img.transpose(1, 2, 0), img.shape[1:]
    corners = tiles.window_corners(shape, tile)
    fitting = fitting_of(model)
    fill = fitting.fill
    at_once = max(1, _PIXELS_AT_ONCE // math.prod(fitting.size))
    in_a_window = None
    if max_candidates is not None:
        in_a_window = max(max_candidates // len(corners), _FEWEST_CANDIDATES)
    seen = []
    for first in range(0, len(corners), at_once):
        batch = corners[first : first + at_once]
        windows = [tiles.cut(pixels, corner, tile, fill).transpose(2, 0, 1) for corner in batch]
        for corner, found in zip(batch, _detect_whole(model, windows, in_a_window), strict=True):
            seen.append(found._replace(bbox=found.bbox + np.tile(corner, 2).astype(np.float32)))
    parts, completed = [], tiles.complete_cut_boxes(seen, corners, tile)
    for corner, found, bbox in zip(corners, seen, completed, strict=True):
        own = tiles.belongs_to_window(found.bbox, corner, tile, shape)
        parts.append(found._replace(bbox=bbox).select(own))
    found = Detections(*map(np.concatenate, zip(*parts, strict=True)))
    found = found.select(np.argsort(found.label, kind="stable"))
    if model.nms_thresh is None:
        return found
    return found.select(suppress_by_class(found.bbox, found.label, found.score, model.nms_thresh))


def _detect_whole(
    model: Any, imgs: Sequence[np.ndarray], max_candidates: int | None
) -> list[Detections]:
    device = model.device
    with chainer.using_device(device):
        if _predicts_by_itself(model):
            found = zip(*model.predict(imgs), strict=True)
            return [Detections(*map(chainer.backends.cuda.to_cpu, arrays)) for arrays in found]
        coder = coder_of(model)
        x = np.stack([coder.fitting.prepare(img) for img in imgs])
        if isinstance(model, SSD):  # an FPN takes uint8
            x = x.astype(weight_dtype(model))
        with chainer.using_config("train", False), chainer.no_backprop_mode():
            outputs = model(device.send(x))
        offsets, logits = (
            chainer.backends.cuda.to_cpu(y.array).astype(np.float32, copy=False) for y in outputs
        )

    detections = []
    for i, img in enumerate(imgs):
        bbox, scores = coder.decode(offsets[i], logits[i])
        bbox, label, score = choose_boxes(
            bbox, scores, model.nms_thresh, model.score_thresh, max_candidates
        )
        detections.append(Detections(coder.fitting.to_picture(bbox, img.shape[1:]), label, score))
    return detections


def _predicts_by_itself(model: Any) -> bool:
    if isinstance(model, FPN):
        return False
    kind = type(model)
    return kind.predict is not SSD.predict or kind._prepare is not SSD._prepare
