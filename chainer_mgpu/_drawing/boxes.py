"""Boxes and captions on pictures, in a font that has Japanese where the machine does."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from chainer_mgpu._drawing import DRAWING_COMMENT
from chainer_mgpu._drawing.fonts import legible, load_font
from chainer_mgpu._runtime.files import writing
from chainer_mgpu.errors import InputError

_COLOURS = (  # dark enough for white text
    *("#0072b2", "#d55e00", "#008060", "#b0368c", "#7a5c00"),
    *("#5b3fc4", "#c1121f", "#00778a", "#4d7c0f", "#555555"),
)


def class_colour(label: int) -> str:
    return _COLOURS[label % len(_COLOURS)]


def draw_boxes(
    pixels: np.ndarray,
    bbox: np.ndarray,
    captions: Sequence[str],
    label: Sequence[int] | np.ndarray | None = None,
) -> Image.Image:
    """Return a picture of ``pixels`` with its boxes.

    Args:
        pixels: ``(H, W, 3)`` uint8 RGB.
        bbox: ``(R, 4)`` as ``(y_min, x_min, y_max, x_max)``.
        captions: A text for each box; an empty one is not drawn.
        label: ``(R,)`` integers that choose the colours.
    """
    picture = Image.fromarray(pixels)
    canvas = ImageDraw.Draw(picture)
    size = max(11, max(picture.size) // 45)
    corners = np.nan_to_num(np.reshape(bbox, (-1, 2, 2))[:, :, ::-1])
    corners = np.sort(corners.clip(0, np.array(picture.size) - 1), axis=1).reshape(-1, 4).tolist()
    colours = [class_colour(int(n)) for n in (np.zeros(len(corners)) if label is None else label)]
    for box, colour in zip(corners, colours, strict=True):
        canvas.rectangle(box, outline=colour, width=max(2, size // 7))
    # Captions come second, so that no line crosses them.
    for (x, y, _, _), colour, caption in zip(corners, colours, captions, strict=True):
        if caption:
            text, font = legible(caption), load_font(caption, size)
            left, top, right, bottom = canvas.textbbox((0, 0), text, font)
            width, height = right - left + 4, bottom - top + 4
            x, y = max(0, min(x, picture.width - width)), y - height if y >= height else y
            canvas.rectangle((x, y, x + width, y + height), fill=colour)
            canvas.text((x + 2 - left, y + 2 - top), text, "white", font)
    return picture


def save_drawing(path: Path, picture: Image.Image) -> None:
    """Write a picture whole or not at all, in the format that the suffix names."""
    kind = Image.registered_extensions().get(path.suffix.lower())
    if kind not in Image.SAVE:
        raise InputError(f"{path} names no picture format. End it in .jpg or .png.")
    with writing(path) as file:
        picture.save(file, kind, quality=90, comment=DRAWING_COMMENT)
