"""What eval.py writes: thresholds, confusions and the page."""

import shutil
import tracemalloc

import lxml.html
import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from chainer_mgpu import classification, detection
from chainer_mgpu.detection.detecting import Detections
from chainer_mgpu.detection.scoring.matching import score_thresholds
from chainer_mgpu.detection.scoring.metrics import (
    ImageResult,
    VOCScores,
    coco_document,
    coco_scores,
)
from tests.detection.helpers import random_boxes
from tests.experiment.scripts import call_script, read_json

NAMES = ["<script>alert(1)</script>", '丸 "&amp;']
PATH = '"><img src=x onerror=alert(1)>.jpg'


class Pictures:
    def path(self, i):
        return PATH

    def read_pixels(self, i):
        return np.zeros((100, 100, 3), np.uint8)


def box(position):
    return [0, 20 * position, 10, 20 * position + 10]


def assert_is_plain_page(path):
    page = lxml.html.parse(str(path)).getroot()
    assert all(text in page.text_content() for text in [*NAMES, PATH])
    assert page.xpath("//script | //link | //@onerror | //@href") == []
    assert {source[:11] for source in page.xpath("//@src")} == {"data:image/"}


def test_a_detectors_figures_are_those_worked_out_on_paper(tmp_path):
    # A hit, its double, a hit on a difficult object, the wrong class, a weak hit, weaker noise.
    found = Detections(
        np.float32([box(0), box(0), box(3), box(1), box(2), box(4)]),
        np.int32([0, 0, 0, 0, 1, 1]),
        np.float32([0.92, 0.82, 0.72, 0.62, 0.22, 0.17]),
    )
    truth = np.float32([box(0), box(1), box(2), box(3)]), np.int32([0, 1, 1, 0])
    result = ImageResult((100, 100), found, *truth, np.array([0, 0, 0, 1], bool))
    assert "threshold 0.2 gives" in detection.write_report(tmp_path, [result], NAMES, Pictures())
    metrics = read_json(tmp_path / "metrics.json")
    first, second = metrics["thresholds"]["classes"].values()
    at = metrics["thresholds"]["values"].index(0.2)
    assert [first[key][at] for key in ("precision", "recall", "f1")] == [0.333333, 1, 0.5]
    assert [second[key][at] for key in ("precision", "recall", "f1")] == [1, 0.5, 0.666667]
    assert (first["best"], second["best"], second["precision"][-1]) == (0.9, 0.2, None)
    assert metrics["confusion"] == [[1, 0, 0], [1, 1, 0], [1, 0, 0]]
    assert_is_plain_page(tmp_path / "report.html")


def test_thresholds_lie_on_chainercvs_curves():
    random, results = np.random.RandomState(0), []
    for count in (0, 5, 9, 14):
        bbox, label = random_boxes(random, count, 100)
        moved = np.tile(bbox, (2, 1)) + random.normal(0, 2, (2 * count, 4)).astype(np.float32)
        found = Detections(moved, np.tile(label, 2), random.rand(2 * count).astype(np.float32))
        results.append(ImageResult((100, 100), found, bbox, label, random.rand(count) < 0.2))
    counted = np.concatenate([result.label[~result.is_difficult] for result in results])
    ours, stock = score_thresholds(results, np.bincount(counted)), VOCScores(results, 3)
    for label in range(3):
        scores = np.concatenate([r.found.score[r.found.label == label] for r in results])
        for position, threshold in ((1, 0.1), (9, 0.5)):
            last = np.count_nonzero(scores >= threshold) - 1
            expected = stock.precision[label][last], stock.recall[label][last]
            assert ours.by_class[label, position, :2] == pytest.approx(expected)


def test_a_detector_that_finds_nothing_gets_no_threshold(tmp_path):
    nothing = Detections(np.zeros((0, 4), np.float32), np.int32([]), np.float32([]))
    result = ImageResult((100, 100), nothing, nothing.bbox, nothing.label)
    found = Detections(np.float32([box(0)]), np.int32([0]), np.float32([0.9]))
    detection.write_report(tmp_path, [ImageResult((100, 100), found, *found[:2])], NAMES)
    assert (tmp_path / "precision_recall.png").exists()
    (tmp_path / "precision_recall_2.png").write_bytes(b"a plot of the user's")
    assert "none to recommend" in detection.write_report(tmp_path, [result], NAMES, Pictures())
    assert read_json(tmp_path / "metrics.json")["thresholds"]["best"] is None
    assert [path.name for path in tmp_path.glob("prec*")] == ["precision_recall_2.png"]


