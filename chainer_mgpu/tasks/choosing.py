"""Which task a training command is for."""

from __future__ import annotations

import argparse
import contextlib
import warnings

from chainer_mgpu._results import outputs
from chainer_mgpu.classification.models import MODELS as CLASSIFIERS
from chainer_mgpu.data.classification import ClassificationSource
from chainer_mgpu.data.detection import find_formats
from chainer_mgpu.data.files.problems import Problems
from chainer_mgpu.data.files.tree import Tree
from chainer_mgpu.detection.models import MODELS as DETECTORS
from chainer_mgpu.errors import InputError
from chainer_mgpu.tasks import classifier, detector

TASKS = {"detect": detector, "classify": classifier}
MODEL_CLASSES: dict[str, type[detector.Detector | classifier.Classifier]] = {
    "detect": detector.Detector,
    "classify": classifier.Classifier,
}


def choose_task(args: argparse.Namespace) -> str:
    """By ``--task``, by the run that goes on, by ``--model``, or else by the labels."""
    if args.task is not None:
        return args.task
    for run in filter(None, (args.resume, args.out)):
        with contextlib.suppress(InputError):
            return outputs.task_of(run)
    if args.model in DETECTORS:
        return "detect"
    if args.model in CLASSIFIERS:
        return "classify"
    if args.data in (None, "voc"):
        return "detect"
    return _task_of_labels(args.data)


def _task_of_labels(data: str) -> str:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the task opens the data again, and warns then
        tree = Tree(data, Problems())
        box_formats = find_formats(tree)
        try:
            classes = ClassificationSource(tree)
        except InputError as error:
            if box_formats:
                return "detect"
            raise InputError(f"{error} --task detect says which kinds of box are read.") from None
    if not box_formats:
        return "classify"
    if len(classes.label_names) < 2 or tree.problems.errors:
        return "detect"
    raise InputError(
        f"{tree.name}: has boxes ({next(iter(box_formats))}), and also reads as classes "
        f"({classes.format}). Add --task detect or --task classify."
    )
