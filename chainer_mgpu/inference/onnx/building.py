"""Export the network with ONNX-Chainer, put the other steps around it, and check the result."""

from __future__ import annotations

import copy
import json
from typing import Any

import numpy as np
import onnx
import onnx_chainer

from chainer_mgpu import __version__
from chainer_mgpu._results.trained import describe_model
from chainer_mgpu.detection.fpn.network import FPN
from chainer_mgpu.errors import InputError
from chainer_mgpu.inference.onnx import checks, fpn, pipelines, ssd
from chainer_mgpu.inference.onnx.graph import Graph
from chainer_mgpu.inference.onnx.pipelines import Description


def build_file(loaded: Any, network_only: bool) -> tuple[bytes, dict[str, Any]]:
    """The file's content, and its metadata."""
    model, tile = loaded.model, loaded.settings.get("tile")
    if model.xp is not np:
        model = copy.deepcopy(model)
        model.to_device("@numpy")
    facts = {
        "label_names": loaded.label_names,
        "pixel_range": loaded.pixel_range,
        "tile": tile,
        "source": describe_model(loaded.path) | {"model": loaded.path.name},
    }
    if loaded.task == "classifier":
        description = pipelines.describe_classifier(loaded.settings["size"])
        graph = Graph(_export_network(model, description, network_only))
        resized = pipelines.add_classifier(graph, description)
        checks.check_classifier(graph, resized, model, description)
    else:
        family = fpn if isinstance(model, FPN) else ssd
        description = family.describe(model)
        graph = Graph(_export_network(model, description, network_only))
        found = family.add_candidates(graph, pipelines.add_picture(graph, tile), model)
        pipelines.add_suppression(graph, found.boxes, found.scores, model.nms_thresh, tile)
        checks.check_detector(graph, found, model, description, tile)
        facts |= {"score_thresh": model.score_thresh, "nms_thresh": model.nms_thresh}

    # The checks have thus also shown that the description prepares and decodes rightly.
    if network_only:
        facts |= {"height": description.height, "width": description.width, **description.facts}
    exported = graph.network if network_only else graph.to_model(loaded.task)
    exported.producer_name, exported.producer_version = "chainer-mgpu", __version__
    metadata = {key: value for key, value in facts.items() if value is not None}
    onnx.helper.set_model_props(exported, {key: json.dumps(metadata[key]) for key in metadata})
    onnx.checker.check_model(exported)
    return exported.SerializeToString(), metadata


def _export_network(model: Any, description: Description, takes_any_batch: bool) -> Any:
    shape = 3, description.height, description.width
    try:
        return onnx_chainer.export(
            model,
            np.random.RandomState(0).uniform(0, 255, (1, *shape)).astype(np.float32),
            input_names="images",
            output_names=description.outputs,
            input_shapes=("N", *shape) if takes_any_batch else None,
        )
    except onnx_chainer.ExportError as error:
        raise InputError(f"Nothing was exported. {error}") from None
