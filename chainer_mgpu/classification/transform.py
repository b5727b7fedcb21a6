"""Turns pictures of any size into a network's input, which stays uint8 up to the device."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageStat

from chainer_mgpu.errors import InputError

AUGMENTATIONS = ("full", "no-flip", "none")


def resize(pixels: np.ndarray, size: int) -> np.ndarray:
    """A whole ``(H, W, 3)`` uint8 picture as ``(3, size, size)``. Nothing is cropped away."""
    return _to_chw(Image.fromarray(pixels).resize((size, size), Image.Resampling.BILINEAR))


def _resize_at_random(pixels: np.ndarray, size: int, flip: bool) -> np.ndarray:
    """Like :func:`resize`, from a random part of half the area or more, in another light."""
    uniform = np.random.uniform
    height, width = pixels.shape[:2]
    area, aspect = uniform(0.5, 1.0), math.exp(uniform(-0.25, 0.25))
    crop_width = width * min(1.0, math.sqrt(area * aspect))
    crop_height = height * min(1.0, math.sqrt(area / aspect))
    left, top = uniform(0, width - crop_width), uniform(0, height - crop_height)
    box = (left, top, min(width, left + crop_width), min(height, top + crop_height))
    image = Image.fromarray(pixels).resize((size, size), Image.Resampling.BILINEAR, box)
    if flip and uniform() < 0.5:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    image = _scale_levels(image, uniform(0.8, 1.2), around=0)
    grey = int(ImageStat.Stat(image.convert("L")).mean[0] + 0.5)
    return _to_chw(_scale_levels(image, uniform(0.8, 1.2), around=grey))


def _scale_levels(image: Image.Image, gain: float, around: int) -> Image.Image:
    """``ImageEnhance`` rounds otherwise from Pillow 13 on, which would change a resumed run."""
    levels = around + np.float32(gain) * np.arange(-around, 256 - around, dtype=np.float32)
    return image.point(levels.clip(0, 255).astype(np.uint8).tolist() * 3)


def _to_chw(image: Image.Image) -> np.ndarray:
    return np.ascontiguousarray(np.asarray(image).transpose(2, 0, 1))


class ResizedDataset:
    """Yields ``(img, label)``: ``(3, size, size)`` uint8 RGB and an int32.

    Args:
        dataset: A ``ClassificationDataset``.
        size: The side of ``img``.
        augment: ``"full"`` (random crops, brightness, contrast and flips), ``"no-flip"`` or
            ``"none"``. It draws from ``numpy.random``, which ``PrefetchIterator`` seeds.
        label_names: The model's classes. Labels are matched to them by name, so ``dataset`` may
            lack some. The default is the data set's own.
        transform: Your own augmentation, which runs before that one. It takes and returns
            ``(H, W, 3)`` uint8 RGB.

    Attributes:
        labels: ``(N,)`` int32, the label of every example.
    """

    def __init__(
        self,
        dataset: Any,
        size: int,
        augment: str = "none",
        label_names: Sequence[str] | None = None,
        *,
        transform: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> None:
        if augment not in AUGMENTATIONS:
            raise InputError(f"augment is {augment!r}. Use one of {', '.join(AUGMENTATIONS)}.")
        self.dataset = dataset
        self.size = size
        self.augment = augment
        self.transform = transform
        self.label_names = tuple(dataset.label_names if label_names is None else label_names)
        known = {name: label for label, name in enumerate(self.label_names)}
        relabel = np.array([known.get(name, -1) for name in dataset.label_names], np.int32)
        self.labels = relabel[np.asarray(dataset.labels)]
        if (self.labels < 0).any():
            i = int(np.argmin(self.labels))
            raise InputError(
                f'{dataset.path(i)} is of the class "{dataset.label_names[dataset.labels[i]]}", '
                f"but the model's classes are {', '.join(self.label_names[:20])}"
                f"{'...' if len(known) > 20 else '.'} Rename that class, or train with it."
            )

    def __len__(self) -> int:
        return len(self.labels)

    def path(self, i: int) -> str:
        return self.dataset.path(i)

    def __getitem__(self, i: int) -> tuple[np.ndarray, np.int32]:
        pixels = self.dataset.read_pixels(i)
        if self.transform is not None:
            pixels = np.asarray(self.transform(pixels))
            if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,):
                raise InputError(
                    f"The transform gave {pixels.dtype} of shape {pixels.shape}. It must return "
                    "(H, W, 3) uint8 pixels."
                )
        if self.augment == "none":
            return resize(pixels, self.size), self.labels[i]
        return _resize_at_random(pixels, self.size, self.augment == "full"), self.labels[i]
