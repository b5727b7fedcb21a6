"""What each release wrote still opens, and what was written against the latest still runs.

Each folder was made by ``python -m tests.released.freeze FOLDER`` on that release, and is never
made again: ``0.1.0`` on commit 7d0c108, and ``0.2.0`` on a3a865f. Each holds:

- ``ssd.tar.xz``, ``classifier.tar.xz``: output folders of the commands in ``runs.py``, on generated
  shapes, interrupted with Ctrl-C.
- ``ssd.json``, ``classifier.json``: what that commit evaluated and predicted from each folder, and
  the log and some of the weights that it reached on resuming it.

The latest also holds:

- ``examples.tar.xz``: that commit's ``examples/``, which users have copied.
- ``names.json``: each name of ``docs/api.rst`` and each that the examples use, with its parameters.
"""

import json
import shutil
import warnings
import zipfile
from pathlib import Path

import pytest

from chainer_mgpu import MgpuWarning
from tests.experiment.scripts import EXAMPLES, call_script, read_json, run_script
from tests.released import runs, surface

RELEASES = [Path(__file__).parent / version for version in ("0.1.0", "0.2.0")]
LATEST = RELEASES[-1]
NEW_DEFAULTS = {
    "sync_batchnorm": "'auto'",
    "workers": "'auto'",
}  # by parameter; the changelog has each


@pytest.fixture(scope="module")
def released_examples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    shutil.unpack_archive(LATEST / "examples.tar.xz", folder)
    return folder / "examples"


@pytest.fixture(params=["released", "current"])
def examples(request, released_examples):
    return released_examples if request.param == "released" else EXAMPLES


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture(params=list(runs.TRAIN))
def task(request, release, tmp_path, monkeypatch):
    """The name of a frozen run, whose output folder is unpacked in the current folder."""
    shutil.unpack_archive(release / f"{request.param}.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)
    return request.param


@pytest.fixture
def expected(release, task):
    return read_json(release / f"{task}.json")


def assert_holds(found, expected, where="the result"):
    """``found`` has all that ``expected`` has, within the rounding of another CPU."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_holds(found[key], value, f"{where}/{key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for i, value in enumerate(expected):
            assert_holds(found[i], value, f"{where}/{i}")
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=2e-3, abs=3e-4, nan_ok=True), where
    else:
        assert found == expected, where


def outline(checkpoint):
    """The names by which a checkpoint's state is found again."""
    with zipfile.ZipFile(checkpoint) as archive:
        manifest = json.loads(archive.read("manifest.json"))
    extras = manifest["extras"]
    parts = {"stop trigger": extras["stop_trigger"], **extras["parts"]}
    for entry in extras["extensions"]:
        parts[entry["name"]] = entry["extension"]
        parts[f"trigger of {entry['name']}"] = entry["trigger"]
    names = set(manifest["values"])
    for label, part in parts.items():
        names.add((label, part["kind"]))
        names.update((label, key) for key in part.get("values", ()))
        names.update((label, *entry["address"]) for entry in part.get("attributes", ()))
    return names


def test_a_folder_evaluates_as_it_did(examples, task, expected):
    assert_holds(runs.evaluate(examples, task), expected["metrics"])
    assert_holds(runs.evaluate(examples, task, "--best"), expected["best_metrics"])


def test_a_folder_predicts_as_it_did(examples, task, expected):
    assert_holds(runs.predict(examples, task), expected["predictions"])


def test_a_run_resumes_as_it_did(examples, task, expected, capsys):
    with warnings.catch_warnings():
        warnings.simplefilter("error", MgpuWarning)
        assert runs.train(examples, task) == 0
    notes = capsys.readouterr().err
    assert f"at iteration {runs.STOPPED_AT[task]}." in notes
    for unmatched in ("starts from here", "no longer in the script", "another order"):
        assert unmatched not in notes
    assert_holds(runs.read_log(), expected["log"])
    assert_holds(runs.sample_weights(), expected["weights"])


def test_a_folder_remembers_its_flags(task, expected):
    assert call_script(f"{task}/train.py", "--resume", runs.OUT) == 0
    assert_holds(runs.read_log(), expected["log"])


def test_a_new_checkpoint_names_its_state_as_the_released_one_does(task):
    released = runs.OUT / f"checkpoint_iter_{runs.STOPPED_AT[task]}.ckpt"
    assert runs.train(EXAMPLES, task) == 0
    (new,) = set(runs.OUT.glob("*.ckpt")) - {released}
    assert outline(released) <= outline(new)
    # Their own serialize methods cover these two, so none of their attributes is saved beside it.
    labels = {name[0] for name in outline(new)}
    assert not labels & {"the updater", 'iterator "main"'}


@pytest.mark.parametrize(
    "command",
    [
        "mnist/train.py --workers thread",
        "text/train.py --workers thread,0 --units 4",
        "darts/train.py --workers thread,0 --size 16",
    ],
)
def test_the_other_released_examples_train(released_examples, command, tmp_path):
    script, *flags = command.split()
    flags += ["--out", "out", "--devices", "cpu,cpu", "--iteration", 2, "--batchsize", 16]
    done = run_script(released_examples / script, *flags, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert read_json(tmp_path / "out/log")[-1]["iteration"] == 2


def accepts_the_same_calls(now, released):
    """Parameters may be added, but only with a default and never before a positional one."""
    for position, parameter in enumerate(released):
        is_positional = parameter[1].startswith("POSITIONAL")
        if parameter not in now or (is_positional and now.index(parameter) != position):
            return False
    added = [parameter for parameter in now if parameter not in released]
    return all(default is not None or kind.startswith("VAR") for _, kind, default in added)


def test_every_released_name_takes_the_arguments_that_it_took():
    changed = {}
    for name, released in read_json(LATEST / "names.json").items():
        now = surface.parameters_of(name)  # raises for a name that is gone
        if released is None:
            continue
        released = [[key, kind, NEW_DEFAULTS.get(key, default)] for key, kind, default in released]
        if not accepts_the_same_calls(now, released):
            changed[name] = now
    assert changed == {}
