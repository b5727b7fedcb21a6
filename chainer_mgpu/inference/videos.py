"""Reading and writing videos through the FFmpeg that OpenCV brings."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from tqdm import tqdm

from chainer_mgpu._drawing import DRAWING_COMMENT
from chainer_mgpu._runtime.files import PARTIAL_SUFFIX, rename, write_error
from chainer_mgpu._runtime.messages import printable, warn
from chainer_mgpu.data.files.depth import PixelRange, to_eight_bits
from chainer_mgpu.errors import InputError, RunError

_USUAL_RATE = 25.0  # frames a second, for a file that states none
_MOST_BAD_FRAMES = 2000  # in a row; OpenCV fails alike at a bad frame and at the end
_SOUND_OVERHANG = 0.25  # seconds; most containers state only the length of their longest track
_WITH_FRAME_COUNT = (".avi", ".mp4", ".m4v", ".mov", ".3gp")
_GREY_16 = b"Y1\x00\x10"  # FFmpeg's tag of the one deep pixel format that OpenCV hands over
_DEEP = re.compile(rb"(?s)[YG][1-4].[\x09-\x20]|(RGB|BGR)0|(RBA|BRA)@")  # reversed if big-endian
_MARK = (8 + len(DRAWING_COMMENT)).to_bytes(4, "big") + b"free" + DRAWING_COMMENT  # an MP4 box


class Frame(NamedTuple):
    """A frame's number from 0, its time, and its ``(H, W, 3)`` uint8 RGB pixels."""

    number: int
    seconds: float
    pixels: np.ndarray


class Video:
    """Every ``every``-th frame of a file, upright. ``rate`` is how many of those make a second."""

    def __init__(self, path: str, every: int, pixel_range: PixelRange | None = None) -> None:
        self.path = path
        self._shown = printable(path)
        self._every = every
        self._capture = cv2.VideoCapture(_for_ffmpeg(path), cv2.CAP_FFMPEG)
        self._capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
        stated_rate = self._capture.get(cv2.CAP_PROP_FPS)
        self._period = 1 / (stated_rate if 0 < stated_rate < 10_000 else _USUAL_RATE)
        self.rate = 1 / self._period / every
        self.stated_length = max(0, int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT)))
        self._pixel_range = pixel_range
        if pixel_range is not None:
            self._ask_for_deep_values()

    def _ask_for_deep_values(self) -> None:
        tag = (int(self._capture.get(cv2.CAP_PROP_CODEC_PIXEL_FORMAT)) % 2**32).to_bytes(
            4, "little"
        )
        if tag == _GREY_16:
            self._capture.set(cv2.CAP_PROP_CONVERT_RGB, 0)
        elif _DEEP.match(tag) or _DEEP.match(tag[::-1]):
            self._capture.release()
            raise InputError(
                f"{self._shown}: has more than 8 bits, in a form that OpenCV cannot give on the "
                "model's pixel range. Save its frames as TIFF or PNG pictures with the same values "
                "as the training pictures."
            )

    def batches(self, size: int, shows_progress: bool = False) -> Iterator[list[Frame]]:
        frames, total = self._frames(), self.stated_length or None
        with tqdm(total=total, unit=" frames", disable=None if shows_progress else True) as bar:
            while batch := list(itertools.islice(frames, size)):
                yield batch
                bar.update(batch[-1].number + 1 - bar.n)

    def _frames(self) -> Iterator[Frame]:
        times: list[float] = []
        lost: list[int] = []
        try:
            for number, seconds in self._grab(lost):
                times.append(seconds)
                if number % self._every:
                    continue
                values = self._capture.retrieve()[1]
                if values is None:
                    lost.append(number)
                elif values.ndim == 2:
                    grey = to_eight_bits(values, self._pixel_range)
                    yield Frame(number, round(seconds, 3), cv2.cvtColor(grey, cv2.COLOR_GRAY2RGB))
                else:
                    yield Frame(number, round(seconds, 3), cv2.cvtColor(values, cv2.COLOR_BGR2RGB))
        finally:
            self._capture.release()
        if not times:
            raise InputError(
                f"{self._shown}: is empty, damaged or in a video format that OpenCV does not "
                "read. Save it again as MP4, or remove it."
            )
        self._warn_of_losses(times, lost)

    def _grab(self, lost: list[int]) -> Iterator[tuple[int, float]]:
        """Each readable frame's number and time. The numbers of the others go into ``lost``."""
        last, seconds, delay = -1, -self._period, 0.0
        for number in itertools.count():
            if number - last > _MOST_BAD_FRAMES:
                return
            if self._capture.grab():
                stated = self._capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
                if number == 0 and self.path.lower().endswith(".avi"):
                    delay = stated  # AVI has no times, so these include the decoder's delay
                if stated - delay > seconds:
                    seconds = stated - delay
                else:  # raw streams state no times, nor do the last frames of some codecs
                    seconds += (number - last) * self._period
                lost += range(last + 1, number)
                last = number
                yield number, seconds

    def _warn_of_losses(self, times: list[float], lost: list[int]) -> None:
        gaps = np.flatnonzero(np.diff(times) > 2.5 * self._period)
        if lost:
            warn(
                f"{self._shown}: {len(lost):,} damaged frame(s) were skipped, from frame {lost[0]} "
                "on. Copy it again if you can."
            )
        elif 0 < len(gaps) < len(times) / 20:  # with more, its rate is just uneven
            warn(
                f"{self._shown}: has {len(gaps):,} gap(s), the first from {times[gaps[0]]:.2f} to "
                f"{times[gaps[0] + 1]:.2f} s. Those frames are damaged, or were never recorded."
            )
        has_count = self.path.lower().endswith(_WITH_FRAME_COUNT)
        end, stated_end = times[-1] + self._period, self.stated_length * self._period
        if stated_end - end < (self._period / 2 if has_count else _SOUND_OVERHANG):
            return
        # A video that was trimmed keeps frames that it does not show.
        if len(times) + len(lost) < self.stated_length > _count_stored_frames(self.path):
            doubt = "It" if has_count else "Unless its sound is that much longer, it"
            warn(
                f"{self._shown}: only {len(times):,} of its {self.stated_length:,} frames could be "
                f"read, up to {end:.2f} of {stated_end:.2f} s. {doubt} is cut short or damaged, so "
                "copy it again if you can."
            )


