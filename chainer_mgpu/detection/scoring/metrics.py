"""Pascal VOC's and COCO's average precision, from ChainerCV and pycocotools."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from chainercv.evaluations import calc_detection_voc_ap, calc_detection_voc_prec_rec

from chainer_mgpu.detection.boxes import iou_matrix
from chainer_mgpu.detection.detecting import Detections

_COCO_FIGURES = ("map", "map50", "map75", "map_small", "map_medium", "map_large")
_COCO_DETECTIONS = 100  # of one class in one picture
_CROWDED = 50  # objects of one class; with more, COCO's limit of 100 detections loses some
_OBJECTS_IN_A_PART = 10


class ImageResult(NamedTuple):
    """One image's ``(H, W)``, what was found in it and its true objects."""

    shape: tuple[int, int]
    found: Detections
    bbox: np.ndarray
    label: np.ndarray
    difficult: np.ndarray | None = None

    @property
    def is_difficult(self) -> np.ndarray:
        return np.zeros(len(self.label), bool) if self.difficult is None else self.difficult


class VOCScores:
    """Precision and recall for each of at least ``n_class`` classes, at an IoU of 0.5.

    A class with no true object has a recall of None and an average precision of NaN, and is left
    out of the mean.
    """

    def __init__(self, results: Sequence[ImageResult], n_class: int) -> None:
        precision, recall = [], []
        if any(len(result.label) or len(result.found.label) for result in results):
            with np.errstate(invalid="ignore"):  # 0 / 0 while only difficult objects are matched
                precision, recall = calc_detection_voc_prec_rec(
                    *zip(*(result.found for result in results), strict=True),
                    [result.bbox for result in results],
                    [result.label for result in results],
                    [result.is_difficult for result in results],
                )
        unseen = [None] * (n_class - len(recall))
        self.precision: list[Any] = precision + unseen
        self.recall: list[Any] = recall + unseen

    def ap(self, use_07_metric: bool) -> np.ndarray:
        """Return each class's average precision, over 11 points or over all."""
        return calc_detection_voc_ap(self.precision, self.recall, use_07_metric)

    def map(self, use_07_metric: bool) -> float:
        """Return the mean of :meth:`ap`."""
        ap = self.ap(use_07_metric)
        return float("nan") if np.isnan(ap).all() else float(np.nanmean(ap))


def coco_scores(results: Sequence[ImageResult], label_names: Sequence[str]) -> dict[str, float]:
    """Return COCO's mAP over IoUs of 0.5 to 0.95, at 0.5, at 0.75 and by object size.

    Difficult objects count as COCO's crowds. A figure with no object to measure is NaN. COCO's
    limit of 100 detections of a class does not hold for a picture with over 50 such objects.
    """
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    results = [part for result in results for part in _divide_if_crowded(result)]
    images = [{"id": i} for i in range(1, len(results) + 1)]
    truths = [(result.bbox, result.label, result.is_difficult) for result in results]
    documents = [
        coco_document(images, label_names, truths, "iscrowd"),
        coco_document(
            images, label_names, [_best_of_each_class(r.found) for r in results], "score"
        ),
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        indexes = COCO(), COCO()
        for index, document in zip(indexes, documents, strict=True):
            index.dataset = document
            index.createIndex()
        evaluation = COCOeval(*indexes, iouType="bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    figures = np.where(evaluation.stats < 0, np.nan, evaluation.stats).tolist()
    return dict(zip(_COCO_FIGURES, figures, strict=False))


def _best_of_each_class(found: Detections) -> Detections:
    """pycocotools drops the others too, but only after each has become a dict."""
    order = np.lexsort((-found.score, found.label))
    label = found.label[order]
    rank = np.arange(len(order)) - np.searchsorted(label, label)
    return found.select(np.sort(order[rank < _COCO_DETECTIONS]))


def _divide_if_crowded(result: ImageResult) -> list[ImageResult]:
    """Pictures with a few of the objects each, in which every detection matches as in the whole.

    A higher limit would do too, but pycocotools then takes time by the square of the objects.
    """
    objects, found = np.flatnonzero(~result.is_difficult), result.found
    if np.bincount(result.label[objects], minlength=1).max() <= _CROWDED:
        return [result]
    may_match = iou_matrix(found.bbox, result.bbox[objects]) > 0.45  # COCO rounds, and needs 0.5
    may_match &= found.label[:, None] == result.label[objects]
    group = np.arange(len(objects))  # objects that compete for a detection stay together
    for rivals in may_match[may_match.sum(axis=1) > 1]:
        group[np.isin(group, group[rivals])] = group[rivals].min()
    part_of_object = np.searchsorted(np.sort(group), group) // _OBJECTS_IN_A_PART
    numbers = np.unique(part_of_object)
    part_of_found = np.resize(numbers, len(found.label))  # the false ones are spread evenly
    part_of_found = np.where(may_match.any(1), part_of_object[may_match.argmax(1)], part_of_found)
    parts = []
    for number in numbers:
        rows = np.append(objects[part_of_object == number], np.flatnonzero(result.is_difficult))
        truth = result.bbox[rows], result.label[rows], result.is_difficult[rows]
        parts.append(ImageResult(result.shape, found.select(part_of_found == number), *truth))
    return parts


def coco_document(
    images: Sequence[dict[str, Any]],
    label_names: Sequence[str],
    objects: Sequence[tuple[np.ndarray, np.ndarray, np.ndarray]],
    field: str = "score",
) -> dict[str, Any]:
    """Return a COCO data set, whose categories count from 1.

    Args:
        images: COCO's image records, each with its ``id``.
        label_names: The classes.
        objects: For each image ``bbox`` ``(R, 4)`` as yxyx, ``label`` ``(R,)`` and ``(R,)`` values.
        field: The name under which those values are written.
    """
    annotations: list[dict[str, Any]] = []
    for image, arrays in zip(images, objects, strict=True):
        for box, label, value in zip(*(array.tolist() for array in arrays), strict=True):
            top, left, bottom, right = box
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image["id"],
                    "category_id": label + 1,
                    "bbox": [round(v, 2) for v in (left, top, right - left, bottom - top)],
                    "area": round((right - left) * (bottom - top), 2),
                    "iscrowd": 0,
                    field: round(value, 6),
                }
            )
    categories = [{"id": i, "name": name} for i, name in enumerate(label_names, 1)]
    return {"info": {}, "images": images, "categories": categories, "annotations": annotations}
