"""``run`` resumes an unfinished run of the same command, and nothing else."""

import json
import os
import sys

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest

from chainer_mgpu import cli
from tests.launch.commands import RUN, start, write_script

POINTS = [(np.float32([i % 3, i % 5]) / 4, np.int32(i % 2)) for i in range(12)]
TRAIN = """
    import json, shutil, signal
    from pathlib import Path
    STEPS, STOPS = Path("steps").absolute(), Path("stops").read_text().split()

    def train(out, lr=0.1, penalty=0.0, length=4):
        def loss(y, t):
            return F.softmax_cross_entropy(y, t) + penalty * F.mean(y * y)

        def count(trainer):
            with open(STEPS, "a") as file:
                print(trainer.updater.iteration, file=file)
            if str(len(STEPS.read_text().split())) in STOPS:
                signal.raise_signal(signal.SIGINT)

        model = L.Classifier(L.Linear(2, 2, initialW=np.eye(2)), loss)
        batches = SerialIterator(POINTS, 4, shuffle=False)
        updater = training.StandardUpdater(batches, chainer.optimizers.SGD(lr).setup(model))
        trainer = training.Trainer(updater, (length, "iteration"), out)
        snapshot = extensions.snapshot_object(model, "model_{.updater.iteration}")
        trainer.extend(snapshot, trigger=(1, "iteration"))
        trainer.extend(count)
        trainer.run()
        with open("weights", "a") as file:
            print(json.dumps(model.predictor.W.array.tolist()), file=file)
"""


def alone(rates=(0.1,) * 4, penalty=0.0):
    link = L.Linear(2, 2, initialW=np.eye(2))
    optimizer = chainer.optimizers.SGD().setup(link)
    batches = chainer.iterators.SerialIterator(POINTS, 4, shuffle=False)
    for optimizer.lr in rates:
        x, t = chainer.dataset.concat_examples(batches.next())
        y = link(x)
        link.cleargrads()
        (F.softmax_cross_entropy(y, t) + penalty * F.mean(y * y)).backward()
        optimizer.update()
    return pytest.approx(link.W.array, abs=1e-6)


class Project:
    def __init__(self, folder):
        self.folder = folder

    def write(self, body, stops=""):
        """Ctrl-C comes after each of ``stops``, counted in steps over all starts."""
        write_script(self.folder, TRAIN + "".join(f"    {line}\n" for line in body.splitlines()))
        (self.folder / "stops").write_text(stops)

    def run(self, *words, exit_code=0, devices="cpu,cpu"):
        command = [*RUN, "--devices", devices, *(words or ["script.py"])]
        return start(command, self.folder, exit_code).stderr

    def steps(self):
        return "".join((self.folder / "steps").read_text().split())

    def weights(self):
        lines = (self.folder / "weights").read_text().splitlines()
        return [np.float32(json.loads(line)) for line in lines]


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_a_finished_or_changed_command_starts_afresh_and_nothing_is_deleted(project):
    project.write('train("result", penalty=float(sys.argv[1]))', stops="10")
    project.run("script.py", "0", "hunter2")
    first = (project.folder / "result/checkpoint_iter_4.ckpt").read_bytes()
    assert "the last one has finished" in project.run("script.py", "0", "hunter2")
    assert (
        project.folder / "result/checkpoint_unused_1/checkpoint_iter_4.ckpt"
    ).read_bytes() == first
    assert "hunter2" not in (project.folder / "result/checkpoint.run.json").read_text()

    project.run("script.py", "1", exit_code=130)
    said = project.run("script.py", "2")
    assert "differs from the last one in the command" in said
    aside = said.split('--resume-from "')[1].split('"')[0]
    project.run("--resume-from", aside, "script.py", "1")
    assert project.steps() == "1234" + "1234" + "12" + "1234" + "34"
    assert project.weights() == [alone(), alone(), alone(penalty=2), alone(penalty=1)]


def test_resume_goes_on_with_another_length_and_rate_in_a_folder_named_after_the_time(project):
    project.write("train(f'runs/{time.time_ns()}', float(sys.argv[1]), length=int(sys.argv[2]))")
    assert "nothing to resume" in project.run("--resume", "script.py", "0.1", "2")
    project.run("--resume", "script.py", "0.5", "4")
    assert project.steps() == "1234"
    assert project.weights()[-1] == alone([0.1, 0.1, 0.5, 0.5])


def test_an_edit_to_any_text_of_the_script_makes_a_new_run(project, monkeypatch):
    body = """
import helper
settings = json.loads(Path("settings.json").read_text())
os.environ.get("FOLD")
out = os.path.abspath(next(f"run{i}" for i in range(9) if not os.path.exists(f"run{i}")))
os.chdir("elsewhere")
train(out)
"""
    project.write(body, stops="1 2 3 4 5")
    helper, settings = project.folder / "helper.py", project.folder / "settings.json"
    helper.write_text("")
    (project.folder / "elsewhere").mkdir()
    settings.write_text("1")
    project.run(exit_code=130)
    helper.write_text("flips = True")
    assert "in helper.py" in project.run(exit_code=130)
    settings.write_text("2")
    assert "in settings.json" in project.run(exit_code=130)
    project.write(body + "# edited", stops="1 2 3 4 5")
    assert "in script.py" in project.run(exit_code=130)
    monkeypatch.setenv("FOLD", "2")
    assert "in the environment" in project.run(exit_code=130)
    assert project.steps() == "11111"
    # Only the last change could not be seen before the script chose its folder.
    assert sorted(path.name for path in project.folder.glob("run?")) == [
        "run0",
        "run1",
        "run2",
        "run3",
    ]
    assert (project.folder / "run3/checkpoint_unused_1/model_1").exists()


