"""What the data states wins, and what is left out or assumed is said."""

import numpy as np
import pytest
from PIL import Image

from chainer_mgpu.data.files.images import DRAWING_COMMENT
from chainer_mgpu.datasets import ClassificationDataset, DetectionDataset
from chainer_mgpu.errors import InputError
from tests.data.files import (
    NAMES,
    SCENES,
    read_scenes,
    told,
    voc_text,
    write,
    write_coco,
    write_image,
    write_voc,
    write_yolo,
)
from tests.data.test_classification import read, write_all
from tests.data.test_layouts import CLASSES, OTHER_VAL, VAL, YAML_NAMES


def scenes(names):
    return {name: [("dog", 0, 0, 9, n + 1)] for n, name in enumerate(names)}


def stems(root, split=None):
    return "".join(read_scenes(DetectionDataset(root, split)))


@pytest.mark.parametrize(
    "lists",
    [
        {"data.yaml": f"train: x.txt\nval: [images/val, images/train/c.jpg]\n{YAML_NAMES}"},
        {"train.txt": "a\nb", "val.txt": "c\nv", "classes.txt": CLASSES},
    ],
    ids=["yaml", "lists"],
)
def test_a_stated_split_has_those_images_alone(tmp_path, lists):
    write_yolo(tmp_path / "images/train", tmp_path / "labels/train", scenes("abcd"))
    write_yolo(tmp_path / "images/val", tmp_path / "labels/val", scenes("v"))
    for name, content in {"x.txt": "./images/train/a.jpg\nb.jpg", **lists}.items():
        write(tmp_path / name, content)
    with told('such as "d", are in no split'):
        assert (stems(tmp_path, "train"), stems(tmp_path, "val")) == ("ab", "cv")


def test_folders_decide_the_splits_that_are_not_stated(tmp_path):
    write_yolo(tmp_path / "images/all", tmp_path / "labels/all", scenes("ab"))
    write_yolo(tmp_path / "images/valid", tmp_path / "labels/valid", scenes("v"))
    write(tmp_path / "data.yaml", f"train: images/all\n{YAML_NAMES}")
    assert (stems(tmp_path, "train"), stems(tmp_path, "val")) == ("ab", "v")


def test_renumbered_pairs_keep_their_boxes(tmp_path):
    credit = "<source><annotation>PASCAL VOC2007</annotation></source></annotation>"
    for (name, boxes), stale in zip(scenes("abc").items(), "bca", strict=True):
        write_image(tmp_path / f"{name}.jpg")
        text = voc_text(boxes, f"{stale}.jpg").replace("</annotation>", credit)
        write(tmp_path / f"{name}.xml", text)
    assert read_scenes(DetectionDataset(tmp_path)) == scenes("abc")
    (tmp_path / "a.jpg").unlink()
    with told("a.xml: no picture has this file's name", "a.xml: labels b.jpg, as b.xml does"):
        assert read_scenes(DetectionDataset(tmp_path))["b"] == scenes("abc")["b"]


def test_a_yolo_label_with_no_image_is_reported_wherever_it_lies(tmp_path):
    write_yolo(tmp_path, tmp_path, scenes("ab"))
    write(tmp_path / "classes.txt", CLASSES)
    write(tmp_path / "README.txt", "3 classes, 2 pictures")
    (tmp_path / "b.jpg").rename(tmp_path / "b (1).jpg")
    with told("^b.txt: its picture is missing"):
        DetectionDataset(tmp_path)


def test_namesakes_go_by_their_path_and_a_tie_is_an_error(tmp_path):
    for day in ("mon", "tue"):
        write_voc(tmp_path / f"near/{day}/pics", tmp_path / f"near/{day}/xml", {"a": SCENES["a"]})
        path = tmp_path / f"coco/annotations/instances_{day}.json"
        write_coco(tmp_path / f"coco/images/{day}", path, {"a": SCENES["a"]})
    assert len(DetectionDataset(tmp_path / "near")) == len(DetectionDataset(tmp_path / "coco")) == 2
    path.rename(path.with_name("instances.json"))
    with pytest.raises(InputError, match=r"may be images/mon/a\.jpg or images/tue/a\.jpg"):
        DetectionDataset(tmp_path / "coco")


@pytest.mark.parametrize("val_format", ["coco", "yolo"])
def test_each_split_may_have_its_own_format(tmp_path, val_format):
    write_voc(tmp_path / "train", tmp_path / "train")
    write(tmp_path / "classes.txt", CLASSES)
    if val_format == "coco":
        write_coco(tmp_path / "valid", tmp_path / "valid/_annotations.coco.json", VAL)
    else:
        write_yolo(tmp_path / "valid/images", tmp_path / "valid/labels", VAL)
    for split, expected in (("train", SCENES), ("val", VAL)):
        dataset = DetectionDataset(tmp_path, split)
        assert (read_scenes(dataset), dataset.label_names) == (expected, NAMES)