@contextlib.contextmanager
def writing_video(path: Path, rate: float) -> Iterator[Callable[[np.ndarray], None]]:
    """Gives a function that adds an RGB frame. ``path`` appears whole or not at all."""
    partial = path.with_suffix(PARTIAL_SUFFIX + path.suffix)  # FFmpeg goes by the last suffix
    writer: Any = cv2.VideoWriter()
    failure = RunError(f"{path} cannot be written. Free disk space, or pass another --out.")
    count = 0
    # MPEG-4 states a rate as a fraction of 16-bit numbers, and no frame that lasts long.
    rate = max(round(rate, 2 if rate < 655 else 0), 1.0)

    def add(pixels: np.ndarray) -> None:
        nonlocal count
        if not writer.isOpened():
            codec, size = cv2.VideoWriter.fourcc(*"mp4v"), pixels.shape[1::-1]
            if not writer.open(_for_ffmpeg(partial), cv2.CAP_FFMPEG, codec, rate, size):
                raise failure
        writer.write(cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))
        count += 1

    try:
        yield add
        writer.release()
        if _count_stored_frames(partial) < count:  # OpenCV reports no failed write
            raise failure
        with partial.open("ab") as file:
            file.write(_MARK)
            file.flush()
            os.fsync(file.fileno())
        rename(partial, path)
    except OSError as error:
        raise write_error(path, error) from error
    finally:
        writer.release()
        with contextlib.suppress(OSError):
            partial.unlink()


def is_drawn_video(path: Path) -> bool:
    """Whether :func:`writing_video` wrote this file."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        file.seek(-len(_MARK), os.SEEK_END)
        return file.read() == _MARK
    return False


def _count_stored_frames(path: str | Path) -> int:
    """It decodes none of them."""
    capture = cv2.VideoCapture(_for_ffmpeg(path), cv2.CAP_FFMPEG, [cv2.CAP_PROP_FORMAT, -1])
    count = sum(iter(capture.grab, False))
    capture.release()
    return count


def _for_ffmpeg(path: str | Path) -> str:
    name = os.path.abspath(path)  # a relative name with a colon would be taken for a protocol
    try:
        name.encode()
    except UnicodeEncodeError:
        raise InputError(f"{printable(name)}: its name is not Unicode. Rename it.") from None
    return name
