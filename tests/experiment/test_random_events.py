"""Random sequences of all that can happen to a run. Each must end in a whole, usable folder.

``python -m tests.experiment.test_random_events 100`` tries more sequences than the suite does.
"""

import random
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from chainer_mgpu._results import outputs
from tests.checkpoint.scripts import saved_iterations
from tests.classification.pictures import write_red_and_blue
from tests.experiment import events
from tests.experiment.scripts import assert_same_model, call_script

STEPS_OF_A_START = 4
FLAGS = ["--val-interval", 2]
PREDICT = ["--best", "--devices", "cpu", "--workers", 0]


class Week:
    """One output folder, and what happens to it. An event gets the trainer, in mid-run."""

    def __init__(self, folder, seed):
        self.random = random.Random(seed)
        self.data = write_red_and_blue(folder / "data")
        self.out = folder / "out"
        self.n_names = 0

    def any_picture(self):
        """Of the fullest class, so that none runs out."""
        classes = sorted((self.data / self.random.choice(["train", "val"])).iterdir())
        pictures = [[p for p in sorted(c.iterdir()) if p.stat().st_size] for c in classes]
        return self.random.choice(max(pictures, key=len))

    def _new_name(self):
        self.n_names += 1
        return f"new{self.n_names}.png"

    def add_picture(self, trainer):
        pixels = np.frombuffer(self.random.randbytes(20 * 24 * 3), np.uint8).reshape(20, 24, 3)
        Image.fromarray(pixels).save(self.any_picture().with_name(self._new_name()))

    def remove_picture(self, trainer):
        self.any_picture().unlink()

    def relabel_picture(self, trainer):
        picture = self.any_picture()
        (other,) = set(picture.parents[1].iterdir()) - {picture.parent}
        picture.rename(other / self._new_name())

    def damage_picture(self, trainer):
        self.any_picture().write_bytes(b"")

    def delete_output(self, trainer):
        shutil.rmtree(self.out, ignore_errors=True)

    def terminate(self, trainer):
        signal.raise_signal(signal.SIGTERM)

    def start(self, length):
        """People repeat the command, or name the folder."""
        if saved_iterations(self.out) and self.random.random() < 0.5:
            return call_script("classifier/train.py", "--resume", self.out, "--iteration", length)
        return events.train_to(length, self.data, self.out, *FLAGS)

    def reached(self):
        return max(saved_iterations(self.out), default=0)

    def best(self):
        note = outputs.read_model_note(self.out / "best_model.npz")
        return note.get("validation"), note.get("score", 0)


def live_through(folder, seed, changes_data):
    week = Week(folder, seed)
    # By exit code. A second unreadable picture of twelve is refused as bad input.
    stops = {events.press_ctrl_c: 130, week.terminate: 143, events.close_pipe: 1}
    others = {events.kill: None, events.spoil_statistics: 1, week.delete_output: 0}
    changes = [week.add_picture, week.remove_picture, week.relabel_picture, week.damage_picture]
    choices = [*stops, *others, *(changes if changes_data else [])]

    for event in week.random.choices(choices, k=5):
        length = week.reached() + STEPS_OF_A_START
        moment = length - week.random.randrange(1, STEPS_OF_A_START)
        (set_before, best_before), code = week.best(), None
        with events.at(moment, event):
            code = week.start(length)
        context = f"seed {seed}, {event.__name__} at {moment}"
        assert code in ([0, 2] if event in changes else [{**stops, **others}[event]]), context
        if event in stops or event in changes:
            assert week.reached() >= moment, context
        events.assert_nothing_is_broken(week.out)
        if event != week.delete_output and week.best()[0] == set_before:
            assert week.best()[1] >= best_before, context

    length = week.reached() + STEPS_OF_A_START
    assert week.start(length) == 0
    events.assert_whole(week.out, length)
    assert call_script("classifier/predict.py", week.out, week.any_picture(), *PREDICT) == 0
    if not changes_data:
        assert events.train_to(length, week.data, folder / "straight", *FLAGS) == 0
        assert_same_model(week.out, folder / "straight")


@pytest.mark.usefixtures("quick")
@pytest.mark.parametrize("seed", range(5))
def test_a_run_goes_on_through_whatever_happens(tmp_path, seed):
    live_through(tmp_path, seed, changes_data=seed % 4 != 0)


if __name__ == "__main__":
    for seed in range(int(sys.argv[1])):
        with tempfile.TemporaryDirectory() as name:
            live_through(Path(name), seed, changes_data=seed % 4 != 0)
    print("Every sequence ended in a whole folder.")
