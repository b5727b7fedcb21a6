"""How a whole picture is fitted to a network's input, and how boxes get back to the picture."""

from __future__ import annotations

import abc
import dataclasses
from typing import Any

import cv2
import numpy as np
from PIL import Image

from chainer_mgpu._runtime.sizes import Shape


@dataclasses.dataclass(frozen=True)
class Fitting(abc.ABC):
    """One way of fitting, which training, prediction and the ONNX file share.

    Attributes:
        size: The height and width of the network's input.
        mean: The data's mean colour, as one number or as one for each channel.
    """

    size: Shape
    mean: Any

    @property
    def fill(self) -> np.ndarray:
        """The ``(3,)`` colour of what lies outside a picture."""
        return np.broadcast_to(np.ravel(self.mean), 3).astype(np.float32)

    @abc.abstractmethod
    def extent(self, shape: Shape) -> Shape:
        """The part of the input, from its top left corner, that a picture of ``shape`` takes."""

    @abc.abstractmethod
    def prepare(self, img: np.ndarray) -> np.ndarray:
        """The network's input for a ``(3, H, W)`` RGB picture with values from 0 to 255."""

    def to_input(self, bbox: np.ndarray, shape: Shape) -> np.ndarray:
        """``(R, 4)`` boxes of a picture of ``shape``, in the input's pixels."""
        return bbox * np.tile(np.divide(self.extent(shape), shape), 2).astype(np.float32)

    def to_picture(self, bbox: np.ndarray, shape: Shape) -> np.ndarray:
        """The inverse of :meth:`to_input`."""
        return bbox * np.tile(np.divide(shape, self.extent(shape)), 2).astype(np.float32)


class Stretch(Fitting):
    """The picture fills the input, whatever its shape, and the mean is subtracted."""

    def extent(self, shape: Shape) -> Shape:
        return self.size

    def prepare(self, img: np.ndarray) -> np.ndarray:
        pixels = cv2.resize(img.astype(np.float32).transpose(1, 2, 0), self.size[::-1])
        planes = pixels.reshape(*self.size, -1).transpose(2, 0, 1)
        planes -= self.mean
        return planes


class Letterbox(Fitting):
    """The picture keeps its shape, and the mean colour fills the rest. The input is uint8."""

    def extent(self, shape: Shape) -> Shape:
        scale = min(self.size[0] / shape[0], self.size[1] / shape[1])
        height, width = (max(1, int(side * scale + 0.5)) for side in shape)
        return height, width

    def resize(self, pixels: np.ndarray) -> np.ndarray:
        """``(H, W, 3)`` uint8 pixels at the input's scale. Fine patterns are averaged."""
        height, width = self.extent(pixels.shape[:2])
        picture = Image.fromarray(pixels).resize((width, height), Image.Resampling.BILINEAR)
        return np.asarray(picture)

    def shrink(self, pixels: np.ndarray) -> np.ndarray:
        """As :meth:`resize`, but a small picture is left as it is."""
        is_small = all(np.less_equal(pixels.shape[:2], self.size))
        return pixels if is_small else self.resize(pixels)

    def prepare(self, img: np.ndarray) -> np.ndarray:
        pixels = self.resize(to_pixels(img))
        planes = np.empty((3, *self.size), np.uint8)
        planes[:] = self.fill[:, None, None]
        planes[:, : pixels.shape[0], : pixels.shape[1]] = pixels.transpose(2, 0, 1)
        return planes


def to_pixels(img: np.ndarray) -> np.ndarray:
    """ChainerCV's ``(3, H, W)`` values from 0 to 255, as ``(H, W, 3)`` uint8."""
    if img.dtype != np.uint8:
        img = np.clip(img, 0, 255)
    return img.transpose(1, 2, 0).astype(np.uint8, order="C", copy=False)
