"""What a run chooses from its data, and users' own classifiers."""

import shutil
from pathlib import Path

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest

from chainer_mgpu import Classifier, Detector, InputError, classification
from tests.tasks.small import CLASSIFIER, DETECTOR


def test_auto_balances_a_rare_class_and_a_run_keeps_its_choice(classes):
    shutil.copytree(classes, "data")
    options = {**CLASSIFIER, "iteration": 1}
    assert Classifier.train("data", out="even", **options).settings["balance"] == "none"
    for path in sorted(Path("data/train/circle").iterdir())[2:]:
        path.unlink()
    assert Classifier.train("data", out="rare", **options).settings["balance"] == "sampling"
    options["iteration"] = 2
    assert Classifier.train("data", out="even", **options).settings["balance"] == "none"


def test_pictures_with_no_object_count_in_the_loss(boxes):
    shutil.copytree(boxes, "data")
    options = {**DETECTOR, "iteration": 4}
    assert not Detector.train("data", out="full", **options).settings["count_empty"]
    for path in Path("data/Annotations").glob("train_00*.xml"):
        path.write_text(path.read_text().partition("<object>")[0] + "</annotation>")
    assert Detector.train("data", out="empty", **options).settings["count_empty"]


class Network(chainer.Chain):
    """Its hidden layer is as wide as the three classes, and its last is not called fc."""

    def __init__(self, n_class, size, last=F.identity):
        super().__init__()
        self.last = last
        with self.init_scope():
            self.hidden = L.Linear(3 * size * size, 3)
            self.head = L.Linear(3, n_class)

    def forward(self, x):
        return self.last(self.head(F.tanh(self.hidden(x / 255))))


def test_the_model_file_loads_into_the_users_own_link(classes):
    model = Classifier.train(classes, network=Network, out="out", iteration=1, **CLASSIFIER)
    own = Network(3, 16)
    chainer.serializers.load_npz("out/model.npz", own)
    np.testing.assert_array_equal(own.head.W.array, model.model.net.head.W.array)


def test_the_class_layer_is_found_whatever_its_name():
    old = Network(2, 16)
    chainer.serializers.save_npz("old.npz", old)
    new = classification.build_model("cnn", 3, 16, network=Network)
    assert classification.load_pretrained(new, "old.npz", "abc") == ["net/head"]
    np.testing.assert_array_equal(new.net.hidden.W.array, old.hidden.W.array)


def test_a_softmax_of_the_network_is_the_only_one(classes):
    def with_softmax(n_class, size):
        return Network(n_class, size, F.softmax)

    options = {**CLASSIFIER, "iteration": 3, "optimizer": "sgd", "lr": 0.1}
    plain = Classifier.train(classes, network=Network, out="plain", **options)
    soft = Classifier.train(classes, network=with_softmax, out="soft", **options)
    picture = classes / "val/circle/0000.png"
    expected = plain.predict(picture).probabilities
    np.testing.assert_allclose(soft.predict(picture).probabilities, expected, atol=1e-5)


def test_a_folder_of_checkpoints_alone_says_what_is_missing(tmp_path):
    (tmp_path / "checkpoint_iter_1.ckpt").touch()
    with pytest.raises(InputError, match="label_names"):
        Detector.load(tmp_path)
