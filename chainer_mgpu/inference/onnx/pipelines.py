"""The steps around a network that a classifier and every family of detectors have."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from chainer_mgpu.inference.onnx.graph import Graph, Value, floats, ints

_ALL_BOXES = 2**31 - 1  # as the most that suppression keeps of one class


class Description(NamedTuple):
    """A network's input size, its outputs' names, and what a program needs to use it alone."""

    height: int
    width: int
    outputs: list[str]
    facts: dict[str, Any]


class Candidates(NamedTuple):
    """The names of ``(K, 4)`` boxes, as xyxy in the picture, and of their ``(C, K)`` scores.

    ``resized`` is the picture at the input's scale, if that was rounded to whole levels.
    """

    boxes: str
    scores: str
    resized: str | None = None


def describe_classifier(size: int) -> Description:
    facts = {
        "fit": "stretch",
        "interpolation": "linear-antialiased",
        "mean": [0, 0, 0],
        "decoding": "softmax",
    }
    return Description(size, size, ["logits"], facts)


def add_picture(graph: Graph, tile: int | None = None) -> str:
    """The file's input, as ``(1, 3, H, W)`` floats. A tiled run's takes one window, and no more."""
    image = graph.input("image", np.uint8, [tile or "height", tile or "width", 3])
    planes = graph.add("Transpose", image, perm=[2, 0, 1])
    return graph.cast(graph.add("Unsqueeze", planes, ints(0)), np.float32)


def picture_extent(graph: Graph) -> str:
    """The picture's ``(W, H, W, H)``."""
    extent = graph.add("Gather", graph.add("Shape", "image"), ints(1, 0, 1, 0))
    return graph.cast(extent, np.float32)


def add_smooth_resize(graph: Graph, x: str, shape: Value) -> str:
    """Pillow's bilinear resize to ``(H, W)``: the width and then the height, each in 8 bits."""
    options = {"mode": "linear", "antialias": 1, "exclude_outside": 1}
    width = graph.add("Gather", shape, ints(1))
    narrow = graph.add("Concat", graph.add("Shape", x, end=3), width, axis=0)
    for sizes in (narrow, graph.add("Concat", ints(1, 3), shape, axis=0)):
        x = graph.add("Resize", x, "", "", sizes, **options)
        x = graph.add("Floor", graph.add("Add", x, floats(0.5)))
    return x


def add_classifier(graph: Graph, description: Description) -> str:
    """Returns the resized picture that enters the network."""
    x = add_smooth_resize(graph, add_picture(graph), ints(description.height, description.width))
    (logits,) = graph.add_network(x)
    probabilities = graph.add("Reshape", graph.add("Softmax", logits, axis=1), ints(-1))
    graph.output("probabilities", probabilities, np.float32, ["classes"])
    return x


def add_suppression(
    graph: Graph, boxes: str, scores: str, nms_thresh: float, tile: int | None
) -> None:
    """A detector's outputs, from ``(K, 4)`` boxes in the picture and ``(C, K)`` scores."""
    kept = graph.add(  # rows of (0, label, candidate)
        "NonMaxSuppression",
        graph.add("Unsqueeze", boxes, ints(0)),
        graph.add("Unsqueeze", scores, ints(0)),
        ints(_ALL_BOXES),
        floats([nms_thresh]),
        graph.input("score_thresh", np.float32, [1]),
    )
    label, index = (graph.add("Gather", kept, np.array(n, np.int64), axis=1) for n in (1, 2))
    score = graph.add("GatherND", scores, graph.columns(kept, 1, 3))
    whole = graph.add("Gather", boxes, index, axis=0)
    clipped = graph.add("Min", graph.add("Max", whole, floats(0)), picture_extent(graph))

    holds = graph.add("Less", graph.columns(clipped, 0, 2), graph.columns(clipped, 2, 4))
    if tile:  # a window keeps the boxes whose centres it holds
        center = graph.add("Mean", graph.columns(whole, 0, 2), graph.columns(whole, 2, 4))
        distance = graph.add("Abs", graph.add("Sub", center, floats(tile / 2)))
        holds = graph.add("And", holds, graph.add("LessOrEqual", distance, floats(tile / 2)))
    stays = graph.add("And", graph.columns(holds, 0, 1), graph.columns(holds, 1, 2))
    stays = graph.add("Squeeze", stays, ints(1))
    for name, value, dtype, rest in (
        ("boxes", clipped, np.float32, [4]),
        ("scores", score, np.float32, []),
        ("labels", label, np.int64, []),
    ):
        graph.output(name, graph.add("Compress", value, stays, axis=0), dtype, ["objects", *rest])
