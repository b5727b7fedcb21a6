import os
import shutil
from unittest import mock

import numpy as np
import pytest

from tests.classification.pictures import QUICK, train, write_pictures, write_red_and_blue
from tests.experiment.scripts import assert_same_model, call_script, read_json, run_script


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_red_and_blue(tmp_path_factory.mktemp("data") / "写真")


@pytest.fixture(scope="module")
def finished(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    assert train(data, out, "--iteration", 4, "--lr", 0.01, "--step", "--log-interval", 1) == 0
    return out


def without_times(log):
    return [{k: v for k, v in row.items() if "time" not in k} for row in log]


def test_the_output_folder(finished):
    files = {"log", "loss.png", "accuracy.png", "model.npz", "best_model.npz", "settings.json"}
    assert files <= {path.name for path in finished.iterdir()}
    last = read_json(finished / "log")[-1]
    assert (last["iteration"], last["epoch"], last["lr"]) == (4, 2, 0.01)
    assert 0 <= last["validation/main/accuracy"] <= 1
    assert read_json(finished / "settings.json")["label_names"] == ["red $_$", "青"]


def test_a_longer_run_goes_on_as_if_it_had_never_stopped(data, finished, tmp_path, capsys):
    flags = ["--iteration", 7, "--lr", 0.01, "--step", 5, "--log-interval", 1, "--val-interval", 4]
    assert train(data, tmp_path / "straight", *flags) == 0
    assert train(data, shutil.copytree(finished, tmp_path / "resumed"), *flags) == 0
    assert_same_model(tmp_path / "straight", tmp_path / "resumed")
    straight, resumed = (read_json(tmp_path / name / "log") for name in ("straight", "resumed"))
    assert without_times(straight) == without_times(resumed)
    assert [row["lr"] for row in resumed] == [0.01] * 5 + [0.001] * 2
    assert "--iteration 4 -> 7, --step none -> 5" in capsys.readouterr().out


def test_a_changed_rate_is_the_one_applied_from_the_first_resumed_step(data, finished, tmp_path):
    flags = ["--iteration", 5, "--lr", 0, "--resume", next(finished.glob("*_4.ckpt"))]
    assert train(data, tmp_path, *flags) == 0
    with np.load(finished / "model.npz") as before, np.load(tmp_path / "model.npz") as after:
        np.testing.assert_array_equal(before["fc/W"], after["fc/W"])
        assert after["bn1/avg_mean"].tolist() != before["bn1/avg_mean"].tolist()


def test_a_finished_run_says_so_and_restores_a_deleted_model(data, finished, tmp_path, capsys):
    out = shutil.copytree(finished, tmp_path / "out")
    (out / "model.npz").unlink()
    assert train(data, out, "--iteration", 4, "--lr", 0.01, "--step") == 0
    printed = "".join(capsys.readouterr())
    assert printed.count("afresh") == 1
    assert "already" in printed
    assert_same_model(out, finished)


def test_other_classes_in_the_same_folder_are_refused_and_nothing_is_lost(finished, tmp_path):
    other = write_pictures(tmp_path / "data", {"a": (0, 0, 0), "b": (99, 99, 99)})
    out = shutil.copytree(finished, tmp_path / "out")
    assert train(other, out, "--iteration", 9) == 2
    for name in ("settings.json", "log", "model.npz"):
        assert (out / name).read_bytes() == (finished / name).read_bytes()


def test_the_best_model_survives_a_worse_continuation(data, tmp_path):
    assert train(data, tmp_path, "--iteration", 20, "--step") == 0
    best = (tmp_path / "best_model.npz").read_bytes()
    assert train(data, tmp_path, "--iteration", 22, "--lr", 5, "--warmup", 0, "--step") == 0
    accuracies = [row.get("validation/main/accuracy") for row in read_json(tmp_path / "log")]
    assert accuracies[-2] > accuracies[-1]
    assert (tmp_path / "best_model.npz").read_bytes() == best


@pytest.mark.windows
def test_japanese_names_pass_through_a_legacy_pipe(data, tmp_path):
    legacy = {"PYTHONIOENCODING": "cp1252", "PYTHONUTF8": "0"}
    flags = [*QUICK, "--data", data, "--gpu", -1, "--iteration", 2, "--workers", 1]
    done = run_script("classifier/train.py", *flags, cwd=tmp_path, env=legacy)
    assert done.returncode == 0, done.stderr
    assert "\\u5199\\u771f" in done.stdout
    assert "images/s" in done.stdout
    assert read_json(tmp_path / "result/写真-cnn/log")[-1]["iteration"] == 2


def test_two_ranks_share_the_batch_and_only_one_prints(data, tmp_path):
    flags = [*QUICK, "--data", data, "--gpu", -1, "--mpi", "--out", "out", "--balance", "sampling"]
    done = run_script("classifier/train.py", *flags, "--epoch", 2, cwd=tmp_path, ranks=2)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Finished at iteration 4") == 1
    assert [(row["epoch"], row["iteration"]) for row in read_json(tmp_path / "out/log")] == [
        (1, 2),
        (2, 4),
    ]


def test_other_data_never_resumes_from_a_default_folder(data, tmp_path, monkeypatch, capsys):
    def run(folder):
        copy = shutil.copytree(data, tmp_path / folder)
        return call_script("classifier/train.py", "--data", copy, *QUICK, "--iteration", 1)

    monkeypatch.chdir(tmp_path)
    assert (run("a/photos.v1"), run("a/photos.v2"), run("b/photos.v2")) == (0, 0, 2)
    assert sorted(os.listdir("result")) == ["photos.v1-cnn", "photos.v2-cnn"]
    assert "if that data has only moved" in capsys.readouterr().err


def test_a_model_that_cannot_be_written_costs_no_training(data, tmp_path, capsys):
    (tmp_path / "model.npz").mkdir()
    flags = ["--iteration", 2, "--val-interval", 1]
    with mock.patch("time.sleep"):
        assert train(data, tmp_path, *flags) == 1
    assert "model.npz cannot be written" in capsys.readouterr().err.splitlines()[-1]
    (tmp_path / "model.npz").rmdir()
    assert train(data, tmp_path, *flags) == 0
    assert "already" in "".join(capsys.readouterr())
    assert (tmp_path / "model.npz").is_file()


@pytest.mark.gpu
def test_a_gpu_run_does_not_go_on_on_the_cpu_unasked(data, tmp_path):
    assert train(data, tmp_path, "--iteration", 1, "--devices", 0) == 0
    flags = ["--data", data, "--out", tmp_path, "--model", "cnn", "--size", 16, "--workers", 0]
    hidden = {"CUDA_VISIBLE_DEVICES": "-1"}
    result = run_script("classifier/train.py", *flags, cwd=tmp_path, env=hidden)
    assert result.returncode == 2
    assert "--devices cpu" in result.stderr.splitlines()[-1]
