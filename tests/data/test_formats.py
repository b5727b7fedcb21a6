"""Shapes other than plain boxes, the further formats, and those that are only named."""

import json
import types

import pytest

from chainer_mgpu.data.formats.boxes import Box, Record, read_each
from chainer_mgpu.data.formats.readers import BOX_READERS
from chainer_mgpu.datasets import ClassificationDataset, DetectionDataset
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
from tests.data.test_classification import read as read_classes
from tests.data.test_classification import write_all

BOX = ("dog", 10, 16, 30, 48)  # 32 wide and 20 high, about (32, 20)
TURNED = ("dog", 4, 22, 36, 42)
CORNERS = 'xtl="16" ytl="10" xbr="48" ybr="30"'


@pytest.fixture
def read(tmp_path):
    def read(name, content):
        write_image(tmp_path / "a.jpg")
        write(tmp_path / name, content if isinstance(content, str) else json.dumps(content))
        return read_scenes(DetectionDataset(tmp_path))["a"]

    return read


def cvat(shapes):
    return f'<annotations><image name="a.jpg">{shapes}</image></annotations>'


def labelme(*shapes, path="a.jpg"):
    shapes = [{"label": "dog", "shape_type": kind, "points": p, **more} for kind, p, more in shapes]
    return {"shapes": shapes, "imagePath": path, "imageHeight": 40, "imageWidth": 64}


@pytest.mark.parametrize(
    ("shape", "box"),
    [
        (f'box {CORNERS} rotation="90"', TURNED),
        ('polygon points="16,10;48,12;20,30"', BOX),
        ('mask rle="0, 640" left="16" top="10" width="32" height="20"', BOX),
        ('ellipse cx="32" cy="20" rx="16" ry="10"', BOX),
        # Each half side is the root of (14 ** 2 + 2 ** 2) / 2.
        ('ellipse cx="32" cy="20" rx="14" ry="2" rotation="45"', ("dog", 10, 22, 30, 42)),
    ],
)
def test_cvat_shapes_become_their_enclosing_box(read, shape, box):
    assert read("annotations.xml", cvat(f'<{shape} label="dog"/>')) == [box]


def test_cvat_shapes_that_enclose_nothing_are_reported(read):
    shapes = f'<points/><box label="dog" {CORNERS}/><skeleton/><points/>'
    with told(r'"points" encloses no object', '"skeleton" encloses no object'):
        assert read("annotations.xml", cvat(shapes)) == [BOX]


def test_cvat_tracks_give_each_frame_its_boxes(tmp_path):
    tracks = (
        f'<track label="dog"><box frame="3" outside="0" {CORNERS}/>'
        f'<box frame="4" outside="1" {CORNERS}/></track>'
        f'<track label="cat"><box frame="3" {CORNERS} rotation="90"/></track>'
    )
    write(tmp_path / "annotations.xml", f"<annotations>{tracks}</annotations>")
    with pytest.raises(InputError, match="tracks of a video, but none of its frames"):
        DetectionDataset(tmp_path)
    for number in (3, 4):
        write_image(tmp_path / f"images/frame_{number:06}.PNG")
    assert read_scenes(DetectionDataset(tmp_path)) == {
        "frame_000003": [BOX, ("cat", *TURNED[1:])],
        "frame_000004": [],
    }


def test_cvats_rotation_in_coco(read):
    content = coco_content({"a": [BOX]}, ("dog",))
    content["annotations"][0]["attributes"] = {"rotation": 270}
    assert read("coco.json", content) == [TURNED]


def test_cvats_rotation_in_voc(read):
    turn = (
        "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"
    )
    assert read("a.xml", voc_text([BOX]).replace("</object>", turn + "</object>")) == [TURNED]


@pytest.mark.parametrize("keypoints", ["0.3 0.4 2 0.6 0.6 0", "0.3 0.4 1", "0.3 0.4 2.000000"])
def test_yolo_keypoints_are_no_polygon(read, tmp_path, keypoints):
    write(tmp_path / "classes.txt", "dog")
    with told("read as a box followed by keypoints"):
        assert read("a.txt", f"0 0.5 0.5 0.5 0.5 {keypoints}") == [BOX]
    write(tmp_path / "data.yaml", "names: [dog]\nkpt_shape: [2, 3]")
    assert read_scenes(DetectionDataset(tmp_path))["a"] == [BOX]


