"""One step's examples, how they are divided, and what each piece's backward starts from."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from chainer_mgpu._runtime.ranks import Ranks
from chainer_mgpu.parallel import sharding
from chainer_mgpu.parallel.options import Loss, Options
from chainer_mgpu.parallel.sharding import Piece

# From a piece and its number on this rank. None stands for its share of the batch's weight.
Factor = Callable[[Piece, int], "float | tuple[float, ...]"]


class Batch:
    """This rank's examples. All ranks must make it together.

    Attributes:
        sizes: The number of examples in each forward pass of every rank, as first planned.
        copies_examples: Whether every attempt needs its own, as the passes edit them.
        n_idle: How many devices get no example.
        fits_one_pass: Whether ``micro_batch`` allows a pass over all of them.
    """

    def __init__(
        self,
        examples: list[Any],
        loss: Loss,
        options: Options,
        ranks: Ranks,
        micro_batch: int | None,
        is_whole: bool = False,
    ) -> None:
        self.examples = examples
        self.loss = loss
        self.ranks = ranks
        self.is_whole = is_whole
        self.factor: Factor | None = None
        self.copies_examples = False
        self._options = options
        self._weighed: dict[int | None, list[list[Piece]]] = {}
        pieces = list(itertools.chain(*self._weigh(micro_batch)))
        n_idle = len(options.devices) - sum(map(bool, self._weigh(micro_batch)))
        own = sharding.total_weight(pieces), [len(p.examples) for p in pieces], micro_batch, n_idle
        weights, sizes, limits, idle = zip(*ranks.gather("a step", own), strict=True)
        self.n_idle: int = sum(idle)
        self.sizes: list[int] = list(itertools.chain(*sizes))
        self.fits_one_pass = all(limit >= sum(self.sizes) for limit in limits if limit)
        self._total_weight = float(sum(weights))

    def of_all_ranks(self) -> list[Any]:
        return list(itertools.chain(*self.ranks.gather("the examples", self.examples)))

    def whole(self) -> Batch:
        """The examples of all ranks, as one forward pass on the first device of the first."""
        examples = self.of_all_ranks()
        own = [] if self.ranks.rank else examples
        return Batch(own, self.loss, self._options, self.ranks, None, is_whole=True)

    def divide(self, examples: list[Any], micro_batch: int | None) -> list[list[list[Any]]]:
        """``examples`` as this step divides its own: by device, and then by forward pass.

        Without other ranks, the further devices are left out if none has an example.
        """
        n_devices = len(self._options.devices)
        if self.is_whole:
            shards, micro_batch = [examples, *[[]] * (n_devices - 1)], None
        elif self.loss.reduction == "sum" and self._options.shares is None:
            shards = sharding.deal(examples, n_devices)
        else:
            shards = sharding.split(examples, self._options.shares_or_even)
        if examples and self.ranks.size == 1 and not any(shards[1:]):
            del shards[1:]
        if self.copies_examples:
            shards = sharding.copied(shards)
        return [sharding.cut(shard, micro_batch) for shard in shards]

    def shard(self, micro_batch: int | None) -> list[list[Piece]]:
        """Each device's pieces, with the factors that make their gradients add up."""
        shards, numbers = [], itertools.count()
        for shard in self._weigh(micro_batch):
            if self.factor is None:
                factors: list[Any] = self._shares(shard)
            else:
                factors = [self.factor(piece, next(numbers)) for piece in shard]
            shards.append([p._replace(factor=f) for p, f in zip(shard, factors, strict=True)])
        return shards

    def _weigh(self, micro_batch: int | None) -> list[list[Piece]]:
        if micro_batch not in self._weighed or self.copies_examples:
            weight = None if self.is_whole else self.loss.shard_weight
            shards = self.divide(self.examples, micro_batch)
            self._weighed[micro_batch] = [sharding.weigh(parts, weight) for parts in shards]
        return self._weighed[micro_batch]

    def _shares(self, shard: list[Piece]) -> list[float]:
        scale, total = self.loss.scale or 1.0, self._total_weight
        if self.loss.is_summed:
            return [scale] * len(shard)
        if self.loss.reduction == "sum":
            total = sharding.total_weight(shard)
        unit = scale / total if total else 0.0
        return [piece.weight * unit for piece in shard]
