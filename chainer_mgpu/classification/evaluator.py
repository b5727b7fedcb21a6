"""Runs a classifier over a data set, on all devices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import chainer
import numpy as np

from chainer_mgpu._runtime.ranks import Communicator
from chainer_mgpu.classification.metrics import Scores, log_softmax
from chainer_mgpu.parallel import Evaluator


def logits_of(net: chainer.Link, imgs: Sequence[np.ndarray]) -> np.ndarray:
    """``(B, n_class)`` float32 on the host, from pictures of one shape. Suits ``Replicas.map``."""
    with (
        chainer.using_config("train", False),
        chainer.no_backprop_mode(),
        chainer.using_device(net.device),
    ):
        logits = net(net.device.send(np.stack(imgs))).array
        return chainer.backend.CpuDevice().send(logits).astype(np.float32)


def probabilities_of(net: chainer.Link, imgs: Sequence[np.ndarray]) -> np.ndarray:
    return np.exp(log_softmax(logits_of(net, imgs)))


def _logits_and_labels(net: chainer.Link, shard: Sequence[Any]) -> list[tuple[np.ndarray, int]]:
    imgs, labels = zip(*shard, strict=True)
    return list(zip(logits_of(net, imgs), map(int, labels), strict=True))


class ClassificationEvaluator(Evaluator):
    """Reports ``loss``, ``accuracy``, ``balanced_accuracy`` and, for two classes, ``auc``.

    Args:
        iterator: Gives ``(img, label)``, once.
        target: The network that gives logits, not the link that wraps it in a loss.
        devices: The default is the devices of the trainer's updater.
        comm: An MPI communicator, when each rank iterates over its own part of the data.
    """

    def __init__(
        self,
        iterator: Any,
        target: chainer.Link,
        *,
        devices: Any = None,
        comm: Communicator | None = None,
    ) -> None:
        super().__init__(iterator, target, devices=devices, comm=comm)

    def scores(self) -> Scores:
        """One pass over the data."""
        return Scores(*zip(*self.map_examples(_logits_and_labels), strict=True))

    def evaluate(self) -> dict[str, float]:
        return {
            f"{self.name or self.default_name}/main/{key}": value
            for key, value in self.scores().overall().items()
        }
