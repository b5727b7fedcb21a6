"""What ``run_script.bat`` does when Explorer starts it."""

import os

from windows.launcher import desktop, launch, restarts


def test_a_dropped_script_runs_in_its_own_folder(tmp_path, monkeypatch):
    script = tmp_path / "my work" / "train.py"
    script.parent.mkdir()
    script.touch()
    started = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CHAINER_MGPU_CMD_LINE", rf'cmd.exe /c ""C:\w\run_script.bat" "{script}""')
    monkeypatch.setattr(desktop, "owns_console", lambda: True)
    monkeypatch.setattr(desktop, "wait_for_user", lambda: None)
    monkeypatch.setattr(launch.run, "leave_interrupts_to_children", list)
    monkeypatch.setattr(
        restarts, "supervise", lambda command, *_: started.append((os.getcwd(), command[2:]))
    )
    launch.main("run_script", [str(script)])
    assert started == [(str(script.parent), ["-m", "chainer_mgpu", "run", str(script)])]


def test_with_no_script_it_says_what_to_do(monkeypatch, capsys):
    monkeypatch.setattr(launch.run, "leave_interrupts_to_children", list)
    assert launch.main("run_script", []) == 2
    assert "Drop a Chainer script" in capsys.readouterr().err
