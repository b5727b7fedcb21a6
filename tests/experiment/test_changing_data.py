"""Pictures that are added, removed, relabelled or damaged, between runs and during one."""

import json
import shlex
import shutil
import sys

import numpy as np
import pytest
from PIL import Image

from chainer_mgpu import Classifier, detection
from chainer_mgpu._results import outputs
from chainer_mgpu.experiment.flags import advice
from tests.classification.pictures import write_pictures
from tests.experiment.events import (
    CONSTANT_RATE,
    assert_whole,
    at,
    press_ctrl_c,
    train_to,
    validating,
)
from tests.experiment.scripts import assert_same_model, call_script, read_json

pytestmark = pytest.mark.usefixtures("quick")
RED, BLUE = "red $_$", "青"


def test_a_resume_says_what_was_added_removed_and_relabelled(pictures, tmp_path, capsys):
    out, red, blue = tmp_path / "out", pictures / "train" / RED, pictures / "train" / BLUE
    (red / "5.png").rename(red / "doubtful.png")
    assert train_to(3, pictures, out) == 0
    write_pictures(tmp_path / "more", {BLUE: (0, 0, 190)}, count=3)
    for i in range(3):
        (tmp_path / f"more/train/{BLUE}/{i}.png").rename(blue / f"new{i}.png")
    (red / "0.png").unlink()
    (red / "doubtful.png").rename(blue / "doubtful.png")
    assert train_to(6, pictures, out) == 0
    printed = capsys.readouterr()
    assert "train: 3 added, 1 removed, 1 relabelled or moved" in printed.out
    assert "had 12 examples and now has 14" in printed.err
    assert not list(out.glob("earlier_*"))
    assert_whole(out, 6)


def test_scores_of_another_validation_set_of_the_same_size_do_not_compete(pictures, tmp_path):
    out = tmp_path / "out"
    with validating(accuracy=[0.9, 0.8, 0.5]):
        assert (train_to(1, pictures, out), train_to(2, pictures, out)) == (0, 0)
        best = (out / "best_model.npz").read_bytes()
        assert outputs.read_model_note(out / "best_model.npz")["score"] == 0.9
        (pictures / "val" / RED / "0.png").rename(pictures / "val" / BLUE / "was red.png")
        assert train_to(3, pictures, out, "--patience", 1) == 0
    assert outputs.read_model_note(out / "best_model.npz")["score"] == 0.5
    assert (out / "earlier_1/best_model.npz").read_bytes() == best
    assert read_json(out / "earlier_1/settings.json")["label_names"] == [RED, BLUE]


@pytest.mark.skipif(sys.platform == "win32", reason="splits the command as a POSIX shell does")
def test_a_new_class_gets_a_command_that_fine_tunes(pictures, tmp_path, capsys):
    out = tmp_path / "my out"
    assert train_to(2, pictures, out) == 0
    write_pictures(pictures, {"green": (0, 200, 0)})
    assert call_script("classifier/train.py", "--resume", out, "--iteration", 3, "--lr", 0) == 2
    *_, error, command = capsys.readouterr().err.splitlines()
    assert 'new: "green"' in error
    python, script, *flags = shlex.split(command)
    assert python == sys.executable
    assert call_script(script, *flags) == 0
    with np.load(out / "model.npz") as before, np.load(tmp_path / "my out-2/model.npz") as after:
        np.testing.assert_array_equal(before["conv1/W"], after["conv1/W"])
        assert (len(before["fc/W"]), len(after["fc/W"])) == (2, 3)


@pytest.mark.windows_only
def test_the_command_passes_through_cmd(tmp_path):
    import subprocess

    words = ["R&D (1)", "a^b", "C:\\my data\\", "100%", "--lr=-1"]
    (tmp_path / "show.py").write_text("import json, sys; print(json.dumps(sys.argv[1:]))")
    command = advice._join([sys.executable, str(tmp_path / "show.py"), *words])
    assert json.loads(subprocess.check_output(command, shell=True)) == words


