"""check-data and training agree on what is ready."""

import numpy as np
import pytest
from PIL import Image

from chainer_mgpu.data.files.images import read_pixels
from chainer_mgpu.datasets import ClassificationDataset, DetectionDataset, check_for_training
from chainer_mgpu.errors import InputError
from tests.data.files import told, voc_text, write, write_image
from tests.data.test_check_data import check

BOX = ("dog", 10, 16, 30, 48)


def write_boxes(root, text, size=(40, 64)):
    for shade, split in enumerate(("train", "val")):
        write_image(root / split / "a.png", shade, size)
        write(root / split / "a.xml", text)
    write(root / "classes.txt", "dog")


def write_classes(root, make_values, names=("train/cold", "train/warm", "val/cold", "val/warm")):
    for n, name in enumerate(names):
        (root / name).mkdir(parents=True)
        Image.fromarray(make_values(np.random.default_rng(n))).save(root / name / f"{n}.png")


def open_both(kind, root, **options):
    return [kind(root, split, **options) for split in ("train", "val")]


def noise(rng):
    return rng.integers(0, 256, (20, 20), np.uint8)


@pytest.mark.filterwarnings("ignore:.*no area")
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (voc_text([]), "are empty or were skipped"),
        (voc_text([("dog", 1, 1, 1, 1)]), "are empty or were skipped"),
        (voc_text([BOX]).replace("<difficult>0", "<difficult>1"), 'all 1 are marked "difficult"'),
    ],
    ids=["empty", "flat", "difficult"],
)
def test_no_usable_box_is_refused(tmp_path, capsys, text, cause):
    write_boxes(tmp_path, text)
    with pytest.raises(InputError, match=f"no usable box: .*{cause}"):
        check_for_training(*open_both(DetectionDataset, tmp_path))
    code, out = check(capsys, tmp_path, tmp_path / "check-data")
    assert (code, cause in out, "ready for training" in out) == (2, True, False)


def test_one_class_is_refused(tmp_path, capsys):
    write_classes(tmp_path, noise, ("train/cold", "val/cold"))
    code, out = check(capsys, tmp_path, tmp_path / "check-data")
    assert (code, 'one class to train on, "cold"' in out) == (2, True)


@pytest.mark.parametrize(
    ("options", "is_small"),
    [({"size": 300}, True), ({"size": 512}, False), ({"size": 300, "tile": 300}, False)],
)
def test_small_objects_depend_on_size_and_tile(tmp_path, options, is_small):
    write_boxes(tmp_path, voc_text([("dog", 0, 0, 15, 15)], size=None), (600, 600))
    with told(*['1 of the 1 training boxes of "dog" shrink.*--tile 600'] * is_small):
        check_for_training(*open_both(DetectionDataset, tmp_path), **options)


def test_shared_pictures_and_copies_are_reported(tmp_path, capsys):
    write_classes(tmp_path, noise)
    check_for_training(*open_both(ClassificationDataset, tmp_path))
    write(tmp_path / "val/cold/renamed.png", (tmp_path / "train/cold/0.png").read_bytes())
    write_image(tmp_path / "val/warm/1_flip.png")
    with told("1 of the 4 .* also trained on.*renamed.png", "1 of the 4 .* copies.*1_flip.png"):
        check_for_training(*open_both(ClassificationDataset, tmp_path))
    assert "0 error(s), 2 warning(s)" in check(capsys, tmp_path, tmp_path / "check-data")[1]


def test_a_range_that_makes_pictures_flat_is_reported(tmp_path):
    ramp = np.linspace(0, 4095, 400).astype(np.uint16).reshape(20, 20)
    write_classes(tmp_path, lambda rng: rng.permutation(ramp))
    check_for_training(*open_both(ClassificationDataset, tmp_path))
    with told("load nearly flat.* 17 of 256 levels.*--pixel-range"):
        check_for_training(*open_both(ClassificationDataset, tmp_path, pixel_range="full"))


def test_a_range_applies_to_deep_colour_and_not_to_eight_bits(tmp_path):
    import cv2

    cv2.imwrite(str(tmp_path / "deep.png"), np.array([[[900, 1200, 2500]]], np.uint16))  # BGR
    assert read_pixels(tmp_path / "deep.png", pixel_range=(1000, 2000)).tolist() == [[[255, 51, 0]]]
    assert (read_pixels(write_image(tmp_path / "a.png"), pixel_range=(1000, 2000)) == 128).all()
    for wrong in ((5, 5), "01", (0, np.inf), (1,)):
        with pytest.raises(InputError, match="two numbers, the lower first"):
            read_pixels(tmp_path / "a.png", pixel_range=wrong)


def test_a_jpeg_that_is_cut_short_reads_as_opencv_reads_it(tmp_path):
    import cv2

    path = tmp_path / "a.jpg"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 48, 3), np.uint8)).save(path)
    write(path, path.read_bytes()[:-200])
    with told("a.jpg: is cut short"):
        np.testing.assert_allclose(read_pixels(path), cv2.imread(str(path))[:, :, ::-1], atol=2)


@pytest.mark.parametrize("zeros", [0, 1000])
def test_a_jpeg_that_lacks_much_is_damaged(tmp_path, zeros):
    path = tmp_path / "a.jpg"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (96, 32, 3), np.uint8)).save(path)
    whole, pixels = path.read_bytes(), read_pixels(path)
    np.testing.assert_array_equal(read_pixels(write(path, whole + bytes(zeros))), pixels)
    with pytest.raises(InputError, match=r"a\.jpg: is cut short, and part"):
        read_pixels(write(path, whole[:-1000] + bytes(zeros)))


def test_check_data_says_where_val_comes_from(tmp_path, capsys):
    for shade, name in enumerate("ab"):
        write_image(tmp_path / f"{name}.png", shade)
        write(tmp_path / f"{name}.xml", voc_text([BOX]))
    write(tmp_path / "train.txt", "a")
    write(tmp_path / "trainval.txt", "a\nb")
    code, out = check(capsys, tmp_path, tmp_path / "check-data")
    assert (code, "val is what trainval has beyond train" in out) == (0, True)
