"""Examples of one or more data sets, as a data set of the same kind."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from chainer_mgpu._runtime.messages import printable
from chainer_mgpu.data.base import BoxedPictures, ClassifiedPictures, Dataset
from chainer_mgpu.errors import InputError

Gaps = Mapping[int, tuple[str, str]]


def select(
    datasets: Sequence[Any], rows: Sequence[int] | None = None, gaps: Gaps | None = None
) -> Any:
    """The examples ``rows``, by default all, of ``datasets`` laid end to end.

    ``gaps`` has the path and the class of each picture that has gone bad, by its place in ``rows``.
    A run skips such a picture, but a data set that is opened later leaves it out, which would shift
    every index after it. With the gaps put back, a resumed run draws what an unbroken one would.
    """
    kind = _Classes if isinstance(datasets[0], ClassifiedPictures) else _Selection
    if isinstance(datasets[0], BoxedPictures):
        kind = _Boxes
    return kind(datasets, range(sum(map(len, datasets))) if rows is None else rows, gaps or {})


class _Selection(Dataset):
    def __init__(self, datasets: Sequence[Any], rows: Sequence[int], gaps: Gaps) -> None:
        self._datasets = datasets
        self._starts = np.cumsum([0, *map(len, datasets)])
        self._rows = np.array(rows, np.int64)
        self._gaps = gaps

    def __len__(self) -> int:
        return len(self._rows)

    def get_example(self, i: int) -> Any:
        return self._call("__getitem__", i)

    def _call(self, method: str, i: int) -> Any:
        if i in self._gaps:
            raise InputError(
                f"{printable(self._gaps[i][0])}: cannot be read. Replace or remove it."
            )
        part = int(np.searchsorted(self._starts, self._rows[i], side="right")) - 1
        return getattr(self._datasets[part], method)(int(self._rows[i] - self._starts[part]))


class _Pictures(_Selection):
    @property
    def label_names(self) -> Sequence[str]:
        return self._datasets[0].label_names

    def read_pixels(self, i: int) -> np.ndarray:
        return self._call("read_pixels", i)

    def path(self, i: int) -> str:
        return self._gaps[i][0] if i in self._gaps else self._call("path", i)


class _Classes(_Pictures):
    def __init__(self, datasets: Sequence[Any], rows: Sequence[int], gaps: Gaps) -> None:
        super().__init__(datasets, rows, gaps)
        self.labels = np.concatenate([dataset.labels for dataset in datasets])[self._rows]
        for i, (_, name) in gaps.items():
            if name in self.label_names:
                self.labels[i] = self.label_names.index(name)


class _Boxes(_Pictures):
    def annotation(self, i: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if i in self._gaps:
            return np.zeros((0, 4), np.float32), np.zeros(0, np.int32), np.zeros(0, bool)
        return self._call("annotation", i)

    def picture_size(self, i: int) -> tuple[int, int]:
        return (1, 1) if i in self._gaps else self._call("picture_size", i)
