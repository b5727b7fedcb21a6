"""Training and scoring a detector."""

from __future__ import annotations

import argparse
import copy
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from typing_extensions import Unpack

from chainer_mgpu import detection, experiment
from chainer_mgpu._runtime.sizes import spell_size
from chainer_mgpu.data.prefetch.iterator import PrefetchIterator
from chainer_mgpu.data.readiness import check_for_training
from chainer_mgpu.detection.fpn.loss import FPNTrainChain
from chainer_mgpu.detection.fpn.network import FPN
from chainer_mgpu.detection.fpn.optimizer import use_muon
from chainer_mgpu.detection.models import MODELS, Recipe
from chainer_mgpu.errors import InputError
from chainer_mgpu.experiment.inventory import open_to_score
from chainer_mgpu.inference.detector import TrainedDetector
from chainer_mgpu.parallel import ParallelUpdater
from chainer_mgpu.tasks import detector_defaults as defaults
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
        tables = detection.write_report(out, results, self.label_names, dataset, about)
        own = f"The model's own threshold is {self.score_thresh:g}"
        return out, f"{tables}\n\n{own}. To predict with another, pass --score-thresh."


def make_parser(description: str | None = None) -> experiment.ArgumentParser:
    """A parser with the flags of ``chainer-mgpu train --task detect``."""
    parser = experiment.ArgumentParser(description)
    experiment.add_training_flags(parser, list(MODELS), "a labelled folder, or voc for VOC07+12")
    experiment.add_image_flags(parser, inherited=["tile"], oblong=True)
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
        help="stages of a pretrained ResNet to keep fixed, from the stem on (default: 2 or 3)",
    )
    return parser


def prepare(args: argparse.Namespace) -> Training[Detector]:
    """Open the data, and build the model and the trainer that ``args`` ask for."""
    defaults.choose_model(args)
    experiment.fill_defaults(args, exif_boxes="auto", quarter_turns=False)
    run = experiment.Run(args)

    root = args.data or run.generate_data(detection.write_shapes, "a set of shapes")
    train = detection.open_split(root, args.train_split, args.exif_boxes, args.pixel_range)
    val = detection.open_split(root, args.val_split, args.exif_boxes, args.pixel_range)
    label_names = list(train.label_names)
    recipe = defaults.follow_recipe(make_parser(), run, train)

    network = experiment.load_function(args.network)
    model = detection.build_model(args.model, len(label_names), args.size, network=network)
    is_fpn = isinstance(model, FPN)
    size = spell_size(model.size) if is_fpn else model.insize
    check_for_training(train, val, size=size, tile=args.tile)
    train, val = run.track_data(train, val)
    experiment.fill_defaults(args, iteration=recipe.length(len(train), args.batchsize))
    model.use_preset("evaluate")
    detection.use_tiles(model, args.tile, train)
    weights, is_reset = _load_first_weights(args, run, model, train)

    optimizer = recipe.make_optimizer()
    if is_fpn:
        loss = _set_up_fpn(run, recipe, model, optimizer, train)
    else:
        loss = _set_up_ssd(run, recipe, model, optimizer, train, is_reset)
    if args.freeze:
        model.extractor.resnet.freeze(args.freeze)
        weights += f", {args.freeze} stages frozen"

    augmentation = detection.choose_augmentation(args.augment, args.flip, args.quarter_turns)
    transform = experiment.load_function(args.transform)
    examples = detection.TrainingSet(train, model, augmentation, transform=transform)
    schedule = experiment.Schedule.from_flags(
        args, len(train), warmup=recipe.warmup, step=recipe.step
    )
    schedule = defaults.thin_out_validations(args, recipe, schedule)
    crops_per_picture = math.prod(model.size) / math.prod(model.crop) if is_fpn else 1
    evaluator = detection.DetectionEvaluator(
        run.val_iterator(detection.ValidationSet(val, label_names), crops_per_picture),
        model,
        use_07_metric=True,
        label_names=label_names,
        comm=run.comm,
        max_candidates=detection.MAX_CANDIDATES,
    )
    updater = ParallelUpdater(
        run.train_iterator(examples),
        optimizer,
        shard_weight=loss.shard_weight,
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
            "model": f"{args.network or args.model} at {size} px, {weights}",
            "boxes": f"{loss.summary} {seen}",
        },
        settings={
            "task": "detect",
            "label_names": label_names,
            "size": size,
            "default_model": defaults.default_model_at_the_start(run),
            **loss.settings,
        },
        patience=args.patience,
        tensorboard=args.tensorboard,
    )
    return Training(run, model, trainer, val, functools.partial(Detector.load, network=network))


class _Loss(NamedTuple):
    """What the rest of a run needs to know of one family of detectors."""

    shard_weight: Callable[[Any], int] | None
    summary: str
    settings: dict[str, Any]


def _set_up_fpn(
    run: experiment.Run, recipe: Recipe, model: Any, optimizer: Any, train: Any
) -> _Loss:
    if run.args.default_boxes:
        raise InputError(f"{run.args.model} has no default boxes. Leave out --default-boxes.")
    defaults.choose_crop(run, recipe, model, train)
    run.setup_optimizer(optimizer, FPNTrainChain(model))
    use_muon(optimizer, model)
    crop = spell_size(model.crop)
    return _Loss(None, f"learned on crops of {crop} px, and found on", {"crop": crop})


def _set_up_ssd(
    run: experiment.Run, recipe: Recipe, model: Any, optimizer: Any, train: Any, is_reset: bool
) -> _Loss:
    args = run.args
    args.default_boxes = detection.choose_default_boxes(
        model,
        train,
        args.default_boxes,
        quarter_turns=args.quarter_turns,
        resume_from=[args.resume, args.out],
        pretrained=None if is_reset else args.pretrained,  # the boxes belong to the weights
    )
    count_empty = _counts_empty_pictures(args, run, train)
    chain = detection.MultiboxTrainChain(model, count_empty=count_empty)
    run.setup_optimizer(optimizer, chain)
    recipe.add_hooks(model)
    summary = f"{args.default_boxes} default boxes, on"
    return _Loss(chain.shard_weight, summary, {"count_empty": count_empty})


def _load_first_weights(
    args: argparse.Namespace, run: experiment.Run, model: Any, train: Any
) -> tuple[str, bool]:
    """Says where they come from, and whether their class layers were reset."""
    weights, reset = "random weights", []
    if run.has_weights:
        weights = "weights from the checkpoint"
    elif args.pretrained != "none":
        reset = detection.load_pretrained(model, args.pretrained, train.label_names)
        weights = f"weights from {args.pretrained}"
        if reset:
            weights += f", class layers reset: {', '.join(reset)}"
    return weights, bool(reset)


def _counts_empty_pictures(args: argparse.Namespace, run: experiment.Run, train: Any) -> bool:
    """SSD's published loss learns nothing from a picture or a window that has no object."""
    if args.tile:
        return True
    if run.saved_settings and "count_empty" not in run.saved_settings:
        return False  # the run began with the published loss
    return any(len(train.annotation(i)[1]) == 0 for i in range(len(train)))
