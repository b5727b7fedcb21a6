"""Overlap and non-maximum suppression of boxes ``(y_min, x_min, y_max, x_max)``, in NumPy."""

from __future__ import annotations

import numpy as np

_BLOCK = 128  # boxes compared at a time: few Python steps, and matrices that stay in the cache


def iou_matrix(bbox_a: np.ndarray, bbox_b: np.ndarray) -> np.ndarray:
    """Return the ``(A, B)`` intersection over union of ``(A, 4)`` and ``(B, 4)`` float boxes.

    It rounds as ``chainercv.utils.bbox_iou`` does, so ties fall the same way. It is fastest with
    the longer array second. Two boxes with no area have an IoU of 0.
    """
    top_a, left_a, bottom_a, right_a = bbox_a.T[:, :, None]
    top_b, left_b, bottom_b, right_b = np.ascontiguousarray(bbox_b.T)
    overlap = np.minimum(bottom_a, bottom_b)
    overlap -= np.maximum(top_a, top_b)
    width = np.minimum(right_a, right_b)
    width -= np.maximum(left_a, left_b)
    overlap *= overlap > 0
    width *= width > 0
    overlap *= width
    area_a = (bottom_a - top_a) * (right_a - left_a)
    area_b = (bottom_b - top_b) * (right_b - left_b)
    union = np.add(area_a, area_b, out=width)
    union -= overlap
    union[union <= 0] = 1
    overlap /= union
    return overlap


def suppress(bbox: np.ndarray, score: np.ndarray, thresh: float) -> np.ndarray:
    """Return the indices that greedy non-maximum suppression keeps, best first.

    Args:
        bbox: ``(R, 4)`` float boxes.
        score: ``(R,)`` scores.
        thresh: A box goes when its IoU with a better box that was kept reaches this.
    """
    order = score.argsort()[::-1]
    kept = [order[:0]]
    while len(order):
        block, order = order[:_BLOCK], order[_BLOCK:]
        overlaps = np.triu(iou_matrix(bbox[block], bbox[block]) >= thresh, k=1)
        alive = np.ones(len(block), dtype=bool)
        for i in np.flatnonzero(overlaps.any(axis=1)):
            if alive[i]:
                alive &= ~overlaps[i]
        kept.append(block[alive])
        order = order[iou_matrix(bbox[kept[-1]], bbox[order]).max(axis=0) < thresh]
    return np.concatenate(kept)


def suppress_by_class(
    bbox: np.ndarray, label: np.ndarray, score: np.ndarray, thresh: float
) -> np.ndarray:
    """:func:`suppress` within each class, for boxes that are ordered by ``label``."""
    classes = np.split(np.arange(len(label)), np.flatnonzero(np.diff(label)) + 1)
    return np.concatenate([rows[suppress(bbox[rows], score[rows], thresh)] for rows in classes])


def choose_boxes(
    bbox: np.ndarray,
    scores: np.ndarray,
    nms_thresh: float | None = 0.45,
    score_thresh: float = 0.6,
    max_candidates: int | None = None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The detections among all the boxes that a network gives for one picture.

    Args:
        bbox: ``(K, 4)`` float32 boxes.
        scores: ``(C, K)``, each box's score for each class.
        nms_thresh: The IoU of non-maximum suppression within a class, or None for none.
        score_thresh: The lowest score to keep.
        max_candidates: Consider only this many of the best (box, class) pairs, which bounds
            the time that an untrained model takes. A score above 0.5 is always considered.

    Returns:
        ``bbox`` ``(R, 4)`` float32, ``label`` ``(R,)`` int32 and ``score`` ``(R,)`` float32,
        ordered by class.
    """
    label, index = np.nonzero((scores >= score_thresh) & np.isfinite(bbox).all(axis=1))
    score = scores[label, index]

    if max_candidates is not None and len(score) > max_candidates:
        considered = score > 0.5
        considered[np.argpartition(-score, max_candidates)[:max_candidates]] = True
        label, index, score = label[considered], index[considered], score[considered]

    if nms_thresh is not None:
        kept = suppress_by_class(bbox[index], label, score, nms_thresh)
        label, index, score = label[kept], index[kept], score[kept]
    return bbox[index], label.astype(np.int32), score.astype(np.float32)
