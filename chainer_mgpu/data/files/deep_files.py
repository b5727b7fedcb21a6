"""The values of picture files with more than 8 bits, most of which Pillow would alter."""

from __future__ import annotations

import contextlib
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import Image

from chainer_mgpu.errors import InputError

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_WHITE_IS_ZERO, _RGB = 0, 2  # photometric interpretations; 1 is the usual grey
_PREMULTIPLIED, _STRAIGHT = 1, 2  # kinds of alpha
_SIGNED = 2  # a sample format
_PHOTOMETRIC_TAG = 262
_JPEG_2000_START = b"\xff\x4f\xff\x51"
_JPEG_2000_DEPTH = 38  # bytes after that


class DeepPicture(NamedTuple):
    """A picture's values as its file has them.

    Attributes:
        values: ``(H, W)`` or ``(H, W, 3)``.
        alpha: ``(H, W)``, if the file has it.
        highest: The highest possible value, if the file states it.
        is_inverted: Whether higher values are darker.
    """

    values: np.ndarray
    alpha: np.ndarray | None = None
    highest: int | None = None
    is_inverted: bool = False


def open_deep_tiff(file: Any) -> Any:
    """The first page of a grey or RGB TIFF of more than 8 bits or with a sign, else None."""
    if not file.peek(4).startswith(_TIFF_STARTS):
        return None
    import tifffile

    try:
        page: Any = tifffile.TiffFile(file).pages[0]
        needs_range = page.bitspersample > 8 or page.sampleformat == _SIGNED
        return page if needs_range and page.photometric <= _RGB else None
    except Exception:  # Pillow may still open it, and says so if not
        return None


def read_tiff(page: Any, file: IO[bytes]) -> tuple[DeepPicture, bool]:
    """Returns the picture, and whether its decoder has turned it upright."""
    count = page.samplesperpixel
    has_alpha = bool(page.extrasamples) and page.extrasamples[-1] in (_PREMULTIPLIED, _STRAIGHT)
    n_colour = 3 if page.photometric == _RGB else count - has_alpha
    if n_colour not in (1, 3):
        raise InputError(f"has {n_colour} bands, and none is known to be red. Save 1 or 3 of them.")
    try:
        height, width = page.imagelength, page.imagewidth
        values = page.asarray(squeeze=False, maxworkers=1)[:, 0]
        values, is_upright = np.moveaxis(values, 0, 2).reshape(height, width, count), False
    except (ImportError, NotImplementedError, ValueError) as error:
        if "imagecodecs" not in str(error) and not isinstance(error, ImportError):
            raise
        values, is_upright = _read_without_codecs(page, file), True
    colour = values[:, :, :3] if n_colour == 3 else values[:, :, 0]
    if "GDAL_NODATA" in page.tags and colour.dtype.kind != "u":
        colour = np.where(colour == page.nodata, np.nan, colour)
    alpha = values[:, :, -1] if has_alpha else None
    if alpha is not None and page.extrasamples[-1] == _PREMULTIPLIED:
        opacity = np.where(alpha > 0, alpha / (alpha.max() or 1), 1)
        colour = (colour.T / opacity.T).T.astype(colour.dtype)
    return DeepPicture(colour, alpha, None, page.photometric == _WHITE_IS_ZERO), is_upright


def _read_without_codecs(page: Any, file: IO[bytes]) -> np.ndarray:
    """Only the kinds that OpenCV or Pillow are known to read rightly."""
    is_plain_rgb = page.photometric == _RGB and page.planarconfig == 1
    if page.bitspersample % 8 == 0 and (is_plain_rgb or page.samplesperpixel == 1):
        with contextlib.suppress(OSError):  # it lacks some types, such as float16
            return _decode_with_opencv(file)
    if (page.bitspersample, page.samplesperpixel, page.photometric) == (12, 1, 1):
        with Image.open(file) as image:
            return np.atleast_3d(np.asarray(image))
    raise InputError(
        "is a kind of TIFF that needs more codecs, or is damaged. Run: pip install imagecodecs"
    )


def is_deep(image: Any) -> bool:
    """Pillow's plan for decoding, such as "RGB;16B", shows what its mode does not."""
    if image.mode.startswith(("I", "F")):
        return True
    if image.format == "PNG" and image.tile:
        return ";16" in str(image.tile[0][3])
    return (_stated_highest(image) or 0) > 255


def read_deep(image: Any) -> DeepPicture:
    """The values, as they are stored, of an open picture that :func:`is_deep`."""
    highest = _stated_highest(image)
    if highest is None and image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        if image.format == "PNG":  # which older Pillow widens
            values = values.astype(np.uint16)
        is_inverted = getattr(image, "tag_v2", {}).get(_PHOTOMETRIC_TAG) == _WHITE_IS_ZERO
        return DeepPicture(values, is_inverted=is_inverted)
    values = _decode_with_opencv(image.fp)
    colour = values[:, :, 0] if values.shape[2] == 1 else values[:, :, :3]
    return DeepPicture(colour, values[:, :, 3] if values.shape[2] == 4 else None, highest)


def _stated_highest(image: Any) -> int | None:
    """That of a PGM, PPM or JPEG 2000 file, where Pillow would scale the values by it."""
    if image.format == "JPEG2000" and image.tile:
        image.fp.seek(0)
        header = image.fp.read(2**20).partition(_JPEG_2000_START)[2]
        if len(header) > _JPEG_2000_DEPTH:
            return 2 ** (header[_JPEG_2000_DEPTH] % 128 + 1) - 1
    if image.format == "PPM" and image.tile and image.tile[0][0] in ("ppm", "ppm_plain"):
        highest = image.tile[0][3][-1]
        return highest if isinstance(highest, int) else None
    return None


def _decode_with_opencv(file: IO[bytes]) -> np.ndarray:
    """``(H, W, C)``, with red first."""
    import cv2

    file.seek(0)
    values = cv2.imdecode(np.frombuffer(file.read(), np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None:
        raise OSError("its data is damaged")
    return values[:, :, None] if values.ndim == 2 else values[:, :, [2, 1, 0, 3][: values.shape[2]]]
