"""Freezes the checked-out commit for test_released.py: python -m tests.released.freeze FOLDER"""

import contextlib
import inspect
import json
import os
import pkgutil
import shutil
import signal
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

from chainer.training import StandardUpdater

from chainer_mgpu.classification import shapes as classification_shapes
from chainer_mgpu.detection import shapes as detection_shapes
from tests.experiment.scripts import EXAMPLES
from tests.released import runs, surface

MODULES = [
    "classification",
    "datasets",
    "detection",
    "experiment",
    "inference",
    "mpi",
    "pretrained",
]
ERRORS = ["DivergenceError", "InputError", "MgpuError", "MgpuWarning", "RunError"]


def pack(folder, archive):
    def without_owner(member):
        if "__pycache__" in member.name or member.name.endswith(".lock"):
            return None
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(archive, "w:xz") as tar:
        tar.add(folder, folder.name, filter=without_owner)


def list_names():
    names = {f"chainer_mgpu.errors.{name}" for name in ERRORS}
    for name in ["chainer_mgpu", *(f"chainer_mgpu.{name}" for name in MODULES)]:
        module = pkgutil.resolve_name(name)
        names |= {f"{module.__name__}.{name}" for name in module.__all__}
    for script in EXAMPLES.glob("*/*.py"):
        names |= surface.imports_of(script)
    for name in list(names):
        for base in getattr(pkgutil.resolve_name(name), "__mro__", ()):
            if base.__module__.startswith("chainer_mgpu."):
                names |= {f"{name}.{member}" for member in vars(base) if member[0] != "_"}
    return sorted(name for name in names if not inspect.ismodule(pkgutil.resolve_name(name)))


def interrupting_at(iteration):
    update = StandardUpdater.update

    def update_and_interrupt(updater):
        update(updater)
        if updater.iteration == iteration:
            signal.raise_signal(signal.SIGINT)

    return mock.patch.object(StandardUpdater, "update", update_and_interrupt)


def write_data(task, folder):
    if task == "classifier":
        classification_shapes.write_shapes(folder, 10, 3)
        return
    # The pictures have the network's size, because OpenCV's resizing differs between CPUs.
    with mock.patch.multiple(detection_shapes, _HEIGHT=96, _WIDTH=96):
        detection_shapes.write_shapes(folder, 14, 6)


def freeze_run(task, folder):
    write_data(task, runs.OUT / "generated-data")  # the run takes these for its own
    with interrupting_at(runs.STOPPED_AT[task]):
        assert runs.train(EXAMPLES, task) == 130
    pack(runs.OUT, folder / f"{task}.tar.xz")

    expected = {
        "metrics": runs.evaluate(EXAMPLES, task),
        "best_metrics": runs.evaluate(EXAMPLES, task, "--best"),
        "predictions": runs.predict(EXAMPLES, task),
    }
    assert runs.train(EXAMPLES, task) == 0
    expected |= {"log": runs.read_log(), "weights": runs.sample_weights()}
    write_json(folder / f"{task}.json", expected)
    shutil.rmtree(runs.OUT)


def write_json(path, entries):
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def main(folder):
    folder.mkdir()
    pack(EXAMPLES, folder / "examples.tar.xz")
    write_json(folder / "names.json", {name: surface.parameters_of(name) for name in list_names()})
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        stack.callback(os.chdir, folder)
        os.chdir(scratch)
        for task in runs.TRAIN:
            freeze_run(task, folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
