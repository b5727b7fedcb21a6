"""Reading and writing videos through the FFmpeg that OpenCV brings."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from tqdm import tqdm

from chainer_mgpu._runtime.files import PARTIAL_SUFFIX, rename
from chainer_mgpu._runtime.messages import printable, warn
from chainer_mgpu.errors import InputError, RunError

_USUAL_RATE = 25.0  # frames a second, for a file that states none
_WHOLE_SHARE = 0.9  # a file's count of frames is only an estimate


class Frame(NamedTuple):
    """A frame's number from 0, its time, and its ``(H, W, 3)`` uint8 RGB pixels."""

    number: int
    seconds: float
    pixels: np.ndarray


class Video:
    """Every ``every``-th frame of a file, upright. ``rate`` is how many of those make a second."""

    def __init__(self, path: str, every: int) -> None:
        self.path = path
        self._shown = printable(path)
        self._every = every
        self._capture = cv2.VideoCapture(_for_ffmpeg(path), cv2.CAP_FFMPEG)
        self._capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
        stated_rate = self._capture.get(cv2.CAP_PROP_FPS)
        self.rate = (stated_rate if 0 < stated_rate < 10_000 else _USUAL_RATE) / every
        self.stated_length = max(0, int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT)))

    def batches(self, size: int, shows_progress: bool = False) -> Iterator[list[Frame]]:
        frames, total = self._frames(), self.stated_length or None
        with tqdm(total=total, unit=" frames", disable=None if shows_progress else True) as bar:
            while batch := list(itertools.islice(frames, size)):
                yield batch
                bar.update(batch[-1].number + 1 - bar.n)

    def _frames(self) -> Iterator[Frame]:
        count = 0
        try:
            while self._capture.grab():
                if count % self._every == 0:
                    is_whole, bgr = self._capture.retrieve()
                    if not is_whole:
                        break
                    seconds = self._capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
                    yield Frame(count, round(seconds, 3), cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB))
                count += 1
        finally:
            self._capture.release()
        if count == 0:
            raise InputError(
                f"{self._shown}: is empty, damaged or in a video format that OpenCV does not "
                "read. Save it again as MP4, or remove it."
            )
        if count < _WHOLE_SHARE * self.stated_length:
            warn(
                f"{self._shown}: only {count:,} of its {self.stated_length:,} frames could be "
                "read. Copy it again if you can."
            )


@contextlib.contextmanager
def writing_video(path: Path, rate: float) -> Iterator[Callable[[np.ndarray], None]]:
    """Gives a function that adds an RGB frame. ``path`` appears whole or not at all."""
    partial = path.with_suffix(PARTIAL_SUFFIX + path.suffix)  # FFmpeg goes by the last suffix
    writer: Any = cv2.VideoWriter()

    def add(pixels: np.ndarray) -> None:
        if not writer.isOpened():
            codec, size = cv2.VideoWriter.fourcc(*"mp4v"), pixels.shape[1::-1]
            # MPEG-4 cannot state a frame that lasts long.
            if not writer.open(_for_ffmpeg(partial), cv2.CAP_FFMPEG, codec, max(rate, 1.0), size):
                raise RunError(f"{path} cannot be written. Free disk space, or pass another --out.")
        writer.write(cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))

    try:
        yield add
        writer.release()
        rename(partial, path)
    finally:
        writer.release()
        partial.unlink(missing_ok=True)


def _for_ffmpeg(path: str | Path) -> str:
    name = os.path.abspath(path)  # a relative name with a colon would be taken for a protocol
    try:
        name.encode()
    except UnicodeEncodeError:
        raise InputError(f"{printable(name)}: its name is not Unicode. Rename it.") from None
    return name
