"""chainer-mgpu train, eval and predict."""

import json
import os
import shutil
from pathlib import Path

import pytest
from PIL import Image

from chainer_mgpu import Detector
from tests.experiment.scripts import assert_same_model, call_script, read_json
from tests.tasks.small import CLASSIFIER, COMMON, DETECTOR, as_flags, command

QUICK = {"devices": "cpu", "workers": 0}


def test_no_command_lists_the_commands(capsys):
    assert command() == 0
    listed = [line.split()[0] for line in capsys.readouterr().out.splitlines() if line[:2] == "  "]
    assert listed[:4] == ["train", "eval", "predict", "run"]


def test_the_labels_choose_a_classifier(classes):
    assert command("train", classes, "--pretrained", "none", size=16, iteration=1, **COMMON) == 0
    assert read_json("result/classes-resnet18/settings.json")["task"] == "classify"


def test_the_labels_choose_a_detector(boxes):
    options = {"pretrained": "none", "size": 64, "iteration": 1, "out": "out"}
    assert command("train", "--seed", 3, boxes, **options, **COMMON) == 0
    assert read_json("out/settings.json")["task"] == "detect"
    assert Image.open("out/preview.jpg").size == (1536, 768)


def test_labels_of_both_kinds_need_the_task(boxes, capsys):
    for i, picture in enumerate(sorted(boxes.glob("JPEGImages/*"))):
        folder = Path("both", "ab"[i % 2])
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(picture, folder)
        shutil.copy(boxes / "Annotations" / f"{picture.stem}.xml", folder)
    options = {**COMMON, "pretrained": "none", "size": 64, "iteration": 1, "out": "out"}
    assert command("train", "both", **options) == 2
    assert "--task detect or --task classify" in capsys.readouterr().err
    assert command("train", "both", task="classify", **options) == 0
    assert read_json("out/settings.json")["label_names"] == ["a", "b"]
    assert command("train", "both", **options) == 0  # the run in --out now says

    for task, layout in [("detect", "Pascal VOC"), ("classify", "a folder for each class")]:
        assert command("check-data", "both", task=task) == 0
        assert f"both: {layout}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train {classes} --tile 128", "--tile is not for --task classify"),
        ("train {classes} --data {classes}", "Give only one"),
        ("train {classes} --epochs 3", "arguments: --epochs 3. Did you mean --epoch?"),
        ("train {classes} --batch-size=3", "Did you mean --batchsize?"),
        ("train {classes} --zzz", "arguments: --zzz. See --help."),
        ("check-data {classes} size", "arguments: size. See --help."),
        ("train missing", "missing"),
        ("trian", "no command 'trian'"),
        ("predict {classes}", "name the result folder, and then pictures"),
    ],
)
def test_bad_input_gets_one_line(classes, words, message, capsys):
    assert command(*(word.format(classes=classes) for word in words.split())) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_data_for_the_other_task_names_that_task(boxes, classes, capsys):
    assert command("train", classes, task="detect", **COMMON) == 2
    assert "train a classifier" in capsys.readouterr().err
    assert command("train", boxes / "JPEGImages", task="classify", **COMMON) == 2
    assert "train a detector on the folder that also holds" in capsys.readouterr().err


@pytest.mark.parametrize("devices", ["cpu,cpu", pytest.param("0,1", marks=pytest.mark.gpu(2))])
def test_a_run_goes_on_through_every_way_in(boxes, devices):
    options = {**DETECTOR, "devices": devices, "warmup": 0, "step": 99}
    assert command("train", boxes, out="whole", iteration=8, **options) == 0

    assert command("train", boxes, out="parts", iteration=2, **options) == 0
    Detector.train(boxes, out="parts", iteration=4, **options)
    flags = as_flags({"data": boxes, "out": "parts", "iteration": 6, **options})
    assert call_script("ssd/train.py", *flags) == 0
    assert command("train", "parts", iteration=8) == 0
    assert_same_model("whole", "parts")


def test_eval_and_predict_take_the_task_from_the_folder(boxes, classes, capsys):
    assert command("train", boxes, out="d", iteration=1, **DETECTOR) == 0
    assert command("train", classes, out="c", iteration=1, **CLASSIFIER) == 0
    photo = boxes / "JPEGImages/val_000.jpg"
    for result, score in (("d", "map_voc07"), ("c", "accuracy")):
        assert command("eval", result, **QUICK) == 0
        assert score in read_json(f"{result}/eval-val/metrics.json")
        assert command("predict", result, "--workers", 0, photo, devices="cpu") == 0
    assert "annotations" in read_json("d/predictions/predictions.json")
    assert read_json("c/predictions/predictions.json")[0]["class"] in os.listdir(classes / "val")
    assert command("predict", "c", photo, "--threshold", 0.3, **QUICK) == 2
    assert "holds a classifier, which takes no --score-thresh" in capsys.readouterr().err


def test_dropped_pictures_get_the_newest_model_of_their_kind(boxes, classes, capsys):
    photo = boxes / "JPEGImages/val_000.jpg"
    dropped = ["predict", "--also-in", "clone", "--or-newest", "classify"]
    assert command(*dropped, photo, **QUICK) == 2
    assert "Train one first" in capsys.readouterr().err
    assert command("train", classes, out="result/old", iteration=1, **CLASSIFIER) == 0
    shutil.copytree("result/old", "clone/result/new")
    os.utime("result/old/model.npz", (1e9, 1e9))
    assert command("train", boxes, out="result/other", iteration=1, **DETECTOR) == 0
    assert command(*dropped, photo, **QUICK) == 0
    assert [path.parent.name for path in Path().glob("**/predictions")] == ["new"]
    assert command(*dropped, "result/old", photo, **QUICK) == 0
    assert Path("result/old/predictions").is_dir()


def test_eval_and_predict_say_which_threshold_is_in_use(boxes, capsys):
    assert command("train", boxes, out="d", iteration=1, **DETECTOR) == 0
    own = Detector.load("d").score_thresh
    assert command("eval", "d", **QUICK) == 0
    assert f"The model's own threshold is {own:g}." in capsys.readouterr().out
    photo = boxes / "JPEGImages/val_000.jpg"
    assert command("predict", "d", photo, score_thresh=0.99, **QUICK) == 0
    said = f"Found 0 objects in 1 picture with {Path('d/model.npz')}, at --score-thresh 0.99."
    assert said in capsys.readouterr().out


@pytest.mark.parametrize(
    ("edit", "advice"),
    [({"size": "64"}, "as in 300"), ({"label_names": ["a", "a"]}, "a different name for each")],
)
def test_a_wrongly_edited_setting_is_told_its_form(edit, advice, capsys):
    settings = {"task": "detect", "model": "ssd-tiny", "size": 64, "label_names": ["a", "b"]}
    Path("settings.json").write_text(json.dumps(settings | edit))
    assert command("export", ".") == 2
    assert advice in capsys.readouterr().err
