"""Small folders with one fault each, and the one warning or error that names it."""

import json

import numpy as np
import pytest

from chainer_mgpu.datasets import (
    ClassificationDataset,
    DetectionDataset,
    JsonLinesDataset,
    check_for_training,
)
from chainer_mgpu.errors import InputError
from tests.data.files import coco_content, idx_bytes, told, voc_text, write, write_image
from tests.data.test_check_data import check

BOX = ("dog", 10, 16, 30, 48)
XML = voc_text([BOX])
VOC = {"a.jpg": None, "a.xml": XML}
YOLO = {"a.jpg": None, "a.txt": "0 .5 .5 .5 .5"}
COCO = coco_content({"a": [BOX]}, ("dog",))
TABLE = "file,class,x1,y1,x2,y2\n{}.jpg,dog,16,10,48,30"


def build(root, files):
    """A content of None is a picture, different for each file."""
    for shade, (name, content) in enumerate(files.items()):
        if content is None:
            write_image(root / name, 20 * shade)
        else:
            write(root / name, json.dumps(content) if isinstance(content, dict) else content)
    return root


def coco_with(key, entry):
    return {"a.jpg": None, "coco.json": {**COCO, key: [*COCO[key], entry]}}


def idx_pair(prefix, shape):
    return {
        f"{prefix}-images-idx3-ubyte": idx_bytes(np.zeros(shape)),
        f"{prefix}-labels-idx1-ubyte": idx_bytes([0, 1]),
    }


def name_of(value):
    return value[:30] if isinstance(value, str) else ""


@pytest.mark.parametrize(
    ("files", "warning"),
    [
        (coco_with("annotations", {"image_id": 7, "category_id": 1}), 'image_id "7" is not in'),
        (coco_with("annotations", {"image_id": 0, "category_id": 1}), '2: has no "bbox"'),
        (
            coco_with("images", {"id": 7, "file_name": "z.jpg"}),
            'id "7": there is no picture "z.jpg"',
        ),
        ({"a.jpg": None, "coco.json": COCO, "b.json": {"images": []}}, 'has no "annotations"'),
        (
            {"a.jpg": None, "a.csv": TABLE.format("a"), "z.csv": TABLE.format("z")},
            "z.csv: names no picture here",
        ),
        ({**VOC, "val.txt": ""}, "val.txt: is empty, so it was not used"),
        ({**VOC, "train.txt": "a\nz"}, 'train.txt, line 2: there is no picture "z"'),
        (
            {**VOC, "a.xml": XML.replace("</object>", "</object><object><name>b</name></object>")},
            r'object 2 \("b"\): has no <bndbox>',
        ),
        ({**YOLO, "data.yaml": "names: [dog]\nval: lost"}, '"val" is "lost", where no picture'),
    ],
    ids=name_of,
)
def test_the_rest_is_read_with_one_warning(tmp_path, files, warning):
    with told(warning):
        dataset = DetectionDataset(build(tmp_path, files))
    assert [bbox.tolist() for _, bbox, _ in dataset] == [[list(BOX[1:])]]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({**VOC, "a.jpg": ""}, "no picture can be read. a.jpg: is empty"),
        ({"a.xml": XML}, "was read as Pascal VOC, but has no picture that its labels name"),
        ({**VOC, "a.xml": voc_text([])}, "but has no box in any file"),
        (coco_with("categories", {"id": 5}), 'entry 2 of "categories": needs an "id" and a "name"'),
        (coco_with("categories", {"id": 1, "name": "cat"}), 'the id "1" is used twice'),
        (
            {"a.jpg": None, "x.xml": '<annotations><image name="a"><box/></image></annotations>'},
            "shape 1: has no label",
        ),
        ({**YOLO, "x.yaml": "names: [a]", "y.yaml": "names: [b]"}, "both x.yaml and y.yaml"),
        ({**YOLO, "x/classes.txt": "a", "y/classes.txt": "b"}, "lists of class names that differ"),
        (
            {**VOC, "x/b.jpg": None, "y/b.jpg": None, "train.txt": "b"},
            'train.txt, line 1: "b" may be x/b.jpg or y/b.jpg',
        ),
    ],
    ids=name_of,
)
def test_boxes_are_refused_with_the_cause(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        DetectionDataset(build(tmp_path, files))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.jpg": None, "x.csv": "a.jpg,cat", "y.csv": "a.jpg,dog"}, "both x.csv and y.csv list"),
        (idx_pair("train", (2, 3, 3)) | idx_pair("t10k", (2, 4, 4)), "of several data sets"),
        (idx_pair("train", (2, 3)), "not grey or RGB pictures"),
    ],
    ids=name_of,
)
def test_classes_are_refused_with_the_cause(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        ClassificationDataset(build(tmp_path, files))


def test_wrong_arguments_are_named(tmp_path):
    build(tmp_path, VOC)
    with pytest.raises(InputError, match='has no pictures for the split "val"'):
        DetectionDataset(tmp_path, "val")
    with pytest.raises(InputError, match=r"exif_boxes is 'up'\. Use one of: auto"):
        DetectionDataset(tmp_path, exif_boxes="up")
    with pytest.raises(InputError, match=r"a\.zip: is an archive"):
        DetectionDataset(write(tmp_path / "a.zip", ""))
    with pytest.raises(InputError, match=r"a\.jsonl: no such file"):
        JsonLinesDataset(tmp_path / "a.jsonl")


def test_an_imagenet_row_with_no_class_is_reported(tmp_path):
    pictures = dict.fromkeys(["train/n1/a.jpg", "val/u.jpg", "val/v.jpg"])
    build(tmp_path, {**pictures, "val/val_annotations.txt": "u.jpg\tn1\t0\t1\t5\t3\nv.jpg\t\t0"})
    with told('line 2: "v.jpg" has no class', "val/v.jpg, have no label"):
        assert len(ClassificationDataset(tmp_path, "val")) == 1


def test_a_validation_split_with_no_box_is_reported(tmp_path):
    files = {"train/a.jpg": None, "train/a.xml": XML, "val/b.jpg": None, "val/b.xml": voc_text([])}
    build(tmp_path, files)
    with told("The validation split has no usable box"):
        check_for_training(DetectionDataset(tmp_path, "train"), DetectionDataset(tmp_path, "val"))


@pytest.mark.parametrize(
    ("train", "message"), [("", "no picture can be read"), (None, "no picture of val can be read")]
)
def test_check_data_refuses_a_split_of_broken_pictures(tmp_path, capsys, train, message):
    files = {"train/a.jpg": train, "train/a.xml": XML, "val/b.jpg": "", "val/b.xml": XML}
    code, out = check(capsys, build(tmp_path, files), tmp_path / "check-data")
    assert code == 2
    assert message in out


def test_check_data_lists_the_warnings_of_a_reader(tmp_path, capsys):
    code, out = check(capsys, write(tmp_path / "a.jsonl", '"柴犬"\n', "cp932"), tmp_path)
    assert code == 0
    assert "a.jsonl: is not Unicode" in out
    assert "0 error(s), 1 warning(s)" in out
