import subprocess
import sys

import numpy as np
import pytest

from chainer_mgpu import InputError
from chainer_mgpu._runtime.spawn import dumps
from chainer_mgpu.datasets import DetectionDataset
from chainer_mgpu.detection import TrainingSet, ValidationSet, count_positives
from chainer_mgpu.detection.shapes import write_shapes

from .helpers import noise_examples, toy_ssd


@pytest.fixture
def shapes(tmp_path):
    write_shapes(tmp_path, 3, 1)
    annotation = tmp_path / "Annotations" / "train_000.xml"
    text = annotation.read_text(encoding="utf-8")
    annotation.write_text(text.replace("<difficult>0", "<difficult>1", 1), encoding="utf-8")
    return DetectionDataset(tmp_path, "train")


def test_an_unaugmented_example_is_what_chainercv_makes():
    model, examples = toy_ssd(), noise_examples([3], shape=(32, 32))
    img, mb_loc, mb_label = TrainingSet(examples, model, "none")[0]
    true_loc, true_label = model.coder.encode(*examples[0][1:])
    np.testing.assert_array_equal(img, model._prepare(examples[0][0]))
    np.testing.assert_array_equal(mb_label, true_label)
    np.testing.assert_allclose(mb_loc[mb_label > 0], true_loc[mb_label > 0], atol=1e-5)
    assert img.dtype == np.float32


def test_a_folder_and_its_list_of_examples_give_the_same(shapes):
    examples = []
    for dataset in (shapes, [shapes[i] for i in range(len(shapes))]):
        np.random.seed(0)
        examples.append(TrainingSet(dataset, toy_ssd())[:])
    np.testing.assert_equal(*examples)


@pytest.mark.windows
def test_a_worker_needs_neither_chainer_nor_cupy(shapes):
    script = (
        "import pickle, sys; train, val = pickle.loads(sys.stdin.buffer.read()); val[0];"
        "print(train[0][0].shape, {'chainer', 'cupy'} & set(sys.modules))"
    )
    pickled = dumps((TrainingSet(shapes, toy_ssd()), ValidationSet(shapes)), "the data sets")
    output = subprocess.check_output([sys.executable, "-c", script], input=pickled, timeout=60)
    assert output.strip() == b"(3, 32, 32) set()"


def test_validation_keeps_difficult_objects_and_follows_the_models_classes(shapes):
    names = ["other", *reversed(shapes.label_names)]
    _, _, label, difficult = ValidationSet(shapes, names)[0]
    assert [names[n] for n in label] == [shapes.label_names[n] for n in shapes.annotation(0)[1]]
    assert np.flatnonzero(difficult).tolist() == [0]
    with pytest.raises(InputError, match="class 'square'"):
        ValidationSet(shapes, ["circle", "triangle"])


def test_positives_are_counted_in_tuples_and_dicts():
    mb_label = np.array([0, 2, 1, 0], np.int32)
    assert count_positives([(None, np.zeros((4, 4)), mb_label), {"mb_label": mb_label[:2]}]) == 3
    assert count_positives([]) == 0


@pytest.mark.parametrize("example", [(0, 1), {"label": 1}, (0, np.zeros((2, 4)), np.zeros(2))])
def test_other_examples_are_refused(example):
    with pytest.raises(InputError, match="shard_weight"):
        count_positives([example])