def test_each_split_of_classes_may_have_its_own_layout(tmp_path):
    write_all(tmp_path, "train/ant/1.jpg", "train/bee/2.jpg", "val/3.jpg")
    write(tmp_path / "val.txt", "3.jpg bee")
    assert (read(tmp_path, "train"), read(tmp_path, "val")) == (
        {"1": "ant", "2": "bee"},
        {"3": "bee"},
    )
    write(tmp_path / "val.txt", "3.jpg 0")
    with pytest.raises(InputError, match=r'such as "ant", but its lists have other labels'):
        read(tmp_path)
    write(tmp_path / "classes.txt", "bee\nant")
    assert read(tmp_path) == {"1": "ant", "2": "bee", "3": "bee"}


def test_a_competitions_test_folder_is_no_class(tmp_path):
    write_all(tmp_path, "train/1.jpg", "train/2.jpg", "test/unknown/3.jpg")
    write(tmp_path / "train.csv", "1.jpg,ant\n2.jpg,bee")
    with told("test/unknown/3.jpg, have no label"):
        assert read(tmp_path) == {"1": "ant", "2": "bee"}


def test_a_folder_with_no_labels_is_reported(tmp_path):
    write_voc(tmp_path / "mon", tmp_path / "mon", OTHER_VAL)
    write_image(tmp_path / "tue/x.jpg")
    with told("^tue: 1 picture.* have no annotation"):
        assert stems(tmp_path) == "uv"


def test_an_empty_label_column_is_still_the_label(tmp_path):
    write_all(tmp_path, "a.jpg", "b.jpg")
    table = write(tmp_path / "a.csv", "file,label,photographer\na.jpg,,Ann\nb.jpg,,Bo")
    with pytest.raises(
        InputError, match="no line of it has both a picture that exists and a label"
    ):
        read(table)


@pytest.mark.parametrize(
    ("labels", "names", "warning"),
    [
        (["1", '"1,000"'], ("1", "1,000"), '"1,000" was taken as the name of a class'),
        (["#", "a"], ("#", "a"), '"#" was taken as the name of a class'),
        (["1", "1.000"], ("1",), '"1" and "1.000" count as one class'),
        (["#DIV/0!", "a"], ("#DIV/0!", "a"), '"#DIV/0!" was taken as the name of a class'),
        (["1.200", "a"], ("1.200", "a"), '"1.200" was taken as the name of a class'),
        (["_background_", "a"], ("_background_", "a"), '"_background_" was taken as the name'),
        (["a", "a."], ("a", "a."), '"a" and "a." count as two classes'),
        (["NaN", "a"], ("a",), r'has no label \("NaN"\)'),
    ],
)
def test_odd_labels_are_never_silent(tmp_path, labels, names, warning):
    write_all(tmp_path, "a.jpg", "b.jpg")
    table = write(tmp_path / "a.csv", "label,file\n{},a.jpg\n{},b.jpg".format(*labels))
    with told(warning):
        assert ClassificationDataset(table).label_names == names


def test_odd_lines_of_classes_txt_keep_the_numbers_right(tmp_path):
    write_image(tmp_path / "a.jpg")
    write(tmp_path / "a.txt", "2 .5 .5 .5 .5")
    write(tmp_path / "classes.txt", "# keys\n#\nNaN\n*")
    with told('"# keys" was skipped as a comment', '"#" was taken', '"NaN" was taken'):
        assert read_scenes(DetectionDataset(tmp_path))["a"][0][0] == "*"


def write_photo(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (16, 16), np.uint8)).save(path)


@pytest.mark.parametrize("mask", ["masks/1.png", "cat/masks/1.png", "cat/1_mask.png"])
def test_masks_are_no_class_and_no_examples(tmp_path, mask):
    for name in ("cat/1.jpg", "dog/2.jpg"):
        write_photo(tmp_path / name)
    write_image(tmp_path / mask)
    with told(f"1 mask.*{mask}"):
        assert ClassificationDataset(tmp_path).labels.tolist() == [0, 1]


def test_photos_of_masks_are_a_class(tmp_path):
    for name in ("masks/1.png", "faces/1.png"):
        write_photo(tmp_path / name)
    assert ClassificationDataset(tmp_path).label_names == ("faces", "masks")


def test_folders_that_are_no_class_are_reported(tmp_path):
    write_all(tmp_path, "cat/1.jpg", "dog/2.jpg", "Images/3.jpg")
    write(tmp_path / "owl/4.cr2", "")
    with told("^Images: 1 picture.* in no class folder", "^owl: holds no picture"):
        assert ClassificationDataset(tmp_path).label_names == ("cat", "dog")


