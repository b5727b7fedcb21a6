"""A user's own network as a classifier: pictures as uint8 in, and logits out."""

from __future__ import annotations

from typing import Any

import chainer
import chainer.functions as F
import numpy as np

from chainer_mgpu._results import trained
from chainer_mgpu.errors import InputError

_LEAST_PROBABILITY = 1e-30


class OwnClassifier(chainer.Chain):
    """Gives ``net`` floats, although pictures travel to the device as uint8.

    Attributes:
        class_layers: The layers whose shapes follow the number of classes.
        gives_probabilities: Whether ``net`` ends in a softmax, which a logarithm then undoes.
    """

    def __init__(self, net: chainer.Link) -> None:
        super().__init__()
        self.dtype = chainer.get_dtype()
        self.class_layers: list[str] = []
        self.gives_probabilities = False
        with self.init_scope():
            self.net = net

    @property
    def link_to_save(self) -> chainer.Link:
        """What a model file holds, so that it loads into the user's own link."""
        return self.net

    def forward(self, x: Any) -> chainer.Variable:
        y = self.net(F.cast(x, self.dtype))
        if self.gives_probabilities:
            return F.log(F.cast(y, np.float32) + _LEAST_PROBABILITY)
        return y


class _LinksInOrder(chainer.LinkHook):
    def __init__(self) -> None:
        self.links: list[chainer.Link] = []

    def forward_postprocess(self, args: Any) -> None:
        self.links.append(args.link)


def own_classifier(network: trained.Network, n_class: int, size: int) -> OwnClassifier:
    net = network(n_class, size)
    if not isinstance(net, chainer.Link):
        raise InputError(f"--network gave a {type(net).__name__}. It must return a Chainer link.")
    classifier = OwnClassifier(net)
    with _LinksInOrder() as called:
        output = trained.run_on_blank(classifier, size)
    shape = getattr(output, "shape", None)
    if shape != (1, n_class):
        raise InputError(
            f"--network gave an output of shape {shape} for one picture. It must give the logits, "
            f"of shape (1, {n_class})."
        )
    values = chainer.backend.CpuDevice().send(chainer.as_array(output)).astype(np.float64)
    classifier.gives_probabilities = bool(values.min() >= 0 and abs(values.sum() - 1) < 1e-3)
    classifier.class_layers = _find_class_layers(classifier, called.links, n_class)
    return classifier


def _find_class_layers(root: chainer.Link, called: list[chainer.Link], n_class: int) -> list[str]:
    """The last layer with a matrix or a filter for each class, and those that follow it."""
    names = {id(link): name[1:] for name, link in root.namedlinks()}
    layers = []
    for link in reversed(called):
        shapes = [link.__dict__[name].shape for name in link._params]
        if id(link) not in names or not any(n_class in (shape or ()) for shape in shapes):
            continue
        layers.append(names[id(link)])
        if any(len(shape or ()) > 1 for shape in shapes):
            break
    return layers[::-1]
