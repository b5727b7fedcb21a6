"""The extension that saves a run and resumes it."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import chainer
from chainer import training

from chainer_mgpu._runtime import ranks
from chainer_mgpu._runtime.ranks import Communicator, Ranks
from chainer_mgpu.checkpoint.lifecycle import Lifecycle, Request
from chainer_mgpu.checkpoint.saver import Saver
from chainer_mgpu.checkpoint.state.optimizers import SCRIPT_WINS
from chainer_mgpu.checkpoint.storage.folder import Folder
from chainer_mgpu.errors import InputError

DEFAULT_ITERATIONS = 1000
DEFAULT_SECONDS = 600.0
_ONE_PER_TRAINER = (
    "A trainer takes one Checkpointer, extended once. To load from another place, pass source= to "
    "maybe_load."
)


class Checkpointer(training.Extension):
    """Saves the whole run, so that the same script continues it bit for bit.

    It saves when its trigger fires (by default every 1000 iterations and at least every 10
    minutes), at the end of the run, and after an error that leaves a step whole. It also saves on
    Ctrl-C, SIGTERM, a closed terminal or a logoff, after which ``run()`` raises ``SystemExit``.
    A save comes after all extensions, and is written in the background. Weights that are not
    finite are never saved: they end the run with a ``DivergenceError``.

    Args:
        name: Files are called ``<name>_iter_<iteration>.ckpt``.
        path: Their folder. The default is ``trainer.out``.
        keep: How many of the newest stay. None keeps all.
        best: A reported key and ``"max"`` or ``"min"``. Each new best value is saved, and the
            best checkpoint stays too.
        comm: An mpi4py communicator. Each rank saves its own files, and all resume together.
    """

    priority = -1000

    def __init__(
        self,
        name: str = "checkpoint",
        path: str | os.PathLike[str] | None = None,
        keep: int | None = 3,
        *,
        best: tuple[str, str] | None = None,
        comm: Communicator | None = None,
    ) -> None:
        if not isinstance(name, str) or not re.fullmatch(r'[^\x00-\x1f<>:"/\\|?*]+', name):
            raise InputError(f"name={name!r} cannot start a file name. Give the folder as path=.")
        if path is not None and not isinstance(path, (str, os.PathLike)):
            raise InputError(f"path={path!r} is not a folder. A communicator goes in comm=.")
        if keep is not None and (not isinstance(keep, int) or keep < 1):
            raise InputError(f"keep={keep!r}: keep 1 or more checkpoints, or None for all.")
        if best is not None and (len(best) != 2 or best[1] not in ("max", "min")):
            raise InputError(
                f'best={best!r} needs a key and a direction, as in ("validation/main/loss", "min").'
            )
        self._file_name = name
        self._path = path
        self._keep = keep
        self._best = None if best is None else (best[0], best[1])
        self._ranks = Ranks(ranks.per_device_job or comm)
        self._lifecycle: Lifecycle | None = None
        self._request: Request | None = None

    @property
    def resumed_from(self) -> int | None:
        """The iteration that the run continued from, or None. Known once ``run()`` has begun."""
        return None if self._lifecycle is None else self._lifecycle.resumed_from

    @property
    def already_finished(self) -> bool:
        """Whether ``run()`` resumed a run that had no step left."""
        return self._lifecycle is not None and self._lifecycle.already_finished

    @property
    def data_has_changed(self) -> bool:
        """Whether the run went on with a training set of another size than it was saved with."""
        return self._lifecycle is not None and self._lifecycle.data_has_changed

    def maybe_load(
        self,
        trainer: training.Trainer,
        optimizer: chainer.Optimizer | None = None,
        *,
        source: str | os.PathLike[str] | None = None,
        script_wins: Collection[str] = (),
        data_may_change: bool = False,
    ) -> None:
        """Make ``trainer.run()`` continue from the newest whole checkpoint, if there is one.

        Nothing is loaded yet, so this may be called anywhere before ``run()``.

        Args:
            optimizer: An optimizer to save and restore even if the updater does not have it.
            source: A checkpoint, a folder of them or a stock snapshot to start from instead.
                Checkpoints that already continue it are preferred, so the command can be repeated.
            script_wins: Hyperparameters and attributes that keep the script's value, such as
                ``["lr", "main/predictor.beta"]``. ``CHAINER_MGPU_SCRIPT_WINS`` adds to them.
            data_may_change: Go on, in a new order, if the training set has another size.
        """
        if not isinstance(trainer, training.Trainer):
            raise InputError(
                f"maybe_load needs a Trainer, not a {type(trainer).__name__}. To load a model, "
                "use chainer_mgpu.load_weights."
            )
        has_stopped = self._lifecycle is not None and self._lifecycle.is_closed
        if trainer._done or (trainer._start_at is not None and not has_stopped):
            raise InputError("maybe_load came too late. Call it before trainer.run().")
        if trainer._checkpointer not in (None, self):
            raise InputError(_ONE_PER_TRAINER)
        names = [script_wins] if isinstance(script_wins, str) else list(script_wins)
        _check_hyperparameters(names, [*trainer.updater.get_all_optimizers().values(), optimizer])
        names += os.environ.get(SCRIPT_WINS, "").replace(",", " ").split()
        trainer._checkpointer = self
        self._request = Request(
            optimizer,
            Path(source).expanduser() if source else None,
            names,
            data_may_change,
        )

    def trigger(self, trainer: training.Trainer) -> bool:
        assert self._lifecycle is not None
        return (
            trainer.updater.iteration % DEFAULT_ITERATIONS == 0
            or self._lifecycle.seconds_unsaved_after_next_step() >= DEFAULT_SECONDS
        )

    def initialize(self, trainer: training.Trainer) -> None:
        if self._lifecycle is None:
            raise InputError(
                f"{type(trainer).__name__}.run has a loop of its own, which no Checkpointer can "
                "save. Call super().run(), or count its steps with chainer_mgpu.resumable_steps."
            )

    def __call__(self, trainer: training.Trainer) -> None:
        """Ask for a save at the end of this step."""
        if self._lifecycle is None or self._lifecycle.saver is None:
            raise InputError("The checkpointer saves only after trainer.extend(checkpointer).")
        self._lifecycle.save_is_due = True

    def on_error(self, trainer: training.Trainer, error: Exception, frames: Any) -> None:
        if self._lifecycle is not None:
            self._lifecycle.after_error(error)

    def finalize(self) -> None:
        if self._lifecycle is not None:
            self._lifecycle.close()

    def serialize(self, serializer: chainer.AbstractSerializer) -> None:
        """The checkpointer's own state is in the files' headers."""

    @contextlib.contextmanager
    def _running(self, trainer: training.Trainer) -> Iterator[Lifecycle]:
        """``Trainer.run`` is inside this block, and calls the hooks that it yields."""
        extensions = [entry.extension for entry in trainer._extensions.values()]
        found = [extension for extension in extensions if isinstance(extension, Checkpointer)]
        if found not in ([], [self]):
            raise InputError(_ONE_PER_TRAINER)
        path = Path(trainer.out if self._path is None else self._path).expanduser().absolute()
        folder = Folder(path, self._file_name, self._ranks.rank, self._ranks.size)
        saver = Saver(folder, self._ranks, self._keep, self._best) if found else None
        earlier = self._lifecycle
        self._lifecycle = lifecycle = Lifecycle(trainer, folder, self._ranks, saver)
        try:
            lifecycle.begin(self._request, earlier)
            yield lifecycle
        except BaseException:
            if not lifecycle.has_begun:
                _finalize_workers(trainer)
            raise
        finally:
            lifecycle.close()


def _check_hyperparameters(names: list[str], optimizers: list[Any]) -> None:
    known = {"lr", "alpha"}  # a script may name the rate of every optimizer that it offers
    for optimizer in filter(None, optimizers):
        rules = [param.update_rule for param in optimizer.target.params()]
        for owner in (optimizer, *rules):
            known.update(owner.hyperparam.get_dict() if hasattr(owner, "hyperparam") else ())
    for name in names:
        if "." not in name and name not in known:
            raise InputError(
                f'script_wins: no optimizer has "{name}". Name one of {", ".join(sorted(known))}.'
            )


def _finalize_workers(trainer: training.Trainer) -> None:
    """``Trainer.run`` finalizes nothing if it fails before its first step."""
    for entry in trainer._extensions.values():
        if isinstance(entry.extension, training.extensions.Evaluator):
            entry.extension.finalize()
    trainer.updater.finalize()
