"""Cut a batch into shards, and shards into micro-batches, each with its weight."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from chainer_mgpu.errors import InputError

ShardWeight = Callable[[list[Any]], float]


class Piece(NamedTuple):
    """The examples of one forward pass."""

    examples: list[Any]
    weight: float  # what their loss was divided by
    seed: float = 0.0  # the gradient that backward starts from


def check_shares(shares: Sequence[float] | None, n_devices: int) -> tuple[float, ...] | None:
    if shares is None:
        return None
    try:
        values = tuple(float(share) for share in shares)
    except (TypeError, ValueError):
        values = ()
    if len(values) != n_devices or not all(0 < value < math.inf for value in values):
        raise InputError(
            f"shares={shares!r}: give one positive number for each of the {n_devices} devices, "
            f"such as shares={(2, *[1] * (n_devices - 1))}."
        )
    return values


def shard_sizes(n_examples: int, shares: Sequence[float]) -> list[int]:
    """Sizes in proportion to ``shares``, by largest remainder. The first device is never idle."""
    quotas = [n_examples * share / sum(shares) for share in shares]
    sizes = [math.floor(quota) for quota in quotas]
    by_remainder = sorted(range(len(sizes)), key=lambda i: sizes[i] - quotas[i])
    for i in by_remainder[: n_examples - sum(sizes)]:
        sizes[i] += 1
    if n_examples and not sizes[0]:
        sizes[sizes.index(max(sizes))] -= 1
        sizes[0] = 1
    return sizes


def as_examples(batch: Any) -> list[Any]:
    is_stacked = isinstance(batch, tuple) and any(hasattr(part, "ndim") for part in batch)
    if is_stacked or isinstance(batch, Mapping | str) or not hasattr(batch, "__len__"):
        raise InputError(
            f"The batch is a {type(batch).__name__}, which cannot be split between devices. "
            "Pass a list of examples, as Chainer's iterators return, and leave stacking them "
            "to the converter."
        )
    return list(batch)


def split(examples: list[Any], shares: Sequence[float]) -> list[list[Any]]:
    """Contiguous shards, so that results joined in device order are in the batch's order."""
    ends = itertools.accumulate(shard_sizes(len(examples), shares), initial=0)
    return [examples[start:end] for start, end in itertools.pairwise(ends)]


def deal(examples: list[Any], n_devices: int) -> list[list[Any]]:
    """The shards of Chainer's own ``ParallelUpdater``."""
    return [examples[i::n_devices] for i in range(n_devices)]


def cut(shard: list[Any], micro_batch: int | None, shard_weight: ShardWeight | None) -> list[Piece]:
    """The fewest pieces of at most ``micro_batch`` examples, as even as can be."""
    if not shard:
        return []
    n_pieces = math.ceil(len(shard) / (micro_batch or len(shard)))
    parts = [shard] if n_pieces == 1 else split(shard, [1] * n_pieces)
    return [Piece(part, _weigh(part, shard_weight or len)) for part in parts]


def total_weight(pieces: Sequence[Piece]) -> float:
    return sum(piece.weight for piece in pieces)


def seeded(pieces: list[Piece], total: float, loss_scale: float) -> list[Piece]:
    """Seed each piece with its part of ``total``, so that gradients need only be added."""
    factor = loss_scale / total if total else 0.0
    return [Piece(piece.examples, piece.weight, piece.weight * factor) for piece in pieces]


def _weigh(examples: list[Any], shard_weight: ShardWeight) -> float:
    returned = shard_weight(examples)
    try:
        weight = float(returned)
    except (TypeError, ValueError):
        weight = math.nan
    if not 0 <= weight < math.inf:
        raise InputError(
            f"shard_weight returned {returned!r} for {len(examples)} examples. It must return "
            "what their loss was divided by: a finite number, 0 or more."
        )
    return weight
