"""From a result folder and a picture to named boxes."""

from __future__ import annotations

import copy
import numbers
from collections.abc import Sequence
from pathlib import Path
from typing import Any, overload

import numpy as np

from chainer_mgpu._results.outputs import read_model_note
from chainer_mgpu._runtime.messages import join_few, quote
from chainer_mgpu.detection.drawing import find_objects
from chainer_mgpu.detection.models import load_model
from chainer_mgpu.errors import InputError
from chainer_mgpu.inference.pictures import PictureLike
from chainer_mgpu.inference.results import FoundObjects
from chainer_mgpu.inference.trained_model import TrainedModel

Classes = Sequence[str | int] | str | int

_UNCHOSEN_THRESHOLD = 0.5  # for a file that holds none, such as a checkpoint


class TrainedDetector(TrainedModel):
    """All of ``Detector`` that needs no training code."""

    task = "detector"
    batchsize = 8
    _load_model = staticmethod(load_model)

    def __init__(self, model: Any, settings: dict[str, Any], path: Path) -> None:
        super().__init__(model, settings, path)
        self.score_thresh = read_model_note(path).get("score_thresh", _UNCHOSEN_THRESHOLD)

    @property
    def score_thresh(self) -> float:
        """The lowest score that :meth:`predict` keeps: the one with the best F1 in validation."""
        return self.model.score_thresh

    @score_thresh.setter
    def score_thresh(self, value: float) -> None:
        self.model.score_thresh = _share("score_thresh", value)

    @overload
    def predict(
        self,
        picture: PictureLike,
        score_thresh: float | None = None,
        nms_thresh: float | None = None,
        classes: Classes | None = None,
    ) -> FoundObjects: ...
    @overload
    def predict(
        self,
        picture: list[Any],
        score_thresh: float | None = None,
        nms_thresh: float | None = None,
        classes: Classes | None = None,
    ) -> list[FoundObjects]: ...
    def predict(
        self,
        picture: Any,
        score_thresh: float | None = None,
        nms_thresh: float | None = None,
        classes: Classes | None = None,
    ) -> Any:
        """Find the objects in a picture. A list of pictures gives a list.

        Args:
            picture: A path, a PIL image or ``(H, W, 3)`` uint8 RGB.
            score_thresh: The lowest score to keep. None takes the model's own.
            nms_thresh: The IoU from which boxes of one class merge. None takes the model's own.
            classes: The names or labels to keep. None keeps all.
        """
        model = copy.copy(self.model)  # another thread may be using other thresholds
        if score_thresh is not None:
            model.score_thresh = _share("score_thresh", score_thresh)
        if nms_thresh is not None:
            model.nms_thresh = _share("nms_thresh", nms_thresh)
        labels = self._labels_of(classes)
        return self._for_each(picture, lambda batch: self._predict(model, batch, labels))

    def _labels_of(self, classes: Classes | None) -> Sequence[int]:
        every = range(len(self.label_names))
        if classes is None:
            return every
        labels = []
        for item in [classes] if isinstance(classes, str | numbers.Integral) else classes:  # type: ignore[union-attr]
            if item in self.label_names:
                labels.append(self.label_names.index(str(item)))
            elif item in every:
                labels.append(int(item))
            else:
                raise InputError(
                    f"classes has {quote(item)}. Use the model's names, "
                    f"{join_few(self.label_names)}, or labels from 0 to {every[-1]}."
                )
        return labels

    def _predict(
        self, model: Any, batch: list[np.ndarray], labels: Sequence[int]
    ) -> list[FoundObjects]:
        results = []
        for found in find_objects(model, batch):
            bbox, label, score = found.select(np.isin(found.label, labels))
            names = [self.label_names[number] for number in label]
            results.append(FoundObjects(bbox[:, [1, 0, 3, 2]], bbox, label, names, score))
        return results


def _share(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise InputError(f"{name} is {value!r}. Pass a number from 0 to 1.")
    return float(value)
