"""The flags that the examples share. One left at None takes the script's own default."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from chainer.backend import Device

from chainer_mgpu import mpi
from chainer_mgpu._cuda.devices import parse_devices
from chainer_mgpu._runtime.flag_types import path, real_number, whole_number
from chainer_mgpu._runtime.mpiexec import count_ranks
from chainer_mgpu._runtime.ranks import Communicator
from chainer_mgpu._runtime.sizes import parse_size
from chainer_mgpu.errors import InputError
from chainer_mgpu.experiment.flags.command import ArgumentParser


class Workers(NamedTuple):
    """What ``--workers`` asked for."""

    replicas: str = "auto"
    loaders: int | None = None


def _workers(text: str) -> Workers:
    parts = [part.strip().lower() for part in text.split(",")]
    kinds = [part for part in parts if part in ("auto", "thread", "process")]
    counts = [part for part in parts if part.isdecimal()]
    if len(kinds) > 1 or len(counts) > 1 or len(kinds) + len(counts) < len(parts):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not auto, thread, process, a number of loader processes, "
            "or both, as in process,4"
        )
    return Workers(
        kinds[0] if kinds else "auto", whole_number(0, 256)(counts[0]) if counts else None
    )


def _shares(text: str) -> list[float]:
    return [real_number()(part) for part in text.replace(":", ",").split(",")]


def _micro_batch(text: str) -> int | str:
    return text if text == "auto" else whole_number()(text)


class _Steps(argparse.Action):
    """Takes ``--step 80000 100000`` and ``--step 80000,100000``."""

    def __call__(self, parser: Any, args: Any, values: Any, option_string: Any = None) -> None:
        try:
            steps = [whole_number()(part) for part in " ".join(values).replace(",", " ").split()]
        except argparse.ArgumentTypeError as error:
            raise argparse.ArgumentError(self, str(error)) from None
        setattr(args, self.dest, sorted(steps))


def add_device_flags(parser: argparse.ArgumentParser) -> None:
    """Adds ``--devices`` and its older spellings. :func:`find_devices` reads them."""
    add = parser.add_argument_group("devices").add_argument
    add("--devices", "--device", "-d", help="0,1 or cpu,cpu (default: every GPU, else the CPU)")
    add("--gpu", "-g", metavar="N", help="the same as --devices N; -1 is the CPU")
    add("--gpu0", metavar="N", help="--gpu0 0 --gpu1 1 is the same as --devices 0,1")
    add("--gpu1", metavar="N", help="the second GPU, after --gpu0")


def find_devices(args: argparse.Namespace) -> list[Device]:
    """The Chainer devices that the flags name. One that does not exist is refused."""
    if args.gpu1 is not None and args.gpu0 is None:
        raise InputError(f"--gpu1 {args.gpu1} needs --gpu0. Or use --devices 0,{args.gpu1}.")
    pair = args.gpu0 if args.gpu1 is None else f"{args.gpu0},{args.gpu1}"
    spellings = {"--devices": args.devices, "--gpu": args.gpu, "--gpu0": pair}
    given = {flag: spec for flag, spec in spellings.items() if spec is not None}
    if len(given) > 1:
        raise InputError(f"{' and '.join(given)} each choose the devices. Give only one of them.")
    return parse_devices(next(iter(given.values()), "auto"), flag="--devices")


def add_training_flags(
    parser: argparse.ArgumentParser, models: Sequence[str], data: str = "a folder of data"
) -> None:
    """Adds the flags of every training example. ``data`` is the help of ``--data``."""
    if isinstance(parser, ArgumentParser):
        parser._remembers = True
    count = whole_number()
    add = parser.add_argument_group("what to train").add_argument
    add("--data", type=path, help=f"{data} (default: a small generated set)")
    add("--model", choices=list(models), help="the network")
    add("--out", "-o", type=path, metavar="DIR", help="results (default: result/<data>-<model>)")
    add(
        "--resume",
        "-r",
        type=path,
        metavar="PATH",
        help="an --out folder to go on with, with its flags; or a checkpoint or stock snapshot",
    )
    add(
        "--seed",
        type=whole_number(0),
        default=0,
        help="decides the first weights and the order of the data (default: 0)",
    )

    group = parser.add_argument_group("schedule (the defaults depend on the model)")
    length = group.add_mutually_exclusive_group().add_argument
    length("--iteration", type=count, metavar="N", help="train for N steps")
    length("--epoch", "-e", type=count, metavar="N", help="train for N passes over the data")
    add = group.add_argument
    add("--batchsize", "-b", type=count, metavar="N", help="examples a step, over all devices")
    add("--lr", type=real_number(), help="the highest learning rate")
    add(
        "--step", nargs="*", action=_Steps, metavar="N", help="iterations at which lr drops to 0.1x"
    )
    add("--warmup", type=whole_number(0), metavar="N", help="iterations over which lr rises")
    add("--val-interval", type=count, metavar="N", help="iterations between validations")
    add("--log-interval", type=count, metavar="N", help="iterations between rows of the log")

    add_device_flags(parser)
    add = parser.add_argument_group("speed and memory").add_argument
    add(
        "--workers",
        type=_workers,
        default=Workers(),
        help="auto, thread or process for the replicas, a number of loader processes, "
        "or both, as in process,4 (default: auto)",
    )
    add("--shares", type=_shares, metavar="A,B", help="each device's part of the batch, as in 2,1")
    add(
        "--micro-batch",
        type=_micro_batch,
        metavar="N",
        help="the most examples that a device takes at once, or auto to find that number",
    )
    add("--mixed-precision", "--fp16", action="store_true", help="compute in float16")
    switch = argparse.BooleanOptionalAction  # so that a resume can turn off what it remembers
    add(
        "--sync-batchnorm",
        "--sync-bn",
        action=switch,
        help="BatchNorm over all devices (on if a device has under 16 examples)",
    )
    add("--overlap", action=switch, default=True, help="exchange gradients during backward (on)")
    add(
        "--replay",
        action=switch,
        help="record a step on each GPU and replay it (on if forward is self-contained)",
    )
    add(
        "--no-check",
        action="store_true",
        help="trust a loss's shard_weight, and skip the probe that checks it",
    )
    add("--deterministic", action=switch, help="GPU kernels that repeat bit for bit (on)")
    add("--mpi", action="store_true", help="one job over the ranks that mpiexec started")


def add_report_flags(parser: argparse.ArgumentParser) -> None:
    """Adds ``--patience`` and ``--tensorboard``, to be passed to :meth:`Run.add_reports`."""
    add = parser.add_argument_group("watching a run").add_argument
    add(
        "--patience",
        type=whole_number(0),
        default=0,
        metavar="N",
        help="stop after N validations with no higher score (default: 0, never)",
    )
    add(
        "--tensorboard",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="also write the log for TensorBoard",
    )


def add_image_flags(
    parser: argparse.ArgumentParser, inherited: Sequence[str] = (), *, oblong: bool = False
) -> None:
    """Adds ``--train-split``, ``--val-split``, ``--size`` and ``--pretrained``.

    ``--pretrained FOLDER`` takes that run's ``model``, ``size`` and ``pixel_range`` unless they
    are given, and so it does the flags that ``inherited`` names, such as ``["tile"]``. With
    ``oblong``, a size may also be a string such as ``"640x384"``.
    """
    if isinstance(parser, ArgumentParser):
        parser._inherited = ["model", "size", "pixel_range", *inherited]
    add = parser.add_argument_group("pictures").add_argument
    add("--train-split", default="train", metavar="NAME", help="(default: train)")
    add("--val-split", default="val", metavar="NAME", help="(default: val)")
    add(
        "--size",
        type=parse_size if oblong else whole_number(16, 4096),
        metavar="PIXELS",
        help="side of the network's input" + ", or both as in 640x384" * oblong,
    )
    add(
        "--pretrained",
        "--pretrained-model",
        nargs="?",
        type=path,
        const="imagenet",
        metavar="SOURCE",
        help="imagenet (the default where there are such weights), none, a weights file, "
        "or the --out folder of an earlier run, whose model and size are then the defaults",
    )


def add_inference_flags(parser: argparse.ArgumentParser, batchsize: int = 32) -> None:
    """Adds the trained model (``result``, ``--best``), the batch, the loaders and the devices."""
    add = parser.add_argument
    add(
        "result",
        type=path,
        help="the --out folder of a training run, or a model or checkpoint in it",
    )
    add("--best", action="store_true", help="use best_model.npz instead of model.npz")
    add_loading_flags(parser, batchsize)


def add_loading_flags(parser: argparse.ArgumentParser, batchsize: int | None) -> None:
    add = parser.add_argument
    add(
        "--batchsize",
        "-b",
        type=whole_number(),
        default=batchsize,
        metavar="N",
        help="pictures at once, over all devices",
    )
    add(
        "--workers",
        type=whole_number(0, 256),
        metavar="N",
        help="loader processes, which read the data",
    )
    add_device_flags(parser)


def fill_defaults(args: argparse.Namespace, **defaults: Any) -> None:
    """Sets the flags that were left out. ``--iteration`` and ``--epoch`` count as one flag."""
    has_length = any(getattr(args, name, None) is not None for name in ("iteration", "epoch"))
    for name, value in defaults.items():
        if getattr(args, name) is None and not (has_length and name in ("iteration", "epoch")):
            setattr(args, name, value)


def join_ranks(args: argparse.Namespace) -> Communicator | None:
    """The communicator of all ranks under ``--mpi``, else None. Only rank 0 keeps its stdout."""
    if not args.mpi:
        if count_ranks() > 1:  # each would train alone, into the same folder
            raise InputError(f"mpiexec started {count_ranks()} ranks. Add --mpi to join them.")
        return None
    comm = mpi.world()
    if comm.Get_rank() > 0:
        sys.stdout = open(os.devnull, "w", encoding="utf-8")  # noqa: SIM115
    return comm


def share_of_batch(batchsize: int, comm: Communicator | None) -> int:
    """This rank's part of the global batch. The parts add up to ``batchsize``."""
    if comm is None:
        return batchsize
    rank, size = comm.Get_rank(), comm.Get_size()
    if batchsize < size:
        raise InputError(
            f"--batchsize {batchsize} is shared by {size} ranks. Use --batchsize {size} or more."
        )
    return len(range(rank, batchsize, size))
