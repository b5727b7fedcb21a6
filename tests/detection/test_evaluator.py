import chainer
import numpy as np
import pytest
from chainercv.extensions import DetectionVOCEvaluator

from chainer_mgpu import InputError
from chainer_mgpu.detection import DetectionEvaluator, detect
from chainer_mgpu.detection.detecting import Detections
from chainer_mgpu.detection.scoring.metrics import ImageResult, VOCScores, coco_scores

from .helpers import CPU_AND_GPU, noise_examples, toy_ssd

NAMES = ["a", "b", "c", "never seen"]


def evaluate(evaluator_type, model, examples, use_07_metric=True, **options):
    model.use_preset("evaluate")
    iterator = chainer.iterators.SerialIterator(examples, 4, repeat=False, shuffle=False)
    evaluator = evaluator_type(iterator, model, use_07_metric, NAMES, **options)
    try:
        return evaluator()
    finally:
        evaluator.finalize()


@pytest.mark.parametrize("with_difficult", [False, True])
@pytest.mark.parametrize(
    "devices", [None, "cpu,cpu,cpu", pytest.param("1,0", marks=pytest.mark.gpu(2))]
)
def test_map_equals_chainercv(devices, with_difficult):
    examples = noise_examples([5, 0, 3, 8, 1, 6, 7, 2, 4])
    if with_difficult:
        examples = [(*example, np.arange(len(example[2])) % 3 == 2) for example in examples]
    expected = evaluate(DetectionVOCEvaluator, toy_ssd(), examples, with_difficult)
    actual = evaluate(DetectionEvaluator, toy_ssd(), examples, with_difficult, devices=devices)
    assert expected["main/map"] > 0.001
    assert 0 < actual.pop("main/score_thresh") < 1
    assert actual == pytest.approx(expected, rel=1e-9, nan_ok=True)


@pytest.mark.parametrize("device", CPU_AND_GPU)
def test_detections_equal_predicts(device):
    imgs = [example[0] for example in noise_examples([0]) + noise_examples([0], shape=(90, 20))]
    model = toy_ssd()
    model.score_thresh = 0.3
    expected = list(zip(*model.predict(imgs), strict=True))
    assert all(len(label) for _, label, _ in expected)
    model.to_device(device)
    for ours, theirs in zip(detect(model, imgs), expected, strict=True):
        for actual, wanted in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(actual, wanted, atol=1e-3)


class FindsTheCorner(chainer.Link):
    def use_preset(self, preset):
        pass

    def predict(self, imgs):
        found = np.array([[0, 0, 9, 9]], "f"), np.array([1], "i"), np.array([0.9], "f")
        return [[array] * len(imgs) for array in found]


def test_another_detector_uses_its_own_predict():
    img, label = np.zeros((3, 20, 20), "f"), np.array([1], "i")
    examples = [(img, np.array([[0, 0, 9, 9]], "f"), label)] * 2
    report = evaluate(DetectionEvaluator, FindsTheCorner(), examples, devices="cpu,cpu")
    assert report["main/ap/b"] == pytest.approx(1)


def test_examples_without_boxes_are_refused():
    with pytest.raises(InputError, match=r"\(img, bbox, label\)"):
        evaluate(DetectionEvaluator, toy_ssd(), [(np.zeros((3, 9, 9), "f"), 1)])


def result(found, truth):
    bbox, truth = np.array(found, "f").reshape(-1, 4), np.array(truth, "f").reshape(-1, 4)
    detections = Detections(bbox, np.zeros(len(bbox), "i"), np.full(len(bbox), 0.9, "f"))
    return ImageResult((200, 200), detections, truth, np.zeros(len(truth), "i"))


def test_scores_worked_out_on_paper():
    # One of two objects is found, at an IoU of 0.72: a hit at 5 of COCO's 10 thresholds.
    results = [result([[10, 20, 60, 92]], [[10, 20, 60, 120]]), result([], [[0, 0, 50, 50]])]
    assert VOCScores(results, 2).map(use_07_metric=False) == pytest.approx(0.5)
    assert VOCScores(results, 2).map(use_07_metric=True) == pytest.approx(6 / 11)
    expected = {"map": 51 / 202, "map50": 51 / 101, "map75": 0, "map_medium": 51 / 202}
    expected.update(map_small=np.nan, map_large=np.nan)
    assert coco_scores(results, ["a", "b"]) == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize(("n_false", "expected"), [(99, 0.01), (100, 0)])
def test_coco_counts_the_best_100_of_each_class(n_false, expected):
    one = result([[0, 0, 50, 50]] + [[90, 90, 99, 99]] * (n_false + 5), [[0, 0, 50, 50]])
    one.found.score[0], one.found.label[-5:] = 0.5, 1
    assert coco_scores([one], ["a", "b"])["map"] == pytest.approx(expected)


def test_nothing_found_scores_zero_and_nothing_to_find_has_no_score():
    missed, empty = [result([], [[0, 0, 50, 50]])], [result([], [])]
    assert VOCScores(missed, 1).map(True) == coco_scores(missed, ["a"])["map"] == 0
    assert np.isnan([VOCScores(empty, 1).map(True), coco_scores(empty, ["a"])["map"]]).all()


def test_a_threshold_that_would_hide_detections_is_lowered_for_scoring():
    model, found = toy_ssd(), []
    for preset in ("evaluate", "visualize"):
        model.use_preset(preset)
        iterator = chainer.iterators.SerialIterator(noise_examples([1]), 1, False, False)
        evaluator = DetectionEvaluator(iterator, model, devices="cpu")
        found.append(evaluator.collect()[0][1].score)
        evaluator.finalize()
    assert found[0].min() < model.score_thresh == 0.6
    np.testing.assert_array_equal(*found)
