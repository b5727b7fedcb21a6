"""From a result folder and a picture to a named class."""

from __future__ import annotations

from typing import Any, overload

import numpy as np

from chainer_mgpu.classification.evaluator import probabilities_of
from chainer_mgpu.classification.models import load_model
from chainer_mgpu.classification.transform import resize
from chainer_mgpu.inference.pictures import PictureLike
from chainer_mgpu.inference.results import FoundClass
from chainer_mgpu.inference.trained_model import TrainedModel


class TrainedClassifier(TrainedModel):
    """All of ``Classifier`` that needs no training code."""

    task = "classifier"
    batchsize = 32
    _load_model = staticmethod(load_model)

    @overload
    def predict(self, picture: PictureLike) -> FoundClass: ...
    @overload
    def predict(self, picture: list[Any]) -> list[FoundClass]: ...
    def predict(self, picture: Any) -> Any:
        """Classify a path, a PIL image or ``(H, W, 3)`` uint8 RGB. A list of them gives a list."""
        return self._for_each(picture, self._predict)

    def _predict(self, batch: list[np.ndarray]) -> list[FoundClass]:
        imgs = [resize(pixels, self.settings["size"]) for pixels in batch]
        results = []
        for probabilities in probabilities_of(self.model, imgs):
            label = int(probabilities.argmax())
            results.append(FoundClass(label, self.label_names[label], probabilities))
        return results
