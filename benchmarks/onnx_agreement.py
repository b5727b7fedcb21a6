"""Export every built-in model both ways, and compare each runtime with Chainer on photos.

python benchmarks/onnx_agreement.py PHOTO... [--runtimes onnxruntime opencv openvino]

The weights are random. The exit code is 1 if a runtime disagrees.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import chainer
import cv2
import numpy as np
import onnxruntime
from PIL import Image

import chainer_mgpu as mgpu
from chainer_mgpu.classification import models as classifiers
from chainer_mgpu.detection import models as detectors

CANDIDATES = 30  # about so many boxes of a photo are compared
LIMITS = {"boxes, px": 0.1, "scores": 1e-3, "probabilities": 1e-2}
NETWORK_LIMIT = 1e-4  # of an output's largest value


def in_onnxruntime(path, names):
    session = onnxruntime.InferenceSession(path)
    return lambda images: session.run(names, {"images": images})


def in_opencv(path, names):
    net = cv2.dnn.readNetFromONNX(path)

    def run(images):
        net.setInput(images)
        return net.forward(names)

    return run


def in_openvino(path, names):
    import openvino

    model = openvino.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda images: list(map(model(images).__getitem__, names))


RUNTIMES = {"onnxruntime": in_onnxruntime, "opencv": in_opencv, "openvino": in_openvino}


def load(name):
    """No array is constant, as a block whose last scale is zero would hide its other layers."""
    np.random.seed(0)
    if name in detectors.MODELS:
        row = detectors.MODELS[name]
        kind, size = mgpu.Detector, "416x300" if row.recipe.crop else row.size
        model = detectors.build_model(name, 3, size)
    else:
        kind, size = mgpu.Classifier, 224
        model = classifiers.build_model(name, 3)
    arrays = [param.array for param in model.params()]
    for link in model.links():
        if isinstance(link, chainer.links.BatchNormalization):
            arrays += [link.avg_mean, link.avg_var]
    for array in arrays:
        if array.ndim == 1:
            array += np.random.uniform(-0.1, 0.1, array.shape)
    return kind(model, {"label_names": list("abc"), "size": size}, Path(name))


def classifier_errors(classifier, session, pixels):
    (found,) = session.run(None, {"image": pixels})
    yield "probabilities", np.abs(found - classifier.predict(pixels).probabilities).max()


def detector_errors(detector, session, pixels):
    _, scores, _ = session.run(None, {"image": pixels, "score_thresh": np.float32([0])})
    best = np.sort(scores)[-2 * CANDIDATES : -CANDIDATES // 2]
    widest_gap = np.diff(best).argmax()
    threshold = best[widest_gap : widest_gap + 2].mean(keepdims=True)
    boxes, scores, labels = session.run(None, {"image": pixels, "score_thresh": threshold})
    expected = detector.predict(pixels, threshold.item())
    if len(expected) != len(boxes):
        yield "boxes, px", np.inf
    for xyxy, score, label in zip(expected.xyxy, expected.score, expected.label, strict=True):
        distance = np.where(labels == label, np.abs(boxes - xyxy).max(axis=1), np.inf)
        yield "boxes, px", distance.min()
        yield "scores", abs(scores[distance.argmin()] - score)


def compare_whole_file(loaded, path, photos):
    """Yields what is compared, its largest error, and its limit."""
    loaded.export_onnx(path)
    session, errors = onnxruntime.InferenceSession(path), {}
    compare = detector_errors if loaded.task == "detector" else classifier_errors
    for pixels in photos:
        for what, error in compare(loaded, session, pixels):
            errors.setdefault(what, []).append(error)
    for what, values in errors.items():
        yield f"whole file, {what}", np.max(values), LIMITS[what]


def compare_network(loaded, path, photos, runtimes):
    loaded.export_onnx(path, network_only=True)
    facts = json.loads(Path(f"{path}.json").read_text())
    size = facts["width"], facts["height"]
    images = cv2.dnn.blobFromImages([p.astype(np.float32) for p in photos], 1, size, facts["mean"])
    with chainer.using_config("train", False), chainer.no_backprop_mode():
        outputs = loaded.model(images)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    expected = [output.array for output in outputs]
    names = [output.name for output in onnxruntime.InferenceSession(path).get_outputs()]
    for runtime in runtimes:
        run, errors = RUNTIMES[runtime](str(path), names), []
        for count in (len(photos), 1):
            for found, whole in zip(run(images[:count]), expected, strict=True):
                np.testing.assert_equal(found.shape, whole[:count].shape)
                errors.append(np.abs(found - whole[:count]).max() / np.abs(whole).max())
        yield f"network in {runtime}", np.max(errors), NETWORK_LIMIT


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", nargs="+")
    models = [*classifiers.MODELS, *detectors.MODELS]
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    parser.add_argument(
        "--runtimes", nargs="+", choices=RUNTIMES, default=["onnxruntime", "opencv"]
    )
    args = parser.parse_args()
    photos = [np.asarray(Image.open(path).convert("RGB")) for path in args.photos]
    print(f"ONNX Runtime {onnxruntime.__version__}, OpenCV {cv2.__version__}")
    n_failed = 0
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            loaded, path = load(name), Path(folder, "model.onnx")
            rows = [*compare_whole_file(loaded, path, photos)]
            rows += compare_network(loaded, path, photos, args.runtimes)
        for what, error, limit in rows:
            agrees = error <= limit
            n_failed += not agrees
            print(f"{'ok' if agrees else 'FAIL':<5}{name:<14}{what:<28}{error:.1e}", flush=True)
    return int(n_failed > 0)


if __name__ == "__main__":
    sys.exit(main())
