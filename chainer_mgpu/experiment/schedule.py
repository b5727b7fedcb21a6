"""When a run ends, validates and logs, and its learning rate: functions of the iteration alone."""

from __future__ import annotations

import argparse
import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from chainer.training import Trainer

from chainer_mgpu._results import outputs
from chainer_mgpu.checkpoint.storage.folder import FileName, list_checkpoints
from chainer_mgpu.experiment.flags import remembering


class Pace(NamedTuple):
    """How a run's iterations stand to its epochs.

    Attributes:
        per_epoch: The iterations of an epoch.
        shift: How many more iterations the epochs so far would have taken at this pace. It is 0
            until a resumed run has another batch size, or more or less data.
    """

    per_epoch: float
    shift: float = 0

    def convert(self, iteration: float, other: Pace) -> float:
        """The iteration that is at the same epoch as one at the ``other`` pace."""
        return (iteration + other.shift) / other.per_epoch * self.per_epoch - self.shift


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A linear warm-up, then a cosine or tenfold drops. It has no state that a resume could lose.

    Attributes:
        iteration: The length of the run.
        lr: The highest learning rate.
        warmup: The number of iterations over which the rate rises.
        step: The iterations after which the rate drops to a tenth, or None for a cosine.
        val_interval: Iterations between validations. Fractional, so that it can follow epochs.
        log_interval: Iterations between rows of the log.
        shift: What the cosine and the validations add to the iteration, to follow the epochs.
        pace: Stored, so that a resumed run knows its epoch before it loads its checkpoint.
    """

    iteration: int
    lr: float
    warmup: int = 0
    step: tuple[int, ...] | None = None
    val_interval: float = 1000
    log_interval: int = 100
    shift: float = 0
    pace: Pace | None = None

    @classmethod
    def from_flags(
        cls,
        args: argparse.Namespace,
        n_examples: int,
        *,
        warmup: float = 0.0,
        step: Sequence[float] | None = None,
    ) -> Schedule:
        """The schedule for a training set of ``n_examples``.

        ``warmup`` and ``step`` are fractions of the run, for when those flags are left out.
        """
        pace, before = _find_pace(args, n_examples)
        drops, rise, shift = args.step, args.warmup, 0.0
        if args.iteration is None:
            whole, shift = -(-args.epoch * n_examples // args.batchsize), pace.shift
            length = math.ceil(args.epoch * pace.per_epoch - shift - 1e-6) if shift else whole
            val_interval = pace.per_epoch * math.ceil(args.epoch / 20)
            remembered = remembering.sources_of(args).resumed if pace != before else ()
            if drops and "step" in remembered:
                drops = [max(1, round(pace.convert(drop, before))) for drop in drops]
            if rise and "warmup" in remembered:
                rise = round(rise * pace.per_epoch / before.per_epoch)
        else:
            whole = length = args.iteration
            val_interval = max(math.ceil(pace.per_epoch), length // 10, 100)
        if drops is None and step is not None:
            drops = [max(1, round(fraction * whole - shift)) for fraction in step]
        return cls(
            iteration=max(1, length),
            lr=args.lr,
            warmup=round(warmup * whole) if rise is None else rise,
            step=None if drops is None else tuple(drops),
            val_interval=args.val_interval or max(1.0, val_interval),
            log_interval=args.log_interval or (100 if length >= 1000 else 10),
            shift=shift,
            pace=pace,
        )

    def lr_at(self, iteration: int) -> float:
        """The rate of the step that follows ``iteration`` finished steps."""
        position, end = iteration + self.shift, self.iteration + self.shift
        rise = min(1.0, (max(iteration, position) + 1) / self.warmup) if self.warmup else 1.0
        if self.step is not None:
            return self.lr * rise / 10 ** sum(iteration >= drop for drop in self.step)
        done = max(0, position - self.warmup) / max(1, end - self.warmup)
        return self.lr * rise * (1 + math.cos(math.pi * min(1.0, done))) / 2

    def is_finished(self, trainer: Trainer) -> bool:
        """The stop trigger. Unlike stock's, it also stops a run that is resumed at its end."""
        return trainer.updater.iteration >= self.iteration

    def is_time_to_validate(self, trainer: Trainer) -> bool:
        """A trigger for the evaluator, which also fires at the last iteration."""
        now, before = (
            math.floor((iteration + self.shift) / self.val_interval + 1e-9)
            for iteration in (trainer.updater.iteration, trainer.updater.iteration - 1)
        )
        return now > before or self.is_finished(trainer)

    def is_time_to_log(self, trainer: Trainer) -> bool:
        """A trigger for the log, which also fires with every validation."""
        on_interval = trainer.updater.iteration % self.log_interval == 0
        return on_interval or self.is_time_to_validate(trainer)

    def __str__(self) -> str:
        parts = [f"{self.iteration} iterations", f"lr {self.lr:g}"]
        if self.warmup:
            parts.append(f"warm-up over {self.warmup}")
        if self.step is None:
            parts.append("cosine decay")
        elif self.step:
            parts.append(f"times 0.1 at {' and '.join(map(str, self.step))}")
        return ", ".join(parts)


def _find_pace(args: argparse.Namespace, n_examples: int) -> tuple[Pace, Pace]:
    """This run's pace, and that of the run that it goes on from."""
    pace = Pace(n_examples / args.batchsize)
    folder = remembering.find_resumed(args)
    if folder is None:
        return pace, pace
    saved = outputs.settings_if_any(folder)
    try:  # releases up to 0.2.0 stored only the batch size
        before = Pace(*map(float, saved.get("pace") or [n_examples / saved["batchsize"]]))
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        return pace, pace
    if before.per_epoch == pace.per_epoch:
        return before, before
    named = FileName.parse(Path(args.resume).name) if folder != Path(args.out) else None
    iteration = (named or list_checkpoints(folder)[-1]).iteration
    return pace._replace(shift=pace.convert(iteration, before) - iteration), before
