"""Training and scoring a classifier."""

from __future__ import annotations

import argparse
import functools
import math
from pathlib import Path
from typing import Any

import chainer
import numpy as np
from typing_extensions import Unpack

from chainer_mgpu import classification, experiment
from chainer_mgpu.classification.models import MODELS
from chainer_mgpu.data.classification import ClassificationDataset
from chainer_mgpu.data.prefetch.iterator import PrefetchIterator
from chainer_mgpu.data.readiness import check_for_training
from chainer_mgpu.errors import InputError
from chainer_mgpu.experiment.inventory import is_data_of, open_to_score
from chainer_mgpu.inference.classifier import TrainedClassifier
from chainer_mgpu.parallel import ParallelUpdater
from chainer_mgpu.tasks import trainable
from chainer_mgpu.tasks.calls import showing
from chainer_mgpu.tasks.options import ClassifierOptions, PathLike
from chainer_mgpu.tasks.training import Training

__all__ = ["make_parser", "prepare"]

_ACCURACY = "validation/main/accuracy"
_BALANCED_ACCURACY = "validation/main/balanced_accuracy"
_UNBALANCED = 3  # the commonest class's pictures over the rarest's, from which auto balances


class Classifier(trainable.Scorable, TrainedClassifier):
    """A trained classifier. :meth:`train` or :meth:`load` makes one.

    Attributes:
        label_names: The classes.
        model: The network, which gives logits.
        path: The file that the weights came from.
        settings: The run's ``settings.json``.
    """

    @classmethod
    @showing(ClassifierOptions)
    def train(
        cls, data: PathLike | None = None, **options: Unpack[ClassifierOptions]
    ) -> Classifier:
        """Train as ``chainer-mgpu train`` does, and return the model. The same call resumes.

        Args:
            data: A folder with a folder for each class, or a result folder to go on with. With
                None, a small network learns generated shapes.
            options: The flags of that command, with ``_`` for ``-``, as in ``devices="0,1"``.
                ``network`` and ``transform`` may be functions.
        """
        return trainable.train("Classifier", make_parser(), prepare, data, options)

    def _score(self, args: argparse.Namespace, devices: list[Any]) -> tuple[Path, str]:
        own_data = experiment.find_data(self.path)
        root = args.data or own_data
        open_split = functools.partial(
            ClassificationDataset, root, pixel_range=self.settings["pixel_range"]
        )
        run, split = self.path.parent, args.split or self.settings.get("val_split", "val")
        is_elsewhere = Path(root).resolve() != Path(own_data).resolve()
        if not args.split and is_elsewhere and not is_data_of(run, root, open_split(None)):
            split = "all"
        dataset = open_to_score(run, self.settings, root, split, open_split)
        examples = classification.ResizedDataset(
            dataset, self.settings["size"], label_names=self.label_names
        )
        out = self._start_scoring(args.out, root, split, len(examples))

        with PrefetchIterator(
            examples,
            args.batchsize or self.batchsize,
            repeat=False,
            shuffle=False,
            n_workers=args.workers,
        ) as iterator:
            evaluator = classification.ClassificationEvaluator(
                iterator, self.model, devices=devices
            )
            try:
                scores = evaluator.scores()
            finally:
                evaluator.finalize()
        about = {**experiment.describe_model(self.path), "data": root, "split": split}
        return out, classification.write_report(out, scores, self.label_names, dataset, about)


def make_parser(description: str | None = None) -> experiment.ArgumentParser:
    """A parser with the flags of ``chainer-mgpu train --task classify``."""
    parser = experiment.ArgumentParser(description)
    experiment.add_training_flags(parser, list(MODELS), "a folder of classes")
    experiment.add_image_flags(parser)
    experiment.add_pixel_range_flag(parser)
    experiment.add_network_flag(parser)
    experiment.add_transform_flag(parser)
    experiment.add_report_flags(parser)
    add = parser.add_argument_group("recipe").add_argument
    add("--optimizer", choices=["adam", "sgd"], help="(default: sgd for a ResNet from scratch)")
    add(
        "--freeze",
        type=experiment.whole_number(0, 5),
        metavar="N",
        help="ResNet stages to keep fixed: 1 is the stem, 5 all but the class layer "
        "(default: 2 when pretrained)",
    )
    add(
        "--augment",
        choices=["full", "no-flip", "none"],
        default="full",
        help="random crops, light and flips (default: full)",
    )
    add(
        "--balance",
        choices=["auto", "none", "sampling", "weights"],
        default="auto",
        help="make rare classes count as much as common ones (default: auto, which samples when "
        f"one class has {_UNBALANCED} times the pictures of another)",
    )
    return parser


