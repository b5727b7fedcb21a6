"""Three kinds of script take one device's steps under ``run``, and resume exactly."""

import json
import runpy
import sys
import warnings

import numpy as np
import pytest

from tests.launch.commands import RUN, SCRIPTS, start
from tests.mpiexec import on_ranks

FLAGS = {"stock.py": [], "gan.py": [], "multi_node.py": ["--per-device"]}
PARTS = {"stock.py": (4, 4), "gan.py": (4, 3), "multi_node.py": (4, 4)}


def train_alone(script, folder, monkeypatch):
    """With stock Chainer on the CPU, in this process."""
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(SCRIPTS)
    monkeypatch.setattr(sys, "argv", [script, "alone:7"])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This ChainerMN script runs as one process")
        runpy.run_path(str(SCRIPTS / script), run_name="__main__")


def weights(out):
    with np.load(out / "model.npz") as file:
        return dict(file)


def log(out, left_out=("elapsed_time",)):
    entries = json.loads((out / "log").read_text(encoding="utf-8"))
    return [{k: v for k, v in entry.items() if k not in left_out} for entry in entries]


def assert_same_training(script, out, truth):
    found, expected = weights(out), weights(truth)
    assert found.keys() == expected.keys()
    for key in expected:
        np.testing.assert_allclose(found[key], expected[key], atol=2e-5, err_msg=key)
    left_out = ["elapsed_time"]
    if script == "multi_node.py":  # ChainerMN logs the first rank's own
        left_out += ["main/loss", "main/accuracy"]
    assert log(out, left_out) == [pytest.approx(entry, abs=2e-5) for entry in log(truth, left_out)]


def train_whole_and_resumed(command, folder):
    """The runs named random have dropout, noise or augmentation."""
    first = start([*command, "whole:7", "resumed:3", "random-whole:7", "random-resumed:3"], folder)
    second = start(
        [*RUN, "--resume", *command[len(RUN) :], "resumed:7", "random-resumed:7"], folder
    )
    assert second.stderr.count("at iteration 3") == 2
    assert "Warning" not in first.stderr + second.stderr
    for kind in ("", "random-"):
        resumed, whole = folder / f"{kind}resumed", folder / f"{kind}whole"
        np.testing.assert_equal(weights(resumed), weights(whole))
        assert log(resumed) == log(whole)
    return first


@pytest.mark.parametrize("script", FLAGS)
@pytest.mark.parametrize(
    ("devices", "gpu", "names"),
    [
        pytest.param("cpu,cpu", 0, ["@numpy"] * 2, marks=pytest.mark.windows, id="cpu"),
        pytest.param("0,1", 7, ["@cupy:0", "@cupy:1"], marks=pytest.mark.gpu(2), id="gpu"),
    ],
)
def test_two_devices_equal_one_and_resume(script, devices, gpu, names, tmp_path, monkeypatch):
    train_alone(script, tmp_path, monkeypatch)
    command = [*RUN, "--devices", devices, *FLAGS[script], SCRIPTS / script, "--gpu", gpu]
    result = train_whole_and_resumed(command, tmp_path)

    whole, alone = tmp_path / "whole", tmp_path / "alone"
    assert_same_training(script, whole, alone)
    seen = "".join(path.read_text() for path in whole.glob("seen-*"))
    for size, name in zip(PARTS[script], names, strict=True):
        assert f"{size} on {name}" in seen
    for path in alone.iterdir():
        assert path.name.startswith(("seen-", "mine_")) or (whole / path.name).exists()
    notes = [line for line in result.stderr.splitlines() if line.startswith("chainer-mgpu:")]
    assert len(set(notes)) == len(notes) > 0
    if script == "gan.py":
        assert result.stdout.count("critic/loss") == 4  # a heading for each trainer


def test_chainermn_script_under_mpiexec(tmp_path, monkeypatch):
    command = on_ranks(2, [sys.executable, SCRIPTS / "multi_node.py", "whole:7"])
    train_alone("multi_node.py", tmp_path, monkeypatch)
    start(command, tmp_path)
    assert_same_training("multi_node.py", tmp_path / "whole", tmp_path / "alone")
