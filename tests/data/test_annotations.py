"""Annotations as people really have them, and broken ones."""

import json

import numpy as np
import pytest
from PIL import Image, ImageOps

from chainer_mgpu.data.files import limits
from chainer_mgpu.data.files.text import decode
from chainer_mgpu.datasets import DetectionDataset
from chainer_mgpu.errors import InputError, MgpuWarning
from tests.data.files import (
    coco_content,
    read_scenes,
    told_of,
    voc_text,
    write,
    write_image,
    yolo_text,
)
from tests.data.test_images import exif

BOX = ("犬", 10, 16, 30, 48)
XML = voc_text([BOX])
CORNERS = "<xmin>17</xmin><ymin>11</ymin><xmax>49</xmax><ymax>31</ymax>"
BNDBOX = f"<bndbox>{CORNERS}</bndbox>"
COCO = json.dumps(coco_content({"a": [BOX]}, ("犬",)), ensure_ascii=False)
YOLO = "0 0.5 0.5 0.5 0.5"


@pytest.fixture
def read(tmp_path):
    def read(name, content, encoding="utf-8"):
        write_image(tmp_path / "a.jpg")
        write(tmp_path / name, content, encoding)
        if name == "a.txt":
            write(tmp_path / "classes.txt", "犬")
        elif name in ("data.yaml", "classes.txt"):
            write(tmp_path / "a.txt", YOLO)
        return read_scenes(DetectionDataset(tmp_path))["a"]

    return read


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp932"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.xml", '<?xml version="1.0" encoding="utf-8"?>\r\n' + XML),
        ("a.json", COCO),
        ("a.txt", f"\r{YOLO}\r\r"),
        ("classes.txt", "犬\r\n\r\n"),
        ("data.yaml", "names:\r\n\t- 犬\r\n"),
    ],
)
def test_windows_encodings_and_line_ends(read, name, content, encoding):
    with told_of("utf-8" if content.isascii() else encoding):
        assert read(name, content, encoding) == [BOX]


@pytest.mark.parametrize(
    ("declared", "encoding", "name"),
    [("Shift_JIS", "cp932", "①犬"), ("GBK", "gbk", "螺栓"), ("ISO-8859-1", "cp1252", "£5’s")],
)
def test_an_encoding_that_xml_declares_is_no_guess(read, declared, encoding, name):
    content = f'<?xml version="1.0" encoding="{declared}"?>' + XML.replace("犬", name)
    assert read("a.xml", content, encoding) == [(name, *BOX[1:])]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        *(
            ("cp932", text)
            for text in ("猫\n", "ｲﾇ\n", "Tシャツ\n", "①表示\n", "cat\n不良\n", "A品\nB品\n")
        ),
        *(("cp1252", text) for text in ("café\n", "cafés\n", "Äpfel\n", "men’s\n", "Größe\n")),
    ],
)
def test_code_pages_are_told_apart(encoding, text):
    text, notes = "<annotation><object><name>" * 9000 + "\n" + text, []
    assert decode(text.encode(encoding), "file", notes.append) == text
    assert [note.partition(". ")[0] for note in notes] == [
        f"file: is not Unicode, and was read as {encoding}"
    ]


def test_the_machines_own_code_page_is_tried(monkeypatch):
    monkeypatch.setattr("locale.getencoding", lambda: "cp1251", raising=False)
    assert decode("кошка\nсобака\n".encode("cp1251"), "file", lambda _: None) == "кошка\nсобака\n"


@pytest.mark.parametrize(
    "content",
    [
        "\n\n<?xml version='1.0'?>" + XML,
        XML.upper(),
        XML.replace("<annotation>", '<annotation verified="yes" xmlns="urn:x">'),
        XML.replace("犬", "\n\u3000犬\u200b "),
        XML.replace(">17<", "> 17.0 <").replace(">11<", ">11,0<").replace(">49<", ">４９<"),
        XML.replace("<difficult>0", "<difficult>Unspecified"),
        XML.replace("<filename>", "<path>C:\\R&D&nbsp;\\x.jpg</path><filename>old.jpg"),
        XML.replace(
            BNDBOX, f"<part><name>hand</name><bndbox><xmin>1</xmin></bndbox></part>{BNDBOX}"
        ),
        XML.replace(BNDBOX, '<bndbox xmin="17" ymin="11" xmax="49" ymax="31"/>'),
        XML.replace(
            BNDBOX, "<polygon><pt><x>49</x><y>11</y></pt><pt><x>17</x><y>31</y></pt></polygon>"
        ),
        XML.replace(
            BNDBOX,
            "<robndbox><cx>33</cx><cy>21</cy><w>20</w><h>32</h><angle>1.570796</angle></robndbox>",
        ),
        f"<doc><outputs><object><item><name>犬</name>{BNDBOX}</item></object></outputs></doc>",
        '<!DOCTYPE annotation [<!ENTITY dog "犬">]>' + XML.replace("犬", "&dog;"),
        XML.replace("<filename>", "<source><annotation>VOC</annotation></source><filename>"),
        XML.replace("<name>", "<!-- checked --><name><?pi?>"),
        voc_text([BOX], size=None),
        voc_text([BOX], size=(0, 0)),
    ],
)
def test_dialects_of_xml(read, content):
    assert read("a.xml", content) == [BOX]


