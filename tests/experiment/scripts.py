"""Runs the examples as a user does, in a new process or, to save its start, in this one."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import chainer
import numpy as np

from ..mpiexec import on_ranks

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def run_script(script, *flags, cwd, env=None, ranks=None):
    command = [sys.executable, str(EXAMPLES / script), *map(str, flags)]
    return subprocess.run(
        on_ranks(ranks, command) if ranks else command,
        cwd=cwd,
        env={**os.environ, **(env or {})},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=300,
    )


def call_script(script, *flags):
    """Returns the exit code."""
    path = EXAMPLES / script
    dtype = chainer.global_config.dtype
    with (
        mock.patch.object(sys, "argv", [str(path), *map(str, flags)]),
        mock.patch.object(sys, "path", [str(path.parent), *sys.path]),
    ):
        try:
            runpy.run_path(str(path), run_name="__main__")
        except SystemExit as stop:
            return stop.code
        finally:
            chainer.global_config.dtype = dtype
    return 0


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def assert_same_model(first, second, atol=0.0):
    with np.load(Path(first, "model.npz")) as a, np.load(Path(second, "model.npz")) as b:
        assert a.files == b.files
        for name in a.files:
            np.testing.assert_allclose(a[name], b[name], rtol=0, atol=atol, err_msg=name)
