"""Detection on picture files, with a drawn copy of each and the results as COCO JSON."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from chainer_mgpu.data.drawing import draw_boxes
from chainer_mgpu.data.images import read_pixels
from chainer_mgpu.detection.inference import Detections, detect
from chainer_mgpu.detection.metrics import coco_document
from chainer_mgpu.errors import InputError
from chainer_mgpu.experiment.outputs import make_folder, replacing


class Prediction(NamedTuple):
    """What was found in one file, whose upright picture has the ``shape`` ``(H, W)``."""

    path: Path
    shape: tuple[int, int]
    found: Detections


def name_drawings(paths: Sequence[Path], out: Path) -> list[Path]:
    """Choose for each picture a JPEG file in ``out``, none twice and none of them an input."""
    inputs = [Path(path).resolve() for path in paths]
    for path in inputs:
        if out.resolve() in path.parents:
            raise InputError(
                f"{path} is inside the output folder {out}, where a drawing could replace it. "
                "Pass an --out that is apart from the pictures."
            )
    try:
        top = Path(os.path.commonpath([path.parent for path in inputs]))
        names = [path.relative_to(top) for path in inputs]
    except ValueError:  # on several drives
        names = [Path(path.name) for path in inputs]

    taken: set[str] = set()
    drawings = []
    for name in names:
        drawing, number = name.with_suffix(".jpg"), 1
        while str(drawing).casefold() in taken:
            number += 1
            drawing = name.with_name(f"{name.stem}-{number}.jpg")
        taken.add(str(drawing).casefold())
        drawings.append(out / drawing)
    return drawings


def predict_files(
    label_names: Sequence[str], model: Any, jobs: Sequence[tuple[Path, Path]]
) -> list[Prediction | InputError]:
    """Detect and draw, for each ``(picture, drawing)``. An unreadable file gives its error."""
    results: list[Any] = []
    for path, _ in jobs:
        try:
            results.append(read_pixels(path))
        except InputError as error:
            results.append(error)
    readable = [i for i, result in enumerate(results) if not isinstance(result, InputError)]
    detections = detect(model, [results[i].transpose(2, 0, 1) for i in readable])

    for i, (bbox, label, score) in zip(readable, detections, strict=True):
        (path, drawing), pixels = jobs[i], results[i]
        bbox = np.clip(bbox, 0, pixels.shape[:2] * 2).astype(np.float32)
        visible = (bbox[:, :2] < bbox[:, 2:]).all(axis=1)
        found = Detections(bbox[visible], label[visible], score[visible])
        captions = [f"{label_names[n]} {p:.2f}" for n, p in zip(*found[1:], strict=True)]
        make_folder(drawing.parent)
        with replacing(drawing) as file:
            draw_boxes(pixels, found.bbox, captions, found.label).save(file, "JPEG", quality=90)
        results[i] = Prediction(path, pixels.shape[:2], found)
    return results


def as_coco(predictions: Sequence[Prediction], label_names: Sequence[str]) -> dict[str, Any]:
    """Return a COCO data set whose annotations have a ``score``."""
    images = [
        {"id": i, "file_name": Path(path).as_posix(), "height": height, "width": width}
        for i, (path, (height, width), _) in enumerate(predictions, 1)
    ]
    return coco_document(images, label_names, [prediction.found for prediction in predictions])
