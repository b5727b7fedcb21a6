"""The flags that ``--resume`` and ``--pretrained`` take from an earlier run."""

import json
import shutil

import pytest

from chainer_mgpu import InputError, experiment
from tests.classification.pictures import train
from tests.experiment.events import at, press_ctrl_c, train_to
from tests.experiment.scripts import assert_same_model, call_script, read_json

pytestmark = pytest.mark.usefixtures("quick")


def classifier(*flags):
    return call_script("classifier/train.py", *flags)


def parse(folder, saved, *flags):
    (folder / "settings.json").write_text(json.dumps(saved), encoding="utf-8")
    parser = experiment.ArgumentParser()
    experiment.add_training_flags(parser, ["small", "large"])
    experiment.add_image_flags(parser)
    experiment.add_network_flag(parser)
    return parser.parse_args([str(flag) for flag in flags])


def test_resume_alone_repeats_the_command_from_any_folder(pictures, tmp_path, monkeypatch):
    flags = ["--seed", 3, "--augment", "no-flip", "--balance", "sampling", "--shares", "2,1"]
    flags += ["--sync-bn", "--no-overlap", "--optimizer", "sgd", "--step", 3, 4]
    monkeypatch.chdir(tmp_path)
    assert train_to(5, pictures.name, "straight", *flags) == 0
    with at(2, press_ctrl_c):
        assert train_to(5, pictures.name, "out", *flags) == 130
    before = read_json("out/settings.json")
    monkeypatch.chdir(tmp_path / "out")
    assert classifier("--resume", ".") == 0
    assert_same_model(tmp_path / "straight", ".")
    assert read_json("settings.json") == {**before, "out": ".", "resume": "."}


def test_settings_hold_only_what_was_trained_with(pictures, tmp_path):
    out = tmp_path / "out"
    assert train_to(2, pictures, out) == 0
    before = read_json(out / "settings.json")
    assert train_to(2, pictures, out, "--lr", 0.5) == 0
    assert train_to(3, pictures, out, "--optimizer", "sgd") == 2
    assert read_json(out / "settings.json") == before


def test_a_left_out_flag_that_raises_the_rate_is_refused(pictures, tmp_path, capsys):
    out, schedule = tmp_path / "out", ["--warmup", 0, "--step"]
    assert train(pictures, out, "--iteration", 1, "--lr", 1e-5, *schedule) == 0
    assert train(pictures, out, "--iteration", 2, "--lr", 1e-4, *schedule) == 0
    assert train(pictures, out, "--iteration", 3, *schedule) == 2
    assert "left out have changed: --lr 0.0001 -> 0.001299" in capsys.readouterr().err
    assert classifier("--resume", out, "--iteration", 3) == 0
    assert read_json(out / "log")[-1]["lr"] == 1e-4


def test_a_fine_tuned_run_has_its_sources_model_and_outlives_it(pictures, tmp_path):
    assert train_to(1, pictures, tmp_path / "first") == 0
    flags = ["--data", pictures, "--out", tmp_path / "second", "--devices", "cpu", "--workers", 0]
    assert classifier(*flags, "--pretrained", tmp_path / "first", "--iteration", 1) == 0
    settings = read_json(tmp_path / "second/settings.json")
    assert (settings["model"], settings["size"]) == ("cnn", 16)
    shutil.rmtree(tmp_path / "first")
    assert classifier("--resume", tmp_path / "second", "--iteration", 2) == 0


@pytest.mark.parametrize(
    ("saved", "flags", "expected"),
    [
        ({"seed": 4}, ["--seed", 0], {"seed": 0}),
        ({"epoch": 3, "iteration": 30}, [], {"epoch": 3, "iteration": None}),
        ({"epoch": 3, "iteration": 30}, ["--iteration", 9], {"epoch": None, "iteration": 9}),
        (
            {"devices": ["@numpy"] * 2, "shares": [2, 1]},
            ["-g", 0],
            {"devices": None, "shares": None},
        ),
        ({"step": []}, [], {"step": []}),
        ({"deterministic": True}, [], {"deterministic": True}),
        ({"deterministic": True}, ["--no-deterministic"], {"deterministic": False}),
        ({"mpi": True, "no_check": True}, [], {"mpi": False, "no_check": False}),
        ({"val_split": "-x"}, [], {"val_split": "-x"}),
    ],
)
def test_which_saved_flags_are_taken(tmp_path, saved, flags, expected):
    args = parse(tmp_path, saved, "--resume", tmp_path, *flags)
    assert {name: getattr(args, name) for name in expected} == expected


@pytest.mark.parametrize(
    "saved", [{"lr": "fast"}, {"batchsize": -1}, {"model": "huge"}, {"overlap": "no"}, {"step": {}}]
)
def test_a_badly_edited_setting_is_named(tmp_path, saved):
    with pytest.raises(InputError, match=f'settings.json has an unusable "{next(iter(saved))}"'):
        parse(tmp_path, saved, "--resume", tmp_path)


def test_saved_settings_never_name_code_to_run(tmp_path):
    with pytest.raises(InputError, match=r"--network .* give that again"):
        parse(tmp_path, {"network": "mine.py:build"}, "--resume", tmp_path)


def test_another_model_inherits_no_size(tmp_path):
    saved = {"model": "small", "size": 48}
    assert parse(tmp_path, saved, "--pretrained", tmp_path).size == 48
    assert parse(tmp_path, saved, "--pretrained", tmp_path, "--model", "large").size is None
