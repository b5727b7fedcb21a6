"""The table of detectors: how each is built, and how it is trained by default."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Callable
from typing import Any

import chainer
from chainercv.links.model.ssd import GradientScaling

from chainer_mgpu._results import trained
from chainer_mgpu._runtime.sizes import Size, shape_of
from chainer_mgpu.detection.fpn import network as fpn
from chainer_mgpu.detection.fpn.sizing import CPU_CROP, CPU_PIXELS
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
        freeze: The stages of a pretrained backbone that stay fixed. None if none can.
        crop: The side of a training example, for a network that trains on crops.
        most_pixels: Limits the size that is chosen from the data.
        n_validations: How often a run validates, if that costs too much for the usual 10 times.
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
    freeze: int | None = None
    crop: int = 0
    most_pixels: int = 0
    n_validations: int | None = None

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
        size: The side of the input, where nothing else chooses it.
        gpu_recipe: Replaces ``recipe`` on GPUs. Its batch is that of one card.
    """

    build: Callable[[int, Any], Any]
    size: int
    recipe: Recipe
    takes_any_size: bool = True
    gpu_recipe: Recipe | None = None


_ON_CPUS = Recipe(
    3100, 8, 2e-3, min_epoch=5, freeze=3, crop=CPU_CROP, most_pixels=CPU_PIXELS, n_validations=3
)
_ON_GPUS = Recipe(6000, 32, 2e-3, min_epoch=50, freeze=2, crop=320, most_pixels=800**2)
_PUBLISHED = Recipe(120_000, 32, 1e-3, augment="full", warmup=0, step=(2 / 3, 5 / 6), adam=False)
DEFAULT = "fpn-resnet18"
MODELS = {
    "fpn-resnet18": Model(fpn.fpn_resnet18, 416, _ON_CPUS, gpu_recipe=_ON_GPUS),
    "fpn-resnet50": Model(
        fpn.fpn_resnet50, 416, _ON_CPUS, gpu_recipe=dataclasses.replace(_ON_GPUS, batchsize=16)
    ),
    "ssd300": Model(ssd.ssd300, 300, _PUBLISHED, takes_any_size=False),
    "ssd512": Model(ssd.ssd512, 512, _PUBLISHED, takes_any_size=False),
    "ssd-resnet18": Model(ssd.ssd_resnet18, 256, Recipe(500, 8, 1e-3, min_epoch=10, freeze=2)),
    "ssd-tiny": Model(ssd.ssd_tiny, 160, Recipe(1000, 8, 3e-3, min_epoch=10, pretrained="none")),
}
RECIPES = {name: model.recipe for name, model in MODELS.items()}
_MIN_SIZE, _MAX_SIZE = 64, 4096


def build_model(
    name: str, n_fg_class: int, size: Size | None = None, *, network: trained.Network | None = None
) -> Any:
    """Return a network with random weights.

    Args:
        name: A choice of ``--model``, such as ``"fpn-resnet18"`` or ``"ssd300"``.
        n_fg_class: The number of classes, without the background.
        size: The side of the input, or for an FPN also a width and a height, as in ``"640x384"``.
            ``ssd300`` and ``ssd512`` have only their own.
        network: Your own ``network(n_fg_class, size)``, which builds a ChainerCV ``SSD`` instead.
    """
    if name not in MODELS:
        raise InputError(f"There is no model {name!r}. Use one of {', '.join(MODELS)}.")
    row = MODELS[name]
    size = row.size if size is None else size
    height, width = shape_of(size)
    is_fpn = row.recipe.crop > 0
    if network is not None and is_fpn:
        raise InputError(f"--network builds an SSD, and {name} is none. Leave out --model.")
    if height != width and not is_fpn:
        raise InputError(
            f"--size {size}: an SSD takes a square. Give one number, or use --model {DEFAULT}."
        )
    if network is not None:
        return ssd.own_ssd(network, n_fg_class, width)
    if not row.takes_any_size and width != row.size:
        raise InputError(
            f"--size {size}: {name} takes only {row.size} pixels. "
            f"Leave out --size, or use --model {DEFAULT}."
        )
    if min(height, width) < _MIN_SIZE or max(height, width) > _MAX_SIZE:
        raise InputError(f"--size {size} does not suit {name}. Use {_MIN_SIZE} to {_MAX_SIZE}.")
    return row.build(n_fg_class, (height, width) if is_fpn else width)


def load_model(
    result: str | os.PathLike[str], best: bool = False, *, network: trained.Network | None = None
) -> tuple[Any, dict[str, Any]]:
    """Return the trained network of an output folder, on the CPU, and that run's settings.

    A run with ``--network`` needs that function as ``network``.
    """
    model, settings = trained.load_trained(build_model, result, best, network)
    model.tile = settings.get("tile")
    return model, settings
