"""The two frozen runs: their commands, and what is measured on their output folders.

The commands name no path but ``out``, so they run in the folder that holds it.
"""

from pathlib import Path

import numpy as np

from tests.experiment.scripts import call_script, read_json

OUT = Path("out")
TRAIN = {
    "ssd": "--size 96 --augment none --batchsize 4 --iteration 64 --step --val-interval 60",
    "classifier": "--size 16 --batchsize 8 --iteration 50 --step 47 --val-interval 20",
}
# The first stops at a validation and the second between two rows of the log, both in mid-epoch.
STOPPED_AT = {"ssd": 60, "classifier": 44}
_PREDICT = {
    "ssd": "out/generated-data/JPEGImages/val_000.jpg --score-thresh 0.3",
    "classifier": "out/generated-data/val",
}
_WEIGHTS_OF_AN_ARRAY = 4


def train(examples, task):
    """Returns the exit code."""
    where = ["--out", OUT, "--devices", "cpu,cpu", "--workers", "thread,0"]
    return call_script(examples / task / "train.py", *where, *TRAIN[task].split())


def evaluate(examples, task, *flags):
    _infer(examples / task / "eval.py", *flags)
    folder = "eval-val-best" if "--best" in flags else "eval-val"
    metrics = read_json(OUT / folder / "metrics.json")
    for mistake in metrics.get("mistakes", []):
        mistake["path"] = Path(mistake["path"]).name
    return metrics


def predict(examples, task):
    _infer(examples / task / "predict.py", *_PREDICT[task].split())
    predictions = read_json(OUT / "predictions/predictions.json")
    if task == "classifier":
        for row in predictions:
            row["path"] = Path(row["path"]).as_posix()
    return predictions


def read_log():
    log = read_json(OUT / "log")
    return [{key: value for key, value in row.items() if "time" not in key} for row in log]


def sample_weights():
    """A few numbers from each array of the model."""
    with np.load(OUT / "model.npz") as model:
        return {
            name: array.ravel()[:: array.size // _WEIGHTS_OF_AN_ARRAY + 1].tolist()
            for name, array in model.items()
        }


def _infer(script, *flags):
    assert call_script(script, OUT, *flags, "--devices", "cpu,cpu", "--workers", 0) == 0
