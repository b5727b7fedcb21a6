"""ResNet-18 and ResNet-50, with the layer names and the arithmetic of timm and torchvision."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np

from chainer_mgpu.errors import InputError

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)


def _conv(n_in: int, n_out: int, ksize: int, stride: int = 1) -> L.Convolution2D:
    initial = chainer.initializers.HeNormal(fan_option="fan_out")
    return L.Convolution2D(n_in, n_out, ksize, stride, ksize // 2, nobias=True, initialW=initial)


def _batchnorm(size: int, gamma: float = 1.0) -> L.BatchNormalization:
    return L.BatchNormalization(size, eps=1e-5, initial_gamma=gamma)


def _normalize(x: Any) -> Any:
    if isinstance(x, chainer.Variable) and x.requires_grad:  # it stays in the graph
        mean, std = (
            x.device.send(255 * np.array(values, np.float32).reshape(1, 3, 1, 1))
            for values in (_IMAGENET_MEAN, _IMAGENET_STD)
        )
        return (F.cast(x, np.float32) - mean) / std
    x = chainer.as_array(x).astype(np.float32)
    for channel in range(3):  # scalars need no upload to the device
        x[:, channel] -= 255 * _IMAGENET_MEAN[channel]
        x[:, channel] /= 255 * _IMAGENET_STD[channel]
    return x


class _InTurn(chainer.ChainList):
    def forward(self, x: chainer.Variable) -> chainer.Variable:
        for link in self:
            x = link(x)
        return x


class _Block(chainer.Chain):
    """A residual block of ``conv1``, ``bn1``, ``conv2``..., from (width, ksize, stride)."""

    def __init__(self, n_in: int, layers: Sequence[tuple[int, int, int]]) -> None:
        super().__init__()
        self.depth = len(layers)
        n_out, total_stride = layers[-1][0], max(stride for _, _, stride in layers)
        self.projects = n_in != n_out or total_stride != 1
        with self.init_scope():
            if self.projects:
                self.downsample = _InTurn(_conv(n_in, n_out, 1, total_stride), _batchnorm(n_out))
            for i, (width, ksize, stride) in enumerate(layers, start=1):
                setattr(self, f"conv{i}", _conv(n_in, width, ksize, stride))
                # A block that starts as the identity trains from scratch at a higher rate.
                setattr(self, f"bn{i}", _batchnorm(width, gamma=float(i < self.depth)))
                n_in = width

    def forward(self, x: chainer.Variable) -> chainer.Variable:
        h = self.bn1(self.conv1(x))
        for i in range(2, self.depth + 1):
            h = self[f"bn{i}"](self[f"conv{i}"](F.relu(h)))
        return F.relu(h + (self.downsample(x) if self.projects else x))


class ResNet(chainer.Chain):
    """The common part of :class:`ResNet18` and :class:`ResNet50`.

    It takes ``(B, 3, H, W)`` RGB arrays in the range 0 to 255, uint8 or float, and normalises
    them itself, on the device.

    Args:
        n_class: The outputs of ``fc``. With None there is no ``fc``, as in a detector's backbone.

    Attributes:
        channels: The channels of ``layer1`` to ``layer4``, whose strides are 4, 8, 16 and 32.
    """

    repository: str
    channels: tuple[int, int, int, int]
    _blocks: tuple[int, int, int, int]

    def __init__(self, n_class: int | None = 1000) -> None:
        super().__init__()
        self.n_frozen = 0
        n_in = 64
        with self.init_scope():
            self.conv1 = _conv(3, n_in, 7, stride=2)
            self.bn1 = _batchnorm(n_in)
            for stage, (n_out, count) in enumerate(zip(self.channels, self._blocks, strict=True)):
                first = _Block(n_in, self._block_layers(n_out, stride=2 if stage else 1))
                rest = [
                    _Block(n_out, self._block_layers(n_out, stride=1)) for _ in range(count - 1)
                ]
                setattr(self, f"layer{stage + 1}", _InTurn(first, *rest))
                n_in = n_out
            if n_class is not None:
                self.fc = L.Linear(n_in, n_class, initialW=chainer.initializers.Normal(0.01))

    def _block_layers(self, n_out: int, stride: int) -> list[tuple[int, int, int]]:
        raise NotImplementedError

    def freeze(self, n_stages: int) -> None:
        """Fixes the first ``n_stages`` of the stem and ``layer1`` to ``layer4``, 0 to 5.

        They keep their weights and BatchNorm statistics, and cost no backward pass. Call it
        after ``optimizer.setup`` and before making the updater.
        """
        if not 0 <= n_stages <= 5:
            raise InputError(f"A ResNet has 5 stages, so {n_stages} cannot be frozen. Use 0 to 5.")
        if n_stages and self.conv1.W.update_rule is None:
            raise InputError(
                "Call freeze() after optimizer.setup(), or weight decay would still shrink "
                "the frozen weights."
            )
        self.n_frozen = n_stages
        stages = [(self.conv1, self.bn1), *((self[f"layer{i}"],) for i in range(1, 5))]
        for stage, links in enumerate(stages):
            for link in links:
                if stage < n_stages:
                    link.disable_update()
                else:
                    link.enable_update()

    def stages(self, x: Any) -> list[chainer.Variable]:
        """The outputs of ``layer1`` to ``layer4``, each ``(B, channels[i], h, w)``."""
        outputs = []
        for stage in range(5):
            with contextlib.ExitStack() as modes:
                if stage < self.n_frozen:
                    modes.enter_context(chainer.no_backprop_mode())
                    modes.enter_context(chainer.using_config("train", False))
                x = self[f"layer{stage}"](x) if stage else self._stem(x)
            if stage < self.n_frozen:  # or the layers that read it would compute its gradient
                x = chainer.Variable(x.array, requires_grad=False)
            outputs.append(x)
        return outputs[1:]

    def _stem(self, x: Any) -> chainer.Variable:
        h = F.relu(self.bn1(self.conv1(F.cast(_normalize(x), self.conv1.W.dtype))))
        return F.max_pooling_2d(h, 3, stride=2, pad=1, cover_all=False)

    def forward(self, x: Any) -> chainer.Variable:
        """The logits, ``(B, n_class)``."""
        return self.fc(F.mean(self.stages(x)[-1], axis=(2, 3)))


class ResNet18(ResNet):
    """11.2 million parameters before ``fc``. See :class:`ResNet`."""

    repository = "timm/resnet18.a1_in1k"
    channels = (64, 128, 256, 512)
    _blocks = (2, 2, 2, 2)

    def _block_layers(self, n_out: int, stride: int) -> list[tuple[int, int, int]]:
        return [(n_out, 3, stride), (n_out, 3, 1)]


class ResNet50(ResNet):
    """23.5 million parameters before ``fc``. See :class:`ResNet`."""

    repository = "timm/resnet50.a1_in1k"
    channels = (256, 512, 1024, 2048)
    _blocks = (3, 4, 6, 3)

    def _block_layers(self, n_out: int, stride: int) -> list[tuple[int, int, int]]:
        return [(n_out // 4, 1, 1), (n_out // 4, 3, stride), (n_out, 1, 1)]
