"""What the data sets share."""

from __future__ import annotations

import abc
import operator
from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np


class Examples(Protocol):
    """Any data set: one of ours, one of Chainer's, an array or a list."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


@runtime_checkable
class Pictures(Protocol):
    """A data set of picture files."""

    label_names: Sequence[str]

    def __len__(self) -> int: ...
    def path(self, i: int) -> str: ...
    def read_pixels(self, i: int) -> np.ndarray: ...


@runtime_checkable
class ClassifiedPictures(Pictures, Protocol):
    labels: np.ndarray


@runtime_checkable
class BoxedPictures(Pictures, Protocol):
    def annotation(self, i: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]: ...
    def picture_size(self, i: int) -> tuple[int, int]: ...


class Dataset(abc.ABC):
    """Indexes like Chainer's ``DatasetMixin``, without making each loader import Chainer."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def get_example(self, i: int) -> Any: ...

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            index = list(range(len(self))[index])
        if isinstance(index, list) or np.ndim(index) == 1:
            return [self[i] for i in index]
        return self.get_example(self._position(index))

    def _position(self, index: int) -> int:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"There is no example {index} in a data set of {len(self)}.")
        return operator.index(index) % len(self)


def to_img(pixels: np.ndarray) -> np.ndarray:
    """``(height, width, 3)`` uint8 to ChainerCV's ``(3, height, width)`` float32, 0 to 255."""
    return np.ascontiguousarray(pixels.transpose(2, 0, 1), np.float32)
