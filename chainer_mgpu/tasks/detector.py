"""Training and scoring a detector."""

from __future__ import annotations

import argparse
import copy
import functools
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from chainer_mgpu import detection, experiment
from chainer_mgpu.data.prefetch.iterator import PrefetchIterator
from chainer_mgpu.data.readiness import check_for_training
from chainer_mgpu.detection.models import MODELS
from chainer_mgpu.errors import InputError
from chainer_mgpu.experiment.inventory import open_to_score
from chainer_mgpu.inference.detector import TrainedDetector
from chainer_mgpu.parallel import ParallelUpdater
from chainer_mgpu.tasks import trainable
from chainer_mgpu.tasks.calls import showing
from chainer_mgpu.tasks.options import DetectorOptions, PathLike
from chainer_mgpu.tasks.training import Training

__all__ = ["make_parser", "prepare"]

_LOSSES = ["main/loss", "main/loss/loc", "main/loss/conf"]
_SCORE = "validation/main/map"


class Detector(trainable.Scorable, TrainedDetector):
    """A trained detector. :meth:`train` or :meth:`load` makes one.

    Attributes:
        label_names: The classes.
        model: The network.
        path: The file that the weights came from.
        settings: The run's ``settings.json``.
    """

    @classmethod
    @showing(DetectorOptions)
    def train(cls, data: PathLike | None = None, **options: Unpack[DetectorOptions]) -> Detector:
        """Train as ``chainer-mgpu train`` does, and return the model. The same call resumes.

        Args:
            data: A folder of pictures with boxes, or a result folder to go on with. With None,
                a small network learns generated shapes.
            options: The flags of that command, with ``_`` for ``-``, as in ``devices="0,1"``.
                ``network`` and ``transform`` may be functions.
        """
        return trainable.train("Detector", make_parser(), prepare, data, options)

    def _score(self, args: argparse.Namespace, devices: list[Any]) -> tuple[Path, str]:
        settings = self.settings
        root = args.data or experiment.find_data(self.path)
        split = args.split or settings["val_split"]
        exif_boxes = getattr(args, "exif_boxes", None) or settings.get("exif_boxes", "auto")
        open_split = functools.partial(
            detection.open_split, root, exif_boxes=exif_boxes, pixel_range=settings["pixel_range"]
        )
        dataset = open_to_score(self.path.parent, settings, root, split, open_split)
        examples = detection.ValidationSet(dataset, self.label_names)
        out = self._start_scoring(args.out, root, split, len(examples))

        model = copy.copy(self.model)  # the detector keeps its own thresholds
        model.use_preset("evaluate")
        with PrefetchIterator(
            examples,
            args.batchsize or self.batchsize,
            repeat=False,
            shuffle=False,
            n_workers=args.workers,
        ) as iterator:
            evaluator = detection.DetectionEvaluator(
                iterator, model, devices=devices, max_candidates=detection.MAX_CANDIDATES
            )
            try:
                results = evaluator.collect()
            finally:
                evaluator.finalize()
        about = {**experiment.describe_model(self.path), "data": root, "split": split}
        return out, detection.write_report(out, results, self.label_names, dataset, about)


def make_parser(description: str | None = None) -> experiment.ArgumentParser:
    """A parser with the flags of ``chainer-mgpu train --task detect``."""
    parser = experiment.ArgumentParser(description)
    experiment.add_training_flags(parser, list(MODELS), "a labelled folder, or voc for VOC07+12")
    experiment.add_image_flags(parser, inherited=["tile"])
    detection.add_exif_flag(parser)
    experiment.add_pixel_range_flag(parser)
    experiment.add_network_flag(parser)
    experiment.add_transform_flag(parser)
    experiment.add_report_flags(parser)
    add = parser.add_argument_group("recipe").add_argument
    add("--augment", choices=["full", "light", "none"], help="(default: full for ssd300, ssd512)")
    add(
        "--flip",
        choices=["horizontal", "vertical", "both", "none"],
        help="how pictures are mirrored (default: horizontal, or none with --augment none)",
    )
    add(
        "--quarter-turns",
        action=argparse.BooleanOptionalAction,
        help="also turn pictures by 90, 180 and 270 degrees",
    )
    add(
        "--tile",
        type=experiment.whole_number(64, 4096),
        metavar="N",
        help="for small objects: work on N px windows of the full-size pictures",
    )
    add(
        "--default-boxes",
        choices=["fitted", "standard"],
        help="of a new ssd-tiny or ssd-resnet18 (default: fitted to the data)",
    )
    add(
        "--freeze",
        type=experiment.whole_number(0, 4),
        metavar="N",
        help="stages of ssd-resnet18 to keep fixed, from the stem on (default: 2 when pretrained)",
    )
    return parser


