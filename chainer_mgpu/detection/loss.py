"""SSD's loss, computed without ever waiting for the device."""

from __future__ import annotations

from typing import Any

import chainer
import chainer.functions as F
import numpy as np

from chainer_mgpu.detection.mining import mine_hard_negatives


def multibox_loss(
    mb_locs: Any, mb_confs: Any, gt_mb_locs: Any, gt_mb_labels: Any, k: float = 3
) -> tuple[chainer.Variable, chainer.Variable]:
    """Return ChainerCV's ``multibox_loss``, with no host synchronisation and no sort.

    Half-precision outputs are summed in float32. With no positives both losses, and their
    gradients, are zero. Of negatives with exactly equal losses, the first are mined.

    Args:
        mb_locs: ``(B, K, 4)`` predicted offsets.
        mb_confs: ``(B, K, n_fg_class + 1)`` predicted logits, the background first.
        gt_mb_locs: ``(B, K, 4)`` true offsets.
        gt_mb_labels: ``(B, K)`` int32 true classes, 0 for the background.
        k: How many negatives are mined for each positive of the same image.

    Returns:
        The localisation loss and the confidence loss, each divided by the number of positives.
    """
    labels = chainer.as_array(gt_mb_labels)
    device = chainer.backend.get_device_from_array(labels)
    dtype = np.promote_types(mb_locs.dtype, np.float32)
    with chainer.using_device(device):
        positive = labels > 0
        n_positive = device.xp.maximum(positive.sum(dtype=dtype), dtype.type(1))

        loc_loss = F.huber_loss(F.cast(mb_locs, dtype), F.cast(gt_mb_locs, dtype), 1, reduce="no")
        loc_loss = F.sum(F.sum(loc_loss, axis=2) * (positive / n_positive))

        logits = F.reshape(F.cast(mb_confs, dtype), (labels.size, -1))
        conf_loss = F.softmax_cross_entropy(logits, labels.ravel(), reduce="no")
        conf_loss = F.reshape(conf_loss, labels.shape)
        counted = positive | mine_hard_negatives(conf_loss.array, positive, k)
        return loc_loss, F.sum(conf_loss * (counted / n_positive))


class MultiboxTrainChain(chainer.Chain):
    """An SSD with its loss. It reports ``loss``, ``loss/loc`` and ``loss/conf``.

    Args:
        model: A ChainerCV ``SSD``.
        alpha: The weight of the localisation loss.
        k: How many negatives are mined for each positive.
    """

    def __init__(self, model: chainer.Link, alpha: float = 1, k: float = 3) -> None:
        super().__init__()
        with self.init_scope():
            self.model = model
        self.alpha = alpha
        self.k = k

    def forward(self, imgs: Any, gt_mb_locs: Any, gt_mb_labels: Any) -> chainer.Variable:
        """Return the loss of ``(B, 3, S, S)`` images, less the mean, and their encoded boxes."""
        imgs = chainer.as_array(imgs).astype(weight_dtype(self.model), copy=False)
        mb_locs, mb_confs = self.model(imgs)
        loc_loss, conf_loss = multibox_loss(mb_locs, mb_confs, gt_mb_locs, gt_mb_labels, self.k)
        loss = loc_loss * self.alpha + conf_loss
        chainer.report({"loss": loss, "loss/loc": loc_loss, "loss/conf": conf_loss}, self)
        return loss


def weight_dtype(model: chainer.Link) -> np.dtype:
    """Return the dtype that an SSD computes in, which its input must have."""
    weights = next(model.multibox.params(include_uninit=False), None)
    return chainer.get_dtype() if weights is None else weights.dtype
