"""The batch files under cmd, with a run.py that only reports what it was given."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from windows.launcher.launch import ROOT, TASKS

REPORT = "print(json.dumps([os.getcwd(), *sys.argv[1:]])); sys.exit(7)"


def under_cmd(test):
    return pytest.mark.windows(pytest.mark.windows_only(test))


@pytest.fixture
def clone(tmp_path):
    folder = tmp_path / "学習 R&D (1) [a]"
    shutil.copytree(ROOT / "windows", folder / "windows")
    source = (ROOT / "run.py").read_text(encoding="utf-8")
    stub = source.replace("sys.exit(main(sys.argv[1:]))", REPORT)
    assert stub != source
    (folder / "run.py").write_text(stub, encoding="utf-8")
    return folder


def start(clone, task, arguments="", python_folder=sys.base_prefix):
    system32 = Path(os.environ["SYSTEMROOT"], "System32")
    return subprocess.run(
        f'cmd /s /c ""{clone / "windows" / task}.bat" {arguments}"',
        cwd=clone.parent,
        env={**os.environ, "PATH": f"{python_folder};{system32}"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=120,
    )


def test_each_task_has_a_batch_file_with_crlf_and_only_ascii():
    assert {path.stem for path in ROOT.glob("windows/*.bat")} == set(TASKS)
    for path in ROOT.glob("windows/**/*.bat"):
        text = path.read_bytes()
        assert text.isascii()
        assert text.count(b"\n") == text.count(b"\r\n") > 0


@under_cmd
def test_a_folder_arguments_and_the_exit_code_pass_through(clone):
    result = start(clone, "train_ssd", '"写真 & (2) a^b!" --lr=0.1 --devices 0,1 --out "D:\\a b\\"')
    assert result.returncode == 7
    assert json.loads(result.stdout.splitlines()[1]) == [
        str(clone.parent),
        *("-m", "chainer_mgpu", "train", "--task", "detect"),
        *("写真 & (2) a^b!", "--lr=0.1", "--devices", "0,1", "--out", "D:\\a b"),
    ]
    (log,) = (clone / "logs").iterdir()
    assert log.read_text(encoding="utf-8") == result.stdout


@under_cmd
def test_the_tests_run_in_the_checkout(clone):
    assert json.loads(start(clone, "run_tests", "-q").stdout) == [str(clone), "-m", "pytest", "-q"]


@under_cmd
@pytest.mark.parametrize("store_stub", [False, True])
def test_no_python_says_which_to_install(clone, tmp_path, store_stub):
    if store_stub:
        (tmp_path / "python.bat").write_bytes(b"@echo Python was not found\r\n@exit /b 9009\r\n")
    result = start(clone, "doctor", python_folder=tmp_path)
    assert result.returncode == 2
    assert "Install 64-bit Python 3.14" in result.stderr
    assert "py install 3.14" in result.stderr


@under_cmd
def test_a_script_gets_all_its_arguments(clone):
    result = start(clone, "run_script", '--per-device "学習 (2).py" --restarts 3 -h')
    assert result.returncode == 7
    assert json.loads(result.stdout.splitlines()[1]) == [
        *(str(clone.parent), "-m", "chainer_mgpu", "run"),
        *("--per-device", "学習 (2).py", "--restarts", "3", "-h"),
    ]
