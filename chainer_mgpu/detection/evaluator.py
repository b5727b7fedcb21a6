"""VOC mAP with the images spread over the devices."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from typing import Any

import chainer

from chainer_mgpu._runtime.ranks import Communicator
from chainer_mgpu.detection.detecting import detect
from chainer_mgpu.detection.scoring.matching import best_threshold
from chainer_mgpu.detection.scoring.metrics import ImageResult, VOCScores
from chainer_mgpu.errors import InputError
from chainer_mgpu.parallel import Evaluator

_HIGHEST_THRESHOLD = 0.1  # presets for evaluation have 0.01 to 0.05, and those to look at 0.5 up
_LOW_THRESHOLD = 0.01


class DetectionEvaluator(Evaluator):
    """ChainerCV's ``DetectionVOCEvaluator`` on every device.

    It reports ``map``, ``ap/<name>``, and the ``score_thresh`` that gives the highest mean F1.

    Args:
        iterator: Gives ``(img, bbox, label)`` or ``(img, bbox, label, difficult)``, once.
        target: A detector. A ``score_thresh`` above 0.1 is lowered to 0.01 for scoring.
        use_07_metric: Whether to use VOC2007's 11-point average precision.
        label_names: With these, each class's average precision is reported too.
        comm: An MPI communicator, when each rank iterates over its own part of the data.
        devices: The default is the devices of the trainer's updater.
        max_candidates: See :func:`detect`. With None, the result is ChainerCV's for any model.
    """

    def __init__(
        self,
        iterator: Any,
        target: chainer.Link,
        use_07_metric: bool = False,
        label_names: Sequence[str] | None = None,
        comm: Communicator | None = None,
        *,
        devices: Any = None,
        max_candidates: int | None = None,
    ) -> None:
        super().__init__(iterator, target, devices=devices, comm=comm)
        self.use_07_metric = use_07_metric
        self.label_names = label_names
        self.max_candidates = max_candidates

    def collect(self) -> list[ImageResult]:
        """Return the detections and the truth of every image, in order."""
        return self.map_examples(functools.partial(_results_of, self.max_candidates))

    def evaluate(self) -> dict[str, float]:
        names = () if self.label_names is None else self.label_names
        results = self.collect()
        scores = VOCScores(results, len(names))
        ap = scores.ap(self.use_07_metric)
        report = {"map": scores.map(self.use_07_metric)}
        report.update({f"ap/{name}": float(ap[label]) for label, name in enumerate(names)})
        if (threshold := best_threshold(results)) is not None:
            report["score_thresh"] = threshold
        observation: dict[str, float] = {}
        with chainer.reporter.report_scope(observation):
            chainer.report(report, self.get_target("main"))
        return observation


def _results_of(max_candidates: int | None, model: Any, shard: Sequence[Any]) -> list[ImageResult]:
    for example in shard:
        if not (isinstance(example, (tuple, list)) and len(example) in (3, 4)) or (
            example[2].dtype.kind not in "iu"
        ):
            raise InputError(
                "DetectionEvaluator needs examples (img, bbox, label) or (img, bbox, label, "
                "difficult), with integer labels. Give it the data set with no training transform."
            )
    if getattr(model, "score_thresh", 0) > _HIGHEST_THRESHOLD:
        model = copy.copy(model)
        model.score_thresh = _LOW_THRESHOLD  # what a high one hides would count as missed
    found = detect(model, [example[0] for example in shard], max_candidates)
    return [
        ImageResult(example[0].shape[1:], detections, *example[1:])
        for example, detections in zip(shard, found, strict=True)
    ]
