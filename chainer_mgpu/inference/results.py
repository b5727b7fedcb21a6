"""What a model says of one picture. A result can draw itself."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from chainer_mgpu._drawing.boxes import draw_boxes, save_drawing
from chainer_mgpu.errors import InputError


@dataclasses.dataclass(frozen=True, eq=False)
class _Result:
    # A file is read again, so that a long list of results holds no pictures.
    _read_pixels: Callable[[], np.ndarray] | None = dataclasses.field(
        default=None, repr=False, kw_only=True
    )

    def plot(self) -> np.ndarray:
        """The picture with this result drawn on it, as ``(H, W, 3)`` uint8 RGB."""
        if self._read_pixels is None:
            raise InputError("This result has no picture to draw on. Use one from predict.")
        return np.array(self._draw(self._read_pixels()))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write :meth:`plot` as a picture file, in the format that its suffix names."""
        save_drawing(Path(path).expanduser(), Image.fromarray(self.plot()))

    def _draw(self, pixels: np.ndarray, scale: float = 1) -> Image.Image:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True, eq=False)
class FoundObjects(_Result):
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

    def to_dict(self) -> dict[str, Any]:
        """``xyxy``, ``label``, ``names`` and ``score`` as lists, which ``json.dumps`` takes."""
        return {
            "xyxy": self.xyxy.tolist(),
            "label": self.label.tolist(),
            "names": list(self.names),
            "score": self.score.tolist(),
        }

    def _draw(self, pixels: np.ndarray, scale: float = 1) -> Image.Image:
        pairs = zip(self.names, self.score, strict=True)
        captions = [f"{name} {score:.2f}" for name, score in pairs]
        return draw_boxes(pixels, self.bbox * scale, captions, self.label)


@dataclasses.dataclass(frozen=True, eq=False)
class FoundClass(_Result):
    """The class of one picture.

    Attributes:
        label: The likeliest class, as a position in ``label_names``.
        name: Its name.
        probabilities: ``(n_class,)``, in the order of ``label_names``.
    """

    label: int
    name: str
    probabilities: np.ndarray

    def to_dict(self) -> dict[str, Any]:
        """``label``, ``name`` and ``probabilities``, as values that ``json.dumps`` takes."""
        probabilities = self.probabilities.tolist()
        return {"label": self.label, "name": self.name, "probabilities": probabilities}

    def _draw(self, pixels: np.ndarray, scale: float = 1) -> Image.Image:
        whole = np.array([[0, 0, *pixels.shape[:2]]])
        caption = f"{self.name} {self.probabilities[self.label]:.2f}"
        return draw_boxes(pixels, whole, [caption], [self.label])
