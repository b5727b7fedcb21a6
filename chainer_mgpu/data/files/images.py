"""Images of any mode, depth and EXIF rotation, as upright RGB."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, UnidentifiedImageError

from chainer_mgpu._drawing import DRAWING_COMMENT
from chainer_mgpu._runtime.messages import printable, warn
from chainer_mgpu.data.files import limits
from chainer_mgpu.data.files.depth import PixelRange, check_range, to_eight_bits
from chainer_mgpu.data.files.walking import walk
from chainer_mgpu.errors import InputError

VIDEOS = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".avi", ".mkv", ".webm", ".wmv", ".asf", ".flv", ".ogv"),
    *(".mpg", ".mpeg", ".vob", ".ts", ".mts", ".m2ts", ".mxf", ".dav", ".dv", ".y4m"),
    *(".h264", ".264", ".h265", ".265", ".hevc", ".mjpeg", ".mjpg"),
)
_END_OF_JPEG = b"\xff\xd9"
# Opening EPS would run PostScript. The others have no decoder, or hold no photographs.
_REFUSED_FORMATS = {"EPS", "WMF", "BUFR", "GRIB", "HDF5", "MPEG", "PDF", "PALM", "IPTC"}
_NOT_IMAGES = {
    *(".txt", ".xml", ".json", ".jsonl", ".csv", ".tsv", ".yaml", ".yml", ".names", ".data"),
    *(".db", ".ini", ".lnk", ".md", ".py", ".zip", ".gz", ".npy", ".npz", ".cache", ".bak"),
}
_ORIENTATION_TAG, _WIDTH_TAG, _HEIGHT_TAG = 0x0112, 0x0100, 0x0101
# For each EXIF orientation, what makes the image upright: transpose, then flip y, then flip x.
TURNS = {
    1: (False, False, False),
    2: (False, False, True),
    3: (False, True, True),
    4: (False, True, False),
    5: (True, False, False),
    6: (True, False, True),
    7: (True, True, True),
    8: (True, True, False),
}

# Odd EXIF data changes no pixel. A filter around each read would not be safe in threads.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.(Tiff|Jpeg)", append=True)


class ImageHeader(NamedTuple):
    """What the start of an image's file says.

    Attributes:
        stored_size: ``(height, width)`` before the EXIF ``orientation``, 1 to 8, is applied.
        is_deep: Whether its values have more than 8 bits.
        is_drawing: Whether this package drew boxes on it.
    """

    stored_size: tuple[int, int]
    orientation: int
    is_deep: bool
    is_drawing: bool

    @property
    def upright_size(self) -> tuple[int, int]:
        return self.stored_size[::-1] if TURNS[self.orientation][0] else self.stored_size


def read_pixels(
    path: str | os.PathLike[str], shown: str | None = None, pixel_range: PixelRange | None = None
) -> np.ndarray:
    """Return the upright image as ``(height, width, 3)`` uint8 RGB; transparency becomes white."""
    shown = shown or printable(os.fspath(path))
    pixel_range = check_range(pixel_range)
    with _opened(path, shown) as image:
        try:
            return pixels_of(image, pixel_range)
        except OSError:
            if image.format not in ("JPEG", "MPO"):
                raise
        # Like OpenCV, close the data with the marker that it lacks.
        with Image.open(io.BytesIO(Path(path).read_bytes() + _END_OF_JPEG)) as closed:
            pixels = pixels_of(closed)
    warn(f"{shown}: is cut short, so its last part is blank. Copy it again if you can.")
    return pixels


def pixels_of(image: Image.Image, pixel_range: PixelRange | None = None) -> np.ndarray:
    """:func:`read_pixels` for an image that is open."""
    # The decoders turn a TIFF by themselves.
    transpose, flip_y, flip_x = TURNS[1 if image.format == "TIFF" else _orientation(image)]
    pixels = _to_rgb(image, pixel_range)
    if transpose:
        pixels = pixels.transpose(1, 0, 2)
    return np.ascontiguousarray(pixels[:: -1 if flip_y else 1, :: -1 if flip_x else 1])


def read_header(path: str | os.PathLike[str], shown: str | None = None) -> ImageHeader:
    """Return what can be known without decoding the image."""
    with _opened(path, shown) as image:
        width, height = image.size
        if image.format == "TIFF":  # whose size may be turned already
            width, height = (int(image.getexif()[tag]) for tag in (_WIDTH_TAG, _HEIGHT_TAG))
        is_deep = _is_deep_grey(image) or _is_deep_colour(image)
        is_drawing = image.info.get("comment") == DRAWING_COMMENT
        return ImageHeader((height, width), _orientation(image), is_deep, is_drawing)


def read_deep_values(path: str, shown: str) -> np.ndarray:
    """Return the values of a picture of more than 8 bits, as they are stored."""
    with _opened(path, shown) as image:
        return _deep_values(image)


def is_drawing(path: str) -> bool:
    """Whether this package drew on a picture. It is far quicker than :func:`read_header`."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return DRAWING_COMMENT in file.read(1024)
    return False


