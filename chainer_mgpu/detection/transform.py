"""Training examples for a detector. Loaders run this without Chainer, and so without CUDA."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from chainer_mgpu._runtime.messages import join_few
from chainer_mgpu.data.base import BoxedPictures
from chainer_mgpu.detection import tiles
from chainer_mgpu.detection.augmentation import Augmentation, choose_augmentation
from chainer_mgpu.detection.coding import coder_of, tile_of
from chainer_mgpu.detection.fitting import to_pixels
from chainer_mgpu.detection.kept_pictures import KeptPictures
from chainer_mgpu.errors import InputError

Labelled = tuple[np.ndarray, np.ndarray, np.ndarray]  # pixels, bbox, label


class TrainingSet:
    """A detection data set, augmented and encoded for one network, to which it keeps no reference.

    For an SSD, an example is ``(img, mb_loc, mb_label)``: ``(3, S, S)`` float32 RGB less the
    model's mean, ``(K, 4)`` float32 and ``(K,)`` int32. For an FPN it is a crop and its targets.

    Args:
        dataset: A ``DetectionDataset``, whose difficult objects are not learned, or any sequence of
            ChainerCV's ``(img, bbox, label)`` with RGB values from 0 to 255.
        model: From ``build_model``, or any ChainerCV ``SSD``. After :func:`use_tiles`, an example
            comes from a random window.
        augmentation: ``"full"`` (ChainerCV's recipe), ``"light"``, ``"none"``, or an
            :class:`Augmentation`.
        transform: Your own augmentation, which runs before that one. It takes and returns
            ``(H, W, 3)`` uint8 RGB ``pixels``, ``bbox`` and ``label``.
    """

    def __init__(
        self,
        dataset: Any,
        model: Any,
        augmentation: str | Augmentation = "full",
        *,
        transform: Callable[..., Labelled] | None = None,
    ) -> None:
        if isinstance(augmentation, str):
            augmentation = choose_augmentation(augmentation)
        self._dataset = dataset
        self._reads_pixels = isinstance(dataset, BoxedPictures)
        self._augmentation = augmentation
        self._coder = coder_of(model)
        self._transform = transform
        self._tile = tile_of(model)
        self._kept = None
        if self._coder.cuts_crops and self._reads_pixels:
            needs_full_size = self._tile or transform
            self._kept = KeptPictures(dataset, None if needs_full_size else model.coder.fitting)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        example = self._read(index)
        if self._tile:
            example = tiles.draw_window(*example, self._tile, self._coder.fitting.fill)
        if self._transform:
            pixels, bbox, label = example
            example = _checked(self._transform(pixels.copy(), bbox[label >= 0], label[label >= 0]))
        return self._coder.targets(*example, self._augmentation)

    @property
    def path(self) -> Callable[[int], str]:
        """The data set's ``path(i)``, if it has one."""
        return self._dataset.path

    def _read(self, index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if self._kept is not None:
            bbox, label, difficult = self._dataset.annotation(index)
            pixels = self._kept.read(index)
            scale = np.divide(pixels.shape[:2], self._dataset.picture_size(index))
            return (
                pixels,
                bbox * np.tile(scale, 2).astype(np.float32),
                np.where(difficult, -1, label),
            )
        if self._reads_pixels:  # spares the way through float32 and back
            bbox, label, difficult = self._dataset.annotation(index)
            return self._dataset.read_pixels(index), bbox[~difficult], label[~difficult]
        img, bbox, label = self._dataset[index][:3]
        if img.ndim != 3 or len(img) != 3:
            raise InputError(
                f"Example {index} has an image of shape {img.shape}. Give (3, H, W) RGB images."
            )
        pixels = to_pixels(img)
        return pixels, np.reshape(bbox, (-1, 4)).astype(np.float32), np.asarray(label, np.int32)


def _checked(example: Any) -> Labelled:
    if isinstance(example, (tuple, list)) and len(example) == 3:
        pixels, bbox, label = map(np.asarray, example)
        is_picture = pixels.dtype == np.uint8 and pixels.shape[2:] == (3,)
        if is_picture and label.ndim == 1 and bbox.size == 4 * len(label):
            bbox = bbox.reshape(-1, 4).astype(np.float32)
            return np.ascontiguousarray(pixels), bbox, label.astype(np.int32)
    raise InputError(
        "The transform must return (pixels, bbox, label): (H, W, 3) uint8, (R, 4) and (R,)."
    )


class ValidationSet:
    """A ``DetectionDataset`` as ``(img, bbox, label, difficult)``, which VOC's metric needs.

    ``img`` is ``(3, H, W)`` uint8 RGB, a quarter of the usual size on its way from a loader.

    Args:
        dataset: A ``DetectionDataset``.
        label_names: The model's classes, if they may differ from those of the data. Labels are
            renumbered to match, and data with a class that the model lacks is refused.
    """

    def __init__(self, dataset: Any, label_names: Sequence[str] | None = None) -> None:
        names = dataset.label_names if label_names is None else label_names
        known = {name: label for label, name in enumerate(names)}
        unknown = [name for name in dataset.label_names if name not in known]
        if unknown:
            raise InputError(
                f"The data has the class {unknown[0]!r}, but the model knows only "
                f"{join_few(known, 20)}. Give --data with the classes that it was trained on."
            )
        self._dataset = dataset
        self._renumbered = np.array([known[name] for name in dataset.label_names], np.int32)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        img = self._dataset.read_pixels(index).transpose(2, 0, 1)
        bbox, label, difficult = self._dataset.annotation(index)
        return img, bbox, self._renumbered[label], difficult

    def path(self, index: int) -> str:
        return self._dataset.path(index)