def prepare(args: argparse.Namespace) -> Training[Detector]:
    """Open the data, and build the model and the trainer that ``args`` ask for."""
    _fill_defaults(args)
    recipe = MODELS[args.model].recipe
    run = experiment.Run(args)

    root = args.data or run.generate_data(detection.write_shapes, "a set of shapes")
    train = detection.open_split(root, args.train_split, args.exif_boxes, args.pixel_range)
    val = detection.open_split(root, args.val_split, args.exif_boxes, args.pixel_range)
    label_names = list(train.label_names)

    network = experiment.load_function(args.network)
    model = detection.build_model(args.model, len(label_names), args.size, network=network)
    check_for_training(train, val, size=model.insize, tile=args.tile)
    train, val = run.track_data(train, val)
    experiment.fill_defaults(args, iteration=recipe.length(len(train), args.batchsize))
    model.use_preset("evaluate")
    detection.use_tiles(model, args.tile, train)
    weights = _load_first_weights(args, run, model, train)

    count_empty = _counts_empty_pictures(args, run, train)
    chain = detection.MultiboxTrainChain(model, count_empty=count_empty)
    optimizer = recipe.make_optimizer()
    run.setup_optimizer(optimizer, chain)
    recipe.add_hooks(model)
    if args.freeze:
        model.extractor.resnet.freeze(args.freeze)
        weights += f", {args.freeze} of 4 stages frozen"

    augmentation = detection.choose_augmentation(args.augment, args.flip, args.quarter_turns)
    transform = experiment.load_function(args.transform)
    examples = detection.TrainingSet(train, model, augmentation, transform=transform)
    schedule = experiment.Schedule.from_flags(
        args, len(train), warmup=recipe.warmup, step=recipe.step
    )
    evaluator = detection.DetectionEvaluator(
        run.val_iterator(detection.ValidationSet(val, label_names)),
        model,
        use_07_metric=True,
        label_names=label_names,
        comm=run.comm,
        max_candidates=detection.MAX_CANDIDATES,
    )
    updater = ParallelUpdater(
        run.train_iterator(examples),
        optimizer,
        shard_weight=chain.shard_weight,
        **run.updater_options,
    )
    trainer = run.make_trainer(updater, schedule)
    trainer.extend(evaluator, trigger=schedule.is_time_to_validate)
    seen = f"windows of {args.tile} px" if args.tile else "whole pictures"
    run.add_reports(
        trainer,
        model,
        columns=[*_LOSSES, _SCORE],
        plots={"loss.png": _LOSSES, "map.png": [_SCORE]},
        best=_SCORE,
        summary={
            "data": f"{root}: {len(train)} to train on, {len(val)} to validate, "
            f"{len(label_names)} classes, {args.augment} augmentation",
            "model": f"{args.network or args.model} at {model.insize} px, {weights}",
            "boxes": f"{args.default_boxes} default boxes, on {seen}",
        },
        settings={
            "task": "detect",
            "label_names": label_names,
            "size": model.insize,
            "count_empty": count_empty,
        },
        patience=args.patience,
        tensorboard=args.tensorboard,
    )
    return Training(run, model, trainer, val, functools.partial(Detector.load, network=network))


def _fill_defaults(args: argparse.Namespace) -> None:
    fill = functools.partial(experiment.fill_defaults, args)
    if args.network:  # --model then chooses only the recipe
        fill(model="ssd-tiny", pretrained="none")
    fill(model={None: "ssd-tiny", "voc": "ssd300"}.get(args.data, "ssd-resnet18"))
    fill(exif_boxes="auto", quarter_turns=False)
    row = MODELS[args.model]
    if args.tile and row.takes_any_size:
        fill(size=args.tile)
    if args.data is None and args.model == "ssd-tiny":
        fill(iteration=500, size=128)
    recipe = row.recipe
    fill(batchsize=recipe.batchsize, lr=recipe.lr)
    fill(augment=recipe.augment, pretrained=recipe.pretrained)
    if row.freeze is not None and args.pretrained != "none" and not args.network:
        fill(freeze=row.freeze)
    elif args.freeze:
        raise InputError("--freeze is for a pretrained ssd-resnet18. Leave it out.")


def _load_first_weights(
    args: argparse.Namespace, run: experiment.Run, model: Any, train: Any
) -> str:
    """Also chooses the default boxes, which belong to the weights. Says where these come from."""
    weights, reset = "random weights", []
    if run.has_weights:
        weights = "weights from the checkpoint"
    elif args.pretrained != "none":
        reset = detection.load_pretrained(model, args.pretrained, train.label_names)
        weights = f"weights from {args.pretrained}"
        if reset:
            weights += f", class layers reset: {', '.join(reset)}"
    args.default_boxes = detection.choose_default_boxes(
        model,
        train,
        args.default_boxes,
        quarter_turns=args.quarter_turns,
        resume_from=[args.resume, args.out],
        pretrained=None if reset else args.pretrained,
    )
    return weights


def _counts_empty_pictures(args: argparse.Namespace, run: experiment.Run, train: Any) -> bool:
    """SSD's published loss learns nothing from a picture or a window that has no object."""
    if args.tile:
        return True
    if run.saved_settings and "count_empty" not in run.saved_settings:
        return False  # the run began with the published loss
    return any(len(train.annotation(i)[1]) == 0 for i in range(len(train)))
