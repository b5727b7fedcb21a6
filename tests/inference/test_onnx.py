"""Exported files in ONNX Runtime, against Detector and Classifier."""

import json
from pathlib import Path

import chainer
import chainer.functions as F
import chainer.links as L
import cv2
import numpy as np
import pytest
from PIL import Image

from chainer_mgpu import Classifier, Detector, InputError, RunError, classification, cli, detection
from chainer_mgpu.detection.ssd.networks import _Normalize
from tests.experiment.scripts import read_json

from .conftest import edit_settings

onnxruntime = pytest.importorskip("onnxruntime")


def open_session(path):
    return onnxruntime.InferenceSession(path.read_bytes(), providers=["CPUExecutionProvider"])


def pictures_from(photo):
    with Image.open(photo) as image:
        sizes = [image.size, (601, 333), (16, 16), (96, 40), (9, 1)]
        return [np.asarray(image.resize(size)) for size in sizes]


class Layers(chainer.Chain):
    def __init__(self, compute):
        super().__init__()
        self.compute = compute
        with self.init_scope():
            self.conv = L.Convolution2D(3, 4, 3, pad=2, dilate=2)
            self.norm = _Normalize(4, initial=2)
            self.fc = L.Linear(3)

    def forward(self, x):
        return self.fc(self.compute(self, self.conv(x / 64)))


def own_classifier(compute, tmp_path):
    np.random.seed(0)
    net = classification.build_model("cnn", 3, 15, network=lambda *_: Layers(compute))
    return Classifier(net, {"label_names": list("abc"), "size": 15}, tmp_path / "model.npz")


def test_a_released_detector_exports_with_all_of_its_steps(ssd, photo):
    edit_settings(ssd, label_names=["丸", 'a "b"', "c"], pixel_range=[0, 4095])
    assert cli.main(["export", str(ssd), "--best"]) == 0
    session = open_session(ssd / "best_model.onnx")
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["label_names"]) == ["丸", 'a "b"', "c"]
    assert json.loads(metadata["pixel_range"]) == [0, 4095]
    detector, n_found = Detector.load(ssd, best=True, device="cpu"), 0
    for pixels in pictures_from(photo)[:4]:
        for threshold in (0.15, 1):
            feed = {"image": pixels, "score_thresh": np.float32([threshold])}
            boxes, scores, labels = session.run(["boxes", "scores", "labels"], feed)
            expected = detector.predict(pixels, threshold)
            np.testing.assert_allclose(boxes, expected.xyxy, atol=0.02)
            np.testing.assert_allclose(scores, expected.score, atol=1e-4)
            assert labels.tolist() == expected.label.tolist()
            n_found += len(labels)
    assert n_found >= 4


@pytest.mark.parametrize("device", ["cpu", pytest.param(1, marks=pytest.mark.gpu(2))])
def test_a_released_classifier_exports_and_resizes_as_pillow_does(classifier, photo, device):
    loaded = Classifier.load(classifier, device=device)
    loaded.export_onnx(classifier / "new" / "a.onnx")
    session = open_session(classifier / "new" / "a.onnx")
    for pixels in pictures_from(photo):
        (found,) = session.run(["probabilities"], {"image": pixels})
        np.testing.assert_allclose(found, loaded.predict(pixels).probabilities, atol=2e-3)


def test_the_resnet_detector_exports_at_a_size_that_its_strides_do_not_divide(tmp_path):
    np.random.seed(0)
    model = detection.build_model("ssd-resnet18", 2, 72)
    settings = {"label_names": ["a", "b"], "size": 72}
    Detector(model, settings, tmp_path / "model.npz").export_onnx(tmp_path / "a.onnx")
    outputs = open_session(tmp_path / "a.onnx").get_outputs()
    assert [output.name for output in outputs] == ["boxes", "scores", "labels"]


@pytest.mark.parametrize(
    "compute",
    [
        lambda net, h: F.max_pooling_2d(net.norm(h), 2),
        lambda _, h: F.average_pooling_2d(F.leaky_relu(h, 0.3), 3, 2, 1),
        lambda _, h: F.concat([1 - F.tanh(h), -h * F.sigmoid(h), 2 / (F.clipped_relu(h, 1.0) + 1)]),
        lambda _, h: F.squeeze(F.expand_dims(F.softmax(F.dropout(h) - h * h), 1), 1),
    ],
)
def test_the_functions_of_vgg_and_of_users_networks_export(compute, photo, tmp_path):
    loaded, pixels = own_classifier(compute, tmp_path), pictures_from(photo)[0]
    loaded.export_onnx(tmp_path / "a.onnx")
    (found,) = open_session(tmp_path / "a.onnx").run(None, {"image": pixels})
    np.testing.assert_allclose(found, loaded.predict(pixels).probabilities, atol=2e-3)


