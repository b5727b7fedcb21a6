"""Cut a batch into shards, and shards into micro-batches, each with its weight."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from chainer.backend import CpuDevice, Device
from chainer.backends import cuda
from chainer.dataset import concat_examples, convert

from chainer_mgpu.errors import InputError

ShardWeight = Callable[[list[Any]], float]
Converter = Callable[..., Any]

_CANNOT_SPLIT = (
    "which cannot be split between devices. Pass a list of examples, as Chainer's iterators "
    "return, and leave stacking them to the converter."
)


class Piece(NamedTuple):
    """The examples of one forward pass."""

    examples: Any  # a list, or ``Stacked``
    weight: float  # what their loss was divided by
    factor: float | tuple[float, ...] = 0.0  # backward starts from it, or from one for each term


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


def as_examples(batch: Any, converter: Converter | None) -> tuple[list[Any], Converter | None]:
    """The batch as a list of examples, and the converter for a part of that list.

    A tuple that holds an array is a batch of columns, and its converter gets shorter columns.
    """
    if isinstance(batch, Mapping | str) or not hasattr(batch, "__len__"):
        raise InputError(f"The batch is a {type(batch).__name__}, {_CANNOT_SPLIT}")
    if not isinstance(batch, tuple) or not any(getattr(part, "ndim", 0) for part in batch):
        return list(batch), converter
    # Through the host, as a copy between cards needs peer access.
    columns = [CpuDevice().send(p) if isinstance(p, cuda.ndarray) else p for p in batch]
    try:
        examples = list(zip(*columns, strict=True))
    except (TypeError, ValueError):
        raise InputError(f"The batch is a tuple of unequal lengths, {_CANNOT_SPLIT}") from None
    if converter is None or converter is concat_examples:
        return examples, converter
    kinds = [np.stack if isinstance(column, np.ndarray) else list for column in columns]
    return examples, convert.converter()(functools.partial(_convert_columns, converter, kinds))


def _convert_columns(
    converter: Converter, kinds: list[Callable[..., Any]], examples: list[Any], device: Device
) -> Any:
    pairs = zip(kinds, zip(*examples, strict=True), strict=True)
    return convert._call_converter(converter, tuple(kind(rows) for kind, rows in pairs), device)


def split(examples: list[Any], shares: Sequence[float]) -> list[list[Any]]:
    """Contiguous shards, so that results joined in device order are in the batch's order."""
    ends = itertools.accumulate(shard_sizes(len(examples), shares), initial=0)
    return [examples[start:end] for start, end in itertools.pairwise(ends)]


def deal(examples: list[Any], n_devices: int) -> list[list[Any]]:
    """The shards of Chainer's own ``ParallelUpdater``."""
    return [examples[i::n_devices] for i in range(n_devices)]


def cut(shard: list[Any], micro_batch: int | None) -> list[list[Any]]:
    """The fewest parts of at most ``micro_batch`` examples, as even as can be."""
    if not shard:
        return []
    n_parts = math.ceil(len(shard) / (micro_batch or len(shard)))
    return split(shard, [1] * n_parts)


def weigh(parts: list[list[Any]], shard_weight: ShardWeight | None) -> list[Piece]:
    return [Piece(part, _weigh(part, shard_weight or len)) for part in parts]


def copied(value: Any) -> Any:
    """Examples with arrays of their own, for a converter or a forward that edits them in place."""
    if type(value) in (list, tuple):
        return type(value)(map(copied, value))
    if type(value) is dict:
        return {key: copied(item) for key, item in value.items()}
    return value.copy("K") if type(value) is np.ndarray else value


def total_weight(pieces: Sequence[Piece]) -> float:
    return sum(piece.weight for piece in pieces)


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
