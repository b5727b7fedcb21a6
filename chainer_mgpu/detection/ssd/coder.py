"""Boxes to training targets, and network outputs to boxes, in NumPy on the host."""

from __future__ import annotations

from typing import Any

import numpy as np

from chainer_mgpu.detection.augmentation import Augmentation
from chainer_mgpu.detection.boxes import iou_matrix
from chainer_mgpu.detection.fitting import Stretch

_MIN_IOU = 1e-6  # an object that overlaps no default box by more than this is not learned
MAX_LOG_SCALE = 20  # keeps the area of a decoded box inside float32
_SAFE_LOGIT = 60  # exp() of anything within this bound, and the sum over classes, fit float32


class BoxCoder:
    """ChainerCV's ``MultiboxCoder`` for the host: faster, and usable without Chainer.

    Args:
        default_bbox: ``(K, 4)`` default boxes as ``(center_y, center_x, height, width)``.
        variance: The scales of the center offsets and of the log sizes.
        fitting: How a picture enters the network.
    """

    cuts_crops = False

    def __init__(
        self, default_bbox: np.ndarray, variance: tuple[float, float], fitting: Stretch
    ) -> None:
        self.fitting = fitting
        self.default_bbox = np.asarray(default_bbox, dtype=np.float64)
        self.variance = variance
        center, size = self.default_bbox[:, :2], self.default_bbox[:, 2:]
        self._corners = np.asfortranarray(np.hstack((center - size / 2, center + size / 2)))

    @classmethod
    def of(cls, model: Any) -> BoxCoder:
        """Return the coder with the default boxes of a ChainerCV ``SSD``, on whatever device."""
        default_bbox = model.coder._default_bbox
        if not isinstance(default_bbox, np.ndarray):
            with default_bbox.device:
                default_bbox = default_bbox.get()
        fitting = Stretch((model.insize, model.insize), model.mean)
        return cls(default_bbox, model.coder._variance, fitting)

    def targets(
        self, pixels: np.ndarray, bbox: np.ndarray, label: np.ndarray, augmentation: Augmentation
    ) -> tuple[np.ndarray, ...]:
        """``(3, S, S)`` float32 RGB less the mean, and what :meth:`encode` gives."""
        fill = self.fitting.fill
        pixels, bbox, label = augmentation(pixels, bbox, label, self.fitting.size[0], fill)
        img = np.ascontiguousarray(pixels.transpose(2, 0, 1), dtype=np.float32)
        img -= fill[:, None, None]
        return (img, *self.encode(bbox, label))

    def encode(
        self, bbox: np.ndarray, label: np.ndarray, iou_thresh: float = 0.5
    ) -> tuple[np.ndarray, np.ndarray]:
        """Match objects to default boxes.

        Args:
            bbox: ``(R, 4)`` float32 ``(y_min, x_min, y_max, x_max)`` in the network's input.
            label: ``(R,)`` classes from 0.
            iou_thresh: Each object takes its best default box, and any other from this IoU on.

        Returns:
            ``mb_loc``, ``(K, 4)`` float32, and ``mb_label``, ``(K,)`` int32 with 0 for the
            background. Background rows of ``mb_loc`` are zero, so a box with no area is harmless.
        """
        mb_loc = np.zeros(self.default_bbox.shape, dtype=np.float32)
        mb_label = np.zeros(len(self.default_bbox), dtype=np.int32)
        if len(bbox) == 0:
            return mb_loc, mb_label

        owner = _match(iou_matrix(bbox, self._corners), iou_thresh)
        positive = np.flatnonzero(owner >= 0)
        matched, default = bbox[owner[positive]], self.default_bbox[positive]
        size = matched[:, 2:] - matched[:, :2]
        center = matched[:, :2] + size / 2
        mb_loc[positive, :2] = (center - default[:, :2]) / (self.variance[0] * default[:, 2:])
        mb_loc[positive, 2:] = np.log(size / default[:, 2:]) / self.variance[1]
        mb_label[positive] = label[owner[positive]] + 1
        return mb_loc, mb_label

    def decode(self, mb_loc: np.ndarray, mb_conf: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Boxes and scores, from ``(K, 4)`` offsets and logits whose first is the background's."""
        center, size = self.default_bbox[:, :2], self.default_bbox[:, 2:]
        center = center + mb_loc[:, :2] * self.variance[0] * size
        size = size * np.exp(np.minimum(mb_loc[:, 2:] * self.variance[1], MAX_LOG_SCALE))
        top_left = center - size / 2
        return np.hstack((top_left, top_left + size)).astype(np.float32), _softmax(mb_conf).T[1:]


def _match(iou: np.ndarray, iou_thresh: float) -> np.ndarray:
    """Return each default box's object, or -1, from the ``(R, K)`` IoU, which is overwritten."""
    owner = np.full(iou.shape[1], -1)
    close = np.flatnonzero(iou.max(axis=0) >= iou_thresh)
    owner[close] = iou[:, close].argmax(axis=0)

    # Then the best remaining pair is matched, over and over. Only the objects that wanted the
    # default box just taken have to look again.
    wanted = iou.argmax(axis=1)
    best = iou[np.arange(len(iou)), wanted]
    while (top := best.max()) > _MIN_IOU:
        tied = np.flatnonzero(best == top)
        winner = tied[wanted[tied].argmin()]
        taken = wanted[winner]
        owner[taken] = winner
        best[winner], wanted[winner] = 0, -1
        iou[:, taken] = 0
        for loser in np.flatnonzero(wanted == taken):
            wanted[loser] = iou[loser].argmax()
            best[loser] = iou[loser, wanted[loser]]
    return owner


def _softmax(logits: np.ndarray) -> np.ndarray:
    # Shifting only the rows that need it leaves all other scores equal to ChainerCV's, bit for bit.
    logits = np.nan_to_num(logits, nan=np.nan, posinf=1e30, neginf=-1e30)
    top = logits.max(axis=1, keepdims=True)
    score = np.exp(logits - top * (np.abs(top) > _SAFE_LOGIT))
    score /= score.sum(axis=1, keepdims=True)
    return score
