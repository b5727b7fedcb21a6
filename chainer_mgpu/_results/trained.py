"""The weights of an earlier run: loaded as they are, or as the start of another run."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import chainer
import numpy as np

from chainer_mgpu._results.outputs import (
    BEST_MODEL,
    MODEL,
    SETTINGS,
    find_weights,
    folder_of,
    read_model_note,
    read_settings,
)
from chainer_mgpu._runtime.messages import quote
from chainer_mgpu._runtime.sizes import Size, shape_of
from chainer_mgpu.checkpoint import load_weights
from chainer_mgpu.checkpoint.state.links import list_values
from chainer_mgpu.data.files.depth import FULL, check_range
from chainer_mgpu.errors import InputError

SMALLEST_TILE = 64
Network = Callable[[int, int], chainer.Link]  # a user's own, from its classes and its size


def load_trained(
    build: Callable[..., chainer.Link],
    result: str | os.PathLike[str],
    best: bool,
    network: Network | None = None,
) -> tuple[chainer.Link, dict[str, Any]]:
    """An output folder's network and settings. ``build`` is a ``build_model``."""
    settings = read_settings(result, needs=["model", "size", "label_names"])
    _check_settings(settings, folder_of(result) / SETTINGS, network)
    settings["pixel_range"] = settings.get("pixel_range") or FULL  # a data set must choose none
    path = find_weights(result, best)
    n_class = len(settings["label_names"])
    model = build(settings["model"], n_class, settings["size"], network=network)
    load_weights(path, model)
    for key, value in list_values(model).items():
        if isinstance(value, np.ndarray) and not np.isfinite(value).all():
            raise broken_model(path, f"its {key} is not finite")
    return model, settings


def _check_settings(settings: dict[str, Any], path: Path, network: Network | None) -> None:
    if settings.get("network") and network is None:
        raise InputError(
            f"{path.parent} was trained with your own --network {quote(settings['network'])}, and "
            "loading runs no code by itself. Give that --network again, or in Python pass the "
            "function as network=."
        )
    tile = settings.get("tile")
    if tile is not None and not (isinstance(tile, int) and tile >= SMALLEST_TILE):
        raise InputError(f'{path}: "tile" is {quote(tile)}. Write the --tile of the run, or null.')
    try:
        check_range(settings.get("pixel_range"))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def describe_model(path: Path) -> dict[str, Any]:
    """What a result says of the model file ``path`` that made it."""
    facts: dict[str, Any] = {"model": str(path)}
    if note := read_model_note(path):  # a run that goes on writes newer weights to the same path
        facts["iteration"] = note["iteration"]
    return facts


def evaluation_folder(model: Path, split: str) -> Path:
    """Where the model file's scores go, so that no other model's figures are overwritten."""
    suffix = {MODEL: "", BEST_MODEL: "-best"}.get(model.name, f"-{model.stem}")
    return model.with_name(f"eval-{Path(split).stem}{suffix}")


def broken_model(path: Path, sign: str) -> InputError:
    return InputError(
        f"{path} is a broken model: {sign}. Its run diverged, so train again with a lower --lr, "
        "or use an earlier checkpoint or --best."
    )


def run_on_blank(model: chainer.Link, size: Size, dtype: Any = None) -> Any:
    """The output for one blank picture. It also gives lazy parameters their shapes."""
    with (
        chainer.using_config("train", False),
        chainer.no_backprop_mode(),
        chainer.using_device(model.device),
    ):
        return model(model.xp.zeros((1, 3, *shape_of(size)), dtype or chainer.get_dtype()))


def find_pretrained(source: str | os.PathLike[str], downloads: str) -> Path:
    """The file that ``--pretrained`` names, when it is none of ``downloads``."""
    if not Path(source).exists():
        raise InputError(
            f"--pretrained {source} does not exist. Give {downloads}, none, a weights file or "
            "the --out folder of an earlier run."
        )
    return find_weights(source)


def has_other_classes(path: Path, label_names: Sequence[str] | None) -> bool:
    """Whether the weights in ``path`` are known to be for other classes than these."""
    if label_names is None or not (path.parent / SETTINGS).is_file():
        return False
    return read_settings(path).get("label_names") != list(label_names)


def fine_tune(model: chainer.Link, path: Path, class_layers: list[str], reset: bool) -> list[str]:
    """Load all of ``path`` or nothing, and return the layers that keep their fresh weights.

    Those are all of ``class_layers``, with ``reset`` or if one of them has another shape.
    """
    trial = model.copy("copy")
    skipped = load_weights(path, trial, skip_mismatched=True)
    if misfits := [name for name in skipped if name not in class_layers]:
        raise InputError(
            f"--pretrained {path} is another network: {misfits[0]} does not fit. "
            "Use the --model that it was trained with."
        )
    kept = class_layers if reset or skipped else []
    fresh, loaded = dict(model.namedlinks()), dict(trial.namedlinks())
    for name in kept:
        loaded[f"/{name}"].copyparams(fresh[f"/{name}"])
    model.copyparams(trial)
    return kept
