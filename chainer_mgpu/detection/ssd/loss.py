"""SSD's loss, computed without ever waiting for the device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import chainer
import chainer.functions as F
import numpy as np

from chainer_mgpu.detection.ssd.mining import mine_hard_negatives
from chainer_mgpu.detection.ssd.positives import count_positives
from chainer_mgpu.parallel.divisors import divide


def multibox_loss(
    mb_locs: Any,
    mb_confs: Any,
    gt_mb_locs: Any,
    gt_mb_labels: Any,
    k: float = 3,
    *,
    count_empty: bool = False,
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
        count_empty: Count an image with no object as one positive, so that its background is
            learned too. In ChainerCV's loss such an image teaches nothing.

    Returns:
        The localisation loss and the confidence loss, each divided by the number of positives.
    """
    labels = chainer.as_array(gt_mb_labels)
    device = chainer.backend.get_device_from_array(labels)
    dtype = np.promote_types(mb_locs.dtype, np.float32)
    with chainer.using_device(device):
        positive = labels > 0
        least = int(count_empty)
        by_image = device.xp.maximum(positive.sum(axis=1, dtype=dtype), dtype.type(least))
        n_positive = by_image.sum()

        loc_loss = F.huber_loss(F.cast(mb_locs, dtype), F.cast(gt_mb_locs, dtype), 1, reduce="no")
        loc_loss = divide(F.sum(F.sum(loc_loss, axis=2) * positive), n_positive)

        logits = F.reshape(F.cast(mb_confs, dtype), (labels.size, -1))
        conf_loss = F.softmax_cross_entropy(logits, labels.ravel(), reduce="no")
        conf_loss = F.reshape(conf_loss, labels.shape)
        counted = positive | mine_hard_negatives(conf_loss.array, positive, k, least)
        return loc_loss, divide(F.sum(conf_loss * counted), n_positive)


class MultiboxTrainChain(chainer.Chain):
    """An SSD with its loss. It reports ``loss``, ``loss/loc`` and ``loss/conf``.

    Args:
        model: A ChainerCV ``SSD``.
        alpha: The weight of the localisation loss.
        k: How many negatives are mined for each positive.
        count_empty: See :func:`multibox_loss`.
    """

    def __init__(
        self, model: chainer.Link, alpha: float = 1, k: float = 3, *, count_empty: bool = False
    ) -> None:
        super().__init__()
        with self.init_scope():
            self.model = model
        self.alpha = alpha
        self.k = k
        self.count_empty = count_empty

    def shard_weight(self, shard: Sequence[Any]) -> int:
        """What the loss of ``shard`` is divided by."""
        return sum(max(count_positives([example]), int(self.count_empty)) for example in shard)

    def forward(self, imgs: Any, gt_mb_locs: Any, gt_mb_labels: Any) -> chainer.Variable:
        """Return the loss of ``(B, 3, S, S)`` images, less the mean, and their encoded boxes."""
        imgs = chainer.as_array(imgs).astype(weight_dtype(self.model), copy=False)
        mb_locs, mb_confs = self.model(imgs)
        loc_loss, conf_loss = multibox_loss(
            mb_locs, mb_confs, gt_mb_locs, gt_mb_labels, self.k, count_empty=self.count_empty
        )
        loss = loc_loss * self.alpha + conf_loss
        chainer.report({"loss": loss, "loss/loc": loc_loss, "loss/conf": conf_loss}, self)
        return loss


def weight_dtype(model: chainer.Link) -> np.dtype:
    """Return the dtype that an SSD computes in, which its input must have."""
    for weights in model.multibox.params():
        # From the node: a replica that reads the array waits for the last layers' weights.
        if weights.node.dtype is not None:
            return weights.node.dtype
    return chainer.get_dtype()
