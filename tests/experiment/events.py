"""Things that happen to an example while it runs in this process, and what must hold after them."""

import contextlib
import csv
import signal
from unittest import mock

import numpy as np

from chainer_mgpu import classification
from chainer_mgpu.checkpoint.storage import archive
from chainer_mgpu.experiment.extensions.progress import Progress
from tests.checkpoint.scripts import Crash, saved_iterations
from tests.classification.pictures import train
from tests.experiment.scripts import read_json

CONSTANT_RATE = ["--lr", 0.01, "--warmup", 0, "--step"]


@contextlib.contextmanager
def at(iteration, action):
    """Calls ``action(trainer)`` at the end of that step, after its log and its models."""
    show = Progress.__call__

    def call(progress, trainer):
        show(progress, trainer)
        if trainer.updater.iteration == iteration:
            action(trainer)

    with mock.patch.object(Progress, "__call__", call), contextlib.suppress(Crash):
        yield


def kill(trainer):
    raise Crash


def press_ctrl_c(trainer):
    signal.raise_signal(signal.SIGINT)


def close_pipe(trainer):
    raise BrokenPipeError(32, "Broken pipe")


def spoil_statistics(trainer):
    links = trainer.updater.get_optimizer("main").target.links()
    next(link for link in links if hasattr(link, "avg_var")).avg_var[0] = np.inf


def validating(**values):
    """The validations report these values, one after another, whatever the model has learned."""
    evaluator = classification.ClassificationEvaluator
    series = {f"main/{key}": iter(each) for key, each in values.items()}

    def evaluate(self):
        return {f"validation/{key}": next(each) for key, each in series.items()}

    return mock.patch.object(evaluator, "evaluate", evaluate)


def train_to(iteration, data, out, *flags, **options):
    """The rate does not depend on the length, and every step is logged."""
    length = ["--iteration", iteration, "--log-interval", 1]
    return train(data, out, *length, *CONSTANT_RATE, *flags, **options)


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]


def assert_nothing_is_broken(out):
    for path in out.glob("*.npz"):
        with np.load(path) as model:
            assert all(np.isfinite(array).all() for array in model.values()), path
    for path in out.glob("*.ckpt"):
        values = archive.read(path).values.values()
        floats = [v for v in values if isinstance(v, np.ndarray) and v.dtype.kind == "f"]
        assert floats, path
        assert all(np.isfinite(array).all() for array in floats), path


def assert_whole(out, iteration):
    """The folder of a finished ``train_to``."""
    assert_nothing_is_broken(out)
    assert saved_iterations(out)[-1] == iteration
    assert read_json(out / "settings.json")["iteration"] == iteration
    log = read_json(out / "log")
    assert [row["iteration"] for row in log] == list(range(1, iteration + 1))
    assert read_csv(out / "log.csv") == log
    for name in ("model.npz", "best_model.npz", "loss.png", "examples.json"):
        assert (out / name).stat().st_size, name
    assert not list(out.glob("*.partial"))
