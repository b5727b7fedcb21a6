"""``chainer-mgpu run``: a Chainer script on several devices, with no edit."""

from __future__ import annotations

import argparse
import functools
import os
from pathlib import Path

from chainer_mgpu._runtime import mpiexec
from chainer_mgpu._runtime.flag_types import whole_number
from chainer_mgpu._runtime.installation import require_chainer
from chainer_mgpu._runtime.spawn import thread_variables
from chainer_mgpu.errors import InputError
from chainer_mgpu.launch import script
from chainer_mgpu.launch.command import Command
from chainer_mgpu.launch.processes.job import supervise


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--devices", default="auto", help="0,1 or cpu,cpu (default: every GPU, else the CPU)")
    add(
        "--per-device",
        action="store_true",
        help="for a ChainerMN script: start it once for each device",
    )
    add(
        "--workers",
        choices=["auto", "thread", "process"],
        default="auto",
        help="what runs the further devices (default: the faster, if processes are safe)",
    )
    add(
        "--replay",
        action=argparse.BooleanOptionalAction,
        default="auto",
        help="record a step on each GPU and replay it (default: if forward is self-contained)",
    )
    add(
        "--seed",
        type=whole_number(0, 2**32 - 1),
        default=0,
        help="of the generators, before the script (default: 0)",
    )
    add(
        "--resume",
        action="store_true",
        help="go on from the last checkpoint, although the command has changed or had finished",
    )
    add("--resume-from", metavar="FOLDER", help="the same, from the checkpoints in this folder")
    add("script", metavar="SCRIPT", help="a Python file that trains with Chainer")
    add("arguments", metavar="ARG", nargs=argparse.REMAINDER, help="passed to the script")


def run(args: argparse.Namespace) -> int:
    if not os.path.isfile(args.script):
        raise InputError(f"{args.script} is not a file. Name the script's .py file.")
    if args.resume_from is not None and not any(Path(args.resume_from).glob("*.ckpt")):
        raise InputError(f"--resume-from {args.resume_from}: name a folder that holds checkpoints.")
    if mpiexec.count_ranks() > 1:
        raise InputError(
            "`chainer-mgpu run` starts its own processes, so under mpiexec each rank would train "
            f"alone. Leave out mpiexec, or start `mpiexec ... python {args.script}`."
        )
    # A vocabulary made from a set must be the same in every process and after a restart.
    env = {"PYTHONHASHSEED": "0"}
    size = _count_devices(args.devices) if args.per_device else 1
    if size > 1:
        env |= thread_variables(max((os.cpu_count() or 1) // size, 1))
    resume = args.resume or args.resume_from is not None
    command = Command(
        args.script,
        args.arguments,
        args.devices,
        args.per_device,
        args.seed,
        resume,
        args.resume_from,
        args.workers,
        args.replay,
    )
    unset = {name: value for name, value in env.items() if name not in os.environ}
    return supervise(functools.partial(script.main, command), size, unset)


def _count_devices(spec: str) -> int:
    """A short list is checked by the processes, so that this one need not load Chainer."""
    n_named = len(spec.replace(",", " ").split())
    if 2 <= n_named <= 8:
        return n_named
    require_chainer()
    from chainer_mgpu._cuda.devices import parse_devices

    return len(parse_devices(spec, "--devices"))
