"""ImageNet weights for the VGG16 inside SSD300 and SSD512, from each layout they come in."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from chainer_mgpu.errors import InputError

_CONVOLUTIONS = [
    f"conv{stage}_{i}"
    for stage, depth in enumerate((2, 2, 3, 3, 3), 1)
    for i in range(1, depth + 1)
]
_LAYERS = [*_CONVOLUTIONS, "conv6", "conv7"]
_FEATURES = [f"features.{i}" for i in (0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28)]
_TORCH_MEAN = 255 * np.array([0.485, 0.456, 0.406])
_TORCH_STD = 255 * np.array([0.229, 0.224, 0.225])

# For each source: its names for _LAYERS, and the endings of a weight's and a bias's key.
_LAYOUTS = (
    ([f"extractor/{name}" for name in _LAYERS], "/W", "/b"),  # ChainerCV's SSD
    (_LAYERS, "/W", "/b"),  # its extractor alone
    ([*(f"{name}/conv" for name in _CONVOLUTIONS), "fc6", "fc7"], "/W", "/b"),  # its classifier
    ([*_FEATURES, "classifier.0", "classifier.3"], ".weight", ".bias"),  # torchvision
    ([*_FEATURES, "pre_logits.fc1", "pre_logits.fc2"], ".weight", ".bias"),  # timm
)


def load_vgg16(model: Any, arrays: Mapping[str, np.ndarray], path: str | os.PathLike[str]) -> None:
    """Copy VGG16 into the extractor of SSD300 or SSD512, all of it or nothing.

    Args:
        model: From ``build_model``.
        arrays: The contents of a weights file, by name.
        path: That file, for messages.
    """
    found = [
        layout
        for layout in _LAYOUTS
        if all(name + end in arrays for name, end in itertools.product(layout[0], layout[1:]))
    ]
    if not found:
        raise InputError(
            f"{path} does not hold all of VGG16. Use ChainerCV's .npz, or a safetensors file of "
            "torchvision's or timm's VGG16 without BatchNorm."
        )
    names, weight_end, bias_end = found[0]
    layers = {}
    for layer, name in zip(_LAYERS, names, strict=True):
        weight, bias = _thin_out(arrays[name + weight_end], arrays[name + bias_end])
        link = model.extractor[layer]
        if (weight.shape, bias.shape) != (link.W.shape, link.b.shape):
            raise InputError(
                f"{path}: {name} has the shapes {weight.shape} and {bias.shape}, where VGG16 has "
                f"{link.W.shape} and {link.b.shape}. Use the weights of a plain VGG16."
            )
        layers[layer] = weight, bias
    if weight_end == ".weight":
        layers["conv1_1"] = _absorb_normalisation(*layers["conv1_1"], np.ravel(model.mean))

    with model.device.create_context():
        for layer, values in layers.items():
            link = model.extractor[layer]
            for param, value in zip((link.W, link.b), values, strict=True):
                param.array[...] = model.device.send(np.ascontiguousarray(value, param.dtype))


def _thin_out(weight: np.ndarray, bias: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Make fc6 and fc7 convolutions as the SSD paper does: every fourth unit, every third tap."""
    if bias.shape == (4096,) and weight.size == 4096 * 512 * 7 * 7:
        return weight.reshape(4096, 512, 7, 7)[::4, :, ::3, ::3], bias[::4]
    if bias.shape == (4096,) and weight.size == 4096 * 4096:
        return weight.reshape(4096, 4096, 1, 1)[::4, ::4], bias[::4]
    return weight, bias


def _absorb_normalisation(
    weight: np.ndarray, bias: np.ndarray, mean: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Make the first layer take ``x - mean``, as stock's SSD gives it, not PyTorch's input."""
    weight = weight / _TORCH_STD[:, None, None]
    return weight, bias + weight.sum(axis=(2, 3)) @ (mean - _TORCH_MEAN)
