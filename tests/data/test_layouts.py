"""Formats, folder layouts and splits of detection data."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chainer_mgpu.datasets import DetectionDataset
from chainer_mgpu.errors import InputError, MgpuWarning
from tests.data import files
from tests.data.files import (
    NAMES,
    SCENES,
    read_scenes,
    told,
    write,
    write_coco,
    write_voc,
    write_yolo,
)

# The validation split lacks a class, and reuses a name for another picture.
VAL = {"a": [("dog", 1, 1, 9, 9)], "v": [("犬小屋", 3, 3, 7, 7)]}
OTHER_VAL = {"u": VAL["a"], "v": VAL["v"]}
CLASSES = "\n".join(NAMES)
YAML_NAMES = f"names: [{', '.join(NAMES)}]\n"


def voc_devkit(root):
    root /= "VOCdevkit/VOC2007"
    write_voc(root / "JPEGImages", root / "Annotations", SCENES | OTHER_VAL)
    files.write_image(root / "SegmentationClass/a.png")
    write(root / "ImageSets/Main/train.txt", "\r\n".join(SCENES))
    write(root / "ImageSets/Main/val.txt", "u\nv\n")
    for name in ("cat_train", "train_train", "train_val", "train_test"):  # the class "train"
        write(root / f"ImageSets/Main/{name}.txt", "u -1\n")
    write(root / "ImageSets/Segmentation/train.txt", "v\n")
    return OTHER_VAL


def vott(root):
    write_voc(root / "JPEGImages", root / "Annotations", SCENES | OTHER_VAL)
    write(root / "ImageSets/Main/cat_train.txt", "".join(f"{s}.jpg 1\n" for s in SCENES))
    write(root / "ImageSets/Main/cat_val.txt", "u.jpg -1\nv.jpg  1\n")
    return OTHER_VAL


def labelimg_voc(root):
    write_voc(root / "Train", root / "Train")
    write_voc(root / "validation", root / "validation", VAL)
    write(root / "Train/Thumbs.db", b"\0")


def voc_in_own_folders(root):
    write_voc(root / "train/pics", root / "train/xml")
    write_voc(root / "test/pics", root / "test/xml", VAL)


def coco_2017(root):
    write_coco(root / "train2017", root / "annotations/instances_train2017.json")
    write_coco(root / "val2017", root / "annotations/instances_val2017.json", VAL)
    write(root / "annotations/captions_val2017.json", '{"images": [], "annotations": [{}]}')


def roboflow_coco(root):
    for split, scenes in (("train", SCENES), ("valid", VAL)):
        content = files.coco_content(scenes)
        content["categories"] = [{**c, "supercategory": "pets"} for c in content["categories"]]
        content["categories"].insert(0, {"id": 0, "name": "pets", "supercategory": "none"})
        files.write_images(root / split, scenes)
        files.write_json(root / split / "_annotations.coco.json", content)


def cvat_coco(root):
    write_coco(root / "images/Train", root / "annotations/instances_Train.json")
    path = root / "annotations/instances_Validation.json"
    write_coco(root / "images/Validation", path, VAL, names=NAMES[:0:-1])  # other ids


def coco_from_another_machine(root):
    write_coco(root / "images", root / "train.json", file_name="C:\\Users\\太郎\\{}.JPEG")
    write_coco(root / "images", root / "val.json", OTHER_VAL, file_name="/data/upload/1/{}.jpg")
    return OTHER_VAL


def ultralytics(root):
    write_yolo(root / "images/first", root / "labels/first")
    write_yolo(root / "images/second", root / "labels/second", VAL)
    (root / "labels/first/写真.txt").unlink()  # a background image
    names = "".join(f"  {n}: {name}\n" for n, name in enumerate(NAMES))
    paths = "path: ../datasets/pets\ntrain: Images/First\nval: images/second\ntest:\n"
    write(root / "pets.yaml", f"{paths}names:\n{names}download: raise SystemExit\n")


def roboflow_yolo(root):
    write_yolo(root / "train/images", root / "train/labels")
    write_yolo(root / "valid/images", root / "valid/labels", VAL)
    write(root / "data.yaml", f"train: ../train/images\nval: ../valid/images\nnc: 3\n{YAML_NAMES}")
    write(root / "README.roboflow.txt", "Exported.")


def darknet(root):
    write_yolo(root / "obj", root / "obj", SCENES | OTHER_VAL)
    write(root / "obj.names", CLASSES)
    write(root / "train.txt", "".join(f"data/obj/{stem}.jpg\n" for stem in SCENES))
    write(root / "valid.txt", "data\\obj\\u.jpg\ndata\\obj\\v.jpg\n")
    return OTHER_VAL


def labelimg_yolo(root):
    for split, scenes, names in (("train", SCENES, NAMES), ("val", VAL, NAMES[::-1])):
        write_yolo(root / split, root / split, scenes, names)
        write(root / split / "classes.txt", "\r\n".join(names), "utf-16")


def cvat_xml(root):
    entries = ""
    for subset, scenes in (("Train", SCENES), ("Validation", VAL)):
        files.write_images(root / "images" / subset, scenes)
        for stem, boxes in scenes.items():
            entries += f'<image name="{stem}.jpg" subset="{subset}" width="64" height="40">'
            for name, y0, x0, y1, x1 in boxes:
                entries += f'<box label="{name}" xtl="{x0}" ytl="{y0}" xbr="{x1}" ybr="{y1}"/>'
            entries += "</image>"
    write(root / "annotations.xml", f"<annotations>{entries}</annotations>")


@pytest.mark.windows
@pytest.mark.parametrize(
    "layout",
    [
        *(voc_devkit, vott, labelimg_voc, voc_in_own_folders, cvat_xml),
        *(coco_2017, roboflow_coco, cvat_coco, coco_from_another_machine),
        *(ultralytics, roboflow_yolo, darknet, labelimg_yolo),
    ],
)
def test_each_tools_export_reads_the_same(tmp_path, layout):
    root = tmp_path / "test" / "データ 1"  # folders above the root name no split
    val = layout(root) or VAL
    before = {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}
    for split, scenes in (("train", SCENES), ("val", val)):
        dataset = DetectionDataset(root, split)
        assert dataset.label_names == NAMES
        assert read_scenes(dataset) == scenes
    assert len(DetectionDataset(root)) == 5
    assert {path: path.read_bytes() for path in root.rglob("*") if path.is_file()} == before


spans = st.lists(st.integers(0, 160), min_size=2, max_size=2, unique=True).map(sorted)
boxes = st.builds(
    lambda name, ys, xs: (name, ys[0] / 4, xs[0] / 4, ys[1] / 4, xs[1] / 4),
    *(st.sampled_from(NAMES), spans, spans),
)


@given(st.lists(st.lists(boxes, max_size=4), max_size=2))
def test_the_same_boxes_read_back_equal_from_all_three_formats(tmp_path_factory, drawn):
    root = tmp_path_factory.mktemp("formats")
    scenes = SCENES | {f"drawn{n}": scene for n, scene in enumerate(drawn)}
    write_voc(root / "voc", root / "voc", scenes)
    write_coco(root / "coco/images", root / "coco/result.json", scenes)
    write_yolo(root / "yolo/images", root / "yolo/labels", scenes)
    write(root / "yolo/classes.txt", CLASSES)
    formats = [root / name for name in ("voc", "coco", "yolo")]
    for folder in formats:
        dataset = DetectionDataset(folder)
        assert (read_scenes(dataset), dataset.label_names) == (scenes, NAMES)
    assert len({tuple(read_scenes(DetectionDataset(folder, "val"))) for folder in formats}) == 1


def test_examples_have_chainercvs_types(tmp_path):
    write_voc(tmp_path, tmp_path)
    dataset = DetectionDataset(tmp_path)
    assert len(list(dataset)) == len(dataset[:]) == 3
    for (img, bbox, label), count in zip(dataset[[0, -1]], (2, 0), strict=True):
        assert (img.shape, bbox.shape, label.shape) == ((3, 40, 64), (count, 4), (count,))
        assert (img.dtype, bbox.dtype, label.dtype) == (np.float32, np.float32, np.int32)
    dataset.annotation(0)[0][:] = 0
    assert read_scenes(dataset) == SCENES


def test_bccd_reads_as_chainercv_reads_it(shared, monkeypatch):
    from chainercv.datasets import VOCBboxDataset
    from chainercv.datasets.voc import voc_utils

    root = shared / "data/bccd"
    monkeypatch.setattr(voc_utils, "voc_bbox_label_names", ("platelets", "rbc", "wbc"))
    theirs = VOCBboxDataset(str(root), split="test")
    ours = DetectionDataset(root, "test")
    assert len(ours) == len(theirs) == 72
    np.testing.assert_allclose(ours[0][0], theirs[0][0], atol=2)
    for i, (bbox, label) in enumerate(theirs.slice[:, ("bbox", "label")]):
        np.testing.assert_array_equal(ours.annotation(i)[0], bbox, strict=True)
        np.testing.assert_array_equal(ours.annotation(i)[1], label, strict=True)


def test_a_made_split_survives_new_images(tmp_path):
    def split_after(count):
        write_voc(tmp_path, tmp_path, {f"img{n}": SCENES["a"] for n in range(count)})
        return [set(read_scenes(DetectionDataset(tmp_path, split))) for split in ("train", "val")]

    (train, val), (more_train, more_val) = split_after(30), split_after(60)
    assert train < more_train
    assert val < more_val
    assert len(more_train) + len(more_val) == len(more_train | more_val) == 60
    assert 6 <= len(more_val) <= 18


def test_splits_are_derived_from_those_that_exist(tmp_path):
    write_voc(tmp_path / "JPEGImages", tmp_path / "Annotations")
    for name, stems in (("trainval", "a\n写真"), ("test", "b 2"), ("mine", "a")):
        write(tmp_path / f"ImageSets/Main/{name}.txt", stems)
    for split, stems in (("train", {"a", "写真"}), ("Validation", {"b 2"}), ("mine", {"a"})):
        assert set(read_scenes(DetectionDataset(tmp_path, split))) == stems
    with pytest.raises(
        InputError, match=r'no split "vall". Use one of: mine, test, train, trainval'
    ):
        DetectionDataset(tmp_path, "vall")
    write(tmp_path / "ImageSets/Main/val.txt", "a")
    write(tmp_path / "ImageSets/Main/train.txt", "a")
    write(tmp_path / "ImageSets/Main/trainval.txt", "a")
    with pytest.warns(MgpuWarning) as caught:
        DetectionDataset(tmp_path, "val")
    assert "in both train and val" in str(caught[0].message)
    assert 'such as "写真", are in no split' in str(caught[1].message)


def test_frames_of_many_videos_keep_their_own_labels(tmp_path):
    boxes = [("cat", 0, 0, 9, n + 1) for n in range(12)]
    for n, box in enumerate(boxes):
        write_voc(tmp_path / f"frames/video{n:02}", tmp_path / f"xml/video{n:02}", {"0": [box]})
    (tmp_path / "frames/video00/0.jpg").rename(tmp_path / "frames/video00/other.jpg")
    with told("xml/video00/0.xml: its picture is missing", "other.jpg, have no annotation"):
        dataset = DetectionDataset(tmp_path)
    assert [bbox[0, 3] for _, bbox, _ in dataset] == list(range(2, 13))


def test_a_file_may_stand_for_the_folder(tmp_path):
    coco_2017(tmp_path / "coco")
    assert (
        read_scenes(DetectionDataset(tmp_path / "coco/annotations/instances_val2017.json")) == VAL
    )
    write_yolo(tmp_path / "far/images/train", tmp_path / "far/labels/train")
    write_yolo(tmp_path / "far/images/val", tmp_path / "far/labels/val", VAL)
    settings = f"path: {tmp_path / 'far'}\ntrain: images/train\nval: [images/val]\n{YAML_NAMES}"
    assert read_scenes(DetectionDataset(write(tmp_path / "cfg/a.yml", settings), "val")) == VAL


@pytest.mark.parametrize("write_format", [write_voc, write_yolo])
def test_labels_whose_image_is_lost_never_go_to_a_namesake(tmp_path, write_format):
    write_format(tmp_path / "day1", tmp_path / "day1")
    write_format(tmp_path / "day2", tmp_path / "day2", VAL)
    write(tmp_path / "classes.txt", CLASSES)
    (tmp_path / "day1/a.jpg").unlink()
    with pytest.warns(MgpuWarning, match=r"day1/a\....: its picture is missing"):
        assert read_scenes(DetectionDataset(tmp_path))["a"] == VAL["a"]


def test_ambiguous_and_empty_folders_are_explained(tmp_path):
    with pytest.raises(InputError, match="no such folder"):
        DetectionDataset(tmp_path / "absent")
    files.write_image(tmp_path / "a.jpg")
    files.write_image(tmp_path / "a.png")
    with pytest.raises(InputError, match="has 2 pictures but no labels in one of these formats"):
        DetectionDataset(tmp_path)
    write(tmp_path / "a.txt", "0 .5 .5 .1 .1")
    with pytest.raises(InputError, match=r'a.txt: "a" may be a.jpg or a.png'):
        DetectionDataset(tmp_path)
    write(tmp_path / "a.xml", files.voc_text(SCENES["a"], "a.png"))
    with pytest.warns(MgpuWarning) as caught:
        assert DetectionDataset(tmp_path).path(0).endswith("a.png")
    assert "its YOLO files, such as a.txt, were not used" in str(caught[0].message)
    assert "such as a.jpg, have no annotation" in str(caught[1].message)


def test_a_background_folder_in_data_yaml_is_kept(tmp_path):
    write_yolo(tmp_path / "images/train", tmp_path / "labels/train")
    files.write_image(tmp_path / "images/bg/sky.jpg")
    write_yolo(tmp_path / "images/val", tmp_path / "labels/val", VAL)
    write(
        tmp_path / "data.yaml", f"train: [images/train, images/bg]\nval: images/val\n{YAML_NAMES}"
    )
    with pytest.warns(MgpuWarning, match="images/bg: has no label files"):
        assert read_scenes(DetectionDataset(tmp_path, "train")) == SCENES | {"sky": []}


@pytest.mark.parametrize("paths", ["", "train: images/train\nval: images/val\ntest: images/test\n"])
def test_a_yolo_split_with_no_labels(tmp_path, paths):
    write_yolo(tmp_path / "images/train", tmp_path / "labels/train")
    files.write_images(tmp_path / "images/val", VAL)
    files.write_image(tmp_path / "images/test/t.jpg")
    write(tmp_path / "data.yaml", paths + YAML_NAMES)
    with pytest.raises(InputError, match=r"no picture of the val split, such as images/val/a\.jpg"):
        DetectionDataset(tmp_path, "val")
    write_yolo(tmp_path / "images/val", tmp_path / "labels/val", VAL)
    with pytest.warns(MgpuWarning, match="images/test: 1 picture.* have no annotation"):
        assert len(DetectionDataset(tmp_path)) == len(SCENES) + len(VAL)