def test_a_search_never_gets_an_earlier_trials_model(project):
    """Its book is a database, so only the trials themselves show that they are new."""
    body = """
import sqlite3
book = sqlite3.connect("book", isolation_level=None)
book.execute("create table if not exists trials (n)")
for _ in range(2):
    n = book.execute("insert into trials values (0)").lastrowid
    train("result", penalty=n)
"""
    project.write(body, stops="2 8")
    project.run(exit_code=130)
    assert "in the link main" in project.run(exit_code=130)
    project.run()
    assert project.weights() == [alone(penalty=n) for n in (2, 4, 5)]


@pytest.mark.parametrize(
    ("flags", "steps"), [([], "1234" + "12" + "1234" + "34"), (["--resume"], "1234" + "1234")]
)
def test_the_second_of_two_trainers_goes_on(project, flags, steps):
    project.write('os.mkdir("result")\ntrain("result")\ntrain("result", 0.5)', stops="6")
    assert "Add --resume" in project.run(exit_code=130)
    project.run(*flags, "script.py")
    assert project.steps() == steps
    assert project.weights()[1:] == [alone(), alone([0.5] * 4)]


def test_resume_takes_no_later_trainer_from_an_older_run(project):
    project.write('for _ in range(2): train("result", float(sys.argv[1]))', stops="10")
    project.run("script.py", "0.5")
    project.run("script.py", "0.1", exit_code=130)
    project.run("--resume", "script.py", "0.1")
    assert project.weights()[2:] == [alone(), alone()]


FOLDERS = {
    "named after the time": "out = f'runs/{time.time_ns()}'; os.makedirs(out)",
    "refused if it exists": (
        "out = 'runs/a/out'; assert not Path('runs/a').exists()\n"
        "assert not os.path.isfile(out + '/model_1')\n"
        "Path(out).mkdir(parents=True); os.mkdir(out + '/previews'); assert os.path.isdir(out)"
    ),
    "emptied": "out = 'result'; shutil.rmtree(out, ignore_errors=True); os.mkdir(out)",
}


@pytest.mark.windows
@pytest.mark.parametrize("kind", FOLDERS)
def test_a_folder_that_the_script_manages_resumes_and_is_whole(project, kind):
    stops = "1 3" if kind == "refused if it exists" else "2"
    project.write(f"{FOLDERS[kind]}\ntrain(out)\nnp.load(out + '/model_1').close()", stops)
    for _ in stops.split():
        project.run(exit_code=130)
    project.run()
    assert project.steps() == "1234"
    assert project.weights() == [alone()]


def test_unseeded_generators_repeat_on_a_resume_with_other_devices_and_not_in_a_new_run(project):
    body = """
drawn = np.random.RandomState().rand() + np.random.default_rng().random()
print(drawn, file=open("drawn", "a"))
train("result")
"""
    project.write(body, stops="2 5")
    project.run(exit_code=130)
    project.run(devices="cpu")
    assert (project.steps(), project.weights()) == ("1234", [alone()])
    project.run(exit_code=130)
    first, resumed, new = (project.folder / "drawn").read_text().split()
    assert first == resumed != new


def test_a_split_by_the_clock_makes_a_new_run(project):
    body = """
POINTS, _ = chainer.datasets.split_dataset_random(POINTS, 11, time.time_ns() % 2**32)
train("result")
"""
    project.write(body, stops="1 2")
    project.run(exit_code=130)
    assert "in the split of main" in project.run(exit_code=130)


def test_a_run_that_is_still_going_is_left_alone(project):
    from chainer_mgpu.checkpoint.storage.lock import Lock

    body = "train(next(f'run{i}' for i in range(9) if not os.path.isdir(f'run{i}')))"
    project.write(body, stops="2")
    project.run(exit_code=130)
    lock = Lock(project.folder / "run0/checkpoint.lock")
    project.run()
    lock.release()
    assert project.steps() == "12" + "1234"
    assert (project.folder / "run1/model_4").exists()


def test_a_crash_resumes_unless_the_script_has_caught_it(project):
    body = """
try:
    train("result")
except ZeroDivisionError:
    if os.path.exists("raise"):
        raise
"""
    project.write("signal.raise_signal = lambda number: 1 / 0" + body, stops="2 4")
    project.run()
    (project.folder / "raise").touch()
    assert "the last one has finished" in project.run(exit_code=1)
    assert "Resuming" in project.run()
    assert project.weights() == [alone()]


def test_a_finished_run_of_an_earlier_release_is_not_handed_back(project):
    project.write('train("result", float(sys.argv[1]))')
    project.run("script.py", "0.5")
    os.remove(project.folder / "result/checkpoint.run.json")
    project.run("script.py", "0.1")
    assert project.weights()[-1] == alone()


def test_resume_from_needs_checkpoints(tmp_path, capsys):
    assert cli.main(["run", "--resume-from", str(tmp_path), sys.executable]) == 2
    assert "name a folder that holds checkpoints" in capsys.readouterr().err