def test_a_classifiers_page_keeps_names_as_text(tmp_path):
    rare = np.array([0.02, 0.12, 0.17, 0.92])
    scores = classification.Scores(np.log([1 - rare, rare]).T, [0, 0, 1, 1])
    text = classification.write_report(tmp_path, scores, NAMES, Pictures())
    assert f"The F1 of {NAMES[1]} is highest at a probability threshold of 0.15." in text
    assert read_json(tmp_path / "metrics.json")["classes"][NAMES[1]]["f1"] == pytest.approx(2 / 3)
    assert_is_plain_page(tmp_path / "report.html")


def test_many_classes_need_no_square_of_memory(tmp_path, monkeypatch):
    names = [f"class {i}" for i in range(4000)]
    scores = classification.Scores(np.random.RandomState(0).rand(2, 4000), [3999, 0])
    # Rendering is slow under tracemalloc.
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda _, file, **__: None)
    tracemalloc.start()
    classification.write_report(tmp_path, scores, names, Pictures())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4000**2 * 8
    assert read_json(tmp_path / "metrics.json")["confusion"] is None


def test_each_model_keeps_its_own_figures(classifier):
    (checkpoint,) = classifier.glob("*.ckpt")
    for arguments in ([classifier], [classifier, "--best"], [checkpoint]):
        assert call_script("classifier/eval.py", *arguments, "-d", "cpu", "--workers", 0) == 0
    models = {p.parent.name: read_json(p)["model"] for p in classifier.glob("eval-*/metrics.json")}
    assert models == {
        "eval-val": "分類/model.npz",
        "eval-val-best": "分類/best_model.npz",
        f"eval-val-{checkpoint.stem}": f"分類/{checkpoint.name}",
    }


def test_no_file_to_send_holds_an_absolute_path(ssd, classifier, photo, tmp_path):
    (tmp_path / "bad.jpg").touch()
    quick = "-d", "cpu", "--workers", 0
    for task, result in (("ssd", ssd), ("classifier", classifier)):
        assert call_script(f"{task}/eval.py", result, *quick) == 0
        pictures = shutil.copy(photo, tmp_path), tmp_path / "bad.jpg"
        assert call_script(f"{task}/predict.py", result, *pictures, *quick) == 2
        for name in (
            "eval-val/report.html",
            "eval-val/metrics.json",
            "predictions/predictions.json",
        ):
            assert tmp_path.parent.name not in (result / name).read_text(encoding="utf-8")
    assert ": JPEGImages/val_0" in (ssd / "eval-val/report.html").read_text(encoding="utf-8")
    rows = read_json(classifier / "predictions/predictions.json")
    assert [row["path"] for row in rows] == ["val_000.jpg", "bad.jpg"]


def test_a_crowded_picture_scores_as_with_no_limit_on_detections():
    random = np.random.RandomState(0)
    corners = random.uniform(0, 150, (160, 2))  # so close that some compete for a detection
    bbox = np.float32(np.hstack((corners, corners + random.uniform(20, 40, (160, 2)))))
    label, difficult = np.int32(np.arange(160) % 8 == 0), np.arange(160) % 50 == 1
    guesses = np.tile(bbox, (2, 1)) + random.normal(0, 2, (320, 4)).astype(np.float32)
    found = Detections(guesses, np.tile(label, 2), np.float32(random.permutation(320) / 320))
    indexes = COCO(), COCO()
    for index, objects, field in zip(
        indexes, [(bbox, label, difficult), found], ["iscrowd", "score"], strict=True
    ):
        index.dataset = coco_document([{"id": 1}], NAMES, [objects], field)
        index.createIndex()
    unlimited = COCOeval(*indexes, iouType="bbox")
    unlimited.params.maxDets = [320]
    unlimited.evaluate()
    unlimited.accumulate()
    precision = unlimited.eval["precision"][..., 0, 0]
    scores = coco_scores([ImageResult((200, 200), found, bbox, label, difficult)], NAMES)
    assert (scores["map"], scores["map50"]) == pytest.approx(
        (precision.mean(), precision[0].mean())
    )
