"""What ``chainer-mgpu run`` of 0.2.0 left unfinished goes on to the weights that 0.2.0 reached.

``0.2.0/run.tar.xz`` was made by ``python -m tests.released.test_script_runs PYTHON``, with the
Python of commit a3a865f. For each kind of ``script.py`` it holds the folder of a run that was
stopped in mid-epoch, and in ``expected`` the model that the same command then saved.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from tests.launch.commands import start

HERE = Path(__file__).resolve().parent
ARCHIVE = HERE / "0.2.0/run.tar.xz"
FLAGS = {"stock": [], "own_step": ["--per-device"], "multi_node": ["--per-device"]}
STOPPED_AT = 4


def command(python, kind):
    run = [python, "-m", "chainer_mgpu", "run", "--devices", "cpu,cpu"]
    return [*run, *FLAGS[kind], HERE / "script.py", kind]


@pytest.mark.parametrize("kind", FLAGS)
def test_an_unfinished_run_goes_on(kind, tmp_path):
    shutil.unpack_archive(ARCHIVE, tmp_path)
    folder = tmp_path / "run"
    assert f"at iteration {STOPPED_AT}" in start(command(sys.executable, kind), folder).stderr
    with np.load(folder / f"{kind}.npz") as found, np.load(folder / f"expected/{kind}.npz") as old:
        assert found.files == old.files
        for key in old:
            np.testing.assert_allclose(found[key], old[key], atol=1e-5, err_msg=key)


def freeze(python, scratch):
    from tests.released.freeze import pack

    stopped, resumed = scratch / "run", scratch / "resumed"
    (stopped / "expected").mkdir(parents=True)
    for kind in FLAGS:
        os.environ["STOP_AT"] = str(STOPPED_AT)
        start(command(python, kind), stopped, exit_code=130)
        del os.environ["STOP_AT"]
        shutil.copytree(stopped / kind, resumed / kind)
        start(command(python, kind), resumed)
        shutil.copy(resumed / f"{kind}.npz", stopped / "expected")
    pack(stopped, ARCHIVE)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        freeze(sys.argv[1], Path(scratch))