@pytest.mark.parametrize("split", ["train", "val"])
def test_a_damaged_picture_is_skipped_and_the_resume_is_exact(pictures, tmp_path, capsys, split):
    picture = pictures / split / BLUE / "1.png"
    sound = picture.read_bytes()

    def run(out, stop_at):
        picture.write_bytes(sound)
        with at(1, lambda _: picture.write_bytes(b"")), at(stop_at, press_ctrl_c):
            return train_to(8, pictures, out, "--val-interval", 2)

    assert run(tmp_path / "straight", None) == 0
    assert capsys.readouterr().err.count("1.png") == 1
    assert run(tmp_path / "resumed", 3) == 130
    assert train_to(8, pictures, tmp_path / "resumed", "--val-interval", 2) == 0
    assert "new data" not in capsys.readouterr().out
    assert_same_model(tmp_path / "straight", tmp_path / "resumed")
    logs = [read_json(tmp_path / name / "log")[-1] for name in ("straight", "resumed")]
    assert logs[0]["validation/main/loss"] == logs[1]["validation/main/loss"]


def test_too_many_damaged_pictures_stop_the_run_with_nothing_lost(pictures, tmp_path, capsys):
    kept = shutil.copytree(pictures, tmp_path / "kept")

    def damage(trainer):
        for path in (pictures / "train" / BLUE).iterdir():
            path.write_bytes(b"")

    with at(3, damage):
        assert train_to(6, pictures, tmp_path / "out") == 2
    errors = capsys.readouterr().err
    assert "at most 1 are skipped" in errors
    assert "saved at iteration 3" in errors
    shutil.copytree(kept, pictures, dirs_exist_ok=True)
    assert train_to(6, pictures, tmp_path / "out") == 0
    assert train_to(6, pictures, tmp_path / "straight") == 0
    assert_same_model(tmp_path / "straight", tmp_path / "out")


def test_a_detector_goes_on_past_a_damaged_picture_and_a_moved_box(tmp_path, capsys):
    data = tmp_path / "data"
    detection.write_shapes(data, n_train=6, n_val=2)
    picture = data / "JPEGImages/train_002.jpg"
    sound = picture.read_bytes()

    def run(out, iteration):
        flags = ["--model", "ssd-tiny", "--size", 64, "--batchsize", 4, "--workers", "thread,0"]
        flags += ["--data", data, "--out", tmp_path / out, "--devices", "cpu"]
        with at(1, lambda _: picture.write_bytes(b"")):
            return call_script("ssd/train.py", *flags, "--iteration", iteration, *CONSTANT_RATE)

    assert run("straight", 4) == 0
    picture.write_bytes(sound)
    assert (run("resumed", 2), run("resumed", 4)) == (0, 0)
    assert_same_model(tmp_path / "straight", tmp_path / "resumed")

    picture.write_bytes(sound)
    labels = data / "Annotations/train_001.xml"
    labels.write_text(labels.read_text().replace("</xmax>", ".5</xmax>", 1))
    assert run("resumed", 5) == 0
    assert "train: 1 relabelled or moved, such as JPEGImages/train_001" in capsys.readouterr().out


def test_the_pixel_range_is_chosen_once_and_stays_with_the_model(tmp_path):
    data, out = tmp_path / "data", tmp_path / "out"

    def write_deep(numbers, highest):
        for number in numbers:
            (data / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
            values = np.random.default_rng(number).integers(0, highest, (8, 8), np.uint16)
            Image.fromarray(values).save(data / "ab"[number % 2] / f"{number}.png")
        return np.dstack([values] * 3)

    def assert_scored_as_logged():
        loss = Classifier.load(out, device="cpu").evaluate(workers=0)["loss"]
        assert loss == pytest.approx(read_json(out / "log")[-1]["validation/main/loss"], rel=1e-4)

    values = write_deep(range(20), 4096)
    assert train_to(2, data, out) == 0
    write_deep(range(20, 24), 65536)
    assert train_to(4, data, out) == 0
    assert read_json(out / "settings.json")["pixel_range"] == [0, 4095]
    assert_scored_as_logged()
    both = [data / "b/19.png", np.uint8(np.rint(values / 4095 * 255))]
    from_file, from_array = Classifier.load(out, device="cpu").predict(both)
    np.testing.assert_allclose(from_file.probabilities, from_array.probabilities, atol=1e-6)

    write_deep(range(20, 24), 4096)
    out = tmp_path / "as 0.2.0 stored it"
    assert train_to(2, data, out, "--pixel-range", "full") == 0
    settings = read_json(out / "settings.json") | {"pixel_range": None}
    (out / "settings.json").write_text(json.dumps(settings))
    assert train_to(4, data, out) == 0
    assert read_json(out / "settings.json")["pixel_range"] is None
    assert train_to(4, data, tmp_path / "straight", "--pixel-range", "full") == 0
    assert_same_model(out, tmp_path / "straight")
    assert_scored_as_logged()
