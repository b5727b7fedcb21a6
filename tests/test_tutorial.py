"""The tutorial's commands run in their order, with short training and in this environment."""

import re
import runpy
import shutil
import textwrap
from pathlib import Path

import pytest

from chainer_mgpu import cli
from windows.launcher import launch

PAGE = (launch.ROOT / "docs/tutorial.rst").read_text(encoding="utf-8")


def blocks(language):
    found = re.findall(rf"(?m)^\.\. code-block:: {language}\n((?:\n|   .*\n)+)", PAGE)
    return [textwrap.dedent(block).strip() for block in found]


def run_here(command, *_):
    """Stands for run.py, which would set up an environment of its own."""
    return cli.main(command[command.index("chainer_mgpu") + 1 :])


def type_in(line):
    line = re.sub(r"--iteration \d+", "--iteration 2", line)
    program, *arguments = line.replace("\\", "/").split()
    if program == "xcopy":
        shutil.copytree(*arguments[-2:])
    elif program == ".venv/Scripts/python":
        runpy.run_path(*arguments)
    elif program == "windows/doctor.bat":
        assert launch.run_task("doctor", arguments) in (0, 1)  # 1 with no card, as the page says
    else:
        assert (launch.ROOT / program).is_file()
        assert launch.run_task(Path(program).stem, arguments) == 0, line


@pytest.mark.filterwarnings("ignore::chainer_mgpu.MgpuWarning")
def test_the_commands_leave_every_file_that_the_page_names(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(launch.subprocess, "call", run_here)
        patch.setattr(launch.restarts, "supervise", run_here)
        patch.setattr(launch.run, "leave_interrupts_to_children", list)
        (script,) = blocks("py")
        Path("find.py").write_text(script, encoding="utf-8")
        for line in "\n".join(blocks("bat")).splitlines():
            type_in(line)

    assert re.search(r"ok +Proof +a resumed run", capsys.readouterr().out)
    named = re.findall(r"``((?:result\\parts-ssd-tiny|check-data)[^`]*)``", PAGE)
    assert len(named) >= 5
    assert [name for name in named if not Path(name.replace("\\", "/")).exists()] == []
