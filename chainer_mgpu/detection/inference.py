"""Images in, detections out, on whatever device the model is."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import chainer
import numpy as np
from chainercv.links.model.ssd import SSD
from chainercv.transforms import resize_bbox

from chainer_mgpu.detection.coder import BoxCoder
from chainer_mgpu.detection.loss import weight_dtype

# Far above what a trained model passes at a score of 0.01. An untrained SSD300 passes 170,000.
MAX_CANDIDATES = 20_000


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


def detect(
    model: Any, imgs: Sequence[np.ndarray], max_candidates: int | None = MAX_CANDIDATES
) -> list[Detections]:
    """Do what ``SSD.predict`` does, with the model's thresholds, but decode on the host.

    Unlike ``predict`` it works after ``to_device`` and in half precision, and keeps detections
    whose logits overflow a plain softmax. A detector with a ``predict`` of its own uses that.

    Args:
        model: A ChainerCV detector.
        imgs: ``(3, H, W)`` RGB images with values from 0 to 255.
        max_candidates: How many (box, class) pairs of an image enter non-maximum suppression,
            best first, or None for all. A score above 0.5 always does.
    """
    if len(imgs) == 0:
        return []
    device = model.device
    with chainer.using_device(device):
        if type(model).predict is not SSD.predict:
            found = zip(*model.predict(imgs), strict=True)
            return [Detections(*map(chainer.backends.cuda.to_cpu, arrays)) for arrays in found]
        x = np.stack([model._prepare(img) for img in imgs]).astype(weight_dtype(model))
        with chainer.using_config("train", False), chainer.no_backprop_mode():
            outputs = model(device.send(x))
        mb_locs, mb_confs = (
            chainer.backends.cuda.to_cpu(y.array).astype(np.float32, copy=False) for y in outputs
        )

    coder = BoxCoder.of(model)
    detections = []
    for img, mb_loc, mb_conf in zip(imgs, mb_locs, mb_confs, strict=True):
        bbox, label, score = coder.decode(
            mb_loc, mb_conf, model.nms_thresh, model.score_thresh, max_candidates
        )
        bbox = resize_bbox(bbox, (model.insize, model.insize), img.shape[1:])
        detections.append(Detections(bbox, label, score))
    return detections
