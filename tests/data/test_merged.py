"""Several exports in one folder."""

import json

import pytest

from chainer_mgpu.datasets import ClassificationDataset, DetectionDataset
from chainer_mgpu.errors import InputError
from tests.data.files import (
    coco_content,
    read_scenes,
    told,
    write,
    write_image,
    write_images,
    write_yolo,
)

MAY, JUNE = {"a": [("cat", 2, 4, 20, 30)]}, {"b": [("dog", 0, 0, 8, 16), ("fox", 0, 0, 8, 32)]}


def write_export(root, scenes, names, file):
    write_yolo(root / "images", root / "labels", scenes, names)
    write(root / file, f"names: {list(names)}" if file.endswith("yaml") else "\n".join(names))


@pytest.mark.parametrize("may", ["", "may"])
@pytest.mark.parametrize("first", ["data.yaml", "classes.txt"])
@pytest.mark.parametrize("second", ["data.yaml", "pets.yaml", "classes.txt", "labels/classes.txt"])
def test_each_export_keeps_its_own_class_names(tmp_path, may, first, second):
    write_export(tmp_path / may, MAY, ("cat", "dog"), first)
    write_export(tmp_path / "june", JUNE, ("dog", "fox"), second)
    assert read_scenes(DetectionDataset(tmp_path)) == MAY | JUNE


def test_two_lists_for_the_same_labels_must_agree(tmp_path):
    write_export(tmp_path, MAY, ("cat", "dog"), "data.yaml")
    write(tmp_path / "labels/classes.txt", "cat")
    write(tmp_path / "docs/data.yaml", "names: [unused]")
    assert DetectionDataset(tmp_path).label_names == ("cat", "dog")
    write(tmp_path / "labels/classes.txt", "dog\ncat")
    with pytest.raises(InputError, match=r"labels/classes\.txt and data\.yaml give the same"):
        DetectionDataset(tmp_path)


def test_a_picture_with_labels_of_another_format_is_no_background(tmp_path):
    write_export(tmp_path, MAY, ("cat", "dog"), "classes.txt")
    write_images(tmp_path / "images", JUNE)
    rows = "file,class,x1,y1,x2,y2\nb.jpg,dog,0,0,16,8\nb.jpg,fox,0,0,32,8\n"
    write(tmp_path / "more.csv", rows)
    assert read_scenes(DetectionDataset(tmp_path)) == MAY | JUNE
    write(tmp_path / "more.csv", rows + "a.jpg,dog,0,0,9,9")
    with told("CSV files, such as more.csv, were not used for the same pictures"):
        assert read_scenes(DetectionDataset(tmp_path)) == MAY | JUNE


def test_our_predictions_are_no_labels(tmp_path):
    write_export(tmp_path, MAY, ("cat", "dog"), "classes.txt")
    guess = {"a": [("dog", 0, 0, 8, 16)]}
    content = {"info": {"model": "model.npz", "score_thresh": 0.5}, **coco_content(guess)}
    path = write(tmp_path / "predictions.json", json.dumps(content, indent=4))
    assert read_scenes(DetectionDataset(tmp_path)) == MAY
    assert read_scenes(DetectionDataset(path)) == guess


def test_a_second_export_is_no_class(tmp_path):
    for name in ("cat/1", "dog/2", "june/cat/3", "june/dog/4"):
        write_image(tmp_path / f"{name}.jpg")
    with pytest.raises(InputError, match='"june" holds "cat" and "dog"'):
        ClassificationDataset(tmp_path)
