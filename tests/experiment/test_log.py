"""The log as JSON, CSV and TensorBoard events, and the comparison of runs."""

import errno
import json
import struct
import sys
from unittest import mock

import psutil
import pytest

from chainer_mgpu import RunError, cli
from chainer_mgpu.experiment.extensions import log_files, tensorboard_log
from tests.experiment import events
from tests.experiment.events import at, read_csv, train_to, validating
from tests.experiment.scripts import read_json

pytestmark = pytest.mark.usefixtures("quick")
KINDS = [(log_files.JsonLog, read_json), (log_files.CsvLog, read_csv)]


def rows(n):
    """Every seventh has a value that the others lack."""
    made = [{"iteration": i, "main/loss": 1 / i} for i in range(1, n + 1)]
    for row in made[6::7]:
        row["validation/精度"] = 0.5
    return made


@pytest.mark.windows
@pytest.mark.parametrize(("kind", "read"), KINDS)
def test_a_file_is_whole_after_each_row_whatever_was_done_to_it(tmp_path, kind, read):
    path = tmp_path / "log"
    file = kind(path)
    for n in range(1, 16):
        if n == 4:
            path.unlink()
        if n == 10:
            path.write_bytes(b"saved over")
        file.update(rows(n))
        assert read(path) == rows(n)


def test_the_json_is_the_text_that_stock_writes(tmp_path):
    file = log_files.JsonLog(tmp_path / "log")
    for n in range(1, 9):
        file.update(rows(n))
    assert (tmp_path / "log").read_text() == json.dumps(rows(8), indent=4) + "\n"


@pytest.mark.skipif(sys.platform != "linux", reason="counts this process's written bytes")
@pytest.mark.parametrize("kind", [log_files.JsonLog, log_files.CsvLog])
def test_writing_grows_with_the_rows_and_not_with_their_square(tmp_path, kind):
    file, log = kind(tmp_path / "log"), []
    before = psutil.Process().io_counters().write_chars
    for row in rows(500):
        log.append(row)
        file.update(log)
    written = psutil.Process().io_counters().write_chars - before
    assert written < 2 * (tmp_path / "log").stat().st_size


def test_a_title_is_no_formula(tmp_path):
    log_files.CsvLog(tmp_path / "log.csv").update([{"iteration": 1, "=1+1": 2}])
    assert read_csv(tmp_path / "log.csv") == [{"iteration": 1, "'=1+1": 2}]


@pytest.mark.windows_only
def test_a_csv_that_a_spreadsheet_holds_catches_up(tmp_path):
    import _winapi

    path = tmp_path / "log.csv"
    file = log_files.CsvLog(path)
    file.update(rows(1))
    share_reading = 1
    held = _winapi.CreateFile(
        str(path), _winapi.GENERIC_READ, share_reading, 0, _winapi.OPEN_EXISTING, 0, 0
    )
    for n in (2, 7):
        with pytest.raises(RunError, match=r"log\.csv"):
            file.update(rows(n))
    _winapi.CloseHandle(held)
    file.update(rows(8))
    assert read_csv(path) == rows(8)


def test_a_log_that_cannot_be_written_costs_no_training(pictures, tmp_path, capsys):
    (tmp_path / "out/log.csv").mkdir(parents=True)
    assert train_to(3, pictures, tmp_path / "out", "--val-interval", 1) == 0
    assert capsys.readouterr().err.count("log.csv cannot be written") == 1


def read_events(folder, tag):
    """The steps, values and times that a viewer shows. A restart drops the steps from there on.

    A record is its length, a checksum, an Event and a checksum.
    """
    from tensorboardX.proto.event_pb2 import Event

    points = []
    for path in sorted(folder.iterdir()):
        data = path.read_bytes()
        while data.strip(b"\0"):
            (length,) = struct.unpack_from("<Q", data)
            event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
            if event.HasField("session_log"):
                points = [point for point in points if point[0] < event.step]
            values = [v.simple_value for v in event.summary.value if v.tag == tag]
            points += [(event.step, value, event.wall_time) for value in values]
    return points


