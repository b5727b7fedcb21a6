"""The table of classifiers, and where their weights come from."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import chainer
import chainer.functions as F
import chainer.links as L

from chainer_mgpu import pretrained
from chainer_mgpu._results import trained
from chainer_mgpu.classification.own_network import OwnClassifier, own_classifier
from chainer_mgpu.errors import InputError


class SmallCNN(chainer.Chain):
    """Five convolutions with BatchNorm, 100,000 parameters. It takes what a ResNet takes."""

    _layers = ((16, 2), (32, 2), (32, 1), (64, 2), (128, 2))  # channels, stride

    def __init__(self, n_class: int) -> None:
        super().__init__()
        initial = chainer.initializers.HeNormal()
        n_in = 3
        with self.init_scope():
            for i, (n_out, stride) in enumerate(self._layers, start=1):
                conv = L.Convolution2D(n_in, n_out, 3, stride, 1, nobias=True, initialW=initial)
                setattr(self, f"conv{i}", conv)
                setattr(self, f"bn{i}", L.BatchNormalization(n_out))
                n_in = n_out
            self.fc = L.Linear(n_in, n_class)

    def forward(self, x: Any) -> chainer.Variable:
        h = F.cast(x, self.fc.W.dtype) / 64 - 2
        for i in range(1, len(self._layers) + 1):
            h = F.relu(self[f"bn{i}"](self[f"conv{i}"](h)))
        return self.fc(F.mean(h, axis=(2, 3)))


MODELS = {"resnet18": pretrained.ResNet18, "resnet50": pretrained.ResNet50, "cnn": SmallCNN}


def build_model(
    name: str, n_class: int, size: int = 224, *, network: trained.Network | None = None
) -> chainer.Chain:
    """``resnet18``, ``resnet50`` or ``cnn``, with random weights. The class layer is ``fc``.

    With ``network``, it is your own ``network(n_class, size)`` instead: a link from
    ``(B, 3, size, size)`` floats, RGB from 0 to 255, to ``(B, n_class)`` logits or
    probabilities.
    """
    if network is not None:
        return own_classifier(network, n_class, size)
    if name not in MODELS:
        raise InputError(f"There is no classifier {name!r}. Use one of {', '.join(MODELS)}.")
    return MODELS[name](n_class)


def load_pretrained(net: chainer.Chain, source: str, label_names: Sequence[str]) -> list[str]:
    """Loads the weights to fine-tune, and returns the layers left as they were: the class layers.

    Args:
        net: From :func:`build_model`.
        source: ``"imagenet"``, a ``.safetensors`` file, or the folder, ``.npz`` or checkpoint of
            an earlier run. That run's class layers are kept only if it had the same classes.
        label_names: The classes that ``net`` is to learn.
    """
    if source != "imagenet" and Path(source).suffix.lower() != ".safetensors":
        path = trained.find_pretrained(source, "imagenet")
        class_layers = net.class_layers if isinstance(net, OwnClassifier) else ["fc"]
        reset = trained.has_other_classes(path, label_names)
        return trained.fine_tune(net, path, class_layers, reset)
    if isinstance(net, OwnClassifier):
        raise InputError(
            f"--pretrained {source}: those weights are for the ResNets, not for your --network. "
            "Use --pretrained none, or the --out folder of an earlier run."
        )
    if not isinstance(net, pretrained.ResNet):
        raise InputError(
            f"--pretrained {source}: only the ResNets have such weights. "
            "Use --model resnet18, or --pretrained none."
        )
    fresh_fc = net.fc.copy("copy")
    pretrained.load_imagenet(net, None if source == "imagenet" else source)
    net.fc.copyparams(fresh_fc)
    return ["fc"]


def load_model(
    result: str | os.PathLike[str], best: bool = False, *, network: trained.Network | None = None
) -> tuple[chainer.Chain, dict[str, Any]]:
    """The trained network of an output folder, on the CPU, and that run's settings.

    A run with ``--network`` needs that function as ``network``.
    """
    return trained.load_trained(build_model, result, best, network)
