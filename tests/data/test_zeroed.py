"""A power cut leaves a file its length, and zero bytes in it."""

import pytest

from chainer_mgpu.datasets import ClassificationDataset, DetectionDataset, JsonLinesDataset
from chainer_mgpu.errors import InputError
from tests.data.files import voc_text, write, write_image

BOXES = "file,class,x1,y1,x2,y2\n{}.jpg,dog,1,2,9,8\n"
YOLO = {"classes.txt": "cat\ndog\n" * 3, "a.txt": "0 0.5 0.5 0.5 0.5\n" * 2, "b.txt": ""}
VOC = {"a.xml": voc_text([("dog", 1, 2, 8, 9)]), "b.xml": voc_text([]), "val.txt": "b.jpg\n" * 4}
CSV = {"train.csv": BOXES.format("a"), "val.csv": BOXES.format("b")}
LISTS = {"train.txt": "a.jpg cat\n" * 2, "val.txt": "b.jpg cat\n" * 2}


@pytest.mark.parametrize("kept", [0, 0.5])
@pytest.mark.parametrize(
    ("kind", "files", "name"),
    [
        (DetectionDataset, YOLO, "a.txt"),
        (DetectionDataset, YOLO, "classes.txt"),
        (DetectionDataset, VOC, "a.xml"),
        (DetectionDataset, VOC, "val.txt"),
        (DetectionDataset, CSV, "val.csv"),
        (ClassificationDataset, LISTS, "val.txt"),
    ],
)
def test_a_zeroed_label_file_is_damaged_and_not_empty(tmp_path, kind, files, name, kept):
    for stem in "ab":
        write_image(tmp_path / f"{stem}.jpg")
    for file, content in files.items():
        write(tmp_path / file, content)
    assert len(kind(tmp_path)) == 2
    content = files[name]
    write(tmp_path / name, content[: int(kept * len(content))].ljust(len(content), "\0"))
    with pytest.raises(InputError, match=f"{name}: is damaged: it has zero bytes"):
        kind(tmp_path)


@pytest.mark.parametrize("after", ["", '\n{"a": 3}\n'])
def test_zeroed_records_are_no_blank_lines(tmp_path, after):
    path = write(tmp_path / "a.jsonl", '{"a": 1}\n' * 200_000 + "\0" * 9 + after)
    with pytest.raises(InputError, match="it has zero bytes"):
        JsonLinesDataset(path)
