"""The SSD networks. Each is a ChainerCV ``SSD`` with all its parameters initialised."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
from chainercv.links.model.ssd import SSD, SSD300, SSD512, Multibox, Normalize

from chainer_mgpu._results import trained
from chainer_mgpu.detection.ssd.default_boxes import AdjustableSSD
from chainer_mgpu.errors import InputError
from chainer_mgpu.pretrained import ResNet18

_BACKGROUND_LOGIT = 4  # nearly every default box is background, so start out saying so


def ssd300(n_fg_class: int, size: int) -> SSD:
    return _vgg_ssd(SSD300(n_fg_class))


def ssd512(n_fg_class: int, size: int) -> SSD:
    return _vgg_ssd(SSD512(n_fg_class))


def ssd_resnet18(n_fg_class: int, size: int) -> SSD:
    return _ssd_on(ResNet18Extractor(size), n_fg_class)


def ssd_tiny(n_fg_class: int, size: int) -> SSD:
    return _ssd_on(TinyExtractor(size), n_fg_class)


def own_ssd(network: trained.Network, n_fg_class: int, size: int) -> SSD:
    model = network(n_fg_class, size)
    if not isinstance(model, SSD):
        raise InputError(
            f"--network gave a {type(model).__name__}. It must return a ChainerCV SSD, as in "
            "SSD(extractor, multibox, steps, sizes)."
        )
    if model.n_fg_class != n_fg_class:
        raise InputError(
            f"--network gave an SSD of {model.n_fg_class} classes for data of {n_fg_class}. "
            "Build it with Multibox(n_class + 1, ...), as the background is a class too."
        )
    trained.run_on_blank(model, model.insize)
    return model


def _ssd_on(extractor: Any, n_fg_class: int) -> SSD:
    initial = chainer.initializers.Normal(0.01)
    multibox = Multibox(n_fg_class + 1, [(2,)] * len(extractor.grids))
    for heads in (multibox.loc, multibox.conf):
        for i, n_in in enumerate(extractor.channels):
            heads[i] = L.Convolution2D(n_in, heads[i].out_channels, 3, pad=1, initialW=initial)
    for head in multibox.conf:
        head.b.array[:: n_fg_class + 1] = _BACKGROUND_LOGIT
    steps = [extractor.insize / grid for grid in extractor.grids]
    sizes = [extractor.insize * share for share in extractor.box_shares]
    return AdjustableSSD(extractor, multibox, steps, sizes, mean=extractor.mean)


def _initialize_heads(multibox: Multibox, channels: Sequence[int]) -> None:
    for heads in (multibox.loc, multibox.conf):
        for head, n_in in zip(heads, channels, strict=True):
            head._initialize_params(n_in)


def _vgg_ssd(model: SSD) -> SSD:
    extractor = model.extractor
    convolutions = sorted(
        (link for link in extractor.children() if link.name.startswith("conv")),
        key=lambda link: [int(number) for number in link.name[len("conv") :].split("_")],
    )
    n_in = 3
    for link in convolutions:
        link._initialize_params(n_in)
        n_in = link.out_channels
    extras = [f"conv{i}_2" for i in range(8, len(extractor.grids) + 6)]
    sources = ["conv4_3", "conv7", *extras]
    _initialize_heads(model.multibox, [extractor[name].out_channels for name in sources])

    scale = extractor.norm4.scale.array
    del extractor.norm4
    with extractor.init_scope():
        extractor.norm4 = _Normalize(len(scale), initial=scale)
    return model


class _Normalize(Normalize):
    """Stock's backward waits for the device three times, and its squares overflow float16."""

    def forward(self, x: chainer.Variable) -> chainer.Variable:
        wide = F.cast(x, np.promote_types(x.dtype, np.float32))
        # The small term keeps the root's gradient finite where every channel is zero.
        norm = F.sqrt(F.sum(F.square(wide), axis=1, keepdims=True) + 1e-24)
        return F.cast(wide / (norm + self.eps), x.dtype) * F.reshape(self.scale, (1, -1, 1, 1))


class _ConvBNReLU(chainer.Chain):
    def __init__(self, n_in: int, n_out: int, ksize: int = 3, stride: int = 1) -> None:
        super().__init__()
        with self.init_scope():
            self.conv = L.Convolution2D(n_in, n_out, ksize, stride, ksize // 2, nobias=True)
            self.bn = L.BatchNormalization(n_out)

    def forward(self, x: Any) -> chainer.Variable:
        return F.relu(self.bn(self.conv(x)))


def _grids(size: int, strides: Sequence[int]) -> tuple[int, ...]:
    return tuple(-(-size // stride) for stride in strides)


class TinyExtractor(chainer.ChainList):
    """Seven convolutions, with feature maps at strides 8, 16 and 32."""

    mean = 128
    channels = (48, 64, 96)
    box_shares = (0.07, 0.18, 0.38, 0.9)  # of the input's side, for each map and one more

    def __init__(self, size: int) -> None:
        fine, middle, coarse = self.channels
        super().__init__(
            _ConvBNReLU(3, 16, stride=2),
            _ConvBNReLU(16, 32, stride=2),
            _ConvBNReLU(32, fine, stride=2),
            _ConvBNReLU(fine, fine),
            _ConvBNReLU(fine, middle, stride=2),
            _ConvBNReLU(middle, middle),
            _ConvBNReLU(middle, coarse, stride=2),
        )
        self.insize = size
        self.grids = _grids(size, (8, 16, 32))

    def forward(self, x: Any) -> list[chainer.Variable]:
        x = x / 64  # keeps BatchNorm's running variance near its initial 1
        outputs = []
        for layer in self:
            x = layer(x)
            outputs.append(x)
        return [outputs[3], outputs[5], outputs[6]]


class ResNet18Extractor(chainer.Chain):
    """ResNet-18 up to ``layer3``, then feature maps at strides 8, 16, 32 and 64.

    ``layer4`` holds three quarters of ResNet's weights, and two light layers stand in for it. The
    finest map also sees the next one, since ``layer2`` alone knows little about what it looks at.
    """

    mean = 0  # the ResNet normalises its input
    channels = (128, 128, 128, 128)
    box_shares = (0.06, 0.16, 0.32, 0.6, 1.05)

    def __init__(self, size: int) -> None:
        super().__init__()
        width = self.channels[0]
        with self.init_scope():
            self.resnet = ResNet18(None)
            del self.resnet.layer4[:]
            self.map8 = _ConvBNReLU(self.resnet.channels[1], width, ksize=1)
            self.map16 = _ConvBNReLU(self.resnet.channels[2], width, ksize=1)
            self.map32 = _ConvBNReLU(width, width, stride=2)
            self.map64 = _ConvBNReLU(width, width, stride=2)
        self.insize = size
        self.grids = _grids(size, (8, 16, 32, 64))

    def forward(self, x: Any) -> list[chainer.Variable]:
        _, layer2, layer3, _ = self.resnet.stages(x)
        map16 = self.map16(layer3)
        map8 = self.map8(layer2) + F.unpooling_2d(map16, 2, outsize=layer2.shape[2:])
        map32 = self.map32(map16)
        return [map8, map16, map32, self.map64(map32)]
