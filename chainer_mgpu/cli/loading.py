"""The trained model that ``eval`` and ``predict`` work with."""

from __future__ import annotations

import argparse
from typing import Any

from chainer_mgpu._cuda.tuning import choose_kernels
from chainer_mgpu._results.outputs import task_of
from chainer_mgpu.errors import InputError
from chainer_mgpu.experiment.flags.remembering import flag_of
from chainer_mgpu.experiment.flags.shared import add_inference_flags
from chainer_mgpu.experiment.flags.user_code import add_network_flag, load_function
from chainer_mgpu.tasks.choosing import MODEL_CLASSES
from chainer_mgpu.tasks.classifier import Classifier
from chainer_mgpu.tasks.detector import Detector


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add_inference_flags(parser)
    parser.set_defaults(batchsize=None)  # each task has its own
    add_network_flag(parser)


def load_model(args: argparse.Namespace, device: Any) -> Detector | Classifier:
    choose_kernels()
    kind = MODEL_CLASSES[task_of(args.result)]
    network = load_function(args.network)
    return kind.load(args.result, best=args.best, device=device, network=network)


def refuse_flags(args: argparse.Namespace, loaded: Detector | Classifier, *names: str) -> None:
    for name in names:
        if getattr(args, name) is not None:
            raise InputError(
                f"{args.result} holds a {loaded.task}, which takes no {flag_of(name)}. "
                "Leave it out."
            )