@pytest.mark.windows
def test_tensorboard_has_each_step_once_after_a_kill(pictures, tmp_path):
    out = tmp_path / "out"
    assert train_to(2, pictures, out) == 0
    assert not (out / "tensorboard").exists()
    with at(4, events.kill):
        train_to(5, pictures, out, "--tensorboard", "--lr", 0.1)
    (watched,) = (out / "tensorboard").iterdir()
    content, before = watched.read_bytes(), read_events(out / "tensorboard", "main/loss")
    assert train_to(5, pictures, out, "--tensorboard") == 0
    logged = [(row["iteration"], pytest.approx(row["main/loss"])) for row in read_json(out / "log")]
    after = read_events(out / "tensorboard", "main/loss")
    assert [point[:2] for point in after] == logged
    assert after[:2] == before[:2]  # with their times
    assert watched.read_bytes() == content
    events.assert_whole(out, 5)


def test_tensorboard_catches_up_after_a_failure_and_dates_those_rows_back(tmp_path):
    log = [{**row, "elapsed_time": 100.0 * row["iteration"]} for row in rows(3)]
    file = tensorboard_log.TensorBoardLog(tmp_path)
    file.update(log[:1])
    full = mock.patch("pathlib.Path.open", side_effect=OSError(errno.ENOSPC, "No space left"))
    with full, pytest.raises(RunError):
        file.update(log[:2])
    file.update(log)
    steps, _, times = zip(*read_events(tmp_path, "main/loss"), strict=True)
    assert steps == (1, 2, 3)
    assert times[2] - times[1] == pytest.approx(100, abs=5)


def test_tensorboard_goes_on_after_a_power_cut_that_also_reset_the_clock(tmp_path):
    file = tensorboard_log.TensorBoardLog(tmp_path)
    file.update(rows(2))
    (path,) = tmp_path.iterdir()
    whole = path.read_bytes()
    file.update(rows(4))
    path.write_bytes(whole.ljust(path.stat().st_size, b"\0"))
    with mock.patch("time.time_ns", return_value=10**15):
        tensorboard_log.TensorBoardLog(tmp_path).update(rows(5))
    assert [point[0] for point in read_events(tmp_path, "main/loss")] == [1, 2, 3, 4, 5]


def test_compare_ranks_runs_and_shows_only_the_flags_that_differ(pictures, tmp_path, capsys):
    runs = tmp_path / "runs"
    with validating(accuracy=[0.5, 0.25, 0.75, 0.125, 0.875]):
        assert train_to(2, pictures, runs / "a", "--val-interval", 1) == 0
        assert train_to(2, pictures, runs / "b", "--val-interval", 1, "--lr", 0.02) == 0
        capsys.readouterr()
        assert cli.main(["compare", str(runs)]) == 0
        assert [line.split() for line in capsys.readouterr().out.splitlines()] == [
            ["run", "score", "best", "at", "last", "iterations", "--lr"],
            [str(runs / "b"), "accuracy", "0.7500", "1", "0.1250", "2", "0.02"],
            [str(runs / "a"), "accuracy", "0.5000", "1", "0.2500", "2", "0.01"],
        ]
        next(pictures.glob("val/*/0.png")).unlink()
        assert train_to(1, pictures, runs / "c") == 0
    capsys.readouterr()
    assert cli.main(["compare", str(runs)]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert "(set 2)  0.8750" in lines[3]
    assert "different validation sets" in lines[-1]


def test_compare_shows_devices_as_they_are_typed(pictures, tmp_path, capsys):
    runs = tmp_path / "runs"
    assert train_to(1, pictures, runs / "a") == 0
    settings = json.loads((runs / "a/settings.json").read_text(encoding="utf-8"))
    (runs / "b").mkdir()
    (runs / "b/settings.json").write_text(
        json.dumps(settings | {"devices": ["@cupy:0", "@cupy:1"]})
    )
    capsys.readouterr()
    assert cli.main(["compare", str(runs)]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[-1] for line in lines] == ["--devices", "cpu,cpu", "0,1"]


def test_compare_shows_no_flag_that_cannot_be_typed(tmp_path, capsys):
    worked_out = {"default_model": "fpn-resnet18", "crop": "192x192", "count_empty": True}
    for name, settings in {"a": {"lr": 1}, "b": {"lr": 2, **worked_out}}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "settings.json").write_text(json.dumps(settings))
    assert cli.main(["compare", str(tmp_path)]) == 0
    headings = capsys.readouterr().out.splitlines()[0].split()
    assert headings[6:] == ["--lr", "crop", "count_empty"]


def test_compare_names_a_folder_with_no_run(tmp_path, capsys):
    assert cli.main(["compare", str(tmp_path)]) == 2
    assert f"{tmp_path} holds no run" in capsys.readouterr().err
