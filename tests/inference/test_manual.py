"""The code that the manual shows: its calls of a trained model, and users' own networks."""

import re
import runpy
import shutil
import textwrap
from pathlib import Path

import cv2
import numpy as np
import pytest

from chainer_mgpu import Classifier, Detector, InputError, cli, detection
from tests.classification.pictures import write_red_and_blue
from tests.experiment.scripts import call_script, read_json

from .conftest import edit_settings

pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore::chainer_mgpu.MgpuWarning")

ROOT = Path(__file__).parents[2]


def run_deploying_page():
    """Its blocks need trained models, so they are marked py, which tests/test_docs.py leaves."""
    page = (ROOT / "docs/deploying.rst").read_text(encoding="utf-8")
    names = {}
    for block in re.findall(r"code-block:: py\n((?:\n|    .*\n)+)", page):
        exec(textwrap.dedent(block), names)
    return names


def test_the_manuals_onnx_calls_give_the_detectors_results(
    ssd, classifier, photo, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copy(photo, "photo.jpg")
    shutil.copytree(classifier, "result/photos")
    assert cli.main(["export", shutil.copytree(ssd, "result/parts")]) == 0
    assert cli.main(["export", "result/parts", "--network-only"]) == 0
    page = run_deploying_page()
    assert len(page["found"]) > 0
    np.testing.assert_allclose(page["boxes"], page["found"].xyxy, atol=0.02)

    objects = sorted(page["objects"], key=lambda found: -found[1])
    expected = page["detector"].predict("photo.jpg")
    order = np.argsort(-expected.score)
    assert [name for name, _, _ in objects] == [expected.names[i] for i in order] != []
    np.testing.assert_allclose([score for _, score, _ in objects], expected.score[order], atol=1e-3)
    np.testing.assert_allclose([box for _, _, box in objects], expected.xyxy[order], atol=0.1)

    tile = len(page["image"])
    large = np.tile(page["image"], (2, 3, 1))
    edit_settings(ssd, tile=tile)
    expected = Detector.load(ssd, device="cpu").predict(large, 0.3)
    boxes, scores, labels = page["detect_in_windows"](page["session"], large, tile, 0.3, 0.45)
    assert len(expected) >= 6
    np.testing.assert_allclose(np.sort(scores), np.sort(expected.score), atol=1e-4)
    for xyxy, label in zip(expected.xyxy, expected.label, strict=True):
        # The file clips a box to its window, and Detector only to the picture.
        assert np.abs(boxes[labels == label] - xyxy).max(axis=1).min() < 0.1 * tile
    assert page["detect_in_windows"](page["session"], large, tile, 1, 0.45)[0].shape == (0, 4)

    np.random.seed(0)
    model = detection.build_model("fpn-resnet18", 3, "96x64")
    detector = Detector(
        model, {"label_names": list("abc"), "size": "96x64"}, tmp_path / "model.npz"
    )
    detector.export_onnx("fpn.onnx", network_only=True)
    expected = detector.predict("photo.jpg", score_thresh=0.005)
    net, facts = cv2.dnn.readNetFromONNX("fpn.onnx"), read_json(tmp_path / "fpn.onnx.json")
    xywh, scores = page["decode_fpn"](net, facts, page["image"], np.array([96, 64]), page["extent"])
    xyxy = np.hstack((xywh[:, :2], xywh[:, :2] + xywh[:, 2:])).clip(0, np.tile(page["extent"], 2))
    assert len(expected) > 3
    for box, label, score in zip(expected.xyxy, expected.label, expected.score, strict=True):
        is_same_box = np.abs(xyxy - box).max(axis=1) < 0.05
        assert np.abs(scores[is_same_box, label] - score).min() < 1e-5


@pytest.mark.parametrize("devices", ["cpu", pytest.param("0,1", marks=pytest.mark.gpu(2))])
@pytest.mark.parametrize(
    ("task", "kind", "transform"),
    [("ssd", Detector, "add_noise"), ("classifier", Classifier, "turn")],
)
def test_a_users_network_and_augmentation_go_through_every_step(
    task, kind, transform, devices, frozen, photo, tmp_path
):
    data = (
        frozen / "ssd/out/generated-data" if task == "ssd" else write_red_and_blue(tmp_path / "d")
    )
    custom = ROOT / "examples" / task / "custom.py"
    network = "--network", f"{custom}:build"
    flags = *network, "--devices", devices, "--workers", 0
    recipe = "--data", data, "--size", 64, "--iteration", 2, "--batchsize", 2
    out = tmp_path / "out"
    own = "--transform", f"{custom}:{transform}"
    assert call_script(f"{task}/train.py", *recipe, *flags, *own, "--out", out) == 0
    assert call_script(f"{task}/train.py", *recipe, *flags, "--out", tmp_path / "plain") == 0
    losses = [read_json(tmp_path / name / "log")[-1]["main/loss"] for name in ("out", "plain")]
    assert losses[0] != losses[1]
    resnet = "--model", "ssd-resnet18" if task == "ssd" else "resnet18"  # whose recipe freezes
    tuning = *resnet, "--pretrained", out, "--out", tmp_path / "tuned"
    assert call_script(f"{task}/train.py", *recipe, *flags, *tuning) == 0

    assert call_script(f"{task}/eval.py", out, *flags) == 0
    assert call_script(f"{task}/predict.py", out, photo, *flags) == 0
    assert cli.main(["export", str(out), *network]) == 0
    assert cli.main(["export", str(out), *network, "--network-only"]) == 0
    with pytest.raises(InputError, match="runs no code"):
        kind.load(out)
    loaded = kind.load(out, device="cpu", network=runpy.run_path(str(custom))["build"])
    with np.load(out / "model.npz") as saved:
        for name, param in getattr(loaded.model, "net", loaded.model).namedparams():
            np.testing.assert_array_equal(param.array, saved[name[1:]])
