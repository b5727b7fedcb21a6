"""Pictures of more than 8 bits, and the range of their values that becomes black to white."""

from __future__ import annotations

import argparse
import math
import re
from collections.abc import Sequence

import numpy as np

from chainer_mgpu._runtime.messages import quote
from chainer_mgpu.errors import InputError

PixelRange = Sequence[float] | str
FULL = "full"  # each file type's own range, where None would choose one from the data
FEWEST_LEVELS = 65  # of 256; 14 bits of 16 fill 64


def add_pixel_range_flag(parser: argparse._ActionsContainer) -> None:
    """Add ``--pixel-range``, which is None when it is left out."""
    parser.add_argument(
        "--pixel-range",
        type=_parse,
        metavar="LOW,HIGH",
        help="the values of 12- and 16-bit pictures that become black and white, as in 0,4095, "
        "or full (default: chosen from the data)",
    )


def check_range(pixel_range: PixelRange | None) -> tuple[float, float] | None:
    """Return the range as two numbers, or None for each file type's own, or refuse it."""
    if pixel_range is None or (isinstance(pixel_range, str) and pixel_range == FULL):
        return None
    try:
        low, high = map(float, pixel_range)
    except (TypeError, ValueError):
        low = high = math.nan
    if isinstance(pixel_range, str) or not -math.inf < low < high < math.inf:
        raise InputError(
            f"pixel_range is {quote(pixel_range)}. Give two numbers, the lower first, as in "
            "[0, 4095]."
        )
    return low, high


def to_eight_bits(values: np.ndarray, pixel_range: PixelRange | None) -> np.ndarray:
    low, high = check_range(pixel_range) or _usual_range(values)
    scaled = (values.astype(np.float64) - low) * (255 / ((high - low) or 1))
    return np.rint(np.nan_to_num(scaled).clip(0, 255)).astype(np.uint8)


def choose_range(bounds: Sequence[float]) -> tuple[float, float] | None:
    """One range for the :func:`bounds_of` all pictures, or None if those do not vary.

    It is the first of 0 to 1, 255, 511, 1023 and so on that holds them, unless they fill less than
    a quarter of that. Then it is their own, with a margin.
    """
    low, high = min(bounds, default=0), max(bounds, default=0)
    if low == high:
        return None
    top = 1 if high <= 1 else max(2 ** math.ceil(high).bit_length() - 1, 255)
    if low >= 0 and (high - low) / top * 256 >= FEWEST_LEVELS:
        return 0.0, float(top)
    margin = (high - low) / 10
    digits = 2 - math.floor(math.log10(margin))
    return round(low - margin, digits), round(high + margin, digits)


def bounds_of(values: np.ndarray) -> list[float]:
    """The lowest and the highest value. A median of three neighbours takes out dead pixels."""
    if values.shape[1] < 3:
        return _extremes(values)
    left, middle, right = values[:, :-2], values[:, 1:-1], values[:, 2:]
    return _extremes(np.clip(middle, np.minimum(left, right), np.maximum(left, right)))


def _extremes(values: np.ndarray) -> list[float]:
    finite = values[np.isfinite(values)]
    return [float(finite.min()), float(finite.max())] if finite.size else []


def _usual_range(values: np.ndarray) -> tuple[float, float]:
    """Floats and 32-bit integers state no range, so take the first usual one that holds them."""
    if values.dtype.itemsize == 2 and values.dtype.kind != "f":
        return 0, 65535
    low, high = _extremes(values) or (0, 0)
    for top in (1, 255, 65535) if values.dtype.kind == "f" else (255, 65535):
        if low >= 0 and high <= top:
            return 0, top
    return low, high


def _parse(text: str) -> PixelRange | None:
    if text == FULL:
        return FULL
    try:
        return check_range([float(part) for part in re.split("[,:]", text)])
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not two numbers, the lower first, as in 0,4095"
        ) from None
