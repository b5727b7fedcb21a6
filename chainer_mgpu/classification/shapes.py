"""A small generated data set, so that the classifier example runs with nothing to download."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

_CORNERS = {"circle": 40, "square": 4, "triangle": 3}
_SIDE = 64


def write_shapes(folder: Path, n_train: int = 200, n_val: int = 40) -> None:
    """Writes ``train/<class>/*.png`` and ``val/<class>/*.png``, so many for each class."""
    random = np.random.RandomState(0)
    for split, count in (("train", n_train), ("val", n_val)):
        for name, corners in _CORNERS.items():
            (folder / split / name).mkdir(parents=True)
            for i in range(count):
                _draw(corners, random).save(
                    folder / split / name / f"{i:04d}.png", compress_level=1
                )


def _draw(corners: int, random: np.random.RandomState) -> Image.Image:
    noise = random.randint(0, 70, 3) + random.randint(0, 30, (_SIDE, _SIDE, 3))
    image = Image.fromarray(noise.astype(np.uint8))
    x, y = random.uniform(0.4, 0.6, 2) * _SIDE
    radius, rotation = random.uniform(0.22, 0.36) * _SIDE, random.uniform(0, 360)
    colour = tuple(random.randint(120, 256, 3).tolist())
    ImageDraw.Draw(image).regular_polygon((x, y, radius), corners, rotation, fill=colour)
    return image
