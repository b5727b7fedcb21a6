import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import chainer_mgpu as mgpu

from ..mpiexec import on_ranks
from .harness import assert_close

DEVICES = ["cpu,cpu/cpu,cpu", pytest.param("1,0/2,3", marks=pytest.mark.gpu(4))]


def launch(job, devices, out, **env):
    command = [sys.executable, "-m", "tests.parallel.on_ranks", job, devices, str(out)]
    return subprocess.run(
        on_ranks(2, command),
        cwd=Path(__file__).parents[2],
        env=os.environ | env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
    )


@pytest.mark.parametrize("devices", DEVICES)
def test_two_ranks_of_two_replicas_equal_one_device(devices, tmp_path):
    done = launch("equal", devices, tmp_path)
    assert done.returncode == 0, done.stderr


def test_different_models_are_refused(tmp_path):
    done = launch("mismatch", "cpu/cpu", tmp_path)
    assert done.returncode != 0
    assert "/W is float32 (3, 4) on rank 0, float32 (4, 4) on rank 1" in done.stderr


def test_a_device_missing_on_one_rank_ends_the_job(tmp_path):
    done = launch("mismatch", "cpu/99", tmp_path)
    assert done.returncode != 0
    assert "Rank 1 of 2" in done.stderr


def test_a_failing_rank_ends_the_job_and_says_where_and_why(tmp_path):
    done = launch("fail", "cpu/cpu", tmp_path)
    assert done.returncode != 0
    assert f"Rank 1 of 2 on {socket.gethostname()} failed" in done.stderr
    assert "Replica 0 on CPU failed: ValueError: boom" in done.stderr


@pytest.mark.parametrize("devices", DEVICES)
def test_a_killed_job_ends_like_an_unbroken_one(devices, tmp_path):
    def final(folder, rank):
        with np.load(tmp_path / folder / f"final{rank}.npz") as file:
            arrays = dict(file)
        return arrays.pop("first_step"), arrays

    straight = launch("resumable", devices, tmp_path / "straight")
    assert straight.returncode == 0, straight.stderr
    assert launch("resumable", devices, tmp_path / "broken", DIE_AT="7").returncode != 0
    resumed = launch("resumable", devices, tmp_path / "broken")
    assert resumed.returncode == 0, resumed.stderr
    for rank in (0, 1):
        first_step, arrays = final("broken", rank)
        assert first_step in (5, 7)  # the save of iteration 6 may have been under way
        assert_close(arrays, final("straight", 0)[1], 0)


def test_without_mpi_the_message_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(mgpu.InputError, match="pip install mpi4py"):
        mgpu.mpi.world()
