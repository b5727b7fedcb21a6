"""SSD's five augmentations: colour, expansion, crop, resize and flip. Also quarter turns.

The geometry is drawn first, from the boxes alone. Then only the pixels that end up in the result
are touched, once and as uint8, so the expanded canvas never exists. All draws come from
``numpy.random``.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import cv2
import numpy as np

from chainer_mgpu.detection.boxes import iou_matrix
from chainer_mgpu.errors import InputError

# Each IoU offers one crop that overlaps every object at least so much, if the trials find one.
_CROP_MIN_IOUS = np.array([0.1, 0.3, 0.5, 0.7, 0.9, 0.0])
_CROP_TRIALS = 50
_INTERPOLATIONS = (
    cv2.INTER_LINEAR,
    cv2.INTER_AREA,
    cv2.INTER_NEAREST,
    cv2.INTER_CUBIC,
    cv2.INTER_LANCZOS4,
)
_LEVELS = np.arange(256, dtype=np.float64)
_HUES = 180  # OpenCV's uint8 hue counts in steps of 2 degrees


@dataclass(frozen=True)
class Augmentation:
    """The strength of each augmentation. The defaults are those of ChainerCV's SSD recipe.

    Attributes:
        brightness: The largest offset, in levels of 255.
        contrast: The largest change of the gain, from 1.
        saturation: The largest change of the saturation's gain, from 1.
        hue: The largest turn, in steps of 2 degrees.
        max_expand: How many times larger the canvas around the image can be, by side.
        min_crop: The smallest crop, as a share of the canvas's side. 1 turns cropping off.
        max_crop_aspect: How far a crop's aspect ratio can be from the image's.
        flip: Whether half of the images are mirrored left to right.
        vertical_flip: Whether half of the images are mirrored top to bottom.
        quarter_turns: Whether an image is turned by 0, 90, 180 or 270 degrees.
    """

    brightness: float = 32
    contrast: float = 0.5
    saturation: float = 0.5
    hue: int = 18
    max_expand: float = 4
    min_crop: float = 0.3
    max_crop_aspect: float = 2
    flip: bool = True
    vertical_flip: bool = False
    quarter_turns: bool = False

    def __call__(
        self, pixels: np.ndarray, bbox: np.ndarray, label: np.ndarray, size: int, fill: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return an augmented ``(size, size, 3)`` uint8 image with its boxes and labels.

        Args:
            pixels: ``(H, W, 3)`` uint8 RGB.
            bbox: ``(R, 4)`` float32 ``(y_min, x_min, y_max, x_max)``.
            label: ``(R,)`` int32.
            size: The side of the result.
            fill: The ``(3,)`` colour of the canvas.
        """
        shape = np.array(pixels.shape[:2])
        window = self.draw_window(shape, bbox)
        source = np.clip(window.reshape(2, 2), 0, shape)  # rows: top left, bottom right
        scale = size / (window[2:] - window[:2])
        target = np.rint((source - window[:2]) * scale).astype(int)

        canvas = np.empty((size, size, 3), dtype=np.uint8)
        canvas[:] = np.tile(np.rint(fill), (size, 1)).astype(np.uint8)
        if (target[1] <= target[0]).any():  # the window holds nothing but canvas
            return canvas, bbox[:0], label[:0]
        height, width = (target[1] - target[0]).tolist()
        interpolation = _INTERPOLATIONS[np.random.randint(len(_INTERPOLATIONS))]
        patch = cv2.resize(pixels[_slices(source)], (width, height), interpolation=interpolation)
        canvas[_slices(target)] = self.distort(patch)

        # The boxes follow the pixels to where rounding has put them.
        corners = bbox.reshape(-1, 2, 2)
        center = corners.mean(axis=1)
        corners = np.clip(corners, source[0], source[1]) - source[0]
        corners = corners * (target[1] - target[0]) / (source[1] - source[0]) + target[0]
        canvas, corners = self.mirror(canvas, corners)
        canvas, corners = turn(canvas, corners, self.draw_turns())
        corners = corners.astype(np.float32)
        inside = (window[:2] <= center) & (center < window[2:])
        kept = (inside & (corners[:, 0] < corners[:, 1])).all(axis=1)
        return canvas, corners[kept].reshape(-1, 4), label[kept]

    def mirror(self, canvas: np.ndarray, corners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Flip a picture at random, with the ``(R, 2, 2)`` corners of its boxes."""
        if self.flip and _coin():
            canvas, corners = _mirror(canvas, corners, axis=1)
        if self.vertical_flip and _coin():
            canvas, corners = _mirror(canvas, corners, axis=0)
        return canvas, corners

    def draw_turns(self) -> int:
        return np.random.randint(4) if self.quarter_turns else 0

    def draw_window(self, shape: np.ndarray, bbox: np.ndarray) -> np.ndarray:
        """Draw the expansion and the crop, as one ``(4,)`` integer box that may leave the image."""
        canvas, offset = shape, np.zeros(2, dtype=int)
        if self.max_expand > 1 and _coin():
            canvas = (shape * np.random.uniform(1, self.max_expand)).astype(int)
            offset = np.random.randint(canvas - shape + 1)
        shift = np.tile(offset, 2)
        return self._draw_crop(canvas, bbox + shift) - shift

    def _draw_crop(self, canvas: np.ndarray, bbox: np.ndarray) -> np.ndarray:
        whole = np.array([0, 0, *canvas])
        if len(bbox) == 0 or self.min_crop >= 1:
            return whole
        scale = np.random.uniform(self.min_crop, 1, len(_CROP_MIN_IOUS) * _CROP_TRIALS)
        widest = np.minimum(self.max_crop_aspect, scale**-2)
        stretch = np.sqrt(np.random.uniform(1 / widest, widest))
        size = canvas * np.stack((scale / stretch, scale * stretch), axis=1)
        size = np.maximum(size.astype(int), 1)
        top_left = (np.random.random(size.shape) * (canvas - size)).astype(int)
        crops = np.hstack((top_left, top_left + size))

        worst_iou = iou_matrix(bbox, crops.astype(np.float64)).min(axis=0)
        fits = worst_iou.reshape(-1, _CROP_TRIALS) >= _CROP_MIN_IOUS[:, None]
        first_fit = fits.argmax(axis=1) + np.arange(len(fits)) * _CROP_TRIALS
        offers = [whole, *crops[first_fit[fits.any(axis=1)]]]
        return offers[np.random.randint(len(offers))]

    def distort(self, pixels: np.ndarray) -> np.ndarray:
        """Change each of brightness, contrast, saturation and hue of uint8 RGB, half the time."""
        offset = np.random.uniform(-self.brightness, self.brightness) * _coin()
        gain = 1 + np.random.uniform(-self.contrast, self.contrast) * _coin()
        saturation = 1 + np.random.uniform(-self.saturation, self.saturation) * _coin()
        turn = np.random.randint(-self.hue, self.hue + 1) * _coin()
        gain_before, gain_after = (gain, 1) if _coin() else (1, gain)

        if offset != 0 or gain_before != 1:
            pixels = cv2.LUT(pixels, _to_levels(_to_levels(_LEVELS + offset) * float(gain_before)))
        if saturation != 1 or turn != 0:
            table = np.stack(((_LEVELS + turn) % _HUES, _LEVELS * saturation, _LEVELS), axis=1)
            hsv = cv2.LUT(cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV), _to_levels(table)[None])
            pixels = cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)
        if gain_after != 1:
            pixels = cv2.LUT(pixels, _to_levels(_LEVELS * gain_after))
        return pixels


AUGMENTATIONS = {
    "full": Augmentation(),
    # A run of a few epochs learns more from pictures that stay close to the real ones.
    "light": Augmentation(16, 0.2, 0.2, 4, max_expand=1.25, min_crop=0.7, max_crop_aspect=1.3),
    "none": Augmentation(0, 0, 0, 0, max_expand=1, min_crop=1, flip=False),
}


FLIPS = {  # left to right, top to bottom
    "horizontal": (True, False),
    "vertical": (False, True),
    "both": (True, True),
    "none": (False, False),
}


def choose_augmentation(
    strength: str, flip: str | None = None, quarter_turns: bool = False
) -> Augmentation:
    """The :class:`Augmentation` that ``--augment``, ``--flip`` and ``--quarter-turns`` ask for."""
    if strength not in AUGMENTATIONS:
        raise InputError(f"augmentation={strength!r} is unknown. Use {', '.join(AUGMENTATIONS)}.")
    chosen = replace(AUGMENTATIONS[strength], quarter_turns=quarter_turns)
    if flip is None:
        return chosen
    if flip not in FLIPS:
        raise InputError(f"flip={flip!r} is unknown. Use {', '.join(FLIPS)}.")
    return replace(chosen, flip=FLIPS[flip][0], vertical_flip=FLIPS[flip][1])


def turn(canvas: np.ndarray, corners: np.ndarray, n_turns: int) -> tuple[np.ndarray, np.ndarray]:
    for _ in range(n_turns):
        canvas, corners = _mirror(cv2.transpose(canvas), corners[:, :, ::-1], axis=0)
    return canvas, corners


def _mirror(canvas: np.ndarray, corners: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    mirrored = corners.copy()
    mirrored[:, :, axis] = canvas.shape[axis] - corners[:, ::-1, axis]
    return cv2.flip(canvas, axis), mirrored


def _coin() -> bool:
    return np.random.random() < 0.5


def _to_levels(values: np.ndarray) -> np.ndarray:
    return np.clip(values, 0, 255).astype(np.uint8)


def _slices(corners: np.ndarray) -> tuple[slice, slice]:
    (top, left), (bottom, right) = corners
    return slice(top, bottom), slice(left, right)
