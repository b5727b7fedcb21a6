"""What the user chose, checked once: for all steps, and for the loss of one."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from chainer.backend import Device

from chainer_mgpu.errors import InputError
from chainer_mgpu.parallel.sharding import ShardWeight


@dataclass(frozen=True)
class Options:
    """The arguments of ``Replicas``, which documents them."""

    devices: list[Device]
    workers: str
    shares: Sequence[float] | None
    micro_batch: int | str | None
    sync_batchnorm: bool | str
    overlap: bool
    check: bool
    replay: bool | str = "auto"

    def __post_init__(self) -> None:
        if self.workers not in ("thread", "process", "auto"):
            raise InputError(f'workers={self.workers!r}: use "thread", "process" or "auto".')
        if self.micro_batch not in (None, "auto") and not _is_count(self.micro_batch):
            raise InputError(
                f"micro_batch={self.micro_batch!r}: use the most examples that a device may take "
                'at once, such as 8, or "auto".'
            )
        if self.sync_batchnorm not in (True, False, "auto"):
            raise InputError(f'sync_batchnorm={self.sync_batchnorm!r}: use True, False or "auto".')
        if self.replay not in (True, False, "auto"):
            raise InputError(f'replay={self.replay!r}: use True, False or "auto".')
        if self.sync_batchnorm not in (False, "auto") and self.micro_batch is not None:
            raise InputError(
                "sync_batchnorm needs the whole batch on the devices at once, and micro_batch "
                "keeps most of it off them. Leave out one of the two."
            )

    @property
    def shares_or_even(self) -> Sequence[float]:
        return self.shares or [1] * len(self.devices)


@dataclass(frozen=True)
class Loss:
    """The arguments of ``Replicas.backward``, which documents them."""

    func: Callable[..., Any]
    converter: Callable[..., Any]
    shard_weight: ShardWeight | None = None
    reduction: str = "mean"
    scale: float | None = None
    counts: Collection[str] = ()  # reported keys to add up rather than average
    input_device: Device | None = None  # None: the replica's own
    is_scale_dynamic: bool = False

    def __post_init__(self) -> None:
        if self.reduction not in ("mean", "summed_loss", "sum"):
            raise InputError(
                f'reduction={self.reduction!r}: use "mean" for a loss that is a mean over '
                'examples, "summed_loss" for one that is a sum, or "sum" for the step of '
                "Chainer's own ParallelUpdater."
            )
        if self.scale is not None and not 0 < self.scale < math.inf:
            raise InputError(f"loss_scale={self.scale!r}: use a positive number, such as 128.")

    @property
    def is_summed(self) -> bool:
        return self.reduction == "summed_loss"

    @property
    def is_stated(self) -> bool:
        """Whether the user has said how the shards' losses add up."""
        return self.shard_weight is not None or self.reduction != "mean"

    def adds_up(self, key: str) -> bool:
        """Whether a reported key is taken for a sum, where the probe does not tell."""
        return key in self.counts or (self.is_summed and "loss" in key.rpartition("/")[2])


def _is_count(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) > 0
