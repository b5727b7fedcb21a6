"""A ResNet, a feature pyramid and one head for all of its maps. No layer couples examples."""

from __future__ import annotations

import math
from typing import Any

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np

from chainer_mgpu._runtime.sizes import Shape
from chainer_mgpu.detection.fitting import Letterbox
from chainer_mgpu.detection.fpn.coder import PlaceCoder
from chainer_mgpu.errors import InputError
from chainer_mgpu.pretrained import ResNet, ResNet18, ResNet50

_FILL = (124, 116, 104)  # ImageNet's mean colour
_GROUPS = 8
_FIRST_SCORE = 0.01  # nearly every place is background, so start out saying so
_FIRST_DISTANCE = 2  # strides
_SCORE_THRESHOLDS = {"visualize": 0.4, "evaluate": 0.02}


def fpn_resnet18(n_fg_class: int, size: Shape) -> FPN:
    resnet = ResNet18(None)
    resnet.repository = "timm/resnet18.tv_in1k"
    del resnet.layer4[:]  # it holds three quarters of the weights
    return FPN(Pyramid(resnet, 64), n_fg_class, size)


def fpn_resnet50(n_fg_class: int, size: Shape) -> FPN:
    resnet = ResNet50(None)
    resnet.repository = "timm/resnet50.tv_in1k"
    return FPN(Pyramid(resnet, 128), n_fg_class, size)


class FPN(chainer.Chain):
    """Takes ``(B, 3, H, W)`` RGB from 0 to 255, of any size.

    It gives ``(B, K, 4)`` distances and ``(B, K, n_fg_class)`` logits, for the K places.

    Attributes:
        size: The height and width into which a whole picture is fitted.
        crop: The height and width of a training example.
    """

    def __init__(self, extractor: Pyramid, n_fg_class: int, size: Shape) -> None:
        super().__init__()
        with self.init_scope():
            self.extractor = extractor
            self.head = _Head(extractor.width, n_fg_class)
        self.n_fg_class = n_fg_class
        self.size = self.crop = size
        self.use_preset("visualize")

    @property
    def coder(self) -> PlaceCoder:
        return PlaceCoder(Letterbox(self.size, _FILL), self.crop)

    def use_preset(self, preset: str) -> None:
        """Set the thresholds for ``"visualize"`` or ``"evaluate"``, as in ChainerCV."""
        if preset not in _SCORE_THRESHOLDS:
            raise InputError(f"There is no preset {preset!r}. Use visualize or evaluate.")
        self.score_thresh = _SCORE_THRESHOLDS[preset]
        self.nms_thresh = 0.5

    def forward(self, x: Any) -> tuple[chainer.Variable, chainer.Variable]:
        distances, logits = zip(*[self.head(h) for h in self.extractor(x)], strict=True)
        return F.concat(distances), F.concat(logits)


class Pyramid(chainer.Chain):
    """Feature maps of ``width`` channels at strides 8, 16 and 32. Each sees the coarser ones."""

    def __init__(self, resnet: ResNet, width: int) -> None:
        super().__init__()
        fold_batchnorm(resnet)
        self.width = width
        self.has_layer4 = len(resnet.layer4) > 0
        with self.init_scope():
            self.resnet = resnet
            self.map8 = Hidden(resnet.channels[1], width, ksize=1)
            self.map16 = Hidden(resnet.channels[2], width, ksize=1)
            if self.has_layer4:
                self.map32 = Hidden(resnet.channels[3], width, ksize=1)
            else:
                self.map32 = Hidden(width, width, stride=2)
            self.mix16 = Hidden(width, width)

    def forward(self, x: Any) -> list[chainer.Variable]:
        _, layer2, layer3, layer4 = self.resnet.stages(x)
        map16 = self.map16(layer3)
        map32 = self.map32(layer4 if self.has_layer4 else F.relu(map16))
        map16 = map16 + F.unpooling_2d(map32, 2, outsize=map16.shape[2:])
        map16 = map16 + self.mix16(F.relu(map16))
        map8 = self.map8(layer2) + F.unpooling_2d(map16, 2, outsize=layer2.shape[2:])
        return [F.relu(map8), F.relu(map16), F.relu(map32)]


class _Head(chainer.Chain):
    def __init__(self, width: int, n_fg_class: int) -> None:
        super().__init__()
        small = chainer.initializers.Normal(0.01)
        first_logit = math.log(_FIRST_SCORE / (1 - _FIRST_SCORE))
        with self.init_scope():
            self.first = Hidden(width, width)
            self.second = Hidden(width, width)
            self.distances = L.Convolution2D(
                width, 4, 1, initialW=small, initial_bias=math.log(_FIRST_DISTANCE)
            )
            self.classes = L.Convolution2D(
                width, n_fg_class, 1, initialW=small, initial_bias=first_logit
            )

    def forward(self, x: chainer.Variable) -> tuple[chainer.Variable, chainer.Variable]:
        h = F.relu(self.second(F.relu(self.first(x))))
        return _by_place(self.distances(h)), _by_place(self.classes(h))


def _by_place(y: chainer.Variable) -> chainer.Variable:
    return F.reshape(F.transpose(y, (0, 2, 3, 1)), (len(y), -1, y.shape[1]))


class Hidden(chainer.Chain):
    def __init__(self, n_in: int, n_out: int, ksize: int = 3, stride: int = 1) -> None:
        super().__init__()
        initial = chainer.initializers.HeNormal(0.4)
        with self.init_scope():
            self.conv = L.Convolution2D(
                n_in, n_out, ksize, stride, ksize // 2, nobias=True, initialW=initial
            )
            self.norm = L.GroupNormalization(_GROUPS, n_out)

    def forward(self, x: chainer.Variable) -> chainer.Variable:
        return self.norm(self.conv(x))


class _Folded(chainer.Link):
    """Takes the place of a BatchNorm that is now part of the convolution before it."""

    def forward(self, x: chainer.Variable) -> chainer.Variable:
        return x


def fold_batchnorm(resnet: ResNet) -> None:
    """Move each BatchNorm, with its fixed statistics, into its convolution's weights and bias."""
    for parent in list(resnet.links()):
        for norm in list(parent.children()):
            if not isinstance(norm, L.BatchNormalization):
                continue
            name = norm.name
            if isinstance(parent, chainer.ChainList):
                conv = parent[0]
                del parent[1]
            else:
                conv = parent[name.replace("bn", "conv")]
                delattr(parent, name)
                parent.add_link(name, _Folded())
            scale = norm.gamma.array / np.sqrt(norm.avg_var + norm.eps)
            bias = norm.beta.array - norm.avg_mean * scale
            conv.W.array *= scale[:, None, None, None]
            with conv.init_scope():
                conv.b = chainer.Parameter(bias.astype(conv.W.dtype))
