"""From a result folder and a picture to named boxes."""

from __future__ import annotations

import copy
import dataclasses
import numbers
from pathlib import Path
from typing import Any, overload

import numpy as np

from chainer_mgpu.detection.drawing import find_objects
from chainer_mgpu.detection.models import load_model
from chainer_mgpu.errors import InputError
from chainer_mgpu.inference.pictures import PictureLike
from chainer_mgpu.inference.trained_model import TrainedModel


@dataclasses.dataclass(frozen=True, eq=False)
class FoundObjects:
    """The objects in one picture: class by class, and in each class the likeliest first.

    Attributes:
        xyxy: ``(R, 4)`` float32 ``(left, top, right, bottom)``, in the upright picture's pixels.
        bbox: The same boxes in ChainerCV's order, ``(top, left, bottom, right)``.
        label: ``(R,)`` int32 positions in ``label_names``.
        names: The class name of each object.
        score: ``(R,)`` float32, from 0 to 1.
    """

    xyxy: np.ndarray
    bbox: np.ndarray
    label: np.ndarray
    names: list[str]
    score: np.ndarray

    def __len__(self) -> int:
        return len(self.label)


class Detector(TrainedModel):
    """A trained SSD, as ``examples/ssd/predict.py`` uses it. :meth:`load` makes one.

    Attributes:
        label_names: The classes.
        model: The ChainerCV ``SSD``. Its ``score_thresh`` is 0.5 and its ``nms_thresh`` 0.45.
        path: The file that the weights came from.
        settings: The run's ``settings.json``.
    """

    task = "detector"
    _load_model = staticmethod(load_model)

    def __init__(self, model: Any, settings: dict[str, Any], path: Path) -> None:
        super().__init__(model, settings, path)
        model.score_thresh, model.nms_thresh = 0.5, 0.45

    @overload
    def predict(self, picture: PictureLike, score_thresh: float | None = None) -> FoundObjects: ...
    @overload
    def predict(
        self, picture: list[Any], score_thresh: float | None = None
    ) -> list[FoundObjects]: ...
    def predict(self, picture: Any, score_thresh: float | None = None) -> Any:
        """Find the objects whose score is ``score_thresh`` or more, by default 0.5.

        ``picture`` is a path, a PIL image or ``(H, W, 3)`` uint8 RGB. A list of them gives a list.
        """
        model = self.model
        if score_thresh is not None:
            if not isinstance(score_thresh, numbers.Real) or not 0 <= float(score_thresh) <= 1:
                raise InputError(f"score_thresh is {score_thresh!r}. Pass a number from 0 to 1.")
            model = copy.copy(model)  # another thread may be using another threshold
            model.score_thresh = score_thresh
        return self._for_each(picture, lambda batch: self._predict(model, batch))

    def _predict(self, model: Any, batch: list[np.ndarray]) -> list[FoundObjects]:
        results = []
        for bbox, label, score in find_objects(model, batch):
            names = [self.label_names[number] for number in label]
            results.append(FoundObjects(bbox[:, [1, 0, 3, 2]], bbox, label, names, score))
        return results
