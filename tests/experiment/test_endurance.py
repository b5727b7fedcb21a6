"""Drives that drop out, held and zeroed files, and no console, against an undisturbed run."""

import errno
import os
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import chainer_mgpu as mgpu
from chainer_mgpu._results import outputs
from chainer_mgpu._runtime import files
from tests.checkpoint.scripts import saved_iterations
from tests.data.test_iterator import computed
from tests.experiment import events
from tests.experiment.events import at, train_to, validating
from tests.experiment.scripts import assert_same_model, call_script

pytestmark = pytest.mark.usefixtures("quick")
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs a symbolic link")
EACH_STEP = ["--val-interval", 1]


class Drive:
    """``path`` leads to a folder. While that has another name, nothing can be read or made."""

    def __init__(self, folder):
        self._here, self._away = folder, folder.with_name("away")
        folder.mkdir(exist_ok=True)
        self.path = folder.with_name("drive")
        self.path.symlink_to(folder)

    def drop_out(self, *_):
        self._here.rename(self._away)

    def come_back(self, *_):
        self._away.rename(self._here)

    def drop_out_briefly(self, *_):
        self.drop_out()
        threading.Timer(0.5, self.come_back).start()


@pytest.fixture
def patience(monkeypatch):
    monkeypatch.setattr(files, "DRIVE_SECONDS", 60)


@posix
def test_results_are_written_once_their_drive_is_back(pictures, tmp_path, capsys):
    drive = Drive(tmp_path / "disk")
    out = drive.path / "out"
    scores = validating(accuracy=[0.5, 0.9, 0.7, 0.6, 0.8])
    with scores, at(1, drive.drop_out), at(3, drive.come_back):
        assert train_to(5, pictures, out, *EACH_STEP, "--tensorboard") == 0
    assert capsys.readouterr().err.count("best_model.npz cannot be written") == 1
    events.assert_whole(out, 5)
    assert not list(out.glob("earlier_*"))
    assert outputs.read_model_note(out / "best_model.npz")["score"] == 0.9
    assert train_to(2, pictures, tmp_path / "two") == 0
    np.testing.assert_equal(
        *(dict(np.load(p)) for p in (out / "best_model.npz", tmp_path / "two/model.npz"))
    )


@posix
def test_the_last_checkpoint_waits_for_its_drive(pictures, tmp_path, patience):
    drive = Drive(tmp_path / "disk")
    with at(2, drive.drop_out_briefly):
        assert train_to(3, pictures, drive.path / "out") == 0
    events.assert_whole(drive.path / "out", 3)


@posix
def test_a_drive_of_results_that_stays_away_is_no_bad_input(pictures, tmp_path, capsys):
    drive = Drive(tmp_path / "disk")
    with at(2, drive.drop_out):
        assert train_to(3, pictures, drive.path / "out") == 1
    assert "Check the drive" in capsys.readouterr().err


@posix
@pytest.mark.parametrize("comes_back", [True, False])
def test_a_drive_of_data_that_drops_out_changes_no_batch(
    pictures, tmp_path, monkeypatch, capsys, comes_back
):
    assert train_to(4, pictures, tmp_path / "straight") == 0
    drive, out = Drive(pictures), tmp_path / "out"
    if comes_back:
        monkeypatch.setattr(files, "DRIVE_SECONDS", 60)
    with at(2, drive.drop_out_briefly if comes_back else drive.drop_out):
        assert train_to(4, drive.path, out) == (0 if comes_back else 1)
    if not comes_back:
        assert "Connect its drive" in capsys.readouterr().err
        assert saved_iterations(out) == [2]
        drive.come_back()
        assert train_to(4, drive.path, out) == 0
    assert_same_model(out, tmp_path / "straight")


def test_a_held_example_is_waited_for_and_gets_its_own_noise():
    def batch(refusals):
        def read(i):
            noise = np.random.rand()
            if i == 2 and refusals:
                raise refusals.pop()
            return noise

        return mgpu.PrefetchIterator(computed(read, 4), 4, shuffle=False, n_workers=0).next()

    assert batch([PermissionError(errno.EACCES, "held")] * 3) == batch([])


