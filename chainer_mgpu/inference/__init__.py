"""Trained models in use: on pictures in memory, on files and videos, and as ONNX files."""

import sys
from typing import Any

from chainer_mgpu.inference.files import add_video_flag, classify_files, detect_files
from chainer_mgpu.inference.results import FoundClass, FoundObjects

__all__ = [
    "Classifier",
    "Detector",
    "FoundClass",
    "FoundObjects",
    "add_video_flag",
    "classify_files",
    "detect_files",
]


def __getattr__(name: str) -> Any:
    """The two classes also train, so they are completed on a higher floor."""
    if name in ("Classifier", "Detector"):
        return getattr(sys.modules["chainer_mgpu"], name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
