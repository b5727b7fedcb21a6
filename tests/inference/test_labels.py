"""New labels in a folder that has some: training reads both as they were meant."""

import json

import numpy as np
import pytest

from chainer_mgpu import InputError
from chainer_mgpu.datasets import DetectionDataset
from chainer_mgpu.detection.detecting import Detections
from chainer_mgpu.detection.drawing import Prediction
from chainer_mgpu.inference.labels import LabelWriter
from tests.data.files import (
    HEIGHT,
    WIDTH,
    read_scenes,
    write,
    write_coco,
    write_image,
    write_voc,
    write_yolo,
)

pytestmark = pytest.mark.filterwarnings("error::chainer_mgpu.errors.MgpuWarning")
OLD = {"old": [("dog", 2, 4, 20, 30)]}
NEW = [("cat", 10, 16, 30, 48)]
THEIRS = ("dog", "bird", "cat")


def label(kind, folder, *pictures):
    """Has a model of cats and dogs find one cat in each picture."""
    paths = list(map(str, pictures))
    writer = LabelWriter(kind, folder, paths, ["cat", "dog"], is_apart=False)
    found = Detections(np.float32([NEW[0][1:]]), np.int32([0]), np.float32([0.9]))
    for path in paths:
        writer.add(Prediction(path, (HEIGHT, WIDTH), found), None)
    return writer


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.mark.windows
@pytest.mark.parametrize("kind", ["yolo", "voc"])
@pytest.mark.parametrize(
    ("images", "labels", "given", "names"),
    [
        ("images", "labels", "labels", "classes.txt"),
        ("images", "labels", "labels", "labels/classes.txt"),
        ("images/train", "labels/train", "labels/train", "data.yaml"),
        ("images/train", "labels/train", "labels", "data.yaml"),
        ("train/images", "train/labels", "train/labels", "data.yaml"),
        ("monday", "monday", "monday", "obj.names"),
    ],
)
def test_yolo_data_gets_yolo_labels_in_its_own_numbers(
    tmp_path, kind, images, labels, given, names
):
    write_yolo(tmp_path / images, tmp_path / labels, OLD, THEIRS)
    write(tmp_path / names, f"names: {list(THEIRS)}" if "yaml" in names else "\n".join(THEIRS))
    new = write_image(tmp_path / images / "new.jpg")
    before = contents(tmp_path)
    writer = label(kind, tmp_path / given, new, new.with_name("old.jpg"))
    assert (writer.n_written, writer.n_kept) == (1, 1)
    added = dict(contents(tmp_path).items() - before.items())
    assert added == {tmp_path / labels / "new.txt": b"2 0.500000 0.500000 0.500000 0.500000\n"}
    assert read_scenes(DetectionDataset(tmp_path)) == {**OLD, "new": NEW}


@pytest.mark.parametrize("given", ["JPEGImages", "Annotations"])
def test_voc_data_gets_voc_labels(tmp_path, given):
    write_voc(tmp_path / "JPEGImages", tmp_path / "Annotations", OLD)
    new = write_image(tmp_path / "JPEGImages/new.jpg")
    assert label("yolo", tmp_path / given, new, new.with_name("old.jpg")).n_written == 1
    assert read_scenes(DetectionDataset(tmp_path)) == {**OLD, "new": NEW}


def test_labelme_data_gets_labelme_labels(tmp_path):
    shape = {"label": "dog", "shape_type": "rectangle", "points": [[4, 2], [30, 20]]}
    write(tmp_path / "old.json", json.dumps({"shapes": [shape], "imagePath": "old.jpg"}))
    label("yolo", tmp_path, *(write_image(tmp_path / name) for name in ("old.jpg", "new.jpg")))
    assert {path.suffix for path in tmp_path.iterdir()} == {".jpg", ".json"}
    assert read_scenes(DetectionDataset(tmp_path)) == {**OLD, "new": NEW}


@pytest.mark.parametrize("given", ["", "images", "labels"])
def test_coco_data_is_refused(tmp_path, given):
    write_coco(tmp_path / "images", tmp_path / "annotations/instances.json", OLD)
    with pytest.raises(InputError, match="data with COCO labels"):
        label("voc", tmp_path / given, write_image(tmp_path / "images/new.jpg"))


@pytest.mark.parametrize("images", ["labels", "elsewhere"])
def test_numbers_that_have_no_names_are_given_none(tmp_path, images):
    write_yolo(tmp_path / images, tmp_path / "labels", OLD, THEIRS)
    with pytest.raises(InputError, match="nothing names their class numbers"):
        label("yolo", tmp_path / "labels", write_image(tmp_path / images / "new.jpg"))


def test_other_data_nearby_decides_nothing(tmp_path):
    write_yolo(tmp_path / "birds", tmp_path / "birds", OLD, THEIRS)
    write(tmp_path / "birds/data.yaml", f"names: {list(THEIRS)}")
    label("yolo", tmp_path / "labels", write_image(tmp_path / "photos/new.jpg"))
    assert (tmp_path / "labels/classes.txt").read_text() == "cat\ndog\n"
    assert read_scenes(DetectionDataset(tmp_path)) == {**OLD, "new": NEW}


@pytest.mark.parametrize("kind", ["yolo", "voc"])
def test_pictures_that_differ_only_in_suffix_get_a_label_each(tmp_path, kind):
    pictures = [write_image(tmp_path / "images" / name) for name in ("a.jpg", "a.png")]
    for picture in pictures:
        assert label(kind, tmp_path / "labels", picture).n_written == 1
    dataset = DetectionDataset(tmp_path)
    assert [(dataset.path(i), len(dataset.annotation(i)[0])) for i in range(2)] == [
        (str(picture), 1) for picture in pictures
    ]
