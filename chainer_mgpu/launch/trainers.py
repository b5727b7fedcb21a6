"""Give every trainer of a script a checkpointer, and evaluators the device of the model."""

from __future__ import annotations

import collections
import os
import weakref
from typing import Any

import chainer
from chainer import training

from chainer_mgpu._cuda.devices import is_gpu
from chainer_mgpu._runtime.messages import warn
from chainer_mgpu.checkpoint import Checkpointer
from chainer_mgpu.launch.context import Context
from chainer_mgpu.launch.patching import Stock, around


def add_checkpointers(context: Context) -> None:
    snapshots: weakref.WeakKeyDictionary[training.Trainer, str] = weakref.WeakKeyDictionary()
    seen: weakref.WeakSet[training.Trainer] = weakref.WeakSet()
    n_trainers: collections.Counter[str] = collections.Counter()  # in each output folder

    @around(chainer.serializers.npz, "load_npz")
    def load_npz(stock: Stock, file: Any, obj: Any, *args: Any, **kwargs: Any) -> None:
        stock(file, obj, *args, **kwargs)
        is_plain = isinstance(file, str | os.PathLike) and not args and not kwargs
        if isinstance(obj, training.Trainer) and is_plain:
            snapshots[obj] = os.path.abspath(file)

    @around(training.Trainer, "run")
    def run(stock: Stock, trainer: training.Trainer, show_loop_exception_msg: bool = True) -> None:
        if trainer in seen or trainer._checkpointer is not None:
            stock(trainer, False)  # the error is printed when the script ends
            return
        seen.add(trainer)
        if context.comm is not None and not context.uses_chainermn:
            trainer.out = context.comm.bcast(trainer.out)  # it may be named after the time
        folder = os.path.abspath(trainer.out)
        n_trainers[folder] += 1
        name = "checkpoint" if n_trainers[folder] == 1 else f"checkpoint{n_trainers[folder]}"
        checkpointer = Checkpointer(name)
        trainer.extend(checkpointer)
        checkpointer.maybe_load(trainer, source=snapshots.get(trainer))
        context.tell(f"Checkpoints go to {trainer.out}. The same command resumes from them.")
        trainer.run()


def send_evaluation_to_the_model(context: Context) -> None:
    """``run`` may have moved a model that the script, by its flags, keeps on the CPU."""

    @around(training.extensions.Evaluator, "__call__")
    def call(stock: Stock, evaluator: Any, *args: Any, **kwargs: Any) -> Any:
        device = getattr(getattr(evaluator, "_targets", {}).get("main"), "device", None)
        if device is not None and is_gpu(device):
            evaluator.device = device
        elif device is not None and is_gpu(context.devices[0]):
            warn(
                "The evaluator's model is on the CPU, and training is on a GPU. If it is a copy "
                "of the trained model, it no longer shares its weights. Pass the script's own "
                "flag for a GPU, such as --gpu 0."
            )
        return stock(evaluator, *args, **kwargs)
