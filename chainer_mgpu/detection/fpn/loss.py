"""An FPN's loss. Its shapes are fixed, and it never waits for the device."""

from __future__ import annotations

from typing import Any

import chainer
import chainer.functions as F
import numpy as np

from chainer_mgpu.detection.fpn.coder import IGNORED, MAX_LOG_DISTANCE, PLACES_AN_OBJECT
from chainer_mgpu.parallel.divisors import divide

_BOX_WEIGHT = 2


class FPNTrainChain(chainer.Chain):
    """An ``FPN`` with its loss. It reports ``loss``, ``loss/loc`` and ``loss/conf``."""

    def __init__(self, model: chainer.Link) -> None:
        super().__init__()
        with self.init_scope():
            self.model = model

    def forward(self, imgs: Any, true_distances: Any, labels: Any) -> chainer.Variable:
        log_distances, logits = self.model(imgs)
        loc_loss, conf_loss = fpn_loss(log_distances, logits, true_distances, labels)
        loss = loc_loss + conf_loss
        chainer.report({"loss": loss, "loss/loc": loc_loss, "loss/conf": conf_loss}, self)
        return loss


def fpn_loss(
    log_distances: Any, logits: Any, true_distances: Any, labels: Any
) -> tuple[chainer.Variable, chainer.Variable]:
    """The GIoU loss and the quality focal loss, each as a mean over the crops.

    A place of an object learns its box's IoU as the score of its class, so better boxes rank
    higher. A crop of n objects counts as much as the square root of n crops of one.

    Args:
        log_distances: ``(B, K, 4)``, from the network.
        logits: ``(B, K, n_fg_class)``, from the network.
        true_distances: ``(B, K, 4)``, from ``encode``.
        labels: ``(B, K)``, from ``encode``.
    """
    labels = chainer.as_array(labels)
    device = chainer.backend.get_device_from_array(labels)
    dtype = np.promote_types(logits.dtype, np.float32)
    with chainer.using_device(device):
        xp = device.xp
        is_object = labels >= 0
        n_places = is_object.sum(axis=1, dtype=dtype, keepdims=True)
        weight = (PLACES_AN_OBJECT * xp.maximum(n_places, PLACES_AN_OBJECT)) ** -0.5
        weight = weight * (labels != IGNORED)

        limited = F.clip(F.cast(log_distances, dtype), -MAX_LOG_DISTANCE, MAX_LOG_DISTANCE)
        iou, giou = _overlaps(F.exp(limited), F.cast(true_distances, dtype))
        quality = iou.array * is_object
        loc_loss = F.sum((1 - giou) * (_BOX_WEIGHT * quality * weight))

        logits = F.cast(logits, dtype)
        wanted = (labels[..., None] == xp.arange(logits.shape[2])) * quality[..., None]
        entropy = F.softplus(logits) - logits * wanted
        conf_loss = F.sum(entropy * F.square(F.sigmoid(logits) - wanted) * weight[..., None])
        return divide(loc_loss, len(labels)), divide(conf_loss, len(labels))


def _overlaps(ours: Any, theirs: Any) -> tuple[chainer.Variable, chainer.Variable]:
    """The IoU and the generalised IoU of boxes that are given as distances from the same places."""
    shared = _area(F.minimum(ours, theirs))
    union = _area(ours) + _area(theirs) - shared
    iou = shared / union
    return iou, iou - 1 + union / _area(F.maximum(ours, theirs))


def _area(distances: chainer.Variable) -> chainer.Variable:
    top, left, bottom, right = F.separate(distances, axis=2)
    return F.relu(top + bottom) * F.relu(left + right)  # a small box can lie beside its place
