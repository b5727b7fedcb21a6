"""Exported files in ONNX Runtime, against Detector and Classifier."""

import json

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest
from PIL import Image

from chainer_mgpu import Classifier, Detector, InputError, RunError, classification, cli, detection
from chainer_mgpu.detection.ssd.networks import _Normalize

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
    ("compute", "error", "message"),
    [
        (lambda _, h: F.erf(h), InputError, "Erf, which cannot be exported"),
        (lambda _, h: h.array, InputError, "does not follow from its input"),
        (lambda _, h: h + np.sin(h.array * 9) * 5, RunError, "Nothing was exported"),
    ],
)
def test_what_would_be_wrong_is_not_written(compute, error, message, tmp_path):
    with pytest.raises(error, match=message):
        own_classifier(compute, tmp_path).export_onnx(tmp_path / "a.onnx")
    assert list(tmp_path.iterdir()) == []


def test_wrong_decoding_is_noticed(ssd, monkeypatch):
    from chainer_mgpu.inference.onnx import pipelines

    monkeypatch.setattr(pipelines, "MAX_LOG_SCALE", -1)
    with pytest.raises(RunError, match="the boxes of a test picture differ"):
        Detector.load(ssd, device="cpu").export_onnx(ssd / "a.onnx")


def test_the_weights_are_never_the_output(ssd, capsys):
    assert cli.main(["export", str(ssd), "--out", str(ssd / "model.npz")]) == 2
    assert "ends in .onnx" in capsys.readouterr().err