def test_a_polygon_along_the_edge_is_no_keypoints(read, tmp_path):
    write(tmp_path / "classes.txt", "dog")
    assert read("a.txt", "0 .25 .25 .5 .25 .5 .5 1 .75 .25 1") == [("dog", 10, 16, 40, 64)]


@pytest.mark.parametrize(
    ("kind", "points", "box"),
    [
        ("rectangle", [[48, 10], [16, 30]], BOX),
        ("rectangle", [[16, 10], [48, 10], [48, 30], [16, 30]], BOX),
        (None, [[16, 10], [48, 12], [20, 30]], BOX),
        ("circle", [[32, 20], [35, 24]], ("dog", 15, 27, 25, 37)),
        ("mask", [[16, 10], [47, 29]], BOX),
    ],
)
def test_labelme_shapes(read, kind, points, box):
    assert read("a.json", labelme((kind, points, {}), path="..\\old\\name.png")) == [box]


def test_labelme_groups_points_and_ignored_regions(read):
    content = labelme(
        ("polygon", [[16, 10], [20, 10], [20, 15]], {"group_id": 0}),
        ("point", [[3, 3]], {}),
        ("polygon", [[40, 25], [48, 30], [44, 30]], {"group_id": 0}),
        ("polygon", [[1, 1], [5, 1], [5, 5]], {"group_id": 1}),
        ("rectangle", [[1, 1], [5, 5]], {"label": "__ignore__"}),
    )
    with told('shape 2: a "point" encloses no object', '"__ignore__" is no class'):
        assert read("a.json", content) == [BOX, ("dog", 1, 1, 5, 5)]


def test_a_labelme_file_may_have_cocos_name(tmp_path):
    write_image(tmp_path / "COCO_1.jpg")
    write_json(tmp_path / "COCO_1.json", labelme(("rectangle", [[16, 10], [48, 30]], {})))
    assert read_scenes(DetectionDataset(tmp_path)) == {"COCO_1": [BOX]}


def test_the_background_entry_is_no_class(read, tmp_path):
    assert read("coco.json", coco_content({"a": [BOX]}, ("_background_", "dog", "ant"))) == [BOX]
    assert DetectionDataset(tmp_path).label_names == ("dog", "ant")


@pytest.mark.parametrize(
    ("content", "warnings"),
    [
        ("filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,64,40,dog,16,10,48,30", []),
        ("Label;X1;X2;Y1;Y2;Image\r\ndog;16,0;48;10;30;a\r\n", []),
        ("label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name\ndog,16,10,32,20,a.jpg", []),
        ("file\tname\tx_center\ty_center\tw\th\na.jpg\tdog\t32\t20\t32\t20", []),
        ("ImageID,LabelName,XMin,XMax,YMin,YMax\na,dog,.25,.75,.25,.75", ["as fractions"]),
        ("file,class,x1,y1,x2,y2\n-,-,px,px,px,px\na.jpg,dog,16,10,48,30", ['no picture "-"']),
        ("file,class,x1,y1,x2,y2\na.jpg,dog,16.000,10.000,48.000,30.000", []),
        ("a.jpg,16,10,48,30,dog", ["has no header"]),
    ],
)
def test_tables_of_boxes(read, content, warnings):
    with told(*warnings):
        assert read("boxes.csv", content) == [BOX]


