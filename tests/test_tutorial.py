"""The tutorial's commands and the README's calls run, with short training, in this environment."""

import functools
import re
import runpy
import shlex
import shutil
import textwrap
from pathlib import Path

import pytest

import chainer_mgpu
from chainer_mgpu import cli, detection
from tests.tasks import small

pytestmark = pytest.mark.filterwarnings("ignore::chainer_mgpu.MgpuWarning")

ROOT = Path(__file__).resolve().parents[1]
PAGE = (ROOT / "docs/tutorial.rst").read_text(encoding="utf-8")


def blocks(language, page=PAGE):
    found = re.findall(rf"(?m)^\.\. code-block:: {language}\n((?:\n|   .*\n)+)", page)
    return [textwrap.dedent(block).strip() for block in found]


def type_in(line):
    program, *arguments = shlex.split(re.sub(r"--iteration \d+", "--iteration 2", line))
    if program == "python" and arguments[0] == "-c":
        exec(arguments[1], {})
    elif program == "python":
        runpy.run_path(*arguments)
    elif arguments == ["doctor"]:
        assert cli.main([*arguments, "--devices", "cpu,cpu"]) == 0  # as the page says for no card
    else:
        assert program == "chainer-mgpu"
        assert cli.main(arguments) == 0, line


def test_the_commands_leave_every_file_that_the_page_names(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (script,) = blocks("py")
    Path("find.py").write_text(script, encoding="utf-8")
    for line in blocks("shell"):
        type_in(line)

    assert re.search(r"ok +Proof +a resumed run", capsys.readouterr().out)
    named = re.findall(r"``((?:result/parts|check-data)[^`]*)``", PAGE)
    assert len(named) >= 5
    assert [name for name in named if not Path(name).exists()] == []


def test_the_readmes_first_lines_train_draw_and_export(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    detection.write_shapes(Path("parts"), 8, 4)
    shutil.copy("parts/JPEGImages/val_000.jpg", "photo.jpg")
    train = functools.partial(chainer_mgpu.Detector.train, iteration=2, **small.DETECTOR)
    monkeypatch.setattr(chainer_mgpu.Detector, "train", train)
    lines = blocks("py", (ROOT / "README.rst").read_text(encoding="utf-8"))[0]
    exec(lines.replace('"0,1"', '"cpu,cpu"'), {})
    assert Path("found.jpg").is_file()
    assert Path("parts.onnx").is_file()
