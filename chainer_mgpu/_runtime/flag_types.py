"""argparse types that say what they take."""

from __future__ import annotations

import argparse
import math
import os
from collections.abc import Callable


def whole_number(low: int = 1, high: int = 2**31 - 1) -> Callable[[str], int]:
    """An argparse type for an integer from ``low`` to ``high``."""

    def parse(text: str) -> int:
        try:
            value = int(text)
        except ValueError:
            value = low - 1
        if not low <= value <= high:
            limits = f"from {low} to {high}" if value > high else f"of {low} or more"
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number {limits}")
        return value

    return parse


def real_number(low: float = 0.0, high: float = math.inf) -> Callable[[str], float]:
    """An argparse type for a finite number from ``low`` to ``high``."""

    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not (math.isfinite(value) and low <= value <= high):
            limits = f"of {low:g} or more" if math.isinf(high) else f"from {low:g} to {high:g}"
            raise argparse.ArgumentTypeError(f"{text!r} is not a number {limits}")
        return value

    return parse


def path(text: str) -> str:
    """An argparse type for a file or folder, as shells leave it."""
    # cmd expands no ~, and passes "C:\my data\" with its last quote still on.
    text = os.path.expanduser(text.removesuffix('"') if os.name == "nt" else text)
    if not text.strip():
        raise argparse.ArgumentTypeError("the path is empty")
    return text
