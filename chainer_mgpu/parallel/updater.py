"""``ParallelUpdater``: the step of ``StandardUpdater``, on several devices."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import chainer
from chainer import training
from chainer.backends import cuda
from chainer.dataset import concat_examples

from chainer_mgpu import mpi
from chainer_mgpu._cuda.devices import DeviceSpec, is_gpu, parse_devices
from chainer_mgpu._runtime import messages
from chainer_mgpu._runtime.ranks import Communicator, Ranks
from chainer_mgpu._runtime.seeds import derive_seed
from chainer_mgpu._runtime.serializing import optional
from chainer_mgpu.errors import InputError
from chainer_mgpu.parallel.epochs import SharedEpochs
from chainer_mgpu.parallel.failures import Failure, Location
from chainer_mgpu.parallel.options import Loss
from chainer_mgpu.parallel.replica.randomness import Generators
from chainer_mgpu.parallel.replicas import Replicas
from chainer_mgpu.parallel.sharding import ShardWeight
from chainer_mgpu.parallel.step import StepResult
from chainer_mgpu.parallel.update import precision
from chainer_mgpu.parallel.update.fused import FusedUpdate
from chainer_mgpu.parallel.workers.data_wait import DataWait

_NO_EXAMPLE = object()
_USE_REPLICAS = (
    "For several, keep your own updater and call chainer_mgpu.Replicas(model, devices)"
    ".backward(batch) before each optimizer.update()."
)


class ParallelUpdater(training.updaters.StandardUpdater):
    """Replaces Chainer's ``StandardUpdater`` or ``ParallelUpdater``, and takes their arguments.

    The iterator's batch is the whole step's. The model moves to the first device, which is the
    current one until ``finalize``. See :class:`Replicas` for ``devices``, ``workers``, ``shares``,
    ``micro_batch``, ``sync_batchnorm``, ``overlap``, ``check``, ``replay`` and ``comm``, and
    :meth:`Replicas.backward` for ``loss_func``, ``shard_weight`` and ``reduction``.

    Args:
        iterator: Or a list of them, whose batches together are the step's; epochs are the first
            one's. The next batch of a ``PrefetchIterator`` is prepared early.
        models: Copies of the model by name, as for Chainer's ``ParallelUpdater``. They become the
            replicas, and ``"main"`` is the optimizer's target.
        device: The one device, if there is neither ``devices`` nor ``models``. By default, the
            model's.
        input_device: Where the converter puts the batch, with one device. With several, each
            shard goes to its own.

    Attributes:
        replicas: The :class:`Replicas` that compute the gradient.
    """

    _unsaved_attributes = (
        *("loss_scale", "auto_new_epoch", "_device", "_input_device"),
        *("replicas", "reduction", "_shard_weight", "_fused_update", "_ranks", "_epochs"),
        *("_extensions", "_outer_device", "_has_checked_trainer", "_data_wait"),
    )

    def __init__(
        self,
        iterator: Any,
        optimizer: Any,
        converter: Callable[..., Any] = concat_examples,
        models: Mapping[str, chainer.Link] | None = None,
        devices: DeviceSpec | None = None,
        loss_func: Callable[..., chainer.Variable] | None = None,
        loss_scale: float | None = None,
        auto_new_epoch: bool = True,
        *,
        device: DeviceSpec | None = None,
        input_device: DeviceSpec | None = None,
        reduction: str = "mean",
        shard_weight: ShardWeight | None = None,
        workers: str = "auto",
        shares: Sequence[float] | None = None,
        micro_batch: int | str | None = None,
        sync_batchnorm: bool | str = "auto",
        overlap: bool = True,
        check: bool = True,
        replay: bool | str = "auto",
        comm: Communicator | None = None,
    ) -> None:
        iterators, optimizer = _by_name(iterator), only_main(optimizer, "optimizer")
        copies = {} if models is None else _copies(models, optimizer.target, workers)
        if devices is None and models is not None:
            devices = {name: model.device for name, model in models.items()}
        elif devices is None:
            devices = getattr(optimizer.target, "device", -1) if device is None else device
        if copies and len(parse_devices(devices)) != len(copies) + 1:
            raise InputError(f"devices={devices} and models differ in length. Leave out models.")
        if isinstance(devices, Mapping) and copies.keys() < devices.keys():
            copies = {name: copies[name] for name in devices if name in copies}
        self.replicas = Replicas(
            _root(optimizer.target, loss_func),
            devices,
            workers="thread" if copies and workers == "auto" else workers,
            shares=shares,
            micro_batch=micro_batch,
            sync_batchnorm=sync_batchnorm,
            overlap=overlap,
            check=check,
            replay=replay,
            comm=comm,
        )
        self.replicas.stepper.supervisor.given_copies = list(copies.values())
        func = optimizer.target if loss_func is None else loss_func
        self.replicas.stepper.accept(Loss(func, converter, shard_weight, reduction, loss_scale))
        super().__init__(
            iterators, optimizer, converter, None, loss_func, loss_scale, auto_new_epoch
        )
        self._device = self._input_device = self.replicas.devices[0]
        if input_device is not None and len(self.replicas.devices) == 1:
            self._input_device = parse_devices(input_device, "input_device")[0]
        self.reduction = reduction
        self._shard_weight = shard_weight
        self._fused_update = FusedUpdate()
        self._data_wait = DataWait(self._device)
        self._ranks = self.replicas.stepper.ranks
        self._epochs = SharedEpochs(self._ranks) if self._ranks.size > 1 else None
        self._extensions: Mapping[str, Any] = {}
        self._has_checked_trainer = False
        self._outer_device: cuda.Device | None = None
        self._enter_device()

    @property
    def epoch(self) -> int:
        return int(self._progress.epoch)

    @property
    def epoch_detail(self) -> float:
        return float(self._progress.epoch_detail)

    @property
    def previous_epoch_detail(self) -> Any:
        return self._progress.previous_epoch_detail

    @property
    def is_new_epoch(self) -> bool:
        return bool(self._progress.is_new_epoch)

    def connect_trainer(self, trainer: training.Trainer) -> None:
        self._extensions = trainer._extensions
        if self._ranks.comm is not None and self._ranks.size > 1:
            trainer.extend(_EndJobOnError(self._ranks.comm))

    def update(self) -> None:
        stepper = self.replicas.stepper
        n_calls = stepper.n_calls
        super().update()
        if not self._has_checked_trainer:
            self._has_checked_trainer = True
            self._refuse_missing_comm()
            if stepper.is_split and stepper.n_calls == n_calls:
                self._warn_of_bypass()

    def update_core(self) -> None:
        stepper, optimizer = self.replicas.stepper, self._optimizer
        self._enter_device()
        with stepper.timing("data"), self._data_wait.fetching():
            batch = self._next_batch()
        stepper.n_steps = self.iteration  # a stock snapshot restores only the latter
        loss = Loss(
            optimizer.target if self.loss_func is None else self.loss_func,
            self.converter,
            self._shard_weight,
            self.reduction,
            optimizer._loss_scale,
            self._counted_keys(),
            self._input_device,
            optimizer._loss_scaling_is_dynamic,
        )
        main, peek = self._iterators["main"], None
        # Asked of the class: a wrapper that passes attributes on may edit the batch.
        if len(self._iterators) == 1 and hasattr(type(main), "_final_batch"):
            peek = main._final_batch
        result = stepper.step(batch, loss, peek)
        with stepper.timing("update"):
            try:
                self._update(result)
            except Exception as error:
                raise Failure.of(error, Location.of(0, self._device)).exception() from None
        if self.auto_new_epoch and self.is_new_epoch:
            optimizer.new_epoch(auto=True)

    def serialize(self, serializer: chainer.AbstractSerializer) -> None:
        super().serialize(serializer)
        own = serializer["mgpu"]
        self.replicas.serialize(own)
        if self._epochs:
            now, before = self._epochs.epoch_detail, self._epochs.previous_epoch_detail
            self._epochs.epoch_detail = float(optional(own, "epoch_detail", now))
            before = float(
                optional(own, "previous_epoch_detail", -1.0 if before is None else before)
            )
            self._epochs.previous_epoch_detail = None if before < 0 else before

    def finalize(self) -> None:
        try:
            self.replicas.close()
        finally:
            super().finalize()
            if self._outer_device is not None:
                self._outer_device.use()
                self._outer_device = None

    @property
    def _optimizer(self) -> Any:
        return self._optimizers["main"]

    @property
    def _progress(self) -> Any:
        return self._epochs or self._iterators["main"]

    def _undo_for_persistents(self) -> Callable[[], None] | None:
        """For a ``Checkpointer``: the step copies them anyway, unless a subclass has its own."""
        if type(self).update_core is not ParallelUpdater.update_core:
            return None
        stepper = self.replicas.stepper
        stepper.n_steps = n_steps = self.iteration

        def undo() -> None:
            if stepper.n_steps > n_steps:  # a step that fails puts them back itself
                stepper.supervisor.restore_persistents()

        return undo

    def _enter_device(self) -> None:
        # Extensions such as FailOnNonNumber compute on whichever device is current.
        if is_gpu(self._device):
            if self._outer_device is None:
                self._outer_device = cuda.Device()
            self._device.use()

    def _next_batch(self) -> Any:
        main, *others = self._iterators.values()
        batch = self._epochs.next_batch(main) if self._epochs else main.next()
        if not others:
            return batch
        batches: list[Any] = [batch, *(next(iterator, []) for iterator in others)]
        if self.reduction != "sum":
            return list(itertools.chain(*batches))
        # In turns, as the examples are then dealt out again: each device gets one iterator's.
        turns = itertools.zip_longest(*batches, fillvalue=_NO_EXAMPLE)
        return [example for example in itertools.chain(*turns) if example is not _NO_EXAMPLE]

    def _warn_of_bypass(self) -> None:
        messages.warn(
            f"{type(self).__name__}.update_core does not use the replicas, so only one device "
            "trains. Call super().update_core(), or call self.replicas.backward(batch) and then "
            "optimizer.update(). Or keep the stock base class and start the script with "
            "`chainer-mgpu run`."
        )

    def _refuse_missing_comm(self) -> None:
        for name, entry in self._extensions.items():
            ranks = getattr(entry.extension, "_ranks", self._ranks)
            if isinstance(ranks, Ranks) and ranks.size > self._ranks.size:
                raise InputError(
                    f"The extension {name} has comm= and the updater has not, so each rank would "
                    "train a model of its own. Pass the same comm= to ParallelUpdater."
                )

    def _update(self, result: StepResult) -> None:
        optimizer = self._optimizer
        if not result.is_finite:
            precision.skip_step(optimizer)
            return
        parameters = list(optimizer.target.params())
        with contextlib.ExitStack() as stack:
            if self._ranks.size > 1:  # every rank must draw the same GradientNoise
                seed = derive_seed(self.replicas.stepper.seed, self.iteration)
                stack.enter_context(Generators().seeded(seed))
            if optimizer._loss_scale is not None or result.wide_gradients:
                stack.enter_context(precision.known_finite(optimizer))
                stack.enter_context(precision.master_weights(parameters, result.wide_gradients))
            self._fused_update(optimizer, parameters, self._device)

    def _counted_keys(self) -> list[str]:
        keys = []
        for entry in self._extensions.values():
            if isinstance(entry.extension, training.extensions.MicroAverage):
                keys += [entry.extension._numerator_key, entry.extension._denominator_key]
        return keys


class _EndJobOnError(training.Extension):
    """Aborts before ``finalize``, in which an extension might wait for the other ranks."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm

    def __call__(self, trainer: training.Trainer) -> None:
        """Nothing to do while all is well."""

    def on_error(self, trainer: training.Trainer, error: Exception, frames: Any) -> None:
        if not isinstance(error, StopIteration):  # all ranks raise that together
            mpi.abort(self._comm, error)


