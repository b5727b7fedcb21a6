"""``chainer-mgpu eval``: a trained model's scores, and a report with its worst pictures."""

from __future__ import annotations

import argparse

from chainer_mgpu.cli.loading import add_model_flags, load_model, refuse_flags
from chainer_mgpu.data.detection import add_exif_flag
from chainer_mgpu.experiment.flags.shared import find_devices
from chainer_mgpu.tasks.classifier import Classifier
from chainer_mgpu.tasks.trainable import add_scoring_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    add_scoring_flags(parser)
    add_exif_flag(parser)


def run(args: argparse.Namespace) -> int:
    devices = find_devices(args)
    loaded = load_model(args, devices[0])
    if isinstance(loaded, Classifier):
        refuse_flags(args, loaded, "exif_boxes")
    out, tables = loaded._score(args, devices)
    print(f"\n{tables}\n\nOpen {out / 'report.html'}. The plots and metrics.json are beside it.")
    return 0
