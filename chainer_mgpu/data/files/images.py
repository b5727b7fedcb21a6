"""Images of any mode, depth and EXIF rotation, as upright RGB."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import Image, UnidentifiedImageError
from tqdm import tqdm

from chainer_mgpu._drawing import DRAWING_COMMENT
from chainer_mgpu._runtime.messages import printable, warn
from chainer_mgpu.data.files import limits
from chainer_mgpu.data.files.contents import version_of
from chainer_mgpu.data.files.deep_files import (
    DeepPicture,
    is_deep,
    open_deep_tiff,
    read_deep,
    read_tiff,
)
from chainer_mgpu.data.files.depth import (
    PixelRange,
    bounds_of,
    check_range,
    choose_range,
    to_eight_bits,
)
from chainer_mgpu.data.files.walking import walk
from chainer_mgpu.errors import InputError

VIDEOS = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".avi", ".mkv", ".webm", ".wmv", ".asf", ".flv", ".ogv"),
    *(".mpg", ".mpeg", ".vob", ".ts", ".mts", ".m2ts", ".mxf", ".dav", ".dv", ".y4m"),
    *(".h264", ".264", ".h265", ".265", ".hevc", ".mjpeg", ".mjpg"),
)
_DEPTHS_SAMPLED = 64
_START_OF_JPEG, _END_OF_JPEG = b"\xff\xd8", b"\xff\xd9"
# Opening EPS would run PostScript. The others have no decoder, or hold no photographs.
_REFUSED_FORMATS = {"EPS", "WMF", "BUFR", "GRIB", "HDF5", "MPEG", "PDF", "PALM", "IPTC"}
_NOT_IMAGES = {
    *(".txt", ".xml", ".json", ".jsonl", ".csv", ".tsv", ".yaml", ".yml", ".names", ".data"),
    *(".db", ".ini", ".lnk", ".md", ".py", ".zip", ".gz", ".npy", ".npz", ".cache", ".bak"),
}
_ORIENTATION_TAG, _WIDTH_TAG, _HEIGHT_TAG = 0x0112, 0x0100, 0x0101
_SUBFILE_TYPE_TAG, _SUB_IMAGES_TAG = 0x00FE, 0x014A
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
    with _reading(path, shown) as file:
        if page := _deep_tiff(file):
            picture, is_upright = read_tiff(page, file)
            orientation = 1 if is_upright else _valid(page.tags.valueof(_ORIENTATION_TAG))
            return _turn(_from_deep(picture, pixel_range), orientation)
        file.seek(0)
        if file.peek(2).startswith(_START_OF_JPEG):
            return _read_jpeg(file.read(), shown)
        with _open(file) as image:
            return pixels_of(image, pixel_range)


def _read_jpeg(data: bytes, shown: str) -> np.ndarray:
    data = data.rstrip(b"\0")  # a decoder would take what a power cut has zeroed for data
    with _open(io.BytesIO(data)) as image, contextlib.suppress(OSError):
        return pixels_of(image)
    # Like OpenCV, close the data with the marker that it lacks. What is missing comes out grey.
    with _open(io.BytesIO(data + _END_OF_JPEG)) as image:
        pixels, stored = pixels_of(image), np.asarray(image.convert("L"))
    if np.cumprod((stored == 128).all(axis=1)[::-1]).sum() > max(16, len(stored) / 20):
        raise InputError("is cut short, and part of the picture is missing. Copy it again.")
    warn(f"{shown}: is cut short, so its last rows or its details are missing. Copy it again.")
    return pixels


def pixels_of(image: Image.Image, pixel_range: PixelRange | None = None) -> np.ndarray:
    """:func:`read_pixels` for an image that is open."""
    orientation = 1 if image.format == "TIFF" else _orientation(image)  # Pillow turns a TIFF
    if is_deep(image):
        return _turn(_from_deep(read_deep(image), pixel_range), orientation)
    return _turn(_to_rgb(image), orientation)


def read_header(path: str | os.PathLike[str], shown: str | None = None) -> ImageHeader:
    """Return what can be known without decoding the image."""
    with _reading(path, shown) as file:
        if page := _deep_tiff(file):
            orientation = _valid(page.tags.valueof(_ORIENTATION_TAG))
            return ImageHeader((page.imagelength, page.imagewidth), orientation, True, False)
        with _open(file) as image:
            width, height = image.size
            if image.format == "TIFF":  # whose size may be turned already
                width, height = (int(image.getexif()[tag]) for tag in (_WIDTH_TAG, _HEIGHT_TAG))
            is_drawing = image.info.get("comment") == DRAWING_COMMENT
            return ImageHeader((height, width), _orientation(image), is_deep(image), is_drawing)


def range_for(paths: Sequence[str], given: PixelRange | None) -> tuple[float, float] | None:
    """The ``given`` range, or for None one that suits the pictures of more than 8 bits."""
    if given is not None:
        return check_range(given)
    others = [path for path in dict.fromkeys(paths) if not path.lower().endswith((".jpg", ".jpeg"))]
    if not any(map(_deep_bounds, others[:: len(others) // _DEPTHS_SAMPLED + 1])):
        return None
    # A sample would miss the rare bright picture, which may be the very thing to find.
    each = tqdm(
        others, "Choosing the pixel range", unit=" files", delay=2, leave=False, disable=None
    )
    return choose_range([bound for path in each for bound in _deep_bounds(path)])


def _deep_bounds(path: str) -> list[float]:
    """Empty for a picture of 8 bits, and for one that cannot be read, which loading reports."""
    with contextlib.suppress(InputError):
        return _read_bounds(path, version_of(path))
    return []


@functools.cache  # each split asks for the same files
def _read_bounds(path: str, version: object) -> list[float]:
    with _reading(path, None) as file:
        if page := _deep_tiff(file):
            return bounds_of(read_tiff(page, file)[0].values)
        image = _open(file)
        return bounds_of(read_deep(image).values) if is_deep(image) else []


def is_drawing(path: str) -> bool:
    """Whether this package drew on a picture. It is far quicker than :func:`read_header`."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return DRAWING_COMMENT in file.read(1024)
    return False


