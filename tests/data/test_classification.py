import gzip
import os
import sys
from pathlib import Path

import numpy as np
import pytest

from chainer_mgpu.datasets import ClassificationDataset
from chainer_mgpu.errors import InputError, MgpuWarning
from tests.data.files import idx_bytes, told, told_of, write, write_image

LABELLED = {"1": "cat", "b 2": "柴 犬", "3": "cat"}


def read(root, split=None):
    dataset = ClassificationDataset(root, split)
    names = [dataset.label_names[label] for label in dataset.labels]
    return {Path(dataset.path(i)).stem: name for i, name in enumerate(names)}


def write_all(root, *paths):
    for path in paths:
        write_image(root / path, size=(4, 6))


@pytest.mark.windows
def test_class_numbers_agree_between_splits(tmp_path):
    write_all(tmp_path / "unzipped", "Train/ant/1.jpg", "Train/犬/more/2.PNG", "valid/犬/3.jpg")
    write(tmp_path / "unzipped/Train/ant/Thumbs.db", b"\0")
    assert read(tmp_path, "train") == {"1": "ant", "2": "犬"}
    val = ClassificationDataset(tmp_path, "val")
    ((img, label),) = val
    assert (val.label_names, label, label.dtype) == (("ant", "犬"), 1, np.int32)
    assert (img.shape, img.dtype, img[0, 0, 0]) == ((3, 4, 6), np.float32, 128)


def test_a_class_may_be_called_train(tmp_path):
    write_all(tmp_path, *(f"{name}/{name}{n}.png" for name in ("car", "train") for n in range(3)))
    train, val = read(tmp_path, "train"), read(tmp_path, "val")
    assert set(train.values()) == set(val.values()) == {"car", "train"}
    assert len(train) + len(val) == len(train | val) == 6


