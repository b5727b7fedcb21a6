"""The files that prediction reads and writes. Loaders use this without Chainer."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from chainer_mgpu.data.files.depth import PixelRange, check_range
from chainer_mgpu.data.files.images import is_video, read_pixels
from chainer_mgpu.errors import InputError

Transform = Callable[[np.ndarray], np.ndarray]

_LONGEST_STEM = 230  # bytes; a number and a suffix must still fit into 255


class Picture(NamedTuple):
    """A file, where its drawing goes, and its pixels or why it is unreadable."""

    path: str
    drawing: Path | None
    pixels: np.ndarray | str


class PictureFiles:
    """A data set of :class:`Picture`, whose drawings mirror the folders of ``paths`` in ``out``.

    ``out`` may also list the drawings.
    """

    def __init__(
        self,
        paths: Sequence[str],
        out: Path | Sequence[Path] | None,
        transform: Transform = np.asarray,
        pixel_range: PixelRange | None = None,
    ) -> None:
        self._paths = paths
        if isinstance(out, Path):
            out = name_drawings(paths, out)
        self._drawings = [None] * len(paths) if out is None else out
        self._transform = transform
        self._pixel_range = check_range(pixel_range)

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> Picture:
        path, drawing = self._paths[index], self._drawings[index]
        try:
            pixels = read_pixels(path, pixel_range=self._pixel_range)
            return Picture(path, drawing, self._transform(pixels))
        except InputError as error:
            return Picture(path, drawing, str(error))


def mirrored_names(paths: Sequence[str]) -> list[Path]:
    """Each path from the deepest folder that holds them all. Several drives get a folder each."""
    inputs = [Path(os.path.abspath(path)) for path in paths]
    tops = {}
    for anchor in dict.fromkeys(path.anchor for path in inputs):
        tops[anchor] = os.path.commonpath([path.parent for path in inputs if path.anchor == anchor])
    names = [path.relative_to(tops[path.anchor]) for path in inputs]
    if len(tops) == 1:
        return names
    drives = {anchor: f"drive-{number}" for number, anchor in enumerate(tops, 1)}
    return [drives[path.anchor] / name for path, name in zip(inputs, names, strict=True)]


def name_drawings(paths: Sequence[str], out: Path) -> list[Path]:
    """Choose for each file a JPEG or an MP4 in ``out``, none twice and none of them an input."""
    real_out = out.resolve()
    for path in map(os.path.abspath, paths):
        if real_out in Path(path).resolve().parents:
            raise InputError(
                f"{path} is inside the output folder {out}, where a drawing could replace it. "
                "Pass an --out that is apart from the pictures."
            )
    taken: set[str] = set()
    drawings = []
    for name in mirrored_names(paths):
        suffix = ".mp4" if is_video(name) else ".jpg"
        stem = name.stem
        while len(os.fsencode(stem)) > _LONGEST_STEM:
            stem = stem[:-1]
        drawing, number = name.with_name(stem + suffix), 1
        while str(drawing).casefold() in taken:
            number += 1
            drawing = name.with_name(f"{stem}-{number}{suffix}")
        taken.add(str(drawing).casefold())
        drawings.append(out / drawing)
    return drawings
