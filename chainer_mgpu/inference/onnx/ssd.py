"""All that an ONNX file has of SSD."""

from __future__ import annotations

from typing import Any

import numpy as np

from chainer_mgpu.detection.ssd.coder import MAX_LOG_SCALE, BoxCoder
from chainer_mgpu.inference.onnx.graph import Graph, floats, ints
from chainer_mgpu.inference.onnx.pipelines import Candidates, Description, picture_extent


def describe(model: Any) -> Description:
    coder = BoxCoder.of(model)
    facts = {
        "fit": "stretch",
        "interpolation": "linear",
        "mean": _mean(model).tolist(),
        "decoding": "ssd",
        "default_boxes": coder.default_bbox.round(4).tolist(),
        "variance": list(map(float, coder.variance)),
    }
    return Description(model.insize, model.insize, ["offsets", "logits"], facts)


def add_candidates(graph: Graph, picture: str, model: Any) -> Candidates:
    size = model.insize
    x = graph.add("Resize", picture, "", "", ints(1, 3, size, size), mode="linear")
    x = graph.add("Sub", x, _mean(model).reshape(1, 3, 1, 1))
    offsets, logits = (graph.add("Squeeze", output, ints(0)) for output in graph.add_network(x))
    xyxy = graph.add(
        "Gather", _decode(graph, offsets, BoxCoder.of(model)), ints(1, 0, 3, 2), axis=1
    )
    boxes = graph.add("Mul", graph.add("Div", xyxy, floats(size)), picture_extent(graph))
    scores = graph.columns(graph.add("Softmax", logits, axis=1), 1, model.n_fg_class + 1)
    return Candidates(boxes, graph.add("Transpose", scores))


def _mean(model: Any) -> np.ndarray:
    return np.broadcast_to(floats(model.mean).ravel(), 3)


def _decode(graph: Graph, offsets: str, coder: BoxCoder) -> str:
    center, size = coder.default_bbox[:, :2], coder.default_bbox[:, 2:]
    shift = graph.add("Mul", graph.columns(offsets, 0, 2), floats(coder.variance[0] * size))
    middle = graph.add("Add", shift, floats(center))
    log_scale = graph.add("Mul", graph.columns(offsets, 2, 4), floats(coder.variance[1]))
    scale = graph.add("Exp", graph.add("Min", log_scale, floats(MAX_LOG_SCALE)))
    half = graph.add("Mul", scale, floats(size / 2))
    corners = graph.add("Sub", middle, half), graph.add("Add", middle, half)
    return graph.add("Concat", *corners, axis=1)