@pytest.mark.parametrize(
    "line",
    [
        "0.0\t.5  5e-1 0.5 0.5 ",
        "0.000e+00 0,5 0,5 0,5 0,5",
        "0,0.5,0.5,0.5,0.5",
        f"# note\n{YOLO}",
        "犬 0.5 0.5 0.5 0.5",
        "0 0.25 0.25 0.75 0.25 0.5 0.75",
    ],
)
def test_dialects_of_yolo(read, line):
    assert read("a.txt", line) == [BOX]


def test_yaml_names_stay_text(read):
    assert read("data.yaml", "names: [no, 007]") == [("no", *BOX[1:])]


def test_dialects_of_coco(read):
    assert read("a.json", COCO.replace('"category_id": 1', '"category_id": "1"')) == [BOX]
    polygon = '"bbox": [], "segmentation": [[16, 10, 48, 10, 20, 30]]'
    assert read("a.json", COCO.replace('"bbox": [16, 10, 32, 20]', polygon)) == [BOX]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.xml", XML.replace("<difficult>0", "<difficult>1")),
        ("a.json", COCO.replace('"bbox"', '"iscrowd": 1, "bbox"')),
        ("a.json", COCO.replace('"bbox"', '"iscrowd": true, "bbox"')),
        ("a.csv", "file,class,xmin,ymin,xmax,ymax,difficult\na.jpg,犬,16,10,48,30,1.0"),
        ("a.csv", "file,class,xmin,ymin,xmax,ymax,iscrowd\na.jpg,犬,16,10,48,30,TRUE"),
    ],
)
def test_difficult_boxes_are_kept_for_evaluation_only(read, tmp_path, name, content):
    read(name, content)
    dataset = DetectionDataset(tmp_path)
    assert dataset.annotation(0)[2].tolist() == [True]
    assert dataset[0][1].shape == (0, 4)


@pytest.mark.parametrize(
    ("box", "kept", "message"),
    [
        ((5, 5, 5, 9), None, "it has no area. The box was skipped"),
        ((5, 30, 9, 9), None, "xmin 31 is right of xmax 10. The box was skipped"),
        ((30, 5, 9, 9), None, "ymin 31 is below ymax 10"),
        ((50, 5, 60, 9), None, "outside the 64x40 picture. The box was skipped"),
        ((5, np.nan, 9, 9), None, "not a finite number"),
        ((5, 5, 9, np.inf), None, "not a finite number"),
        ((-9, 5, 9, 70), (0, 5, 9, 64), "sticks 9 pixels out .* The box was clipped"),
    ],
)
def test_a_bad_box_is_reported_once_with_its_file(read, tmp_path, box, kept, message):
    with pytest.warns(MgpuWarning, match=rf'^a.xml, object 2 \("dog"\): .*{message}') as caught:
        boxes = read("a.xml", voc_text([BOX, ("dog", *box)]))
        DetectionDataset(tmp_path)[0]
    assert boxes == [BOX] + ([("dog", *kept)] if kept else [])
    assert len(caught) == 1


def test_a_picture_that_lost_all_its_objects_is_no_background(tmp_path):
    for name, box in (("good", BOX), ("lost", ("犬", 5, 30, 9, 9)), ("click", ("犬", 5, 5, 5, 5))):
        write_image(tmp_path / f"{name}.jpg")
        write(tmp_path / f"{name}.xml", voc_text([box]))
    with pytest.warns(MgpuWarning):
        assert read_scenes(DetectionDataset(tmp_path)) == {"good": [BOX], "click": []}


def test_counting_from_zero_is_no_fault(read):
    assert read("a.xml", voc_text([("dog", -1, -1, 9, 9)])) == [("dog", 0, 0, 9, 9)]