def test_a_table_of_boxes_has_splits_and_background(tmp_path):
    for name in "abc":
        write_image(tmp_path / f"train/{name}.jpg")
    rows = "a.jpg,dog,16,10,48,30,train\nb.jpg,,,,,,train\nc.jpg,dog,22,4,42,36,valid\n"
    write(tmp_path / "all.csv", f"file,class,xmin,ymin,xmax,ymax,split\n{rows}")
    assert read_scenes(DetectionDataset(tmp_path, "train")) == {"a": [BOX], "b": []}
    assert read_scenes(DetectionDataset(tmp_path, "val")) == {"c": [TURNED]}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "file,xmin,ymin,xmax,ymax\na.jpg,1,1,9,9", "needs headings for the class"),
        ("a.csv", "file,label,x1,y1,x2,y2\na.jpg,,1,1,9,9", "line 2: has no class"),
        ("a.csv", "file,label,x1,y1,x2,y2\na.jpg,dog,1,,9,9", "line 2, y1: the number is missing"),
        ("a.json", labelme(("polygon", [1, 2, 3, 4], {})), r"shape 1: needs two or more \[x, y\]"),
        ("a.json", labelme(("polygon", [], {"label": " "})), "shape 1: has no label"),
        (
            "a.txt",
            "Car 0.0 0 -1.5 5 9 30 20 1.6 1.6 3.6 -0.6 1.7 46.7 -1.5",
            "KITTI.*datum convert",
        ),
        ("a.txt", "imagesource:X\ngsd:0.1\n1 1 9 1 9 9 1 9 ship 0", "DOTA.*datum convert"),
        ("a.txt", "1 1 9 1 9 9 1 9 ship 0", "DOTA"),
        ("x.json", [{"image": "a.jpg", "annotations": [{"coordinates": {}}]}], "CreateML.*COCO"),
        ("annotations.json", {"a.jpg1": {"regions": [{"shape_attributes": {}}]}}, "VIA.*COCO"),
        ("x.json", [{"result": [{"value": {"rectanglelabels": ["a"]}}]}], "Label Studio.*COCO"),
        ("x.json", {"asset": {"name": "a.jpg"}, "regions": []}, "VoTT.*Pascal VOC"),
        ("a.csv", "file;label;x1;y1;x2;y2\na.jpg;dog;950;1;1.200;9", '"1.200" may mark thousands'),
        ("data.yaml", "names: " + "[" * 100_000, "not valid YAML.*nest"),
        ("train.tfrecord", "", "TFRecord.*datum convert"),
        ("clip.MP4", "", "video.*ffmpeg"),
        ("00001.MTS", "", "video.*ffmpeg"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_refusal_names_the_cause_or_the_format(read, name, content, message):
    with pytest.raises(InputError, match=f"^{name}.*{message}"):
        read(name, content)


def test_videos_and_heic_among_classes_are_named(tmp_path):
    write(tmp_path / "cat/clip.mov", "")
    write(tmp_path / "cat/IMG_1.HEIC", b"\0\0\0\x18ftypheic")
    with pytest.raises(InputError, match=r"IMG_1\.HEIC: is HEIC.*magick"):
        ClassificationDataset(tmp_path)
    write_all(tmp_path, "cat/1.jpg", "dog/2.jpg")
    with told("clip.mov: is a video.*ffmpeg", "is HEIC"):
        assert read_classes(tmp_path) == {"1": "cat", "2": "dog"}


def test_a_column_for_each_class(tmp_path):
    write_all(tmp_path, *(f"train/{name}.jpg" for name in "abcd"), "valid/e.jpg")
    header = "filename, Unlabeled, nut, bolt\n"
    rows = "a.jpg, 0, 1, 0\nb.jpg, 0, 0, 1\nc.jpg, 0, 1, 1\nd.jpg, 1, 0, 0\n"
    write(tmp_path / "train/_classes.csv", header + rows)
    val = write(tmp_path / "valid/_classes.csv", header + "e.jpg, 0, 1, 0")
    with told('"c.jpg" has several classes', '"d.jpg" has no class', "2 picture"):
        assert read_classes(tmp_path, "train") == {"a": "nut", "b": "bolt"}
    alone = ClassificationDataset(val)
    assert (alone.label_names, alone.labels.tolist()) == (("bolt", "nut"), [1])
    with pytest.raises(InputError, match="column 3 needs a class as its heading, and only 0 or 1"):
        read_classes(write(val, header + "e.jpg, 0, 7, 0"))


@pytest.mark.parametrize(
    ("top", "inner", "table", "content"),
    [
        (
            "",
            "images/",
            "val/val_annotations.txt",
            "u.JPEG\tn2\t0\t1\t5\t3\nv.JPEG\tn1\t0\t1\t5\t3",
        ),
        ("", "images/", "val/val_annotations.txt", "u.JPEG;n2;0;1;5;3.0\nv.JPEG;n1;0;1;5;3"),
        (
            "ILSVRC/Data/CLS-LOC/",
            "",
            "LOC_val_solution.csv",
            "ImageId,PredictionString\nu,n2 0 1 5 3 n2 1 1 2 2 \nv,n1 0 1 5 3 ",
        ),
    ],
    ids=["tiny", "saved again", "kaggle"],
)
def test_imagenet(tmp_path, top, inner, table, content):
    write_all(tmp_path / top, f"train/n1/{inner}a.JPEG", f"train/n2/{inner}b.JPEG")
    write_all(
        tmp_path / top,
        *(f"{split}/{inner}{n}.JPEG" for split, n in (("val", "u"), ("val", "v"), ("test", "t"))),
    )
    write(tmp_path / table, content)
    write(tmp_path / "LOC_train_solution.csv", "ImageId,PredictionString\na,n1 0 1 5 3")
    with told("1 picture.*t.JPEG, have no label"):
        assert read_classes(tmp_path, "train") == {"a": "n1", "b": "n2"}
        assert read_classes(tmp_path, "val") == {"u": "n2", "v": "n1"}


@pytest.mark.parametrize(
    ("name", "content", "warning"),
    [
        ("a.csv", "file,class,x1,y1,x2,y2,angle\na.jpg,dog,16,10,48,30,{}", "line 2: its angle"),
        ("a.xml", voc_text([BOX]).replace("<name>", "<theta>{}</theta><name>"), "its theta"),
        (
            "coco.json",
            json.dumps(coco_content({"a": [BOX]})).replace('"bbox"', '"rotation": {}, "bbox"'),
            "annotation 1: its rotation",
        ),
    ],
    ids=["csv", "voc", "coco"],
)
def test_an_angle_of_no_known_unit_is_refused(read, name, content, warning):
    assert read(name, content.replace("{}", "0.0")) == [BOX]
    with pytest.raises(InputError, match=f"{warning} cannot be applied"):
        read(name, content.replace("{}", "0.5"))


def test_x_and_y_that_may_be_a_corner_or_the_centre_are_refused(read):
    with pytest.raises(InputError, match="Call them xmin and ymin, or x_center"):
        read("a.csv", "image,label,x,y,width,height\na.jpg,dog,16,10,32,20")


def test_a_sixth_yolo_value_must_be_a_score(read, tmp_path):
    write(tmp_path / "classes.txt", "dog")
    with told("a.txt, line 1: the sixth value was taken as a detector's score"):
        assert read("a.txt", "0 0.5 0.5 0.5 0.5 0.93") == [BOX]
    with pytest.raises(InputError, match="the sixth value, 45, is no score"):
        read("a.txt", "0 0.5 0.5 0.5 0.5 45")


def test_a_track_of_key_frames_only_is_refused(tmp_path):
    def track(*frames):
        boxes = "".join(f'<box frame="{frame}" {CORNERS}/>' for frame in frames)
        return f'<track label="dog">{boxes}</track>'

    for frame in (0, 5, 10):
        write_image(tmp_path / f"frame_{frame:06}.png")
    write(tmp_path / "a.xml", f"<annotations>{track(0, 5, 10)}{track(5, 10)}</annotations>")
    assert len(DetectionDataset(tmp_path)) == 3  # every fifth frame was labelled
    write(tmp_path / "a.xml", f"<annotations>{track(0, 5, 10)}{track(0, 10)}</annotations>")
    with pytest.raises(InputError, match="the track skips frames"):
        DetectionDataset(tmp_path)


def test_a_new_format_is_one_module_and_one_entry(read, tmp_path, monkeypatch):
    def read_file(tree, path):
        name, *corners = tree.read(path, 1000).split()
        yield Record(
            tree.image_of(path), tree.show(path), [Box("line 1", name, *map(int, corners))]
        )

    module = types.SimpleNamespace(
        find_files=lambda tree: tree.files(".box"),
        read=lambda tree, files: read_each(tree, files, read_file),
    )
    monkeypatch.setitem(BOX_READERS, "Box files", module)
    with told("sticks 6 pixels out"):
        assert read("a.box", "dog 16 10 70 30") == [("dog", 10, 16, 30, 64)]
