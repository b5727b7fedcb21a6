import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from chainer_mgpu.data.files.images import find_images, read_header, read_pixels
from chainer_mgpu.errors import InputError
from tests.data.files import write, write_image

GREYS = np.array([[0, 51, 255], [102, 204, 153]], np.uint8)


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


@pytest.mark.parametrize(
    "mode", ["L", "LA", "P", "PA", "RGB", "RGBA", "RGBX", "CMYK", "YCbCr", "LAB"]
)
def test_every_mode_reads_as_rgb(tmp_path, mode):
    Image.fromarray(GREYS).convert("RGB").convert(mode).save(
        tmp_path / "a.tif", compression="tiff_lzw"
    )
    pixels = read_pixels(tmp_path / "a.tif")
    assert pixels.dtype == np.uint8
    assert pixels.flags.writeable
    np.testing.assert_allclose(pixels, np.dstack([GREYS] * 3), atol=2)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("16.png", GREYS.astype("<u2") * 257),
        ("16.tif", (GREYS.astype("u2") * 257).astype(">u2")),
        ("16.pgm", GREYS.astype("i4") * 257),
        ("int.tif", GREYS.astype("i4")),
        ("signed.tif", GREYS.astype("i4") * 4000 - 1000),
        ("unit.tif", GREYS.astype("f4") / 255),
        ("nan.tif", np.where(GREYS, GREYS, np.nan).astype("f4")),
    ],
)
def test_every_depth_reads_as_eight_bits(tmp_path, name, values):
    Image.fromarray(values).save(tmp_path / name)
    np.testing.assert_array_equal(read_pixels(tmp_path / name), np.dstack([GREYS] * 3))


def test_one_bit_and_transparency(tmp_path):
    Image.fromarray(GREYS > 100).save(tmp_path / "bits.png")
    assert read_pixels(tmp_path / "bits.png")[0, :, 0].tolist() == [0, 0, 255]
    Image.fromarray(GREYS).convert("P").save(tmp_path / "a.gif", transparency=0)
    assert read_pixels(tmp_path / "a.gif")[0, :, 0].tolist() == [255, 51, 255]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tif"])
def test_photos_come_upright(tmp_path, name, orientation):
    stored = Image.fromarray(GREYS).convert("RGB")
    options = {} if name == "a.tif" else {"quality": 100, "lossless": True}
    stored.save(tmp_path / name, exif=exif(orientation), **options)
    stored.info["exif"] = exif(orientation).tobytes()
    upright = np.asarray(ImageOps.exif_transpose(stored))
    np.testing.assert_allclose(read_pixels(tmp_path / name), upright, atol=3)
    header = read_header(tmp_path / name)
    assert (*header[:2], header.upright_size) == ((2, 3), orientation, upright.shape[:2])


@pytest.mark.windows
def test_images_are_found_by_content_among_litter(tmp_path):
    folder = tmp_path / "写真 [1]"
    names = ["A.JPG", "no extension", "sub/犬.png", "wrong.jpg"]
    for name in [*names, "._wrong.jpg", "__MACOSX/a.png", ".ipynb_checkpoints/a.png"]:
        write_image(folder / name, format="PNG")
    for name in ("Thumbs.db", "desktop.ini", "LICENSE"):
        write(folder / name, b"\xd0\xcf litter")
    found = find_images([folder])
    assert sorted(found) == sorted(str(folder / name) for name in names)
    assert all(read_pixels(path)[0, 0, 0] == 128 for path in found)
    with pytest.raises(InputError, match="no such file"):
        find_images([folder / "absent"])


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_bad_images_are_named(tmp_path):
    whole = write_image(tmp_path / "a.png").read_bytes()
    for side in (13_300, 60_000):
        chunk = b"IHDR" + struct.pack(">II", side, side) + whole[24:29]
        huge = whole[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + whole[33:]
        with pytest.raises(InputError, match=r"huge\.png: has more than the limit"):
            read_header(write(tmp_path / "huge.png", huge))
    with pytest.raises(InputError, match=r"cut\.png: cannot be read .*truncated"):
        read_pixels(write(tmp_path / "cut.png", whole[:60]))
    postscript = b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n%%EndComments\n"
    for content in (b"", postscript):
        with pytest.raises(InputError, match=r"bad\.jpg: is empty, damaged"):
            read_header(write(tmp_path / "bad.jpg", content))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize(
    ("alpha", "expected"), [((0, 0), [51, 51]), ((0.4, 0.4), [51, 51]), ((0, 1), [255, 51])]
)
def test_an_alpha_channel_that_is_the_same_everywhere_is_ignored(tmp_path, dtype, alpha, expected):
    values = np.full((1, 2, 4), 0.2)
    values[0, :, 3] = alpha
    cv2.imwrite(str(tmp_path / "a.png"), (values * np.iinfo(dtype).max).round().astype(dtype))
    assert read_pixels(tmp_path / "a.png")[0, :, 0].tolist() == expected