def test_many_faults_are_cut_short(read):
    with pytest.warns(MgpuWarning) as caught:
        read("a.xml", voc_text([("dog", 1, 1, 1, 1)] * 25))
    assert len(caught) == 11
    assert "To list 15 more problems, run: chainer-mgpu check-data" in str(caught[-1].message)


LAUGHS = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.xml", "", "not well-formed"),
        ("a.xml", XML[:-20], "not well-formed"),
        ("a.xml", XML.replace(">17<", ">left<"), 'object 1, xmin: "left" is not a number'),
        ("a.xml", XML.replace(">17<", ">1,017<"), "thousands or decimals"),
        ("a.xml", XML.replace("<xmin>17</xmin>", ""), "xmin: the number is missing"),
        ("a.xml", XML.replace("犬", ""), "has no <name>"),
        ("a.xml", f'<!DOCTYPE a [<!ENTITY e0 "ha">{LAUGHS}]><a>&e9;</a>', "amplification|entity"),
        ("a.xml", '<!DOCTYPE a [<!ENTITY e SYSTEM "a.jpg">]><a>&e;</a>', "Entity 'e' not defined"),
        ("a.xml", XML.encode().replace(b"</name>", b"\0\x81</name>"), "is damaged"),
        ("a.json", COCO[:-9], "not valid JSON"),
        ("a.json", '{"images": ' + "[" * 100_000, "not valid JSON"),
        ("a.json", COCO.replace('"category_id": 1', '"category_id": 7'), 'category_id "7"'),
        ("a.json", COCO.replace("[16, 10, 32, 20]", "[1, 2]"), "x, y, width, height"),
        ("a.json", COCO.replace("[16, 10, 32, 20]", "[0.1, 0.1, 0.5, 0.5]"), "counts pixels"),
        ("a.txt", "0 0.5 0.5 0.5", "line 1: .* has 4 values"),
        ("a.txt", "\n1 0.5 0.5 0.5 0.5", 'line 2: the class "1" is not a number from 0 to 0'),
        ("a.txt", "0 32 20 16 10", "is in pixels"),
        ("data.yaml", "names: {1: cat}", "numbered from 0"),
        ("data.yaml", "nc: 2\nnames: [cat]", '"nc" is 2'),
        ("data.yaml", 'path: "C:\\data"', "line 1: .*backslashes"),
        ("classes.txt", "\n", "is empty"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_broken_file_is_named_with_the_cause(read, name, content, message):
    with pytest.raises(InputError, match=f"^{name}.*{message}"):
        read(name, content)


def test_a_file_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(limits, "ANNOTATION_BYTES", limits.MB)
    with pytest.raises(InputError, match=r"a\.xml: 2 MB is over the limit of 1 MB"):
        read("a.xml", XML + " " * 2 * limits.MB)


def write_photo(path, orientation):
    """A dark photo, with a white object whose box on the stored image is returned."""
    stored = np.zeros((40, 64), np.uint8)
    stored[4:14, 6:30] = 255
    Image.fromarray(stored).save(path, exif=exif(orientation))
    return ("dog", 4, 6, 14, 30)


def bright_box(img):
    ys, xs = np.nonzero(img[0] > 128)
    return [ys.min(), xs.min(), ys.max() + 1, xs.max() + 1]


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("frame", ["stored", "upright"])
def test_boxes_land_on_the_object_in_turned_photos(tmp_path, orientation, frame):
    # The size of "a" shows how the tool works; "b" needs that when it is mirrored or upside down.
    for stem, turn in (("a", 6), ("b", orientation)):
        box, size = write_photo(tmp_path / f"{stem}.png", turn), (40, 64)
        if frame == "upright":
            with Image.open(tmp_path / f"{stem}.png") as photo:
                upright = np.asarray(ImageOps.exif_transpose(photo))
            box, size = ("dog", *bright_box(upright[None])), upright.shape
        write(tmp_path / f"{stem}.xml", voc_text([box], size=size))
    for img, bbox, _ in DetectionDataset(tmp_path):
        assert bbox.tolist() == [bright_box(img)]


def test_a_turned_photo_that_proves_nothing_is_reported(tmp_path):
    write(tmp_path / "a.txt", yolo_text([write_photo(tmp_path / "a.png", 6)], ("dog",)))
    write(tmp_path / "classes.txt", "dog")
    with pytest.warns(
        MgpuWarning, match='a.txt: the photo has an EXIF rotation.*exif_boxes="stored"'
    ):
        DetectionDataset(tmp_path)
    img, bbox, _ = DetectionDataset(tmp_path, exif_boxes="stored")[0]
    np.testing.assert_allclose(bbox, [bright_box(img)], atol=1e-4)
