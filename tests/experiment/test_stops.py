"""An example in a process of its own, stopped from outside."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.checkpoint.scripts import saved_iterations
from tests.classification.pictures import QUICK
from tests.experiment.scripts import EXAMPLES

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
IN_A_TERMINAL = """
import os, signal, sys
signal.signal(signal.SIGHUP, signal.SIG_DFL)
terminal = os.open(sys.argv[1], os.O_RDWR)  # the first that a session opens is its own
for stream in (0, 1, 2):
    os.dup2(terminal, stream)
os.execv(sys.executable, sys.argv[2:])
"""
INTERRUPTING_IMPORTS = """
import signal, sys
class Finder:
    def find_spec(name, *_):
        if name == "numpy":
            signal.raise_signal(signal.SIGINT)
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Finder)
from chainer_mgpu.cli import main
sys.exit(main())
"""


@pytest.fixture
def command(pictures, tmp_path):
    flags = [*QUICK, "--data", pictures, "--out", tmp_path / "out", "--devices", "cpu,cpu"]
    flags += ["--iteration", 999, "--log-interval", 1, "--val-interval", 999]
    return [sys.executable, str(EXAMPLES / "classifier/train.py"), *map(str, flags)]


def read_to_third_row(output):
    assert any(line.split()[:2] == [b"1", b"3"] for line in output)


def assert_saved(out):
    (iteration,) = saved_iterations(out)
    assert 3 <= iteration < 999


@posix
def test_a_closed_terminal_saves(command, tmp_path):
    ours, theirs = os.openpty()
    starter = [sys.executable, "-c", IN_A_TERMINAL, os.ttyname(theirs)]
    with subprocess.Popen([*starter, *command], start_new_session=True) as job:
        with open(ours, "rb") as screen:
            read_to_third_row(line.rpartition(b"\r")[2] for line in map(bytes.rstrip, screen))
        os.close(theirs)
        assert job.wait(120) != 0
    assert_saved(tmp_path / "out")


@posix
def test_sigterm_to_every_process_saves(command, tmp_path):
    with subprocess.Popen([*command, "--workers", "process,1"], stdout=subprocess.PIPE) as job:
        read_to_third_row(job.stdout)
        children = psutil.Process(job.pid).children(recursive=True)
        assert len(children) >= 2
        for process in [*children, job]:
            process.terminate()
        job.communicate(timeout=120)
    assert job.returncode == 128 + signal.SIGTERM
    assert_saved(tmp_path / "out")
    assert psutil.wait_procs(children, timeout=30)[1] == []


@pytest.mark.windows
def test_a_closed_pipe_saves(command, tmp_path):
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as job:
        read_to_third_row(job.stdout)
        job.stdout.close()
        assert job.wait(120) == 1
    assert_saved(tmp_path / "out")


@pytest.mark.windows
def test_ctrl_c_during_the_imports_of_a_command_prints_one_line():
    command = [sys.executable, "-c", INTERRUPTING_IMPORTS, "export", "result"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (130, "Interrupted.\n")