def test_a_wrong_path_in_a_data_set_is_not_waited_for(tmp_path):
    dataset = computed(lambda i: (tmp_path / "typo" / "a.jpg").read_bytes(), 4)
    never = mock.patch.object(time, "sleep", side_effect=AssertionError)
    with never, pytest.raises(mgpu.RunError, match="typo"):
        mgpu.PrefetchIterator(dataset, 4, n_workers=0).next()


@pytest.mark.filterwarnings("ignore::chainer_mgpu.MgpuWarning")
def test_unreadable_examples_of_different_epochs_do_not_add_up():
    def read(i):
        if i == iterator.epoch:
            raise mgpu.InputError("It is being replaced.")
        return i

    iterator = mgpu.PrefetchIterator(computed(read, 20), 20, n_workers=0, skip_unreadable=0.05)
    for epoch in range(5):
        assert set(iterator.next()) == set(range(20)) - {epoch}


@pytest.mark.windows
def test_a_best_model_that_could_not_be_written_outlives_a_stop(pictures, tmp_path):
    def replace(source, target):
        if Path(target).name == "best_model.npz":
            raise OSError(errno.ENOSPC, "No space left on device")
        real(source, target)

    out, real = tmp_path / "out", os.replace
    with validating(accuracy=[0.9, 0.5, 0.6]):
        with mock.patch("os.replace", replace), at(2, events.press_ctrl_c):
            assert train_to(3, pictures, out, *EACH_STEP) == 130
        assert train_to(3, pictures, out, *EACH_STEP) == 0
    note = outputs.read_model_note(out / "best_model.npz")
    assert (note["iteration"], note["score"]) == (1, 0.9)


@pytest.mark.parametrize("name", ["best_model.npz", "model.npz", "log", "log.csv", "settings.json"])
def test_a_file_that_a_power_cut_zeroed_is_made_again(pictures, tmp_path, name):
    out = tmp_path / "out"
    with validating(accuracy=[0.9, 0.5]):
        assert train_to(1, pictures, out) == 0
        (out / name).write_bytes(bytes((out / name).stat().st_size))
        assert call_script("classifier/train.py", "--resume", out, "--iteration", 2) == 0
    events.assert_whole(out, 2)


def test_a_zeroed_list_of_examples_is_not_taken_for_an_empty_one(pictures, tmp_path, capsys):
    out = tmp_path / "out"
    assert train_to(1, pictures, out) == 0
    listed = (out / "examples.json").read_bytes()
    (out / "examples.json").write_bytes(bytes(len(listed)))
    assert train_to(2, pictures, out) == 2
    assert "examples.json is damaged" in capsys.readouterr().err
    (out / "examples.json").unlink()
    assert train_to(2, pictures, out) == 0
    assert (out / "examples.json").read_bytes() == listed


@pytest.mark.windows
def test_training_with_no_console_and_a_clock_in_1970(pictures, tmp_path):
    no_console = mock.patch.multiple(sys, stdout=None, stderr=None, __stderr__=None)
    with no_console, mock.patch("time.time", return_value=1e6), at(2, events.press_ctrl_c):
        assert train_to(3, pictures, tmp_path / "out") == 130
        assert train_to(3, pictures, tmp_path / "out") == 0
    events.assert_whole(tmp_path / "out", 3)


def test_a_call_with_no_console_leaves_the_streams_as_they_were(pictures, tmp_path):
    options = {"model": "cnn", "size": 16, "devices": "cpu", "workers": 0, "iteration": 1}
    with mock.patch.multiple(sys, stdout=None, stderr=None):
        mgpu.Classifier.train(pictures, out=tmp_path / "out", **options).evaluate()
        assert (sys.stdout, sys.stderr) == (None, None)
    assert saved_iterations(tmp_path / "out") == [1]
