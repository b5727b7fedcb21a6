"""What a run says before its first step and after its last."""

from __future__ import annotations

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from chainer.backend import Device

from chainer_mgpu._cuda.devices import describe
from chainer_mgpu._results import outputs
from chainer_mgpu.parallel.sharding import shard_sizes


def describe_devices(
    args: argparse.Namespace, devices: Sequence[Device], batchsize: int, n_ranks: int
) -> dict[str, str]:
    """The summary's lines by title. ``batchsize`` is this rank's."""
    names = ", ".join(describe(device) for device in devices)
    if args.workers.replicas != "auto":
        names += f" ({args.workers.replicas} workers)"
    sizes = shard_sizes(batchsize, args.shares or [1] * len(devices))
    batch = str(args.batchsize)
    if len(sizes) * n_ranks > 1:
        batch += f", as {' + '.join(map(str, sizes))}"
    if n_ranks > 1:
        names += f" on rank 0 of {n_ranks}"
        batch += " on rank 0"
    options = {
        f"micro-batch {args.micro_batch}": args.micro_batch,
        "mixed precision": args.mixed_precision,
        "synchronised BatchNorm": args.sync_batchnorm,
        "no overlap": not args.overlap,
        "no replay": args.replay is False,
        "not deterministic": not args.deterministic,
    }
    batch = ", ".join([batch, *(name for name, is_on in options.items() if is_on)])
    return {"devices": names, "batch": batch}


def describe_early_stop(iteration: int, key: str) -> str:
    return (
        f"\nStopped early at iteration {iteration}, as {key} no longer rises. "
        "To go on, raise --patience."
    )


def describe_end(iteration: int, args: argparse.Namespace) -> str:
    length = "--iteration" if args.epoch is None else "--epoch"
    return (
        f"\nFinished at iteration {iteration}. To go on, raise {length}. "
        "To start afresh, pass another --out."
    )


def describe_models(out: Path, best: Mapping[str, Any] | None) -> str:
    text = f"The model is {out / outputs.MODEL}."
    if best is None:
        return text
    return (
        f"{text}\nThe highest {best['key']} was {best['score']:.4g}, at iteration "
        f"{best['iteration']}: {out / outputs.BEST_MODEL}."
    )
