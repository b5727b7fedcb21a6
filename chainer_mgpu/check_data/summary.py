"""A whole data set examined: every annotation read and every image decoded."""

from __future__ import annotations

import os
from collections.abc import Collection
from multiprocessing.pool import ThreadPool

import numpy as np
from tqdm import tqdm

from chainer_mgpu.data.classification import ClassificationSource, as_rgb
from chainer_mgpu.data.detection import Annotation, DetectionSource, find_formats
from chainer_mgpu.data.files import images
from chainer_mgpu.data.files.depth import PixelRange
from chainer_mgpu.data.files.tree import Tree
from chainer_mgpu.errors import InputError

_MOST_THREADS = 8  # each holds a decoded picture


class Summary:
    """All splits as one data set, and what it holds. Its dicts are keyed by the usable examples.

    Attributes:
        classes: ``(R,)`` int32 for each example: one for each box, or just one.
        bboxes: ``(R, 4)`` float32 for each example; empty for classification.
        sizes: Each image's ``(height, width)``.
    """

    def __init__(self, tree: Tree, source: ClassificationSource | DetectionSource) -> None:
        self.format = source.format
        self.label_names = source.label_names
        self.splits = source.splits
        self.pixel_range: tuple[float, float] | None = None
        self.classes: dict[int, np.ndarray] = {}
        self.bboxes: dict[int, np.ndarray] = {}
        self.sizes: dict[int, tuple[int, ...]] = {}
        self._tree = tree
        self._paths = source.paths

    def __len__(self) -> int:
        return len(self._paths)

    def path(self, i: int) -> str:
        return os.path.normpath(self._paths[i])

    def read_pixels(self, i: int) -> np.ndarray:
        return images.read_pixels(self._paths[i], self._tree.show(self._paths[i]), self.pixel_range)

    def count_classes(self, examples: Collection[int]) -> np.ndarray:
        """Return the ``(len(label_names),)`` numbers of boxes or images."""
        labels = np.concatenate([np.zeros(0, np.int32), *(self.classes[i] for i in examples)])
        return np.bincount(labels, minlength=len(self.label_names))


class _Classes(Summary):
    def __init__(self, tree: Tree, source: ClassificationSource) -> None:
        super().__init__(tree, source)
        self.labels, self._pixels = source.labels, source.pixels
        self.classes = {i: self.labels[i : i + 1] for i in source.readable(list(range(len(self))))}

    def read_pixels(self, i: int) -> np.ndarray:
        return super().read_pixels(i) if self._pixels is None else as_rgb(self._pixels[i])


class _Boxes(Summary):
    def __init__(self, tree: Tree, source: DetectionSource, exif_boxes: str) -> None:
        super().__init__(tree, source)
        self._annotations = source.load(list(range(len(self))), exif_boxes)
        for i, (bbox, label, _) in self._annotations.items():
            self.bboxes[i], self.classes[i] = bbox, label

    def annotation(self, i: int) -> Annotation:
        return self._annotations[i]

    def picture_size(self, i: int) -> tuple[int, ...]:
        return self.sizes[i]


def summarize(tree: Tree, task: str, exif_boxes: str, pixel_range: PixelRange | None) -> Summary:
    """Examine ``tree`` for ``detection``, ``classification`` or, with ``auto``, what it is for."""
    formats = {} if task == "classification" else find_formats(tree)
    if formats or task == "detection":
        found: Summary = _Boxes(tree, DetectionSource(tree, formats), exif_boxes)
    else:
        found = _Classes(tree, ClassificationSource(tree))
    found.pixel_range = images.range_for(list(map(found.path, range(len(found)))), pixel_range)

    def decode(i: int) -> tuple[int, ...] | str:
        try:
            return found.read_pixels(i).shape[:2]
        except InputError as error:
            return str(error)

    bar = tqdm(
        found.classes, "Decoding pictures", unit=" files", delay=2, leave=False, disable=None
    )
    with ThreadPool(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:  # decoders release the GIL
        for i, result in zip(bar, pool.imap(decode, found.classes), strict=True):
            if isinstance(result, str):
                tree.problems.error(result)
            else:
                found.sizes[i] = result
    found.classes = {i: found.classes[i] for i in found.sizes}
    return found