def test_strays_and_broken_images_are_reported(tmp_path):
    write_all(tmp_path, "train/2/a.png", "train/10/b.png", "test/c.png")
    write(tmp_path / "train/2/empty.jpg", b"")
    with pytest.warns(MgpuWarning) as caught:
        dataset = ClassificationDataset(tmp_path)
    assert (len(dataset), dataset.label_names) == (2, ("2", "10"))
    assert [str(one.message).partition(":")[0] for one in caught] == ["test", "train/2/empty.jpg"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("labels.csv", "img/1.jpg,cat\nimg/b 2.jpg,柴 犬\nimg/3.jpg,cat"),
        ("labels.txt", "img\\1.jpg cat\r\nIMG\\B 2.JPG  柴 犬\r\n\r\nimg\\3.jpg cat\r\n"),
        ("a.tsv", "cat\t1.jpg\n柴 犬\tb 2.jpg\ncat\t3.png\n"),
        ("a.csv", 'sep=;\nMy pets;\n;\nid;breed\n1;cat\n"b 2"; 柴 犬 \n;\n3;cat\n'),
        ("a.csv", ",file,kind\n0,1.jpg,cat\n1,b 2.jpg,柴 犬\n2,3.jpg,cat\n"),
        ("a.csv", 'note,Label,image\n"a,\nb",cat,D:\\x\\1.jpg\n,柴 犬,b 2.jpg\n,cat,3.jpg\n'),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp932", "utf-16"])
def test_lists_as_people_save_them(tmp_path, name, content, encoding):
    write_all(tmp_path, *(f"img/{stem}.jpg" for stem in LABELLED))
    path = write(tmp_path / name, content, encoding)
    for root in (tmp_path, path):
        with told_of(encoding):
            assert read(root) == LABELLED


def test_lists_with_numbers_and_splits(tmp_path):
    write_all(tmp_path, "a.jpg", "b.jpg", "c.jpg")
    write(tmp_path / "train.txt", "a.jpg 0\nb.jpg 2.0\n")
    write(tmp_path / "val.txt", "c.jpg 1\n")
    assert ClassificationDataset(tmp_path / "val.txt").labels.tolist() == [1]
    write(tmp_path / "classes.txt", "zebra\nyak\nant\n")
    assert (read(tmp_path, "train"), read(tmp_path, "val")) == (
        {"a": "zebra", "b": "ant"},
        {"c": "yak"},
    )
    table = write(tmp_path / "all.csv", "path,label,split\na.jpg,0,valid\nb.jpg,1,train\n")
    assert read(table, "val") == {"a": "zebra"}
    with pytest.raises(InputError, match="has the label 3, but its list of class names runs"):
        read(write(tmp_path / "val.txt", "c.jpg 3\n"))


def test_an_empty_list_does_not_turn_the_image_folder_into_a_class(tmp_path):
    write_all(tmp_path, "images/a.jpg", "images/b.jpg")
    write(tmp_path / "val.csv", "")
    with pytest.raises(InputError, match="has 2 pictures, but no class folders"):
        read(tmp_path)
    write(tmp_path / "train.csv", "a.jpg,cat")
    with pytest.warns(MgpuWarning) as caught:
        assert read(tmp_path) == {"a": "cat"}
    assert "val.csv: no line of it" in str(caught[0].message)
    assert "1 picture(s), such as images/b.jpg, have no label in the lists" in str(
        caught[1].message
    )


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, file names are always text")
def test_names_from_a_windows_archive_are_decoded(tmp_path):
    write_all(tmp_path, os.fsdecode("子犬/1.jpg".encode("cp932")), "cat/2.jpg")
    assert read(tmp_path) == {"1": "子犬", "2": "cat"}


def test_numbers_as_spreadsheets_write_them(tmp_path):
    write_all(tmp_path, "a.jpg", "b.jpg", "c.jpg")
    write(tmp_path / "a.csv", "a.jpg,1.2E+01\nb.jpg,1\nc.jpg,#N/A\n")
    write(tmp_path / "classes.txt", "12\n01\n")
    with pytest.warns(MgpuWarning, match='line 3: "c.jpg" has no label'):
        assert read(tmp_path / "a.csv") == {"a": "12", "b": "01"}


def test_a_lost_image_never_takes_a_namesake(tmp_path):
    write_all(tmp_path, "cat/1.jpg", "dog/2.jpg")
    table = write(tmp_path / "a.csv", "cat/2.jpg,cat\ncat/1.jpg,cat\n")
    with pytest.warns(MgpuWarning, match='a.csv, line 1: there is no picture "cat/2.jpg"'):
        assert read(table) == {"1": "cat"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a.jpg,cat,big\nb.jpg,dog,small", "2 columns that may hold the class"),
        ("a.jpg,cat\na.jpg,dog", 'also listed as "cat"'),
        ("a.jpg,cat\nb.jpg,dog,big", "line 2: has more cells"),
        ('a.jpg,"cat\nb.jpg,dog\n', "quote opened in line 1"),
        ("x.jpg,cat", "no line of it has both a picture that exists and a label"),
    ],
)
def test_ambiguous_lists_are_refused(tmp_path, content, message):
    write_all(tmp_path, "a.jpg", "b.jpg")
    with pytest.raises(InputError, match=message):
        read(write(tmp_path / "list.csv", content))


@pytest.mark.parametrize(
    "content", ["file,photographer\ncat/1.jpg,A\ncat/2.jpg,B\ndog/3.jpg,A", "1.jpg A\n3.jpg B"]
)
def test_a_stray_table_does_not_replace_class_folders(tmp_path, content):
    write_all(tmp_path, "cat/1.jpg", "cat/2.jpg", "dog/3.jpg")
    table = write(tmp_path / "notes.txt", content)
    with pytest.raises(InputError, match=r'folder says "cat".*move this file.*in place of'):
        read(tmp_path)
    assert read(table)["1"] == "A"


def test_lists_that_belong_beside_class_folders(tmp_path):
    write_all(tmp_path, "cat/1.jpg", "cat/2.jpg", "dog/3.jpg")
    for cat, dog in (("Cat", "Dog"), ("0", "1")):
        table = write(tmp_path / "all.csv", f"1.jpg,{cat}\n2.jpg,{cat}\n3.jpg,{dog}")
        assert read(tmp_path) == {"1": cat, "2": cat, "3": dog}
    table.unlink()
    write(tmp_path / "labels.csv", "1.jpg,cat\n2.jpg,dog\n3.jpg,dog")
    with pytest.warns(MgpuWarning, match="The file's labels were used"):
        assert read(tmp_path) == {"1": "cat", "2": "dog", "3": "dog"}


