"""Detector.train, Classifier.train and evaluate."""

import inspect
import json
import os
import random
import signal
import subprocess
import sys
import textwrap

import chainer
import numpy as np
import pytest
from PIL import Image

import chainer_mgpu as mgpu
from chainer_mgpu import Classifier, Detector, InputError
from chainer_mgpu.tasks import classifier, detector
from tests.experiment.scripts import assert_same_model, read_json
from tests.tasks.small import CLASSIFIER, DETECTOR, command


@pytest.mark.parametrize(("kind", "task"), [(Detector, detector), (Classifier, classifier)])
def test_the_signature_shows_every_flag(kind, task):
    flags = {action.dest for action in task.make_parser()._actions}
    older_spellings = {"gpu", "gpu0", "gpu1"}
    assert set(inspect.signature(kind.train).parameters) == flags - older_spellings - {"help"}
    assert kind is getattr(mgpu.inference, kind.__name__)


def test_a_call_is_the_command(classes):
    options = {**CLASSIFIER, "iteration": 3, "lr": 0.01, "augment": "no-flip"}
    assert command("train", classes, "--step", 1, 2, "--no-overlap", out="a", **options) == 0
    model = Classifier.train(classes, step=(1, 2), overlap=False, out="b", **options)
    assert_same_model("a", "b")
    assert read_json("b/settings.json") == {**read_json("a/settings.json"), "out": "b"}
    assert model.path.parent.name == "b"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"iterations": 5}, "has no option iterations. Did you mean iteration?"),
        ({"batch_size": 5}, "Did you mean batchsize?"),
        ({"lr": "fast"}, "lr=: 'fast' is not a number"),
        ({"size": 32}, "size=32 does not suit ssd-tiny"),
        ({"mixed_precision": "yes"}, "Pass True or False"),
        ({"devices": [0, 99]}, "devices='0,99'"),
        ({"pretrained": "gone.npz"}, "pretrained='gone.npz' does not exist"),
        ({"iteration": 1, "epoch": 1}, "not allowed with iteration="),
    ],
)
def test_errors_name_keywords(boxes, options, message):
    with pytest.raises(InputError) as raised:
        Detector.train(boxes, **{**DETECTOR, **options})
    assert message in str(raised.value)
    assert "--" not in str(raised.value)


def test_the_advice_for_new_classes_is_a_call_that_works(classes, tmp_path):
    Classifier.train(classes, out="out", iteration=1, **CLASSIFIER)
    for split in ("train", "val"):
        for name in ("a", "b"):
            (tmp_path / "other" / split / name).mkdir(parents=True)
            shade = 40 * ord(name) + len(split)
            Image.new("RGB", (16, 16), shade).save(f"other/{split}/{name}/0.png")
    with pytest.raises(InputError, match="other classes") as raised:
        Classifier.train("other", out="out", iteration=2, **CLASSIFIER)
    assert eval(str(raised.value).splitlines()[-1]).label_names == ["a", "b"]


def test_a_network_can_be_a_function(classes):
    def build(n_class, size):
        return chainer.links.Linear(n_class)

    model = Classifier.train(classes, network=build, iteration=1, out="out", **CLASSIFIER)
    assert model.model.net.W.shape == (3, 3 * 16 * 16)
    with pytest.raises(InputError, match="give that again"):
        Classifier.train("out", iteration=2)


def test_ctrl_c_saves_and_raises(classes):
    def interrupt(pixels):
        if not sent:
            sent.append(signal.raise_signal(signal.SIGINT))
        return pixels

    sent, options = [], {**CLASSIFIER, "transform": interrupt, "iteration": 3}
    with pytest.raises(KeyboardInterrupt):
        Classifier.train(classes, out="stopped", **options)
    assert "checkpoint_iter_1.ckpt" in os.listdir("stopped")
    Classifier.train(classes, out="stopped", **options)
    Classifier.train(classes, out="whole", **options)
    assert_same_model("whole", "stopped")


@pytest.mark.filterwarnings("ignore:.*mixed_precision")
def test_a_call_leaves_the_settings_and_generators_as_they_were(classes):
    def state():
        generators = np.random.get_state()[1].tolist(), random.getstate()
        return dict(vars(chainer.global_config)), chainer.config.train, generators, sys.stdout

    with chainer.using_config("train", False):
        before = state()
        Classifier.train(classes, mixed_precision=True, iteration=1, **CLASSIFIER)
        assert state() == before


UNGUARDED = """
    import sys, threading, psutil
    import chainer_mgpu as mgpu

    for out in ("a", "b"):
        model = mgpu.Classifier.train(
            sys.argv[1], model="cnn", size=16, iteration=2, out=out, devices=sys.argv[2],
            workers="process,1",
        )
        model.evaluate(workers=1)
    print([thread.name for thread in threading.enumerate()], psutil.Process().children())
"""


@pytest.mark.windows
@pytest.mark.parametrize("devices", ["cpu,cpu", pytest.param("0,1", marks=pytest.mark.gpu(2))])
def test_a_script_with_no_main_guard_trains_twice_and_leaves_nothing(classes, devices, tmp_path):
    (tmp_path / "script.py").write_text(textwrap.dedent(UNGUARDED), encoding="utf-8")
    words = [sys.executable, "script.py", classes, devices]
    done = subprocess.run(words, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1] == "['MainThread'] []"
    assert_same_model("a", "b")


def test_evaluate_returns_the_metrics_of_the_command(boxes):
    model = Detector.train(boxes, out="out", iteration=20, **DETECTOR)
    threshold = model.score_thresh
    metrics = model.evaluate(workers=0, out="mine")
    assert command("eval", "out", devices="cpu", workers=0) == 0
    assert metrics == read_json("out/eval-val/metrics.json")
    assert metrics["map_voc07"] == pytest.approx(read_json("out/log")[-1]["validation/main/map"])
    assert model.score_thresh == threshold == metrics["thresholds"]["best"] != 0.5
    assert model.evaluate(boxes, "train", workers=0)["images"] == 16

    assert command("train", "out") == 0  # a finished run writes its model again
    assert Detector.load("out").score_thresh == threshold


def test_results_draw_save_and_become_json(boxes, classes):
    photo = boxes / "JPEGImages/val_000.jpg"
    pixels = np.array(Image.open(photo))
    model = Detector.train(boxes, iteration=1, **DETECTOR)
    nothing, every = model.predict(pixels, 1), model.predict(photo, 0.01)
    np.testing.assert_array_equal(nothing.plot(), pixels)
    assert json.loads(json.dumps(every.to_dict()))["xyxy"] == every.xyxy.tolist()
    assert model.predict(photo, 0.01, classes=["square", 2]).names == [
        name for name in every.names if name != "circle"
    ]
    assert len(model.predict(photo, 0.01, nms_thresh=0.1)) < len(every)
    with pytest.raises(InputError, match="circle, square, triangle"):
        model.predict(photo, classes=["cube"])

    named = Classifier.train(classes, iteration=1, **CLASSIFIER).predict(photo)
    assert json.loads(json.dumps(named.to_dict()))["name"] == named.name
    for found in (every, named):
        found.save("new/drawn.png")
        np.testing.assert_array_equal(Image.open("new/drawn.png"), found.plot())
        assert (found.plot() != pixels).any()
    with pytest.raises(InputError, match="no picture format"):
        named.save("drawn.txt")