def is_image(path: str) -> bool:
    """Decide by the extension, or by the content where the extension says nothing."""
    extension = os.path.splitext(path)[1].lower()
    if extension in _NOT_IMAGES:
        return False
    if has_image_extension(path):
        return True
    try:
        read_header(path)
    except InputError:
        return False
    return True


def has_image_extension(path: str) -> bool:
    return os.path.splitext(path)[1].lower() in _extensions()


def find_images(paths: Iterable[str | os.PathLike[str]]) -> list[str]:
    """Return the files among ``paths``, and the images anywhere under its folders, sorted."""
    found: list[str] = []
    for path in [os.fspath(path) for path in paths]:
        if not os.path.exists(path):
            raise InputError(f"{printable(path)}: no such file or folder. Check the path.")
        images = list(filter(is_image, walk(path))) if os.path.isdir(path) else [path]
        if not images:
            raise InputError(f"{printable(path)}: holds no image. Give a folder of images.")
        found += map(os.path.normpath, images)
    return list(dict.fromkeys(found))


@functools.cache
def _formats() -> tuple[str, ...]:
    Image.init()
    usual = ("JPEG", "PNG")
    return (*usual, *(name for name in Image.ID if name not in {*usual, *_REFUSED_FORMATS}))


@functools.cache
def _extensions() -> frozenset[str]:
    known = {ext for ext, name in Image.registered_extensions().items() if name in _formats()}
    # A phone's HEIC files must be reported, not passed over.
    return frozenset(known | {".mpo", ".heic", ".heif"}) - {".ico", ".cur"}


@contextlib.contextmanager
def _opened(path: str | os.PathLike[str], shown: str | None) -> Iterator[Image.Image]:
    shown = shown or printable(os.fspath(path))
    try:
        with open(path, "rb") as file, Image.open(file, formats=_formats()) as image:
            if image.width * image.height > limits.IMAGE_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise InputError(
            f"{shown}: has more than the limit of {limits.IMAGE_PIXELS:,} pixels. "
            "Shrink it or cut it into tiles."
        ) from None
    except UnidentifiedImageError:
        if os.fspath(path).lower().endswith((".heic", ".heif")):
            raise InputError(
                f"{shown}: is HEIC, which is not read. Convert such photos to JPEG, as with "
                "ImageMagick's: magick mogrify -format jpg *.heic"
            ) from None
        raise InputError(
            f"{shown}: is empty, damaged or in a format that Pillow does not open. "
            "Save it again as JPEG or PNG, or remove it."
        ) from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many types
        cause = getattr(error, "strerror", None) or printable(str(error)) or type(error).__name__
        raise InputError(f"{shown}: cannot be read ({cause}). Replace or remove it.") from error


def _orientation(image: Image.Image) -> int:
    try:
        # The base class's method, since PNG's own decodes the whole image first.
        orientation = Image.Image.getexif(image).get(_ORIENTATION_TAG)
    except Exception:  # viewers also show a photo with broken EXIF as it is stored
        return 1
    return int(orientation) if orientation is not None and orientation in TURNS else 1


def _to_rgb(image: Image.Image, pixel_range: PixelRange | None) -> np.ndarray:
    if _is_deep_grey(image) or (pixel_range is not None and _is_deep_colour(image)):
        pixels = to_eight_bits(_deep_values(image), pixel_range)
        return pixels if pixels.ndim == 3 else np.repeat(pixels[:, :, None], 3, axis=2)
    if image.has_transparency_data:
        image = image.convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _is_deep_colour(image: Image.Image) -> bool:
    """Pillow keeps only the high bytes of these. Its plan for decoding, as "RGB;16B", shows it."""
    tiles = getattr(image, "tile", None)
    return image.format in ("PNG", "TIFF") and bool(tiles) and ";16" in str(tiles[0][3])  # type: ignore[index]


def _deep_values(image: Any) -> np.ndarray:
    if _is_deep_grey(image):
        values = np.asarray(image)
        # Older Pillow widens a 16-bit PNG.
        return values.astype(np.uint16) if image.format == "PNG" else values
    import cv2

    image.fp.seek(0)
    values = cv2.imdecode(np.frombuffer(image.fp.read(), np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None:
        raise OSError("its 16-bit data is damaged")
    return values[:, :, 2::-1] if values.ndim == 3 else values
