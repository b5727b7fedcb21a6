import sys

import pytest

from windows.launcher import desktop, launch, restarts

EXPLORER = r'C:\WINDOWS\system32\cmd.exe /c ""C:\R&D (1)\windows\train_ssd.bat" {}"'


@pytest.fixture
def supervise(tmp_path, monkeypatch):
    """Supervises a script that exits with each code in turn. Returns code, runs and log."""
    monkeypatch.setattr(restarts, "SECONDS_BEFORE_RESTART", 0)

    def start(codes, most, interrupts=(), output="学習\n"):
        runs = tmp_path / "runs"
        script = (
            "import sys; f = open(sys.argv[1], 'ab'); n = f.tell(); f.write(b'.'); f.close(); "
            f"sys.stderr.write({output!a}); sys.exit({codes}[n])"
        )
        command = [sys.executable, "-S", "-c", script, runs]
        code = restarts.supervise(command, tmp_path / "logs", "job", most, interrupts)
        (log,) = (tmp_path / "logs").iterdir()
        return code, runs.stat().st_size, log.read_text(encoding="utf-8")

    return start


@pytest.mark.parametrize(
    ("codes", "most", "expected"),
    [
        ([1, 3, 0], 5, (0, 3)),
        ([1, 1, 1, 0], 2, (1, 3)),
        ([1, 0], 0, (1, 1)),
        ([2, 0], 5, (2, 1)),
        ([1, 2, 0], 5, (0, 3)),  # the drive of the data was still away
        ([130, 0], 5, (130, 1)),
        ([149, 0], 5, (149, 1)),
    ],
)
def test_restarts_are_bounded_and_only_for_crashes(supervise, codes, most, expected):
    code, runs, log = supervise(codes, most)
    assert (code, runs) == expected
    assert (log.count("学習"), log.count("Restart ")) == (runs, runs - 1)


def test_nothing_restarts_after_ctrl_c(supervise):
    assert supervise([1, 0], 5, interrupts=[2])[:2] == (1, 1)


@pytest.mark.windows
def test_the_log_has_the_rows_but_not_the_progress_bar(supervise, capfd):
    log = supervise([0], 0, output="\r 1%\r 2%\r   \r学習 1\n\r 3%\r   \rlast")[2]
    assert log.splitlines()[1:] == ["学習 1", "last"]
    assert " 2%" in capfd.readouterr().out


def test_restarts_flag():
    assert launch.take_restarts(["a", "--restarts", "3", "b"]) == (3, ["a", "b"])
    assert launch.take_restarts(["--restarts=12"]) == (12, [])
    for bad in (["--restarts"], ["--restarts", "-1"], ["--restarts=many"]):
        with pytest.raises(launch.UsageError, match="whole number"):
            launch.take_restarts(bad)


def test_a_double_click_is_told_from_a_prompt():
    assert launch.find_own_arguments(EXPLORER.format(""), "train_ssd") == " "
    assert launch.find_own_arguments(EXPLORER.format(""), "doctor") is None
    assert launch.find_own_arguments(r'"C:\WINDOWS\system32\cmd.exe" ', "train_ssd") is None


@pytest.mark.parametrize(("own_window", "exit_code"), [(True, 251), (False, 1)])
def test_a_dropped_name_that_cmd_cut_is_recovered(tmp_path, monkeypatch, own_window, exit_code):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cats&dogs").mkdir()
    (tmp_path / "a b").mkdir()
    events = []
    monkeypatch.setenv("CHAINER_MGPU_CMD_LINE", EXPLORER.format('cats&dogs "a b"'))
    programs = ["python.exe", "cmd.exe"] + ([] if own_window else ["powershell.exe"])
    monkeypatch.setattr(desktop, "console_programs", lambda: programs)
    monkeypatch.setattr(desktop, "wait_for_user", lambda: events.append("wait"))
    monkeypatch.setattr(launch, "run_task", lambda _, arguments: events.append(arguments) or 1)
    assert launch.main("train_ssd", ["cats"]) == exit_code
    assert events == ([["cats&dogs", "a b"], "wait"] if own_window else [["cats"]])


@pytest.mark.windows
@pytest.mark.windows_only
def test_the_machine_is_kept_awake_only_inside_the_block():
    awake, idle = 0x80000001, 0x80000000
    with desktop.keep_awake():
        assert desktop.set_execution_state(awake) == awake
    assert desktop.set_execution_state(idle) == idle
