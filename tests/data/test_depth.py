"""Pictures of more than 8 bits: their values, and the one scale of a data set."""

import importlib.util

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from chainer_mgpu.data.files.images import read_header, read_pixels
from chainer_mgpu.datasets import ClassificationDataset
from chainer_mgpu.errors import InputError
from chainer_mgpu.inference.pictures import to_pixels
from tests.data.files import write

RGB = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
GREY = RGB[:, :, [0, 0, 0]]
RANGE = (0, 2550)


def deep(pixels, dtype="u2"):
    return pixels.astype(dtype) * 10


@pytest.mark.parametrize("dtype", ["<u2", ">u2", ">i2", "u4", "f2", ">f4", "f8"])
@pytest.mark.parametrize(
    ("stored", "options", "expected"),
    [
        (GREY[:, :, 0], {}, GREY),
        (GREY[:, :, 0], {"photometric": "miniswhite"}, 255 - GREY),
        (RGB, {"photometric": "rgb", "compression": "zlib"}, RGB),
        (RGB.transpose(2, 0, 1), {"photometric": "rgb", "planarconfig": "separate"}, RGB),
        (RGB, {"photometric": "minisblack", "planarconfig": "contig"}, RGB),
        (np.dstack((RGB, GREY[:, :, 0])), {"photometric": "rgb", "extrasamples": [0]}, RGB),
        (RGB, {"photometric": "rgb", "extratags": [(274, 3, 1, 6, True)]}, np.rot90(RGB, -1)),
    ],
    ids=["grey", "inverted", "rgb", "planar", "three bands", "infrared", "turned"],
)
def test_tiffs(tmp_path, dtype, stored, options, expected):
    tifffile.imwrite(
        tmp_path / "a.tif", deep(stored, dtype), byteorder=np.dtype(dtype).byteorder, **options
    )
    np.testing.assert_array_equal(read_pixels(tmp_path / "a.tif", pixel_range=RANGE), expected)
    assert read_header(tmp_path / "a.tif").upright_size == expected.shape[:2]


def test_a_premultiplied_alpha_darkens_nothing(tmp_path):
    stored = np.uint16([[[2000, 1000, 0, 65535], [400, 200, 0, 13107], [0, 0, 0, 0]]])
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="rgb", extrasamples=["assocalpha"])
    found = read_pixels(tmp_path / "a.tif", pixel_range=RANGE)
    assert found.tolist() == [[[200, 100, 0], [244, 224, 204], [255, 255, 255]]]


def test_eight_bits_keep_their_sign(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.int8([[-128, -1, 0, 127]]))
    assert read_pixels(tmp_path / "a.tif")[0, :, 0].tolist() == [0, 127, 128, 255]


@pytest.mark.parametrize("sub_images", [0, 1])
def test_a_preview_is_not_taken_for_the_picture(tmp_path, sub_images):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(RGB[::2, ::2], photometric="rgb", subfiletype=1, subifds=sub_images)
        file.write(RGB, photometric="rgb")
    with pytest.raises(InputError, match="starts with a small preview"):
        read_header(tmp_path / "a.tif")


def test_a_tiff_that_pillow_has_opened_reads_as_its_file(tmp_path):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, deep(RGB.transpose(2, 0, 1)), photometric="rgb", planarconfig="separate")
    with Image.open(path) as image:
        np.testing.assert_array_equal(to_pixels(image, RANGE), RGB)


@pytest.mark.parametrize("dtype", ["u2", "f4"])
@pytest.mark.parametrize(("stored", "expected"), [(GREY[:, :, 0], GREY), (RGB[:, :, ::-1], RGB)])
def test_lzw_needs_no_more_codecs(tmp_path, dtype, stored, expected):
    cv2.imwrite(str(tmp_path / "a.tif"), deep(stored, dtype), [cv2.IMWRITE_TIFF_COMPRESSION, 5])
    np.testing.assert_array_equal(read_pixels(tmp_path / "a.tif", pixel_range=RANGE), expected)


@pytest.mark.skipif(bool(importlib.util.find_spec("imagecodecs")), reason="it would be decoded")
def test_planes_in_lzw_are_refused_with_the_command(tmp_path):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, deep(RGB.transpose(2, 0, 1)), photometric="rgb", planarconfig="separate")
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        tiff.pages[0].tags["Compression"].overwrite(5)
    with pytest.raises(InputError, match=r"a\.tif: .*pip install imagecodecs"):
        read_pixels(path)


