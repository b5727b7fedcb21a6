"""What training, prediction and the export need to know of a detector, whatever its family."""

from __future__ import annotations

from typing import Any, Protocol

import numpy as np

from chainer_mgpu.detection.augmentation import Augmentation
from chainer_mgpu.detection.fitting import Fitting, Stretch
from chainer_mgpu.detection.fpn.coder import PlaceCoder
from chainer_mgpu.detection.ssd.coder import BoxCoder


class Coder(Protocol):
    """The host's side of a network. It holds no weights, and loaders use it without Chainer."""

    @property
    def fitting(self) -> Fitting:
        """Prepares a picture for the network, and takes boxes back to the picture."""

    @property
    def cuts_crops(self) -> bool:
        """Whether an example is a small part of a picture, at the input's scale.

        Such a coder is also given the difficult objects, with a negative label.
        """

    def targets(
        self, pixels: np.ndarray, bbox: np.ndarray, label: np.ndarray, augmentation: Augmentation
    ) -> tuple[np.ndarray, ...]:
        """A training example, which is the augmented input and then what the loss expects.

        Its arrays have the same shapes for every picture.
        """

    def decode(self, offsets: np.ndarray, logits: np.ndarray, /) -> tuple[np.ndarray, np.ndarray]:
        """From one picture's outputs, ``(K, 4)`` boxes in the input and ``(C, K)`` scores."""


def coder_of(model: Any) -> Coder:
    """The coder of one of our networks, or of any ChainerCV ``SSD``."""
    return model.coder if isinstance(model.coder, PlaceCoder) else BoxCoder.of(model)


def fitting_of(model: Any) -> Fitting:
    """As ``coder_of(model).fitting``, but also for a detector with a ``predict`` of its own."""
    if isinstance(getattr(model, "coder", None), PlaceCoder):
        return model.coder.fitting
    return Stretch((model.insize, model.insize), model.mean)


def tile_of(model: Any) -> int | None:
    """The side of the windows that ``use_tiles`` has set, or None for whole pictures."""
    return getattr(model, "tile", None)