def prepare(args: argparse.Namespace) -> Training[Classifier]:
    """Open the data, and build the model and the trainer that ``args`` ask for."""
    _fill_defaults(args)
    run = experiment.Run(args)

    root = args.data or run.generate_data(classification.write_shapes, "a small set of shapes")
    train = ClassificationDataset(root, args.train_split, pixel_range=args.pixel_range)
    val = ClassificationDataset(root, args.val_split, pixel_range=args.pixel_range)
    check_for_training(train, val)
    train, val = run.track_data(train, val)
    label_names = train.label_names
    counts = np.bincount(train.labels, minlength=len(label_names))
    if args.balance == "auto":
        args.balance = run.saved_settings.get("balance") or _choose_balance(counts)

    network = experiment.load_function(args.network)
    net = classification.build_model(args.model, len(label_names), args.size, network=network)
    weights = "random weights"
    if run.has_weights:
        weights = "weights from the checkpoint"
    elif args.pretrained != "none":
        reset = classification.load_pretrained(net, args.pretrained, label_names)
        weights = f"weights from {args.pretrained}, layers reset: {', '.join(reset) or 'none'}"
    class_weight = None
    if args.balance == "weights":
        class_weight = classification.balancing_weights(train.labels, len(label_names))
    model = classification.WeightedClassifier(net, class_weight)
    optimizer = _make_optimizer(args, run, model)
    if args.freeze:
        net.freeze(args.freeze)
        weights += f", {args.freeze} of 5 stages frozen"

    transform = experiment.load_function(args.transform)
    examples = classification.ResizedDataset(train, args.size, args.augment, transform=transform)
    val_examples = classification.ResizedDataset(val, args.size, label_names=label_names)
    schedule = experiment.Schedule.from_flags(args, len(train), warmup=5 / 90)
    evaluator = classification.ClassificationEvaluator(
        run.val_iterator(val_examples), net, comm=run.comm
    )
    iterator = run.train_iterator(examples, examples.labels if args.balance == "sampling" else None)
    updater = ParallelUpdater(
        iterator, optimizer, shard_weight=model.shard_weight, **run.updater_options
    )
    trainer = run.make_trainer(updater, schedule)
    trainer.extend(evaluator, trigger=schedule.is_time_to_validate)
    run.add_reports(
        trainer,
        net,
        columns=["main/loss", "main/accuracy", _ACCURACY, _BALANCED_ACCURACY],
        plots={
            "loss.png": ["main/loss", "validation/main/loss"],
            "accuracy.png": ["main/accuracy", _ACCURACY, _BALANCED_ACCURACY],
        },
        best=_ACCURACY if args.balance == "none" else _BALANCED_ACCURACY,
        summary={
            "data": f"{root}: {len(train)} to train on, {len(val)} to validate",
            "classes": f"{len(counts)}, with {counts.min()} to {counts.max()} training pictures "
            f"each (--balance {args.balance})",
            "model": f"{args.network or args.model} at {args.size} px, {weights}",
        },
        settings={"task": "classify", "label_names": label_names},
        patience=args.patience,
        tensorboard=args.tensorboard,
    )
    return Training(run, net, trainer, val, functools.partial(Classifier.load, network=network))


def _fill_defaults(args: argparse.Namespace) -> None:
    fill = functools.partial(experiment.fill_defaults, args)
    if args.network:  # --model then chooses only the recipe
        _refuse_freezing(args, "is for the built-in ResNets, not for a --network")
        fill(model="cnn", freeze=0)
    fill(model="cnn" if args.data is None else "resnet18", batchsize=32)
    if args.model == "cnn":
        _refuse_freezing(args, "is for the ResNets, not for --model cnn")
        fill(size=64, pretrained="none", epoch=20, optimizer="adam")
    fill(size=224, pretrained="imagenet")
    if args.pretrained == "none":
        _refuse_freezing(args, "would keep random weights, as nothing is --pretrained")
        fill(epoch=90, optimizer="sgd")
    elif args.model != "cnn":
        fill(epoch=10, optimizer="adam", freeze=2)

    # The rate follows the batch: in proportion for SGD, by the square root for Adam.
    if args.optimizer == "sgd":
        fill(lr=0.1 * args.batchsize / 256)
    else:
        base = 3e-3 if args.pretrained == "none" or args.freeze == 5 else 1e-3
        fill(lr=base * math.sqrt(args.batchsize / 32))


def _refuse_freezing(args: argparse.Namespace, reason: str) -> None:
    if args.freeze:
        raise InputError(f"--freeze {reason}. Leave it out.")


def _choose_balance(counts: np.ndarray) -> str:
    is_unbalanced = counts.max() >= _UNBALANCED * counts[counts > 0].min()
    return "sampling" if is_unbalanced else "none"


def _make_optimizer(
    args: argparse.Namespace, run: experiment.Run, model: chainer.Link
) -> chainer.Optimizer:
    is_sgd = args.optimizer == "sgd"
    optimizer = chainer.optimizers.MomentumSGD() if is_sgd else chainer.optimizers.Adam()
    run.setup_optimizer(optimizer, model)
    for param in model.params():
        if is_sgd and param.name not in ("beta", "gamma"):
            param.update_rule.add_hook(chainer.optimizer_hooks.WeightDecay(1e-4))
    return optimizer
