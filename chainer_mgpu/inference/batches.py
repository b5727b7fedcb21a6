"""A trained model over picture files, on all devices."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import chainer
import numpy as np

from chainer_mgpu.data.files.depth import PixelRange
from chainer_mgpu.data.picture_files import Picture, PictureFiles, Transform
from chainer_mgpu.data.prefetch.iterator import PrefetchIterator
from chainer_mgpu.parallel import Replicas

T = TypeVar("T")


def predict_files(
    predict: Callable[[chainer.Link, Sequence[Picture]], Sequence[T]],
    model: chainer.Link,
    paths: Sequence[str],
    devices: Sequence[chainer.backend.Device],
    batchsize: int,
    *,
    n_workers: int | None = None,
    drawings: Path | Sequence[Path] | None = None,
    transform: Transform = np.asarray,
    pixel_range: PixelRange | None = None,
) -> Iterator[T | str]:
    """Yields each file's result in order, or a sentence that says why it cannot be read.

    Args:
        predict: Takes a replica of ``model`` and some pictures, and gives a result for each. A
            picture has a ``path``, a ``drawing`` and ``pixels``.
        n_workers: Loader processes, as for ``PrefetchIterator``.
        drawings: The folder in which each picture gets a JPEG file name as its ``drawing``, or
            those files.
        transform: Makes ``pixels`` from ``(H, W, 3)`` uint8 RGB, in a loader process.
        pixel_range: The values of 12- and 16-bit pictures that become black and white.
    """
    pictures = PictureFiles(paths, drawings, transform, pixel_range)
    with (
        PrefetchIterator(
            pictures, batchsize, repeat=False, shuffle=False, n_workers=n_workers
        ) as iterator,
        Replicas(model, devices, micro_batch="auto") as replicas,
    ):
        for batch in iterator:
            readable = [picture for picture in batch if not isinstance(picture.pixels, str)]
            shards = replicas.map(predict, readable) if readable else []
            results = itertools.chain.from_iterable(shards)
            for picture in batch:
                yield picture.pixels if isinstance(picture.pixels, str) else next(results)
