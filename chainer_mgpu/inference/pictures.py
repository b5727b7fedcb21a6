"""What callers may pass as a picture."""

from __future__ import annotations

import os

import numpy as np
from PIL import Image
from PIL.TiffImagePlugin import TiffImageFile

from chainer_mgpu.data.files.depth import PixelRange, to_eight_bits
from chainer_mgpu.data.files.images import pixels_of, read_pixels
from chainer_mgpu.errors import InputError

PictureLike = str | os.PathLike[str] | Image.Image | np.ndarray

_WANTED = "Pass a path, a PIL image, an (H, W, 3) uint8 RGB array, or a list of these."


def to_pixels(picture: PictureLike, pixel_range: PixelRange | None) -> np.ndarray:
    """The upright ``(H, W, 3)`` uint8 RGB pixels, as training read them."""
    if isinstance(picture, (str, os.PathLike)):
        if os.path.isdir(picture):
            raise InputError(f"{picture} is a folder. Pass a list of the pictures in it.")
        return read_pixels(picture, pixel_range=pixel_range)
    if (
        isinstance(picture, TiffImageFile)
        and picture.tile
        and picture.filename
        and not picture.tell()
    ):
        return read_pixels(os.fsdecode(picture.filename), pixel_range=pixel_range)  # still unedited
    if isinstance(picture, Image.Image):
        try:
            picture = pixels_of(picture, pixel_range)
        except (OSError, ValueError) as error:
            raise InputError(f"The PIL image cannot be read ({error}). Pass its path.") from error
    if not isinstance(picture, np.ndarray):
        raise InputError(f"The picture is a {type(picture).__name__}. {_WANTED}")
    if picture.shape[2:] != (3,) or picture.size == 0:
        raise InputError(f"The picture has the shape {picture.shape}. {_how_to_reshape(picture)}")
    if picture.dtype == np.uint8:
        return picture
    if picture.dtype == np.uint16 and pixel_range is not None:
        return to_eight_bits(picture, pixel_range)
    raise InputError(
        f"The picture's values are {picture.dtype}. Scale them to 0 to 255, and pass "
        "picture.astype(np.uint8)."
    )


def _how_to_reshape(picture: np.ndarray) -> str:
    if picture.size == 0:
        return f"It is empty. {_WANTED}"
    if picture.ndim == 2 or picture.shape[2:] == (1,):
        return "It must be (H, W, 3) RGB. For a grey one, pass np.dstack([picture] * 3)."
    if picture.ndim == 3 and picture.shape[0] == 3:
        return "It must be (H, W, 3) RGB. Pass picture.transpose(1, 2, 0)."
    if picture.shape[2:] == (4,):
        return "It must be (H, W, 3) RGB. To drop the alpha channel, pass picture[:, :, :3]."
    if picture.shape[3:] == (3,):
        return "For several pictures, pass list(picture)."
    return _WANTED