def is_image(path: str) -> bool:
    """Decide by the extension, or by the content where the extension says nothing."""
    if has_image_extension(path):
        return True
    if os.path.splitext(path)[1].lower() in _NOT_IMAGES:
        return False
    try:
        read_header(path)
    except InputError:
        return False
    return True


def is_video(path: str | os.PathLike[str]) -> bool:
    return os.path.splitext(path)[1].lower() in VIDEOS


def has_image_extension(path: str) -> bool:
    dot = path.rfind(".")  # opening a data set asks this often, and splitext is slow
    return dot > 0 and path[dot:].lower() in _extensions()


def find_images(paths: Iterable[str | os.PathLike[str]], *, videos: bool = False) -> list[str]:
    """Return the files among ``paths``, and the images and perhaps videos under its folders."""
    found: list[str] = []
    for path in [os.fspath(path) for path in paths]:
        if not os.path.exists(path):
            raise InputError(f"{printable(path)}: no such file or folder. Check the path.")
        images = [path]
        if os.path.isdir(path):
            images = [file for file in walk(path) if (videos and is_video(file)) or is_image(file)]
        if not images:
            raise InputError(f"{printable(path)}: holds no picture. Give a folder of pictures.")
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
def _reading(path: str | os.PathLike[str], shown: str | None) -> Iterator[io.BufferedReader]:
    """Opens a picture's file. Whatever the block raises becomes an error that names it."""
    shown = shown or printable(os.fspath(path))
    try:
        with open(path, "rb") as file:
            yield file
    except InputError as error:
        raise InputError(f"{shown}: {error}") from None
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


def _open(file: IO[bytes]) -> Image.Image:
    image = Image.open(file, formats=_formats())
    if image.width * image.height > limits.IMAGE_PIXELS:
        raise Image.DecompressionBombError
    tags = getattr(image, "tag_v2", {})
    is_preview = tags.get(_SUBFILE_TYPE_TAG, 0) & 1  # as a camera's raw file starts with
    if is_preview and (_SUB_IMAGES_TAG in tags or getattr(image, "is_animated", False)):
        raise InputError("starts with a small preview. Save the full picture as a file of its own.")
    return image


def _deep_tiff(file: IO[bytes]) -> Any:
    page = open_deep_tiff(file)
    if page and page.size > min(page.samplesperpixel, 4) * limits.IMAGE_PIXELS:
        raise Image.DecompressionBombError
    return page


def _orientation(image: Image.Image) -> int:
    try:
        # The base class's method, since PNG's own decodes the whole image first.
        return _valid(Image.Image.getexif(image).get(_ORIENTATION_TAG))
    except Exception:  # viewers also show a photo with broken EXIF as it is stored
        return 1


def _valid(orientation: Any) -> int:
    return int(orientation) if orientation in TURNS else 1


def _turn(pixels: np.ndarray, orientation: int) -> np.ndarray:
    transpose, flip_y, flip_x = TURNS[orientation]
    if transpose:
        pixels = pixels.transpose(1, 0, 2)
    return np.ascontiguousarray(pixels[:: -1 if flip_y else 1, :: -1 if flip_x else 1])


def _from_deep(picture: DeepPicture, pixel_range: PixelRange | None) -> np.ndarray:
    stated = (0, picture.highest) if picture.highest else None
    pixels = to_eight_bits(picture.values, pixel_range or stated)
    image = Image.fromarray(~pixels if picture.is_inverted else pixels)
    if picture.alpha is not None:
        image.putalpha(Image.fromarray(to_eight_bits(picture.alpha, (0, picture.alpha.max() or 1))))
    return _to_rgb(image)


def _to_rgb(image: Image.Image) -> np.ndarray:
    if image.has_transparency_data:
        image = image.convert("RGBA")
        lowest, highest = image.getchannel("A").getextrema()
        if lowest != highest:  # simulators and screen grabbers fill the channel with 0
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))
