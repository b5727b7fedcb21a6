"""Compare a whole file, from picture to results, with what the package's own code gives."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import onnxruntime

from chainer_mgpu.classification.evaluator import probabilities_of
from chainer_mgpu.classification.transform import resize
from chainer_mgpu.detection import tiles
from chainer_mgpu.detection.boxes import suppress_by_class
from chainer_mgpu.detection.detecting import Detections, detect
from chainer_mgpu.detection.drawing import clip_to_picture
from chainer_mgpu.errors import RunError
from chainer_mgpu.inference.onnx.graph import Graph
from chainer_mgpu.inference.onnx.pipelines import Candidates, Description

_SCORE_TOLERANCE = 2e-3
_PIXEL_TOLERANCE = 2  # levels: each of the two passes of a resize may round the other way
_BOX_TOLERANCE = 2e-3  # of the picture's side
_CANDIDATES = 200  # on which suppression is checked
_SWAP_X_AND_Y = [1, 0, 3, 2]


def check_classifier(graph: Graph, resized: str, net: Any, description: Description) -> None:
    """Resizing is checked on its own, as a network may make much of one level of rounding."""
    session = _session(graph, resized)
    for pixels in _pictures(description):
        found, (x,) = session.run(["probabilities", resized], {"image": pixels})
        _require_close("resized pixels", x, resize(pixels, description.width), _PIXEL_TOLERANCE)
        (expected,) = probabilities_of(net, [x.astype(np.uint8)])
        _require_close("probabilities", found, expected, _SCORE_TOLERANCE)


def check_detector(
    graph: Graph, found: Candidates, model: Any, description: Description, tile: int | None
) -> None:
    """Suppression is checked on its own, as rounding may change which of two equal boxes stays."""
    session, unfiltered = _session(graph, *filter(None, found)), copy.copy(model)
    unfiltered.score_thresh, unfiltered.nms_thresh, unfiltered.tile = 0, None, None
    for pixels in _pictures(description, tile):
        shape = pixels.shape[:2]
        feed = {"image": pixels, "score_thresh": np.ones(1, np.float32)}
        xyxy, all_scores = session.run([found.boxes, found.scores], feed)
        bbox = xyxy[:, _SWAP_X_AND_Y]
        img = pixels.transpose(2, 0, 1)
        if found.resized:  # checked on its own, as a classifier's is
            ((img,),) = session.run([found.resized], feed)
            resized = model.coder.fitting.resize(pixels).transpose(2, 0, 1)
            _require_close("resized pixels", img, resized, _PIXEL_TOLERANCE)
        (expected,) = detect(unfiltered, [img], None)
        _require_close("scores", all_scores.ravel(), expected.score, _SCORE_TOLERANCE)
        ours = (bbox / (shape * 2)).clip(0, 1)
        theirs = (expected.bbox[: len(bbox)] / (img.shape[1:] * 2)).clip(0, 1)
        _require_close("boxes", ours, theirs, _BOX_TOLERANCE)

        feed["score_thresh"] = np.sort(all_scores, axis=None)[-_CANDIDATES:][:1]
        xyxy, score, label = session.run(["boxes", "scores", "labels"], feed)
        kept = _suppress(bbox, all_scores, feed["score_thresh"][0], model.nms_thresh)
        if tile:
            kept = kept.select(tiles.belongs_to_window(kept.bbox, (0, 0), tile, shape))
        kept = clip_to_picture(kept, shape)
        _require_close("labels", label, kept.label, 0)
        _require_close("kept scores", score, kept.score, _SCORE_TOLERANCE)
        _require_close("kept boxes", xyxy, kept.bbox[:, _SWAP_X_AND_Y], 0.1)


def _session(graph: Graph, *also: str) -> Any:
    content = graph.to_model("checked", also).SerializeToString()
    return onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])


def _pictures(network: Description, tile: int | None = None) -> list[np.ndarray]:
    """Coloured patches with grain: a window, or one picture to scale down and one to scale up."""
    large = 2 * network.height + 3, 3 * network.width // 2
    small = network.height // 2, 3 * network.width // 4
    random, pictures = np.random.RandomState(0), []
    for height, width in [(tile, tile)] if tile else [large, small]:
        patches = random.randint(216, size=(7, 7, 3))
        smooth = patches[np.arange(height) * 7 // height][:, np.arange(width) * 7 // width]
        pictures.append((smooth + random.randint(40, size=smooth.shape)).astype(np.uint8))
    return pictures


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
        f"picture {difference}. A network of your own must leave preparing and decoding to "
        "this package. For a built-in one, try another version of onnxruntime."
    )
