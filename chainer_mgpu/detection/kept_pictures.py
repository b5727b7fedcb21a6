"""Decoded pictures that a loader keeps, as training cuts many small crops from each."""

from __future__ import annotations

import contextlib
import os
from typing import Any

import numpy as np

from chainer_mgpu.data.base import BoxedPictures
from chainer_mgpu.data.prefetch.loaders import free_memory
from chainer_mgpu.detection.fitting import Letterbox

# A process fills this share of the memory that is still free. However many do, some is left.
_SHARE_OF_MEMORY = 1 / 16


class KeptPictures:
    """Reads each picture once, while there is room. What it gives never depends on that.

    Args:
        fitting: Shrinks the pictures to its scale first. With None they keep their size.
    """

    def __init__(self, dataset: BoxedPictures, fitting: Letterbox | None) -> None:
        self._dataset = dataset
        self._fitting = fitting
        self._kept: dict[int, tuple[Any, np.ndarray]] = {}
        self._n_bytes = 0
        self._is_full = False

    def __reduce__(self) -> tuple[Any, ...]:
        return KeptPictures, (self._dataset, self._fitting)

    def read(self, index: int) -> np.ndarray:
        """``(H, W, 3)`` uint8 pixels, which must not be edited."""
        version = None
        with contextlib.suppress(OSError):  # reading will say what is wrong
            status = os.stat(self._dataset.path(index))
            version = status.st_mtime_ns, status.st_size
        if index in self._kept and self._kept[index][0] == version:
            return self._kept[index][1]

        pixels = self._dataset.read_pixels(index)
        if self._fitting is not None:
            pixels = self._fitting.shrink(pixels)
        if not self._is_full:
            self._kept[index] = version, pixels
            self._n_bytes += pixels.nbytes
            self._is_full = self._n_bytes > _SHARE_OF_MEMORY * free_memory()
        return pixels
