"""Builds a model's ONNX file, and gives it out only if ONNX Runtime agrees with Chainer on it."""

from __future__ import annotations

import copy
import json
from typing import Any

import numpy as np
import onnx
import onnxruntime

from chainer_mgpu._results.trained import describe_model
from chainer_mgpu.classification.evaluator import probabilities_of
from chainer_mgpu.classification.transform import resize
from chainer_mgpu.detection.boxes import suppress_by_class
from chainer_mgpu.detection.detecting import Detections, detect
from chainer_mgpu.detection.drawing import clip_to_picture
from chainer_mgpu.errors import RunError
from chainer_mgpu.inference.onnx import pipelines
from chainer_mgpu.inference.onnx.graph import Graph

_SCORE_TOLERANCE = 2e-3
_PIXEL_TOLERANCE = 2  # levels: each of the two passes of a resize may round the other way
_BOX_TOLERANCE = 2e-3  # of the input's side
_CANDIDATES = 200  # on which suppression is checked


def checked_file(loaded: Any) -> bytes:
    model, size, graph = loaded.model, loaded.settings["size"], Graph()
    if model.xp is not np:
        model = copy.deepcopy(model)
        model.to_device("@numpy")
    if loaded.task == "classifier":
        resized = pipelines.add_classifier(graph, model, size)
        content = _serialized(graph, loaded)
        graph.output("resized", resized, np.float32, [1, 3, size, size])
        _check_classifier(_session(_serialized(graph, loaded)), model, size)
        return content

    bbox, scores = pipelines.add_detector(graph, model)
    content = _serialized(graph, loaded)
    graph.output("all_boxes", bbox, np.float32, ["default_boxes", 4])
    graph.output("all_scores", scores, np.float32, ["classes", "default_boxes"])
    _check_detector(_session(_serialized(graph, loaded)), model)
    return content


def _serialized(graph: Graph, loaded: Any) -> bytes:
    facts = {
        "label_names": loaded.label_names,
        "pixel_range": loaded.pixel_range,
        "tile": loaded.settings.get("tile"),
        "source": describe_model(loaded.path) | {"model": loaded.path.name},
    }
    metadata = {key: json.dumps(value) for key, value in facts.items() if value is not None}
    model = graph.to_model(loaded.task, metadata)
    onnx.checker.check_model(model)
    return model.SerializeToString()


def _session(content: bytes) -> Any:
    return onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])


def _pictures(size: int) -> list[np.ndarray]:
    """Coloured patches with grain: one picture that is scaled down, and one that is scaled up."""
    random, pictures = np.random.RandomState(0), []
    for height, width in ((2 * size + 3, 3 * size // 2), (size // 2, 3 * size // 4)):
        patches = random.randint(216, size=(7, 7, 3))
        smooth = patches[np.arange(height) * 7 // height][:, np.arange(width) * 7 // width]
        pictures.append((smooth + random.randint(40, size=smooth.shape)).astype(np.uint8))
    return pictures


def _check_classifier(session: Any, net: Any, size: int) -> None:
    """Resizing is checked on its own, as a network may make much of one level of rounding."""
    for pixels in _pictures(size):
        found, (resized,) = session.run(["probabilities", "resized"], {"image": pixels})
        _require_close("resized pixels", resized, resize(pixels, size), _PIXEL_TOLERANCE)
        (expected,) = probabilities_of(net, [resized.astype(np.uint8)])
        _require_close("probabilities", found, expected, _SCORE_TOLERANCE)


def _check_detector(session: Any, model: Any) -> None:
    """Suppression is checked on its own, as rounding may change which of two equal boxes stays."""
    unfiltered = copy.copy(model)
    unfiltered.score_thresh, unfiltered.nms_thresh, unfiltered.tile = 0, None, None
    for pixels in _pictures(model.insize):
        shape = pixels.shape[:2]
        feed = {"image": pixels, "score_thresh": np.ones(1, np.float32)}
        bbox, scores = session.run(["all_boxes", "all_scores"], feed)
        (expected,) = detect(unfiltered, [pixels.transpose(2, 0, 1)], None)
        _require_close("scores", scores.ravel(), expected.score, _SCORE_TOLERANCE)
        shares = expected.bbox[: len(bbox)] / (shape * 2)
        _require_close("boxes", (bbox / model.insize).clip(0, 1), shares.clip(0, 1), _BOX_TOLERANCE)

        feed["score_thresh"] = np.sort(scores, axis=None)[-_CANDIDATES:][:1]
        xyxy, score, label = session.run(["boxes", "scores", "labels"], feed)
        kept = _suppress(bbox, scores, feed["score_thresh"][0], model.nms_thresh)
        kept = clip_to_picture(kept._replace(bbox=kept.bbox / model.insize * (shape * 2)), shape)
        _require_close("labels", label, kept.label, 0)
        _require_close("kept scores", score, kept.score, _SCORE_TOLERANCE)
        _require_close("kept boxes", xyxy, kept.bbox[:, [1, 0, 3, 2]], 0.1)


def _suppress(bbox: np.ndarray, scores: np.ndarray, lowest: float, thresh: float) -> Detections:
    label, index = np.nonzero(scores > lowest)
    candidates = Detections(bbox[index], label, scores[label, index])
    rank = np.argsort(-candidates.score, kind="stable").argsort()  # ONNX gives ties to the first
    return candidates.select(suppress_by_class(candidates.bbox, label, -rank, thresh))


def _require_close(what: str, found: np.ndarray, expected: np.ndarray, tolerance: float) -> None:
    if found.shape != expected.shape:
        difference = f"have the shape {found.shape}, not {expected.shape}"
    elif not np.allclose(found, expected, rtol=0, atol=tolerance):
        difference = f"differ by up to {np.abs(found - expected).max():.3g}"
    else:
        return
    raise RunError(
        f"Nothing was exported: in ONNX Runtime {onnxruntime.__version__}, the {what} of a test "
        f"picture {difference}. A network of your own must compute with Chainer's functions "
        "alone. For a built-in one, try another version of onnxruntime."
    )