def _by_name(iterator: Any) -> dict[str, Any]:
    if isinstance(iterator, list | tuple) and iterator:
        return {str(i or "main"): each for i, each in enumerate(iterator)}
    return {"main": only_main(iterator, "iterator")}


def only_main(given: Any, what: str, advice: str = _USE_REPLICAS) -> Any:
    if not isinstance(given, Mapping):
        return given
    if list(given) != ["main"]:
        raise InputError(
            f"ParallelUpdater takes one {what}, named 'main', but got {list(given)}. {advice}"
        )
    return given["main"]


def _copies(models: Mapping[str, Any], target: Any, workers: str) -> dict[str, chainer.Link]:
    if not isinstance(models, Mapping):
        raise InputError(
            f"The fourth argument is models, and {models!r} is no dict of them. Pass a device by "
            f"keyword: device={models!r}."
        )
    if models.get("main") is not target:
        raise InputError("models['main'] must be the link that optimizer.setup was given.")
    if workers == "process":
        raise InputError(
            f"models cannot be used by workers={workers!r}, as processes build their own copies. "
            "Pass devices instead of models."
        )
    return {name: model for name, model in models.items() if name != "main"}


def _root(target: Any, loss_func: Any) -> Any:
    """The link to replicate: the loss's own, if the optimizer updates only a part of it."""
    while isinstance(loss_func, functools.partial):
        loss_func = loss_func.func
    owner = getattr(loss_func, "__self__", loss_func)
    if isinstance(owner, chainer.Link) and any(link is target for link in owner.links()):
        return owner
    return target