def test_split_folders_with_longer_names(tmp_path):
    write_all(tmp_path, "pets_train/cat/1.jpg", "pets_train/dog/2.jpg", "pets_test/dog/3.jpg")
    assert read(tmp_path, "train") == {"1": "cat", "2": "dog"}
    assert read(tmp_path, "val") == {"3": "dog"}


@pytest.mark.parametrize("other", ["holdout/cat/3.jpg", "unlabeled/3.jpg"])
def test_a_split_beside_an_unknown_folder_is_no_class(tmp_path, other):
    write_all(tmp_path, "train/cat/1.jpg", "train/dog/2.jpg", other)
    with pytest.raises(InputError, match="If these are splits, name them train, val and test"):
        read(tmp_path)


def test_top_folders_that_hold_the_same_folders_are_reported(tmp_path):
    write_all(tmp_path, "a/cat/1.jpg", "a/dog/2.jpg", "b/cat/3.jpg", "b/dog/4.jpg")
    with pytest.warns(MgpuWarning, match='each holds "cat" and "dog"'):
        assert ClassificationDataset(tmp_path).label_names == ("a", "b")


@pytest.mark.parametrize(
    ("folder", "marks"),
    [
        ("result/first", ["settings.json"]),
        ("result", ["log", "loss.png"]),
        ("result", ["log"]),
        ("out", ["run_iter_5.ckpt", "accuracy.png"]),
        ("exp", ["args.yaml"]),
        ("runs", ["classify/predict/labels.txt"]),
        ("wandb", []),
    ],
)
def test_the_results_of_a_run_are_skipped_with_a_word(tmp_path, folder, marks):
    write_all(tmp_path, "cat/1.jpg", "atlas/map.png", f"{folder}/drawn/2.jpg")
    for mark in marks:
        write(tmp_path / folder / mark, "{}")
    with told(f"{folder}: was skipped, as .* marks the results of a training run"):
        assert read(tmp_path) == {"1": "cat", "map": "atlas"}


def test_class_folders_may_look_like_results(tmp_path):
    write_all(tmp_path / "result", "ng/map.png", "runs/1.png")
    assert read(tmp_path / "result") == {"map": "ng", "1": "runs"}


def test_idx_files(tmp_path):
    pixels = np.arange(30).reshape(5, 2, 3)
    write(tmp_path / "raw/train-images-idx3-ubyte.gz", gzip.compress(idx_bytes(pixels[:3])))
    write(
        tmp_path / "raw/train-labels-idx1-ubyte.gz", idx_bytes([2, 0, 1])
    )  # unpacked by a browser
    write(tmp_path / "raw/t10k-images.idx3-ubyte", idx_bytes(pixels[3:]))
    labels = write(tmp_path / "raw/t10k-labels.idx1-ubyte", idx_bytes([2, 2]))
    assert ClassificationDataset(tmp_path, "train").labels.tolist() == [2, 0, 1]
    img, label = ClassificationDataset(tmp_path, "val")[1]
    assert (img.tolist(), label) == ([pixels[4].tolist()] * 3, 2)
    for content, message in (
        (idx_bytes([2]), "holds 2 pictures, but"),
        (idx_bytes([2, 2])[:-1], "shorter than it says"),
        (b"\0\0\x08\x02" + b"\xff" * 8, "the limit is 2,048 MB"),
        (b"<html>", "first bytes are wrong"),
    ):
        write(labels, content)
        with pytest.raises(InputError, match=message):
            ClassificationDataset(tmp_path)
    labels.unlink()
    with pytest.raises(InputError, match="its IDX file of labels is missing"):
        ClassificationDataset(tmp_path)


def test_the_clothing_set_has_its_published_counts(shared):
    for split, count in (("train", 1000), ("val", 341), ("test", 372)):
        dataset = ClassificationDataset(shared / "data/clothing", split)
        assert (len(dataset), len(dataset.label_names)) == (count, 10)
