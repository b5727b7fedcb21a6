"""What the ``train`` and ``evaluate`` calls of both tasks share."""

from __future__ import annotations

import argparse
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from typing_extensions import Unpack

from chainer_mgpu._results import outputs
from chainer_mgpu._results.trained import evaluation_folder
from chainer_mgpu._runtime import flag_types
from chainer_mgpu._runtime.files import make_folder
from chainer_mgpu._runtime.messages import tell
from chainer_mgpu.errors import InputError
from chainer_mgpu.experiment.flags.command import ArgumentParser
from chainer_mgpu.experiment.flags.shared import add_loading_flags, find_devices
from chainer_mgpu.inference.trained_model import TrainedModel
from chainer_mgpu.tasks.calls import calling, showing
from chainer_mgpu.tasks.options import PathLike, ScoringOptions
from chainer_mgpu.tasks.training import Training

Loaded = TypeVar("Loaded", bound=TrainedModel)


def flag_for_folder(folder: PathLike) -> str:
    """What the first argument of ``train`` stands for: a result folder resumes."""
    is_result = Path(folder, outputs.SETTINGS).is_file() and any(Path(folder).glob("*.ckpt"))
    return "resume" if is_result else "data"


def train(
    name: str,
    parser: ArgumentParser,
    prepare: Callable[[argparse.Namespace], Training[Loaded]],
    data: PathLike | None,
    options: Any,
) -> Loaded:
    if data is not None:
        if not isinstance(data, str | os.PathLike):
            raise InputError(f"data is a {type(data).__name__}. Pass the folder of the pictures.")
        options = {flag_for_folder(data): data, **options}
    with calling(parser, f"{name}.train", options) as args:
        return prepare(args).run()  # type: ignore[return-value]


def add_scoring_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", type=flag_types.path, help="a labelled folder (default: the run's own)")
    add(
        "--split",
        "--val-split",
        help="a split's name, or all (default: the run's validation split; for a classifier, all "
        "of another --data)",
    )
    add("--out", "-o", type=flag_types.path, metavar="DIR", help="(default: <result>/eval-<split>)")


class Scorable(TrainedModel):
    @showing(ScoringOptions)
    def evaluate(
        self, data: PathLike | None = None, split: str = "val", **options: Unpack[ScoringOptions]
    ) -> dict[str, Any]:
        """Score the model as ``chainer-mgpu eval`` does, and return what ``metrics.json`` holds.

        The report goes into ``eval-<split>`` beside the model, or into ``out``.

        Args:
            data: A labelled folder. The default is the run's own.
            split: A split's name, or ``"all"``. In the run's own data, ``"val"`` is the split
                that the run validated on.
            options: ``devices`` (by default the model's), ``batchsize``, ``workers``, ``out``.
        """
        parser = ArgumentParser()
        add_scoring_flags(parser)
        add_loading_flags(parser, batchsize=None)
        is_own_split = data is None and split == "val"
        given = {"data": data, "split": None if is_own_split else split, **options}
        if not given.keys() & {"devices", "device", "gpu", "gpu0"}:
            given["devices"] = self.model.device
        with calling(parser, f"{type(self).__name__}.evaluate", given) as args:
            out, _ = self._score(args, find_devices(args))
        return json.loads((out / "metrics.json").read_bytes())

    def _score(self, args: argparse.Namespace, devices: list[Any]) -> tuple[Path, str]:
        """Writes the report. Returns its folder, and its tables as text."""
        raise NotImplementedError

    def _start_scoring(self, out: str | None, root: str, split: str, count: int) -> Path:
        folder = make_folder(out or evaluation_folder(self.path, split))
        tell(f"Evaluating {self.path} on {count} pictures of {root}, split {split}.")
        return folder
