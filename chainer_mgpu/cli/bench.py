"""``chainer-mgpu bench``: the bus and the training speed of this machine."""

from __future__ import annotations

import argparse

from chainer_mgpu._cuda.checks.cudnn import prepare_gpus
from chainer_mgpu._cuda.devices import is_gpu, parse_devices
from chainer_mgpu._runtime.flag_types import real_number, whole_number
from chainer_mgpu.bench import report
from chainer_mgpu.classification.models import MODELS as CLASSIFIERS
from chainer_mgpu.detection.models import MODELS as DETECTORS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--devices", default="auto", help="0,1 or cpu,cpu (default: every GPU, else the CPU)")
    add("--model", nargs="+", choices=[*DETECTORS, *CLASSIFIERS], default=["ssd300", "resnet50"])
    add(
        "--batchsize",
        type=whole_number(1, 4096),
        metavar="N",
        help="for each device (default: 8, or 1 if slow)",
    )
    add(
        "--seconds",
        type=real_number(0, 600),
        default=4.0,
        help="the length of each measurement (default: 4)",
    )


def run(args: argparse.Namespace) -> int:
    devices = parse_devices(args.devices, "--devices")
    if gpus := sorted({device.device.id for device in devices if is_gpu(device)}):
        prepare_gpus(gpus)
    report.print_bus(devices)
    worked = [report.print_model(m, devices, args.batchsize, args.seconds) for m in args.model]
    return 0 if all(worked) else 1
