"""Give every trainer of a script a checkpointer."""

from __future__ import annotations

import collections
import os
import weakref
from pathlib import Path
from typing import Any

import chainer
from chainer import training

from chainer_mgpu._runtime import files
from chainer_mgpu._runtime.ranks import Ranks
from chainer_mgpu.checkpoint import Checkpointer
from chainer_mgpu.checkpoint.storage.folder import Folder
from chainer_mgpu.launch.context import Context
from chainer_mgpu.launch.patching import Stock, around
from chainer_mgpu.launch.resuming.history import History, Start
from chainer_mgpu.launch.resuming.one_process import keep_the_first
from chainer_mgpu.launch.resuming.records import Place


def add_checkpointers(context: Context, history: History | None) -> None:
    """Only the first process has a ``history``, and decides for all."""
    snapshots: weakref.WeakKeyDictionary[training.Trainer, str] = weakref.WeakKeyDictionary()
    n_trainers: collections.Counter[Path] = collections.Counter()  # in each output folder

    @around(chainer.serializers.npz, "load_npz")
    def load_npz(stock: Stock, file: Any, obj: Any, *args: Any, **kwargs: Any) -> None:
        is_plain = isinstance(file, str | os.PathLike) and not args and not kwargs
        if isinstance(obj, training.Trainer) and is_plain:
            _load_snapshot(stock, file, obj)
            snapshots[obj] = os.path.abspath(file)
        else:
            stock(file, obj, *args, **kwargs)

    @around(training.Trainer, "run")
    def run(stock: Stock, trainer: training.Trainer, show_loop_exception_msg: bool = True) -> None:
        if (own := trainer._checkpointer) is not None:
            if context.runs_once:
                keep_the_first(Place(Path(own._path or trainer.out).absolute(), own._file_name))
            stock(trainer, False)  # the error is printed when the script ends
            return
        ranks = Ranks(context.comm)
        own_out, out = trainer.out, ranks.gather("a trainer", trainer.out)[0]
        folder = Path(os.path.abspath(out))
        n_trainers[folder] += 1
        name = "checkpoint" if n_trainers[folder] == 1 else f"checkpoint{n_trainers[folder]}"
        if context.runs_once:
            keep_the_first(Place(folder, name))
        if own_out != out:
            _join_the_first(Folder(Path(own_out), name, ranks.rank, ranks.size), folder)
        ranks.gather("a trainer", None)
        start = Start() if history is None else history.begin(trainer, name, snapshots.get(trainer))
        start = ranks.gather("a trainer", start)[0]
        checkpointer = Checkpointer(name, folder)
        trainer.extend(checkpointer)
        if start.source or Place(folder, name).checkpoints():
            checkpointer.maybe_load(trainer, source=start.source, script_wins=start.script_wins)
        context.tell(f"Checkpoints go to {out}. After a stop, the same command resumes from them.")
        if n_trainers.total() > 1:
            context.tell("Add --resume then, or the script's finished trainers train again.")
        if history is None:
            trainer.run()
            return
        with history.running(trainer):
            trainer.run()


def _load_snapshot(load_npz: Stock, file: Any, trainer: training.Trainer) -> None:
    try:
        load_npz(file, trainer)
    except KeyError:
        if trainer._checkpointer is not None:
            raise
        # Chainer 5 saved no state for several triggers. Our checkpointer loads what there is.
        load_npz(file, trainer.updater, path="updater/")


def _join_the_first(own: Folder, folder: Path) -> None:
    """Under 0.2.0, a ChainerMN rank with an output folder of its own saved there."""
    for path in map(own.file, own.iterations()):
        files.rename(path, folder / path.name)
