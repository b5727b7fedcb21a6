"""Detection on picture files, with a drawn copy of each and the results as COCO JSON."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from chainer_mgpu._drawing.boxes import draw_boxes, save_drawing
from chainer_mgpu.detection.detecting import Detections, detect
from chainer_mgpu.detection.scoring.metrics import coco_document


class Prediction(NamedTuple):
    """What was found in one file, whose upright picture has the ``shape`` ``(H, W)``."""

    path: str
    shape: tuple[int, int]
    found: Detections


def predict_and_draw(
    label_names: Sequence[str], model: Any, pictures: Sequence[Any]
) -> list[Prediction]:
    """Detect the objects of each picture, clip them to it and save its drawing.

    Bind ``label_names``, and it is a ``predict`` for ``experiment.predict_files``.
    """
    detections = find_objects(model, [picture.pixels for picture in pictures])
    predictions = []
    for (path, drawing, pixels), found in zip(pictures, detections, strict=True):
        save_drawing(drawing, draw(pixels, found, label_names))
        predictions.append(Prediction(path, pixels.shape[:2], found))
    return predictions


def find_objects(model: Any, pictures: Sequence[np.ndarray]) -> list[Detections]:
    """:func:`detect` for ``(H, W, 3)`` pixels, with the boxes clipped to each picture."""
    detections = detect(model, [pixels.transpose(2, 0, 1) for pixels in pictures])
    pairs = zip(detections, pictures, strict=True)
    return [clip_to_picture(found, pixels.shape[:2]) for found, pixels in pairs]


def clip_to_picture(found: Detections, shape: tuple[int, ...]) -> Detections:
    bbox = np.clip(found.bbox, 0, shape * 2).astype(np.float32)
    return found._replace(bbox=bbox).select((bbox[:, :2] < bbox[:, 2:]).all(axis=1))


def draw(pixels: np.ndarray, found: Detections, label_names: Sequence[str]) -> Image.Image:
    pairs = zip(found.label, found.score, strict=True)
    captions = [f"{label_names[label]} {score:.2f}" for label, score in pairs]
    return draw_boxes(pixels, found.bbox, captions, found.label)


def as_coco(predictions: Sequence[Prediction], label_names: Sequence[str]) -> dict[str, Any]:
    """Return a COCO data set whose annotations have a ``score``."""
    images = [
        {"id": i, "file_name": Path(path).as_posix(), "height": height, "width": width}
        for i, (path, (height, width), _) in enumerate(predictions, 1)
    ]
    return coco_document(images, label_names, [prediction.found for prediction in predictions])
