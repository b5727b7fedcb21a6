import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def python(tmp_path):
    """Runs Python outside cuda-on-cpu, with ``tmp_path/site`` ahead of the installed packages."""
    (tmp_path / "site").mkdir()

    def run(*arguments, **variables):
        environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site"), "PYTHONUTF8": "1"}
        for name in ("CUDA_VISIBLE_DEVICES", "CHAINER_CUDNN"):
            environment.pop(name, None)
        return subprocess.run(
            [sys.executable, *arguments],
            env={**environment, **variables},
            cwd=tmp_path,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            timeout=200,
        )

    return run


@pytest.fixture
def plant(tmp_path):
    """Writes a file among the packages that the `python` fixture sees first."""

    def write(name, text=""):
        path = tmp_path / "site" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        return path

    return write


@pytest.fixture(scope="session")
def fake_driver(tmp_path_factory):
    """Variables under which a process finds the driver of fake_driver.c."""
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs Linux and a C compiler")
    folder = tmp_path_factory.mktemp("driver")
    source = Path(__file__).with_name("fake_driver.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libcuda.so.1", source], check=True)
    return {"LD_LIBRARY_PATH": str(folder)}
