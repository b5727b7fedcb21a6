"""The table of detectors: how each is built, and how it is trained by default."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Callable
from typing import Any

import chainer
from chainercv.links.model.ssd import SSD, GradientScaling

from chainer_mgpu._results import trained
from chainer_mgpu.detection.ssd import networks as ssd
from chainer_mgpu.errors import InputError


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The defaults of one network.

    Attributes:
        iteration: The length of a run.
        min_epoch: A larger data set lengthens the run to this many passes.
        batchsize: Images a step, over all devices.
        lr: The highest learning rate.
        augment: ``"full"``, ``"light"`` or ``"none"``.
        pretrained: ``"imagenet"`` or ``"none"``.
        warmup: The share of the run over which the rate rises.
        step: The shares of the run after which the rate drops to a tenth, or None for a cosine.
        adam: Whether to use Adam, rather than the published SGD.
    """

    iteration: int
    batchsize: int
    lr: float
    min_epoch: int = 0
    augment: str = "light"
    pretrained: str = "imagenet"
    warmup: float = 0.05
    step: tuple[float, ...] | None = None
    adam: bool = True

    def length(self, n_image: int, batchsize: int) -> int:
        """Return the default number of iterations for a training set of ``n_image``."""
        return max(self.iteration, math.ceil(self.min_epoch * n_image / batchsize))

    def make_optimizer(self) -> chainer.Optimizer:
        """Return the optimizer. Call :meth:`add_hooks` after its ``setup``."""
        return chainer.optimizers.Adam() if self.adam else chainer.optimizers.MomentumSGD()

    def add_hooks(self, model: Any) -> None:
        """Add the published recipe's doubled bias gradients, and its decay of all other weights."""
        for param in () if self.adam else model.params():
            if param.name == "b":
                param.update_rule.add_hook(GradientScaling(2))
            else:
                param.update_rule.add_hook(chainer.optimizer_hooks.WeightDecay(5e-4))


@dataclasses.dataclass(frozen=True)
class Model:
    """One name of ``--model``.

    Attributes:
        build: Makes the network from the number of classes and the size.
        size: The default side of the input.
        freeze: The stages of a pretrained backbone that stay fixed. None if none can.
    """

    build: Callable[[int, int], Any]
    size: int
    recipe: Recipe
    takes_any_size: bool = True
    freeze: int | None = None


_PUBLISHED = Recipe(120_000, 32, 1e-3, augment="full", warmup=0, step=(2 / 3, 5 / 6), adam=False)
MODELS = {
    "ssd300": Model(ssd.ssd300, 300, _PUBLISHED, takes_any_size=False),
    "ssd512": Model(ssd.ssd512, 512, _PUBLISHED, takes_any_size=False),
    "ssd-resnet18": Model(ssd.ssd_resnet18, 256, Recipe(500, 8, 1e-3, min_epoch=10), freeze=2),
    "ssd-tiny": Model(ssd.ssd_tiny, 160, Recipe(1000, 8, 3e-3, min_epoch=10, pretrained="none")),
}
RECIPES = {name: model.recipe for name, model in MODELS.items()}
_MIN_SIZE, _MAX_SIZE = 64, 4096


def build_model(
    name: str, n_fg_class: int, size: int | None = None, *, network: trained.Network | None = None
) -> SSD:
    """Return a network with random weights.

    Args:
        name: ``"ssd300"``, ``"ssd512"``, ``"ssd-resnet18"`` or ``"ssd-tiny"``.
        n_fg_class: The number of classes, without the background.
        size: The side of the input. The first two networks have only their own.
        network: Your own ``network(n_fg_class, size)``, which builds a ChainerCV ``SSD`` instead.
    """
    if name not in MODELS:
        raise InputError(f"There is no model {name!r}. Use one of {', '.join(MODELS)}.")
    row = MODELS[name]
    size = row.size if size is None else size
    if network is not None:
        return ssd.own_ssd(network, n_fg_class, size)
    if not row.takes_any_size and size != row.size:
        raise InputError(
            f"--size {size}: {name} takes only {row.size} pixels. "
            "Leave out --size, or use --model ssd-resnet18."
        )
    if not _MIN_SIZE <= size <= _MAX_SIZE:
        raise InputError(f"--size {size} does not suit {name}. Use {_MIN_SIZE} to {_MAX_SIZE}.")
    return row.build(n_fg_class, size)


def load_model(
    result: str | os.PathLike[str], best: bool = False, *, network: trained.Network | None = None
) -> tuple[SSD, dict[str, Any]]:
    """Return the trained network of an output folder, on the CPU, and that run's settings.

    A run with ``--network`` needs that function as ``network``.
    """
    model, settings = trained.load_trained(build_model, result, best, network)
    model.tile = settings.get("tile")
    return model, settings
