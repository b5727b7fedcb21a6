"""Labels that state another size than their 64 x 40 pictures have."""

import pytest

from chainer_mgpu.datasets import DetectionDataset
from chainer_mgpu.errors import InputError
from tests.data.files import (
    coco_content,
    read_scenes,
    told,
    voc_text,
    write,
    write_image,
    write_json,
)
from tests.data.test_images import exif


def times(factor, scenes):
    return {
        stem: [(name, *(factor * edge for edge in box)) for name, *box in boxes]
        for stem, boxes in scenes.items()
    }


def write_set(root, scenes, size, kind="voc", **options):
    for stem, boxes in scenes.items():
        write_image(root / f"{stem}.jpg", **options)
        if kind == "voc":
            write(root / f"{stem}.xml", voc_text(boxes, size=size))
    if kind == "coco":
        write_json(root / "coco.json", coco_content(scenes, size=size))
    return root


SMALL = {"a": [("dog", 2, 4, 8, 12)]}
LARGE = {"b": [("dog", 10, 16, 38, 62)]}


@pytest.mark.parametrize("kind", ["voc", "coco"])
@pytest.mark.parametrize("factor", [0.5, 2, 8])
def test_boxes_follow_a_resized_picture(tmp_path, kind, factor):
    write_set(tmp_path, times(factor, SMALL | LARGE), (int(40 * factor), int(64 * factor)), kind)
    with told("but the picture is 64x40. The boxes were scaled with it. .1 more"):
        assert read_scenes(DetectionDataset(tmp_path)) == SMALL | LARGE


@pytest.mark.parametrize(
    ("size", "box"),
    [((128, 80), (8, 48, 24, 76)), ((80, 128), (4, 8, 32, 24))],
    ids=["upright", "stored"],
)
def test_a_turned_photo_is_scaled_in_the_frame_of_its_shape(tmp_path, size, box):
    write_set(tmp_path, {"a": [("dog", *box)]}, size, exif=exif(6))
    with told("scaled with it"):
        assert read_scenes(DetectionDataset(tmp_path)) == {"a": [("dog", 4, 24, 12, 38)]}


@pytest.mark.parametrize("size", [(20, 32), (64, 40)], ids=["too small", "swapped"])
def test_boxes_that_show_the_stated_size_to_be_wrong_decide_for_every_split(tmp_path, size):
    write_set(tmp_path / "train", LARGE, size)
    write_set(tmp_path / "val", SMALL, size)
    with told("were not scaled"):
        assert read_scenes(DetectionDataset(tmp_path, "val")) == SMALL


def test_many_boxes_that_fit_a_smaller_picture_were_scaled_already_or_are_in_doubt(tmp_path):
    scenes = {str(n): [("dog", 2, 4, 8 + n, 12)] for n in range(12)}
    write_set(tmp_path, scenes, (400, 640))
    with pytest.raises(InputError, match="Nothing shows where its boxes belong"):
        DetectionDataset(tmp_path)
    write_set(tmp_path, LARGE, (400, 640))
    with told("were not scaled"):
        assert read_scenes(DetectionDataset(tmp_path)) == scenes | LARGE


def test_a_picture_of_another_shape_may_be_cropped_and_is_left_out(tmp_path):
    write_set(tmp_path, SMALL, (40, 64))
    write_set(tmp_path, LARGE, (375, 500))
    with told("b.xml: gives the size 500x375, .* so it was left out"):
        assert read_scenes(DetectionDataset(tmp_path)) == SMALL
