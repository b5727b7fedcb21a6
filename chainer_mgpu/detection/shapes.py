"""A small generated Pascal VOC folder, for a first run with no data at hand."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from chainer_mgpu.detection.boxes import iou_matrix

SHAPES = ("circle", "square", "triangle")
_HEIGHT, _WIDTH = 192, 256
_OBJECT = (
    "<object><name>{}</name><difficult>0</difficult><bndbox>"
    "<ymin>{}</ymin><xmin>{}</xmin><ymax>{}</ymax><xmax>{}</xmax></bndbox></object>\n"
)


def write_shapes(root: str | os.PathLike[str], n_train: int = 400, n_val: int = 60) -> None:
    """Write pictures of circles, squares and triangles, the same ones every time, into ``root``."""
    root, random = Path(root), np.random.RandomState(0)
    for folder in ("JPEGImages", "Annotations", "ImageSets/Main"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    for split, count in (("train", n_train), ("val", n_val)):
        names = [f"{split}_{i:03d}" for i in range(count)]
        for name in names:
            picture, objects = _draw_picture(random)
            picture.save(root / "JPEGImages" / f"{name}.jpg", quality=90)
            (root / "Annotations" / f"{name}.xml").write_text(
                f"<annotation><filename>{name}.jpg</filename>\n"
                f"<size><width>{_WIDTH}</width><height>{_HEIGHT}</height></size>\n"
                f"{objects}</annotation>\n",
                encoding="utf-8",
            )
        (root / "ImageSets/Main" / f"{split}.txt").write_text("\n".join(names), encoding="utf-8")


def _draw_picture(random: np.random.RandomState) -> tuple[Image.Image, str]:
    blotches = random.randint(10, 90, (3, 4, 3)).astype(np.uint8)
    picture = Image.fromarray(blotches).resize((_WIDTH, _HEIGHT), Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(picture)
    boxes: list[tuple[int, int, int, int]] = []
    objects = ""
    for _ in range(random.randint(2, 7)):
        side = int(random.randint(36, 90))
        top, left = (int(random.randint(length - side)) for length in (_HEIGHT, _WIDTH))
        bottom, right = top + side, left + side
        box = top, left, bottom, right
        if boxes and iou_matrix(np.array([box], float), np.array(boxes, float)).max() > 0.02:
            continue
        boxes.append(box)
        shape = SHAPES[random.randint(len(SHAPES))]
        colour = tuple(random.permutation([255, *random.randint(60, 256, 2)]).tolist())
        if shape == "circle":
            draw.ellipse((left, top, right, bottom), fill=colour)
        elif shape == "square":
            draw.rectangle((left, top, right, bottom), fill=colour)
        else:
            draw.polygon([(left, bottom), (right, bottom), (left + side / 2, top)], fill=colour)
        objects += _OBJECT.format(shape, *(edge + 1 for edge in box))  # VOC counts from 1
    return picture, objects