@pytest.mark.parametrize(
    ("compute", "message"),
    [
        (lambda _, h: F.cumprod(h, 1), "test_onnx.py, line .*: Cumprod cannot be exported"),
        (lambda _, h: h.array * 2, "LinearFunction is given a value that forward computes outside"),
        (lambda _, h: h + np.sin(h.array * 9) * 5, "Add is given a value"),
    ],
)
@pytest.mark.parametrize("network_only", [False, True])
def test_what_would_be_wrong_is_not_written(compute, message, network_only, tmp_path):
    with pytest.raises(InputError, match=message):
        own_classifier(compute, tmp_path).export_onnx(tmp_path / "a.onnx", network_only)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("network_only", [False, True])
def test_wrong_decoding_is_noticed(ssd, network_only, monkeypatch):
    monkeypatch.setattr("chainer_mgpu.inference.onnx.ssd.MAX_LOG_SCALE", -1)
    with pytest.raises(RunError, match="the boxes of a test picture differ"):
        Detector.load(ssd, device="cpu").export_onnx(ssd / "a.onnx", network_only)


def test_a_tiled_runs_file_gives_a_windows_objects_and_refuses_any_other_picture(ssd, photo):
    edit_settings(ssd, tile=96)
    detector = Detector.load(ssd, device="cpu")
    for head in detector.model.multibox.loc:  # so that some centres leave the window
        head.b.array[::4] -= 7
    detector.export_onnx(ssd / "a.onnx")
    session, (whole, *_) = open_session(ssd / "a.onnx"), pictures_from(photo)
    feed = {"image": whole[:96, :96].copy(), "score_thresh": np.float32([0.02])}
    expected = detector.predict(feed["image"], 0.02)
    np.testing.assert_allclose(session.run(["boxes"], feed)[0], expected.xyxy, atol=0.02)
    detector.model.tile = None
    assert 0 < len(expected) < len(detector.predict(feed["image"], 0.02))
    with pytest.raises(Exception, match="Expected: 96"):
        session.run(None, feed | {"image": np.tile(feed["image"], (2, 1, 1))})


@pytest.mark.parametrize("flags", [[], ["--network-only"]])
def test_no_file_holds_a_path_of_this_machine(ssd, flags):
    assert cli.main(["export", str(ssd), *flags]) == 0
    for path in ssd.glob("*.onnx*"):
        content = path.read_bytes()
        assert b'"model": "model.npz"' in content
        for folder in (
            ssd.parent,
            Path(chainer.__file__).parents[2],
            Path(cli.__file__).parents[2],
        ):
            assert folder.as_posix().encode() not in content.replace(b"\\\\", b"/")


@pytest.mark.parametrize(("name", "size"), [("resnet18", 32), ("ssd-resnet18", 72), ("own", 15)])
def test_a_network_alone_takes_one_batch_after_another_in_opencv(name, size, tmp_path):
    np.random.seed(0)
    settings = {"label_names": list("abc"), "size": size}
    if name == "own":
        loaded = own_classifier(lambda _, h: h - F.mean(h, (1, 2, 3), keepdims=True), tmp_path)
    elif name == "resnet18":
        loaded = Classifier(classification.build_model(name, 3), settings, tmp_path / "model.npz")
    else:
        loaded = Detector(detection.build_model(name, 3, size), settings, tmp_path / "model.npz")
    for param in loaded.model.params():
        param.array += 0.01 * (param.ndim == 1)  # a residual block starts with a scale of zero
    loaded.export_onnx(tmp_path / "a.onnx", network_only=True)

    session = open_session(tmp_path / "a.onnx")
    assert [(x.name, x.shape) for x in session.get_inputs()] == [("images", ["N", 3, size, size])]
    metadata = session.get_modelmeta().custom_metadata_map
    facts = read_json(tmp_path / "a.onnx.json")
    assert {key: json.loads(text) for key, text in metadata.items()} == facts
    net = cv2.dnn.readNetFromONNX(np.fromfile(tmp_path / "a.onnx", np.uint8))
    for count in (3, 1):
        images = np.random.uniform(0, 255, (count, 3, size, size)).astype(np.float32)
        with chainer.using_config("train", False):
            expected = loaded.model(images)
        net.setInput(images)
        found = net.forward([output.name for output in session.get_outputs()])
        for ours, theirs in zip(found, expected if len(found) > 1 else [expected], strict=True):
            np.testing.assert_allclose(ours, theirs.array, atol=1e-4 * np.abs(theirs.array).max())


def test_the_weights_are_never_the_output(ssd, capsys):
    assert cli.main(["export", str(ssd), "--out", str(ssd / "model.npz")]) == 2
    assert "ends in .onnx" in capsys.readouterr().err
