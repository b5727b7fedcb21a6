"""The flags of a detector's run that were left out: by its model, its machine and its data."""

from __future__ import annotations

import argparse
import copy
import dataclasses
from typing import Any

from chainer_mgpu._cuda.devices import is_gpu
from chainer_mgpu._results import outputs
from chainer_mgpu._runtime.messages import note
from chainer_mgpu._runtime.ranks import Ranks
from chainer_mgpu._runtime.sizes import is_size, shape_of, spell_size
from chainer_mgpu.detection.fpn import sizing
from chainer_mgpu.detection.models import DEFAULT, MODELS, Recipe
from chainer_mgpu.errors import InputError
from chainer_mgpu.experiment.flags import remembering
from chainer_mgpu.experiment.flags.shared import fill_defaults
from chainer_mgpu.experiment.run import Run, default_out
from chainer_mgpu.experiment.schedule import Schedule

_EARLIER_DEFAULT = "ssd-resnet18"
_BY_THE_MACHINE = ("size", "batchsize", "iteration", "lr", "augment", "freeze")


def choose_model(args: argparse.Namespace) -> None:
    if args.network:  # --model then chooses only the recipe
        fill_defaults(args, model="ssd-tiny", pretrained="none")
    if args.model is not None:
        return
    if args.data is None:
        args.model = "ssd-tiny"
    elif args.data == "voc":
        args.model = "ssd300"
    elif args.default_boxes or _began_with_the_earlier_default(args):
        args.model = _EARLIER_DEFAULT
    else:
        args.model = DEFAULT


def _began_with_the_earlier_default(args: argparse.Namespace) -> bool:
    earlier = copy.copy(args)
    earlier.model = _EARLIER_DEFAULT
    earlier.out = args.out or default_out(earlier)
    folder = remembering.find_resumed(earlier)
    saved = outputs.settings_if_any(folder) if folder else {}
    if saved.get("model") != _EARLIER_DEFAULT or saved.get("default_model") == DEFAULT:
        return False
    where = " and another --out" if args.out else ""
    note(
        f"{folder} holds a run of {_EARLIER_DEFAULT}, which was the default when it began, so that "
        f"run goes on. For today's default, add --model {DEFAULT}{where}."
    )
    return True


def default_model_at_the_start(run: Run) -> str:
    """What ``settings.json`` keeps, so that a command with no ``--model`` finds its run again."""
    if not run.saved_settings:
        return DEFAULT
    return run.saved_settings.get("default_model", _EARLIER_DEFAULT)


def follow_recipe(parser: argparse.ArgumentParser, run: Run, train: Any) -> Recipe:
    """Fills in all flags but the length, and returns the recipe for this machine."""
    args, row = run.args, MODELS[run.args.model]
    if args.tile and row.takes_any_size:
        fill_defaults(args, size=args.tile)
    if args.data is None and args.model == "ssd-tiny":
        fill_defaults(args, iteration=500, size=128)
    fill_defaults(args, pretrained=row.recipe.pretrained)
    can_freeze = row.recipe.freeze is not None and args.pretrained != "none" and not args.network
    if args.freeze and not can_freeze:
        raise InputError("--freeze is for a model on a pretrained ResNet. Leave it out.")

    recipe, n_batches = row.recipe, 1
    if row.gpu_recipe is not None:
        _take_saved_choices(parser, run)
        on_ranks = Ranks(run.comm).gather("the defaults", list(map(is_gpu, run.devices)))
        if all(map(all, on_ranks)):
            recipe, n_batches = row.gpu_recipe, sum(map(len, on_ranks))
    fill_defaults(args, batchsize=recipe.batchsize * n_batches, lr=recipe.lr)
    fill_defaults(args, augment=recipe.augment, freeze=recipe.freeze if can_freeze else None)

    if args.size is None and recipe.crop:
        args.size = spell_size(sizing.choose_size(train, recipe.crop, recipe.most_pixels))
    fill_defaults(args, size=row.size)
    return recipe


def _take_saved_choices(parser: argparse.ArgumentParser, run: Run) -> None:
    """A run keeps what was chosen at its start, on any machine and whatever its data is now."""
    args: Any = run.args
    names = {name for name in _BY_THE_MACHINE if getattr(args, name) is None}
    names &= run.saved_settings.keys()
    if args.epoch is not None:
        names.discard("iteration")
    if names and run.saved_settings.get("model") == args.model:
        remembering.take(parser, args, args.out, run.saved_settings, names)


def choose_crop(run: Run, recipe: Recipe, model: Any, train: Any) -> None:
    """Sets the size of an FPN's training crops."""
    saved: Any = run.saved_settings.get("crop")
    if is_size(saved):
        height, width = map(min, shape_of(saved), model.size)
        model.crop = height, width
    else:
        model.crop = sizing.choose_crop(train, model.size, run.args.tile, recipe.crop)


def thin_out_validations(args: argparse.Namespace, recipe: Recipe, schedule: Schedule) -> Schedule:
    """On a CPU, one validation on whole pictures costs as much as many steps on crops."""
    if recipe.n_validations is None or args.val_interval or args.patience:
        return schedule
    interval = max(schedule.val_interval, recipe.iteration / recipe.n_validations)
    return dataclasses.replace(schedule, val_interval=interval)
