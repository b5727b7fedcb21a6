"""Divide the network for a script that takes its own steps: in an updater, or in a loop."""

from __future__ import annotations

import contextlib
import threading
from typing import Any

import chainer
from chainer import training
from chainer.backend import Device

from chainer_mgpu._runtime.messages import note
from chainer_mgpu._runtime.seeds import derive_seed
from chainer_mgpu._runtime.serializing import optional
from chainer_mgpu.launch.context import Context
from chainer_mgpu.launch.patching import Stock, around, override
from chainer_mgpu.launch.randomness import current_seed
from chainer_mgpu.launch.updaters import ParallelUpdater
from chainer_mgpu.parallel.divided import interception
from chainer_mgpu.parallel.divided.divider import Divider
from chainer_mgpu.parallel.options import Options
from chainer_mgpu.parallel.replicas import Replicas
from chainer_mgpu.parallel.stepper import prepare_devices

_PATIENCE = 20  # steps with no shared call, before a line says so: a GAN's steps take turns


def install(context: Context) -> None:
    loop = _Loop(context)

    @around(training.Trainer, "__init__")
    def init(stock: Stock, trainer: training.Trainer, *args: Any, **kwargs: Any) -> None:
        stock(trainer, *args, **kwargs)
        updater = trainer.updater
        if hasattr(updater, "replicas"):
            return
        if isinstance(updater, ParallelUpdater) and len(updater._models) > 1:
            name = type(updater).__name__
            context.tell(f"{name} stays, as its update_core divides the step itself.")
        elif len(context.devices) > 1:
            _adopt(updater, context)

    @around(training.Trainer, "run")
    def run(stock: Stock, *args: Any, **kwargs: Any) -> None:
        loop.end()
        loop.n_trainers += 1
        try:
            stock(*args, **kwargs)
        finally:
            loop.n_trainers -= 1

    @around(chainer.GradientMethod, "update")
    def update(stock: Stock, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        loop.begin(optimizer.target)
        stock(optimizer, *args, **kwargs)
        loop.after_update()


class _Steps:
    """Seeds each step's noise, and says what the steps do."""

    def __init__(self, devices: list[Device]) -> None:
        prepare_devices(devices)
        self.divider = Divider(Options(devices, "thread", None, None, "auto", True, True))
        self.seed = current_seed()
        self._was_dividing: bool | None = None
        self._n_undivided = 0

    def begin(self, number: int) -> None:
        self.divider.begin_step(derive_seed(self.seed, number))

    def end(self) -> None:
        divider = self.divider
        self._n_undivided = 0 if divider.has_divided else self._n_undivided + 1
        what = "Each step" if self._was_dividing is None else "From now on, each step"
        if divider.has_divided and not self._was_dividing:
            self._was_dividing = True
            line = f"{what} {divider.describe_division()}, since the script takes its own steps."
            note(f"{line} {divider.batchnorm_sentence}".rstrip())
        elif not divider.has_divided and self._was_dividing is not False:
            cause = divider.describe_obstacles()
            if self._n_undivided >= _PATIENCE and not Replicas._is_in_use:
                cause = cause or "the script calls no link with a batch of arrays"
            if cause and (self._was_dividing is None or self._n_undivided >= _PATIENCE):
                self._was_dividing = False
                note(f"{what} runs on one device, since {cause}.")


def _adopt(updater: Any, context: Context) -> None:
    kind = type(updater)
    if hasattr(kind, "_is_adopted"):
        return
    models = [own.target for own in updater.get_all_optimizers().values()]
    steps = _Steps(context.devices_from(models[0].device if models else None))

    def update(self: Any) -> None:
        steps.begin(getattr(self, "iteration", 0))
        with steps.divider.dividing():
            kind.update(self)
        steps.end()

    def serialize(self: Any, serializer: chainer.AbstractSerializer) -> None:
        kind.serialize(self, serializer)
        own = serializer["mgpu"]
        steps.seed = int(optional(own, "divided_seed", steps.seed))
        steps.divider.serialize(own)

    def finalize(self: Any) -> None:
        steps.divider.close()
        kind.finalize(self)

    override(updater, update=update, serialize=serialize, finalize=finalize, _is_adopted=True)


class _Loop:
    """A script shows that it has a loop by updating an optimizer outside any trainer."""

    def __init__(self, context: Context) -> None:
        self.n_trainers = 0  # that are running
        self._context = context
        self._steps: _Steps | None = None
        self._n_updates = 0
        self._dividing = contextlib.ExitStack()

    def begin(self, model: chainer.Link) -> None:
        has_own_devices = Replicas._is_in_use or len(self._context.devices) == 1
        is_main = threading.current_thread() is threading.main_thread()
        if self._steps is None and is_main and not (self.n_trainers or has_own_devices):
            self._steps = steps = _Steps(self._context.devices_from(model.device))
            self._dividing.callback(steps.divider.close)
            self._dividing.enter_context(steps.divider.dividing())
            steps.begin(self._n_updates)

    def after_update(self) -> None:
        if self._steps is not None:
            self._steps.end()
            self._n_updates += 1
            self._steps.begin(self._n_updates)
            interception.wrap_new_classes()

    def end(self) -> None:
        self._steps = None
        self._dividing.close()
