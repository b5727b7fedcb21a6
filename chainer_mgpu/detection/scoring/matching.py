"""Which detection belongs to which true object, by Pascal VOC's rule."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from chainer_mgpu._scoring.thresholds import ThresholdScores
from chainer_mgpu.detection.boxes import iou_matrix
from chainer_mgpu.detection.scoring.metrics import ImageResult

_IOU = 0.5
_LAST_PIXEL = np.array([0.0, 0, 1, 1])  # VOC counts it as inside the box


class Matches:
    """One picture's detections from the score ``threshold`` on, best first, against its truth.

    Attributes:
        found: Those detections.
        is_right: Which of them are the best detection of a true object of their class.
        is_false: Which are wrong. One on a difficult object is neither.
        is_missed: Which true objects have no right detection, and are not difficult.
    """

    def __init__(self, result: ImageResult, threshold: float = 0) -> None:
        self._result = result
        order = np.argsort(-result.found.score, kind="stable")
        self.found = result.found.select(order[result.found.score[order] >= threshold])
        self._iou = iou_matrix(self.found.bbox + _LAST_PIXEL, result.bbox + _LAST_PIXEL)
        self.is_right = np.zeros(len(self.found.label), bool)
        self.is_false = ~self.is_right
        self.is_missed = ~result.is_difficult
        own_class = self._iou * (self.found.label[:, None] == result.label)
        for row in np.flatnonzero(own_class.max(axis=1, initial=0) >= _IOU):
            target = own_class[row].argmax()
            if self.is_missed[target]:
                self.is_right[row], self.is_false[row], self.is_missed[target] = True, False, False
            elif result.is_difficult[target]:
                self.is_false[row] = False

    @property
    def n_mistakes(self) -> int:
        return int(self.is_false.sum() + self.is_missed.sum())

    def pairs(self, background: int) -> list[tuple[int, int]]:
        """``(true, found)`` classes. A false detection on a missed object is one confusion."""
        truth, is_free = self._result.label, self.is_missed.copy()
        pairs = [(label, label) for label in self.found.label[self.is_right]]
        for row in np.flatnonzero(self.is_false):
            label = self.found.label[row]
            overlap = self._iou[row] * (is_free & (truth != label))
            if overlap.max(initial=0) >= _IOU:
                is_free[overlap.argmax()] = False
                pairs.append((truth[overlap.argmax()], label))
            else:
                pairs.append((background, label))
        return pairs + [(label, background) for label in truth[is_free]]


def score_thresholds(results: Sequence[ImageResult], n_true: np.ndarray) -> ThresholdScores:
    # Better detections match first, so one matching holds at every threshold.
    answers = []
    for matches in map(Matches, results):
        counts = matches.is_right | matches.is_false
        found = matches.found.select(counts)
        answers.append((found.label, found.score, matches.is_right[counts]))
    label, score, is_right = map(np.concatenate, zip(*answers, strict=True))
    return ThresholdScores(label, score, is_right, n_true)


def best_threshold(results: Sequence[ImageResult]) -> float | None:
    """The score threshold with the highest mean F1, or None if no true object is found at any."""
    labels = [label for result in results for label in result.label[~result.is_difficult]]
    if not labels:
        return None
    return score_thresholds(results, np.bincount(labels)).threshold
