"""What surrounds a network in its ONNX file: resizing before it, and decoding after it."""

from __future__ import annotations

from typing import Any

import numpy as np

from chainer_mgpu.detection.ssd.coder import MAX_LOG_SCALE, BoxCoder
from chainer_mgpu.inference.onnx.graph import Graph, floats, ints
from chainer_mgpu.inference.onnx.tracing import add_network


def add_classifier(graph: Graph, net: Any, size: int) -> str:
    """Returns the resized picture that enters the network."""
    x = _add_image(graph)
    # Pillow scales the width and then the height, and rounds to 8 bits after each.
    options = {"mode": "linear", "antialias": 1, "exclude_outside": 1}
    height = graph.add("Shape", x, start=2, end=3)
    narrow = graph.add("Concat", ints(1, 3), height, ints(size), axis=0)
    for shape in (narrow, ints(1, 3, size, size)):
        x = graph.add("Resize", x, "", "", shape, **options)
        x = graph.add("Floor", graph.add("Add", x, floats(0.5)))
    (logits,) = add_network(graph, net, x, size)
    probabilities = graph.add("Reshape", graph.add("Softmax", logits, axis=1), ints(-1))
    graph.output("probabilities", probabilities, np.float32, ["classes"])
    return x


def add_detector(graph: Graph, model: Any) -> tuple[str, str]:
    """Returns what enters suppression: ``(K, 4)`` boxes at the input, and ``(C, K)`` scores."""
    size = model.insize
    x = graph.add("Resize", _add_image(graph), "", "", ints(1, 3, size, size), mode="linear")
    x = graph.add("Sub", x, floats(model.mean).reshape(1, -1, 1, 1))
    mb_locs, mb_confs = add_network(graph, model, x, size)
    bbox = _decode(graph, graph.add("Squeeze", mb_locs, ints(0)), BoxCoder.of(model))
    scores = graph.add("Softmax", graph.add("Squeeze", mb_confs, ints(0)), axis=1)
    scores = graph.add("Transpose", graph.columns(scores, 1, model.n_fg_class + 1))

    kept = graph.add(  # rows of (0, label, default box)
        "NonMaxSuppression",
        graph.add("Unsqueeze", bbox, ints(0)),
        graph.add("Unsqueeze", scores, ints(0)),
        ints(len(model.coder._default_bbox)),
        floats([model.nms_thresh]),
        graph.input("score_thresh", np.float32, [1]),
    )
    label, index = (graph.add("Gather", kept, np.array(n, np.int64), axis=1) for n in (1, 2))
    score = graph.add("GatherND", scores, graph.columns(kept, 1, 3))
    xyxy = _to_picture(graph, graph.add("Gather", bbox, index, axis=0), size)

    has_extent = graph.add("Less", graph.columns(xyxy, 0, 2), graph.columns(xyxy, 2, 4))
    is_visible = graph.add("And", graph.columns(has_extent, 0, 1), graph.columns(has_extent, 1, 2))
    is_visible = graph.add("Squeeze", is_visible, ints(1))
    for name, value, dtype, rest in (
        ("boxes", xyxy, np.float32, [4]),
        ("scores", score, np.float32, []),
        ("labels", label, np.int64, []),
    ):
        visible = graph.add("Compress", value, is_visible, axis=0)
        graph.output(name, visible, dtype, ["objects", *rest])
    return bbox, scores


def _add_image(graph: Graph) -> str:
    image = graph.input("image", np.uint8, ["height", "width", 3])
    planes = graph.add("Transpose", image, perm=[2, 0, 1])
    return graph.cast(graph.add("Unsqueeze", planes, ints(0)), np.float32)


def _decode(graph: Graph, mb_loc: str, coder: BoxCoder) -> str:
    center, size = coder.default_bbox[:, :2], coder.default_bbox[:, 2:]
    shift = graph.add("Mul", graph.columns(mb_loc, 0, 2), floats(coder.variance[0] * size))
    middle = graph.add("Add", shift, floats(center))
    log_scale = graph.add("Mul", graph.columns(mb_loc, 2, 4), floats(coder.variance[1]))
    scale = graph.add("Exp", graph.add("Min", log_scale, floats(MAX_LOG_SCALE)))
    half = graph.add("Mul", scale, floats(size / 2))
    corners = graph.add("Sub", middle, half), graph.add("Add", middle, half)
    return graph.add("Concat", *corners, axis=1)


def _to_picture(graph: Graph, bbox: str, size: int) -> str:
    """From yxyx at the network's input to xyxy in the picture, clipped to it."""
    xyxy = graph.add("Gather", bbox, ints(1, 0, 3, 2), axis=1)
    shares = graph.add("Clip", graph.add("Div", xyxy, floats(size)), floats(0), floats(1))
    extent = graph.add("Gather", graph.add("Shape", "image"), ints(1, 0, 1, 0))
    return graph.add("Mul", shares, graph.cast(extent, np.float32))
