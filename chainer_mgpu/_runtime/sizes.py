"""A network's input size, as flags and settings spell it: a square's side, or ``"640x384"``."""

from __future__ import annotations

import argparse
import numbers
import re
from typing import Any

from chainer_mgpu.errors import InputError

Size = int | str
Shape = tuple[int, int]  # height, width

_SPELLING = re.compile(r"([1-9][0-9]{0,8})(?:x([1-9][0-9]{0,8}))?")


def is_size(value: Any) -> bool:
    if isinstance(value, str):
        return "x" in value and _SPELLING.fullmatch(value) is not None
    return isinstance(value, numbers.Integral) and int(value) > 0


def shape_of(size: Size) -> Shape:
    if not is_size(size):
        raise InputError(f'The size is {size!r}. Give a number of pixels, or both as in "640x384".')
    width, _, height = str(size).partition("x")
    return int(height or width), int(width)


def spell_size(shape: Shape) -> str:
    return f"{shape[1]}x{shape[0]}"


def parse_size(text: str) -> Size:
    """An argparse type."""
    size = text.strip().lower()
    if _SPELLING.fullmatch(size) is None:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a number of pixels, or a width and a height as in 640x384"
        )
    return size if "x" in size else int(size)
