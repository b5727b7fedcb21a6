"""The parts of a detector's ``report.html`` that show its mistakes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from chainer_mgpu._drawing.boxes import draw_boxes
from chainer_mgpu._scoring.page import Page, shrink
from chainer_mgpu.detection.scoring.matching import Matches
from chainer_mgpu.detection.scoring.metrics import ImageResult

_WORST_PICTURES = 12
_SIDE = 800  # pixels
_BLUE, _ORANGE, _GREY = 0, 1, 9  # of draw_boxes' colours


def add_worst_pictures(
    page: Page,
    results: Sequence[ImageResult],
    matches: Sequence[Matches],
    label_names: Sequence[str],
    dataset: Any,
    name_of: Callable[[int], str],
) -> None:
    mistakes = np.array([match.n_mistakes for match in matches])
    page.heading("Worst pictures")
    page.paragraph(
        f"{np.count_nonzero(mistakes)} of {len(matches)} pictures have a mistake. Blue boxes are "
        "right, orange ones are missed or false, and grey ones are marked difficult. A false "
        "detection may be an object that has no label."
    )
    entries = []
    for i in np.argsort(-mistakes, kind="stable")[: min(_WORST_PICTURES, (mistakes > 0).sum())]:
        small = np.asarray(shrink(dataset.read_pixels(i), _SIDE))
        counts = f"{matches[i].is_missed.sum()} missed, {matches[i].is_false.sum()} false"
        panels = _panels(small, results[i], matches[i], label_names)
        entries.append((panels, [f"{counts}: {name_of(i)}"]))
    page.gallery(entries)


def _panels(
    pixels: np.ndarray, result: ImageResult, matches: Matches, label_names: Sequence[str]
) -> dict[str, Image.Image]:
    """Only mistakes get a caption, so that they stand out in a crowded picture."""
    scale = np.tile(np.divide(pixels.shape[:2], result.shape), 2)
    names = [label_names[label] for label in result.label]
    captions = np.where(matches.is_missed, names, "").tolist()
    colours = np.select([matches.is_missed, result.is_difficult], [_ORANGE, _GREY], _BLUE)
    truth = draw_boxes(pixels, result.bbox * scale, captions, colours)

    bbox, labels, scores = matches.found
    names = [f"{label_names[n]} {score:.2f}" for n, score in zip(labels, scores, strict=True)]
    captions = np.where(matches.is_false, names, "").tolist()
    colours = np.select([matches.is_false, matches.is_right], [_ORANGE, _BLUE], _GREY)
    return {"Truth": truth, "Prediction": draw_boxes(pixels, bbox * scale, captions, colours)}
