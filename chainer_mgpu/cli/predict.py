"""``chainer-mgpu predict``: a trained model over pictures and videos."""

from __future__ import annotations

import argparse
import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from chainer_mgpu._results import outputs
from chainer_mgpu._runtime.flag_types import path, real_number, whole_number
from chainer_mgpu._runtime.messages import note
from chainer_mgpu.cli.loading import add_model_flags, load_model, refuse_flags
from chainer_mgpu.errors import InputError
from chainer_mgpu.experiment.flags.shared import find_devices
from chainer_mgpu.inference.files import add_video_flag, classify_files, detect_files
from chainer_mgpu.tasks.choosing import TASKS
from chainer_mgpu.tasks.classifier import Classifier


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    add = parser.add_argument
    add("sources", type=path, nargs="*", metavar="SOURCE", help="pictures, videos or folders")
    add("--out", "-o", type=path, metavar="DIR", help="results (default: <result>/predictions)")
    add_video_flag(parser)
    # Pictures that are dropped on a batch file name no model.
    add("--or-newest", choices=list(TASKS), help=argparse.SUPPRESS)
    add("--also-in", type=path, default=".", help=argparse.SUPPRESS)

    add, share = parser.add_argument_group("for a detector").add_argument, real_number(0, 1)
    add("--score-thresh", "--threshold", type=share, help="lowest score (default: the model's own)")
    add("--nms-thresh", type=share, help="IoU from which boxes merge (default: the model's own)")
    add("--labels", choices=["yolo", "voc"], help="also label each picture that has no label yet")
    add("--labels-dir", type=path, metavar="DIR", help="for those labels (default: <out>/labels)")
    add = parser.add_argument_group("for a classifier").add_argument
    add("--top", type=whole_number(), metavar="N", help="classes to keep (default: 5)")


def parse_args(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    add_arguments(parser)
    args = parser.parse_intermixed_args(words)
    if args.or_newest and not _may_be_a_model(Path(args.result)):
        args.sources.insert(0, args.result)
        args.result = _newest_result(args.or_newest, [Path(), Path(args.also_in)])
    if not args.sources:
        parser.error("name the result folder, and then pictures, videos or folders of them")
    if args.labels_dir and not args.labels:
        parser.error("--labels-dir needs --labels yolo or --labels voc")
    return args


def run(args: argparse.Namespace) -> int:
    devices = find_devices(args)
    loaded = load_model(args, devices[0])
    out = args.out or outputs.folder_of(args.result) / "predictions"
    options = {
        "every": args.every,
        "devices": devices,
        "batchsize": args.batchsize or loaded.batchsize,
        "n_workers": args.workers,
    }
    if isinstance(loaded, Classifier):
        refuse_flags(args, loaded, "score_thresh", "nms_thresh", "labels")
        classify_files(loaded, args.sources, out, top=args.top or 5, **options)
        return 0
    refuse_flags(args, loaded, "top")
    if args.score_thresh is not None:
        loaded.score_thresh = args.score_thresh
    if args.nms_thresh is not None:
        loaded.model.nms_thresh = args.nms_thresh
    detect_files(
        loaded, args.sources, out, labels=args.labels, labels_dir=args.labels_dir, **options
    )
    return 0


def _may_be_a_model(path: Path) -> bool:
    is_weights = path.suffix in (".npz", ".ckpt")
    return not path.exists() or is_weights or (path / outputs.SETTINGS).exists()


def _newest_result(task: str, folders: Sequence[Path]) -> str:
    models = [model for folder in folders for model in folder.glob(f"result/*/{outputs.MODEL}")]
    for model in sorted(models, key=os.path.getmtime, reverse=True):
        with contextlib.suppress(InputError):  # the run of a script of the user's own
            if outputs.task_of(model) == task:
                note(f"Using the newest model, in {model.parent}.")
                return str(model.parent)
    raise InputError(
        f"No model to {task} with is under result. Train one first, or name its result folder "
        "before the pictures."
    )
