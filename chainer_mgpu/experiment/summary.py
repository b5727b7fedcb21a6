"""What a run says before its first step."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from chainer.backend import Device

from chainer_mgpu._cuda.devices import describe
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
