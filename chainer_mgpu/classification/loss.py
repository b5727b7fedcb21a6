"""Cross entropy with class weights, in a form that several devices compute exactly."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import chainer
import chainer.functions as F
import numpy as np

from chainer_mgpu.errors import InputError
from chainer_mgpu.parallel.divisors import divide


def balancing_weights(labels: Sequence[int], n_class: int) -> np.ndarray:
    """``(n_class,)`` float32 weights with which all classes count alike. Examples average 1."""
    counts = np.bincount(labels, minlength=n_class)
    weights = len(labels) / (np.count_nonzero(counts) * np.maximum(counts, 1))
    return weights.astype(np.float32)


class WeightedClassifier(chainer.Chain):
    """``L.Classifier`` with a weight for each class. It reports ``loss`` and ``accuracy``.

    Both are means weighted by the examples' classes.

    Args:
        predictor: Gives ``(B, n_class)`` logits.
        class_weight: A positive weight for each class. With None, all are 1.
    """

    def __init__(
        self, predictor: chainer.Link, class_weight: Sequence[float] | np.ndarray | None = None
    ) -> None:
        super().__init__()
        with self.init_scope():
            self.predictor = predictor
        weights = None if class_weight is None else np.asarray(class_weight, np.float32)
        if weights is not None and not (np.isfinite(weights) & (weights > 0)).all():
            raise InputError(f"Class weights must be positive numbers, not {weights.tolist()}.")
        # A plain attribute, not a persistent: a checkpoint must not undo a change of weights.
        self.class_weight = None if weights is None else tuple(weights.tolist())

    def shard_weight(self, shard: Sequence[Any]) -> float:
        """What the loss of ``shard``, a list of ``(img, label)``, is divided by."""
        if self.class_weight is None:
            return len(shard)
        return sum(self.class_weight[label] for _, label in shard)

    def forward(self, x: Any, label: Any) -> chainer.Variable:
        logits = F.cast(self.predictor(x), np.float32)  # float16 is too coarse for the sums
        losses = F.softmax_cross_entropy(logits, label, reduce="no")
        if self.class_weight is None:
            weight = self.xp.ones(len(label), np.float32)
        else:
            weight = self.xp.asarray(self.class_weight, np.float32)[label]
        total = weight.sum()
        loss = divide(F.sum(losses * weight), total, least=0)
        hits = F.sum(weight * (logits.array.argmax(axis=1) == label))
        accuracy = divide(hits, total, least=0)
        chainer.report({"loss": loss, "accuracy": accuracy}, self)
        return loss