def test_more_bands_than_colours_are_refused(tmp_path):
    options = {"photometric": "minisblack", "planarconfig": "contig"}
    tifffile.imwrite(tmp_path / "a.tif", np.zeros((6, 8, 5), "u2"), **options)
    with pytest.raises(InputError, match=r"a\.tif: has 5 bands"):
        read_pixels(tmp_path / "a.tif")


@pytest.mark.parametrize("highest", [2550, 4095, 65535])
@pytest.mark.parametrize("kind", ["P2", "P3", "P5", "P6"])
def test_the_values_of_a_pgm_or_ppm_do_not_depend_on_its_stated_highest(tmp_path, kind, highest):
    expected = RGB if kind in ("P3", "P6") else GREY
    values = deep(RGB if expected is RGB else GREY[:, :, 0]).astype(">u2")
    body = values.tobytes() if kind > "P3" else " ".join(map(str, values.ravel())).encode() + b"\n"
    path = write(tmp_path / "a.pnm", f"{kind}\n8 6\n{highest}\n".encode() + body)
    np.testing.assert_array_equal(read_pixels(path, pixel_range=RANGE), expected)
    np.testing.assert_allclose(read_pixels(path), expected * 2550.0 / highest, atol=0.51)


@pytest.mark.parametrize(
    ("dtype", "spans", "expected"),
    [
        ("u2", [(0, 900), (0, 4000)], (0, 4095)),
        ("u2", [(0, 65535), (0, 300)], (0, 65535)),
        ("u2", [(7000, 7500), (7200, 8000)], (6900, 8100)),
        ("f4", [(0, 0.3), (0.5, 1)], (0, 1)),
        ("f4", [(0, 0.9), (0, 40)], (-4, 44)),
        ("i2", [(-1000, 0), (0, 3000)], (-1400, 3400)),
    ],
    ids=["12 bits", "16 bits", "thermal", "unit", "heights", "signed"],
)
def test_all_splits_share_one_range_from_the_data(tmp_path, dtype, spans, expected):
    for split, (low, high) in zip(("train", "val"), spans, strict=True):
        values = np.linspace(low, high, 8).repeat(8).reshape(8, 8).astype(dtype)
        values[3, 3] = 30_000  # a dead pixel
        for name in "ab":
            (tmp_path / split / name).mkdir(parents=True)
            tifffile.imwrite(tmp_path / split / name / "0.tif", values)
    for split, span in zip(("train", "val"), spans, strict=True):
        dataset = ClassificationDataset(tmp_path, split)
        assert dataset.pixel_range == expected
        levels = np.interp(span, expected, (0, 255))
        np.testing.assert_allclose(dataset.read_pixels(0)[[0, -1], 0, 0], levels, atol=0.51)


def test_a_value_that_marks_no_data_does_not_widen_the_range(tmp_path):
    values = np.float32([[-9999] * 4, [0] * 4, [1000] * 4])
    for name in "ab":
        (tmp_path / name).mkdir()
        tifffile.imwrite(tmp_path / name / "0.tif", values, extratags=[(42113, "s", 0, "-9999")])
    assert ClassificationDataset(tmp_path).pixel_range == (0, 1023)


def test_one_bright_picture_among_many_is_not_clipped(tmp_path):
    for number in range(130):
        path = tmp_path / "ab"[number % 2] / f"{number:03}.png"
        path.parent.mkdir(exist_ok=True)
        cv2.imwrite(str(path), np.uint16([[0] * 4, [4000 if number == 2 else 1000] * 4]))
    assert ClassificationDataset(tmp_path).pixel_range == (0, 4095)


def test_deep_jpeg_2000_keeps_its_values(tmp_path):
    pixels = RGB.repeat(8, axis=0).repeat(8, axis=1)  # the encoder takes no smaller picture
    lossless = [cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000]
    cv2.imwrite(str(tmp_path / "deep.jp2"), deep(pixels[:, :, ::-1]), lossless)
    Image.fromarray(pixels).save(tmp_path / "plain.jp2")
    for name in ("deep.jp2", "plain.jp2"):
        np.testing.assert_array_equal(read_pixels(tmp_path / name, pixel_range=RANGE), pixels)


def test_half_floats_with_no_range_run_from_0_to_1(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.float16([[0, 0.2, 1]]))
    assert read_pixels(tmp_path / "a.tif")[0, :, 0].tolist() == [0, 51, 255]
