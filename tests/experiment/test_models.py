"""The model files under divergence and kills, and early stopping."""

import shutil
import zipfile

import numpy as np
import pytest

from chainer_mgpu._results import outputs
from tests.checkpoint.scripts import saved_iterations
from tests.experiment import events
from tests.experiment.events import at, train_to, validating
from tests.experiment.scripts import assert_same_model, call_script, read_json

pytestmark = pytest.mark.usefixtures("quick")
EACH_STEP = ["--val-interval", 1]


def best_of(out):
    note = outputs.read_model_note(out / "best_model.npz")
    return note["iteration"], note["score"]


def test_a_diverged_run_fails_and_goes_on_with_a_lower_rate(pictures, tmp_path, capsys):
    out, sgd = tmp_path / "out", ["--optimizer", "sgd"]
    assert train_to(2, pictures, out, *sgd) == 0
    with np.errstate(all="ignore"):
        assert train_to(12, pictures, out, *sgd, "--lr", 1e12, "--val-interval", 4) == 1
    assert "checkpoint_iter_2.ckpt" in capsys.readouterr().err
    events.assert_nothing_is_broken(out)
    assert train_to(6, pictures, out, *sgd) == 0
    assert train_to(6, pictures, tmp_path / "straight", *sgd) == 0
    assert_same_model(out, tmp_path / "straight")
    events.assert_whole(out, 6)


def test_statistics_that_are_not_finite_reach_no_model(pictures, tmp_path, capsys):
    with at(2, events.spoil_statistics), validating(accuracy=[0.1, 0.2, 0.3]):
        assert train_to(5, pictures, tmp_path / "out", *EACH_STEP) == 1
    assert "avg_var is not finite" in capsys.readouterr().err
    events.assert_nothing_is_broken(tmp_path / "out")
    assert best_of(tmp_path / "out") == (2, 0.2)


def test_a_validation_loss_that_is_not_finite_reaches_no_file(pictures, tmp_path):
    out = tmp_path / "out"
    with validating(accuracy=[0.1, 0.9], loss=[1.0, np.inf]):
        assert train_to(2, pictures, out, *EACH_STEP) == 1
    assert best_of(out) == (1, 0.1)
    assert outputs.read_model_note(out / "model.npz")["iteration"] == 1
    assert saved_iterations(out) == []


@pytest.mark.parametrize("has_note", [True, False])  # version 0.1.0 wrote none
def test_a_best_model_that_is_ahead_of_the_checkpoint_is_kept(pictures, tmp_path, has_note):
    out = tmp_path / "out"
    with validating(accuracy=[0.1, 0.9, 0.5, 0.6]):
        assert train_to(1, pictures, out, *EACH_STEP) == 0
        with at(2, events.kill):
            train_to(3, pictures, out, *EACH_STEP)
        assert (saved_iterations(out), best_of(out)) == ([1], (2, 0.9))
        if not has_note:
            with zipfile.ZipFile(out / "best_model.npz", "a") as npz:
                npz.comment = b""
        best = (out / "best_model.npz").read_bytes()
        assert train_to(3, pictures, out, *EACH_STEP) == 0
    kept = out if has_note else out / "earlier_1"
    assert (kept / "best_model.npz").read_bytes() == best


@pytest.mark.parametrize("stop_at", [None, 3])
def test_patience_ends_a_run_until_it_is_raised(pictures, tmp_path, capsys, stop_at):
    out = tmp_path / "out"
    with validating(accuracy=[0.3, 0.5, 0.5, 0.4, 0.6, 0.1, 0.1, 0.1]):
        with at(stop_at, events.press_ctrl_c):
            train_to(20, pictures, out, *EACH_STEP, "--patience", 2)
        assert train_to(20, pictures, out, *EACH_STEP, "--patience", 2) == 0
        assert (read_json(out / "log")[-1]["iteration"], best_of(out)) == (4, (2, 0.5))
        assert saved_iterations(out)[-1] == 4
        printed = capsys.readouterr()
        assert "Stopped early at iteration 4" in printed.out
        assert "warning" not in printed.err
        assert train_to(20, pictures, out, *EACH_STEP, "--patience", 3) == 0
    assert (read_json(out / "log")[-1]["iteration"], best_of(out)) == (8, (5, 0.6))


@pytest.mark.windows
def test_a_folder_that_is_deleted_in_mid_run_ends_whole(pictures, tmp_path):
    out = tmp_path / "out"
    with at(3, lambda _: shutil.rmtree(out, ignore_errors=True)):  # Windows keeps the lock
        assert train_to(5, pictures, out, *EACH_STEP, "--tensorboard") == 0
    events.assert_whole(out, 5)
    assert len(list(out.glob("tensorboard/events.*"))) == 1


@pytest.mark.gpu(2)
def test_a_gpu_run_is_saved_after_an_error_and_remembers_its_devices(pictures, tmp_path):
    with at(2, events.close_pipe):
        assert train_to(3, pictures, tmp_path / "out", devices="0,1") == 1
    assert call_script("classifier/train.py", "--resume", tmp_path / "out") == 0
    assert read_json(tmp_path / "out/settings.json")["devices"] == ["@cupy:0", "@cupy:1"]
    assert train_to(3, pictures, tmp_path / "straight", devices="0,1") == 0
    assert_same_model(tmp_path / "out", tmp_path / "straight")
