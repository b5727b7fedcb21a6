"""All that an ONNX file has of the FPN detectors."""

from __future__ import annotations

from typing import Any

import numpy as np

from chainer_mgpu.detection.fpn.coder import MAX_LOG_DISTANCE, STRIDES, places
from chainer_mgpu.inference.onnx.graph import Graph, floats, ints
from chainer_mgpu.inference.onnx.pipelines import Candidates, Description, add_smooth_resize


def describe(model: Any) -> Description:
    fitting = model.coder.fitting
    facts = {
        "fit": "letterbox",
        "interpolation": "linear-antialiased",
        "fill": list(fitting.mean),
        "mean": [0, 0, 0],
        "decoding": "fpn",
        "strides": list(STRIDES),
    }
    height, width = fitting.size
    return Description(height, width, ["distances", "logits"], facts)


def add_candidates(graph: Graph, picture: str, model: Any) -> Candidates:
    fitting = model.coder.fitting
    shape = graph.cast(graph.add("Shape", picture, start=2), np.float64)
    scale = graph.add("ReduceMin", graph.add("Div", np.array(fitting.size, np.float64), shape))
    rounded = graph.add("Add", graph.add("Mul", shape, scale), np.array(0.5))
    extent = graph.add("Max", graph.cast(rounded, np.int64), ints(1))
    resized = add_smooth_resize(graph, picture, extent)

    fill = fitting.fill.reshape(1, 3, 1, 1)
    spare = graph.add("Sub", ints(*fitting.size), extent)
    pads = graph.add("Concat", ints(0, 0, 0, 0, 0, 0), spare, axis=0)
    x = graph.add("Add", graph.add("Pad", graph.add("Sub", resized, fill), pads), fill)
    distances, logits = (graph.add("Squeeze", output, ints(0)) for output in graph.add_network(x))

    points, strides = places(fitting.size)
    reach = graph.add("Exp", graph.add("Min", distances, floats(MAX_LOG_DISTANCE)))
    outwards = graph.add("Mul", reach, strides[:, None] * floats([-1, -1, 1, 1]))
    yxyx = graph.add("Add", outwards, np.tile(points, 2))
    growth = graph.add("Div", graph.cast(shape, np.float32), graph.cast(extent, np.float32))
    yxyx = graph.add("Mul", yxyx, graph.add("Tile", growth, ints(2)))
    boxes = graph.add("Gather", yxyx, ints(1, 0, 3, 2), axis=1)
    return Candidates(boxes, graph.add("Transpose", graph.add("Sigmoid", logits)), resized)