def test_our_own_drawings_are_no_data(tmp_path):
    write_all(tmp_path, "cat/1.jpg", "dog/2.jpg")
    for name in ("predicted/1.jpg", "dog/3.jpg"):
        write_image(tmp_path / name, comment=DRAWING_COMMENT)
    with told(r"predicted/1.jpg: is a drawing of predictions.*\(1 more like it"):
        dataset = ClassificationDataset(tmp_path)
    assert (len(dataset), dataset.label_names) == (2, ("cat", "dog"))


def test_an_image_that_is_resized_after_opening_is_refused(tmp_path):
    write_voc(tmp_path, tmp_path)
    dataset = DetectionDataset(tmp_path)
    write_image(tmp_path / "a.jpg", size=(20, 32))
    with pytest.raises(InputError, match=r"a\.jpg: its size has changed"):
        dataset[0]


@pytest.mark.parametrize("copy", ["{}_jpg.rf.{:032x}", "{}_aug{}"])
def test_a_made_split_keeps_copies_together(tmp_path, copy):
    photos = [f"shot{n:02}" for n in range(20)]
    names = [copy.format(photo, k * 7919) for photo in photos for k in range(3)]
    write_voc(tmp_path, tmp_path, dict.fromkeys(names + photos * ("aug" in copy), SCENES["a"]))
    with told("are augmented copies"):
        train, val = (read_scenes(DetectionDataset(tmp_path, split)) for split in ("train", "val"))
    assert sorted([*{name[:6] for name in train}, *{name[:6] for name in val}]) == photos


@pytest.mark.parametrize("labels", ["folders", "table"])
def test_lists_with_no_labels_decide_the_splits_of_classes(tmp_path, labels):
    names = [f"images/{name}.jpg" for name in ("ant/1", "ant/2", "ant/3", "bee/4", "bee/5")]
    write_all(tmp_path, *names)
    if labels == "table":
        write(tmp_path / "labels.csv", "".join(f"{name},{name[7:10]}\n" for name in names))
    write(tmp_path / "meta/train.txt", "ant/1\nbee/4\n")
    write(tmp_path / "meta/test.txt", "ant/2\nant/3\nbee/5\n")
    assert read(tmp_path, "train") == {"1": "ant", "4": "bee"}
    assert read(tmp_path, "val") == {"2": "ant", "3": "ant", "5": "bee"}


def test_a_list_that_is_not_used_is_reported(tmp_path):
    write_all(tmp_path, "1.jpg", "2.jpg")
    write(tmp_path / "train.csv", "1.jpg,ant\n2.jpg,bee")
    write(tmp_path / "corrected.csv", "1.jpg,bee\n2.jpg,bee")
    write(tmp_path / "readme.txt", "Two photos of insects")
    with told("^corrected.csv: was not used"):
        assert read(tmp_path) == {"1": "ant", "2": "bee"}


def test_a_split_of_another_name_is_reported(tmp_path):
    write_all(tmp_path, "1.jpg", "2.jpg", "3.jpg", "4.jpg")
    rows = "1.jpg,ant,train\n2.jpg,ant,trian\n3.jpg,ant,val\n4.jpg,ant,test"
    write(tmp_path / "labels.csv", f"file,label,split\n{rows}")
    with told('1 picture.* in the split "trian"'):
        assert read(tmp_path, "train") == {"1": "ant"}


@pytest.mark.parametrize("header", ["id,breed\n", "Photo,Kind\n", ""])
def test_a_first_row_whose_image_is_missing_is_no_header(tmp_path, header):
    write_all(tmp_path, "aa.jpg", "bb.jpg")
    write(tmp_path / "labels.csv", f"{header}zz,ant\naa,ant\nbb,bee")
    with told('there is no picture "zz"'):
        assert read(tmp_path) == {"aa": "ant", "bb": "bee"}


def test_a_spreadsheets_numbers_are_one_class_in_a_table_of_boxes(tmp_path):
    write_all(tmp_path, "a.jpg", "b.jpg")
    write(tmp_path / "train.csv", "file,class,x1,y1,x2,y2\na.jpg,3,1,1,3,3")
    write(tmp_path / "val.csv", "file,class,x1,y1,x2,y2\nb.jpg,3.0,1,1,3,3")
    assert DetectionDataset(tmp_path).label_names == ("3",)


def test_a_list_that_lies_too_deep_is_reported(tmp_path):
    write_all(tmp_path, "unzipped/day1/1.jpg", "unzipped/day2/2.jpg")
    write(tmp_path / "unzipped/day1/labels.csv", "1.jpg,ant")
    with told("day1/labels.csv: was not used, as it lies more than one folder down"):
        assert read(tmp_path) == {"1": "day1", "2": "day2"}
