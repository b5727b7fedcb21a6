"""Chainer's three updaters on the devices of the command line, each with its own maths."""

from __future__ import annotations

import contextlib
import copy
import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import chainer
from chainer.dataset import concat_examples

from chainer_mgpu._cuda.devices import describe
from chainer_mgpu.errors import InputError
from chainer_mgpu.launch import context as contexts
from chainer_mgpu.launch import loading, summing
from chainer_mgpu.launch.context import Context
from chainer_mgpu.launch.patching import replace
from chainer_mgpu.launch.placement import copies_following
from chainer_mgpu.parallel import ParallelUpdater as OurUpdater
from chainer_mgpu.parallel.updater import only_main

_StockStandard = chainer.training.updaters.StandardUpdater
_StockParallel = chainer.training.updaters.ParallelUpdater
_USE_STANDARD = "Derive it from StandardUpdater, and write it for one device."


def install() -> None:
    for ours in (StandardUpdater, ParallelUpdater, MultiprocessParallelUpdater):
        replace(getattr(chainer.training.updaters, ours.__name__), ours)


class _Updater(OurUpdater):
    """Ours, on the devices of the command line. It takes our keywords too."""

    _n_to_check = 0  # the script's devices, until it is known how they add up on ours
    _unsaved_attributes = ("_n_to_check",)  # type: ignore[assignment]

    def _has_own_core(self) -> bool:
        return type(self).update_core not in (OurUpdater.update_core, _StockOrOurs.update_core)

    def _start(self, stock_name: str, iterator: Any, optimizer: Any, **options: Any) -> None:
        context = _context()
        if context.comm is not None:
            raise InputError(f"The script uses both ChainerMN and {stock_name}. Leave out one.")
        if self._has_own_core():
            name = type(self).__name__
            raise InputError(f"The script's {name} has its own update_core. {_USE_STANDARD}")
        others = {}
        if isinstance(iterator, Mapping) and "main" in iterator:
            others = {name: each for name, each in iterator.items() if name != "main"}
            iterator = iterator["main"]
        iterator = only_main(iterator, "iterator", _USE_STANDARD)
        optimizer = only_main(optimizer, "optimizer", _USE_STANDARD)
        options.setdefault("workers", context.workers)
        options.setdefault("replay", context.replay)
        devices = context.devices_from(optimizer.target.device)
        with copies_following():
            OurUpdater.__init__(self, iterator, optimizer, devices=devices, **options)
        names = ", ".join(describe(device) for device in devices)
        context.tell(f"{stock_name} is replaced by chainer_mgpu.ParallelUpdater, on {names}.")
        loading.prefetch(self._iterators.values(), context)
        self._iterators.update(others)

    def _start_summing(
        self, stock_name: str, iterator: Any, optimizer: Any, n_devices: int, **options: Any
    ) -> None:
        """Stock code adds the gradients of the script's ``n_devices``, however many we have."""
        context = _context()
        if n_devices == 1:  # nothing is added, so this is one device's step, for any loss
            self._start(stock_name, iterator, optimizer, **options)
            return
        if n_devices == len(context.devices):
            options.setdefault("reduction", "sum")
        else:  # each device's loss counts as in the script, however it is divided
            options = {"shard_weight": len, "check": False, "sync_batchnorm": False} | options
        self._start(stock_name, iterator, optimizer, **options)
        if self.reduction == "mean":
            summing.multiply_gradients(self.get_optimizer("main"), n_devices)
            self._n_to_check = n_devices
            context.tell(
                f"The script adds up the gradients of {n_devices} devices. Its step stays."
            )

    def _next_batch(self) -> Any:
        batch = super()._next_batch()
        if self._n_to_check:
            is_a_sum = summing.is_a_sum(self, batch, self._n_to_check)
            if is_a_sum:
                summing.stop_multiplying(self.get_optimizer("main"))
                self.reduction, self._shard_weight = "summed_loss", None
            if is_a_sum is not None:
                self._n_to_check = 0
        return batch


def _stock_or_ours(name: str) -> Any:
    def method(self: _StockOrOurs, *args: Any) -> Any:
        kind = OurUpdater if "replicas" in vars(self) else self._stock
        return getattr(kind, name)(self, *args)

    return method


class _StockOrOurs(_Updater):
    """It stays Chainer's, ``_stock``, for a step of the script's own."""

    _stock: Any
    _epochs = None
    connect_trainer = _stock_or_ours("connect_trainer")
    update = _stock_or_ours("update")
    update_core = _stock_or_ours("update_core")
    serialize = _stock_or_ours("serialize")
    finalize = _stock_or_ours("finalize")


class StandardUpdater(_StockOrOurs):
    """It also stays Chainer's under ChainerMN."""

    _stock = _StockStandard

    @functools.cached_property
    def device(self) -> Any:
        """A subclass may assign it, as before Chainer 7."""
        return self._device

    def __init__(
        self,
        iterator: Any,
        optimizer: Any,
        converter: Any = concat_examples,
        device: Any = None,
        loss_func: Any = None,
        loss_scale: float | None = None,
        auto_new_epoch: bool = True,
        *,
        input_device: Any = None,
        **options: Any,
    ) -> None:
        options.update(converter=converter, loss_func=loss_func, loss_scale=loss_scale)
        has_several = isinstance(optimizer, Mapping) and list(optimizer) != ["main"]
        if has_several or self._has_own_core() or _context().comm is not None:
            options.update(auto_new_epoch=auto_new_epoch, input_device=input_device)
            self._start_stock(iterator, optimizer, device, **options)
            return
        if input_device is not None:
            _context().tell("input_device is left out: each device gets its part of the batch.")
        if device is not None and chainer.get_device(device) in _context().devices:
            with copies_following():
                only_main(optimizer, "optimizer").target.to_device(device)
        self._start(
            "StandardUpdater", iterator, optimizer, auto_new_epoch=auto_new_epoch, **options
        )

    def _start_stock(self, iterator: Any, optimizer: Any, device: Any, **options: Any) -> None:
        """The script's flags may have asked for the CPU."""
        context = _context()
        _StockStandard.__init__(self, iterator, optimizer, device=device, **options)
        targets = [own.target for own in self.get_all_optimizers().values()]
        first = context.devices_from(targets[0].device if targets else None)[0]
        self._device = first
        if options["input_device"] is None:
            self._input_device = first
        for target in targets:
            with copies_following():
                target.to_device(first)
        loading.prefetch({id(own): own for own in self._iterators.values()}.values(), context)

    def _next_batch(self) -> Any:
        return self._iterators["main"].next()  # any others are for the script's extensions


class ParallelUpdater(_StockOrOurs):
    _stock = _StockParallel
    _copies: Sequence[chainer.Link] = ()
    _unsaved_attributes = ("_copies", "_devices")  # type: ignore[assignment]

    def __init__(
        self,
        iterator: Any,
        optimizer: Any,
        converter: Any = concat_examples,
        models: Mapping[str, Any] | None = None,
        devices: Mapping[str, Any] | None = None,
        loss_func: Any = None,
        loss_scale: float | None = None,
        auto_new_epoch: bool = True,
        **options: Any,
    ) -> None:
        named = models or devices
        if not named:
            raise InputError("ParallelUpdater needs models or devices.")
        options.update(converter=converter, loss_func=loss_func, loss_scale=loss_scale)
        options.update(auto_new_epoch=auto_new_epoch)
        if self._has_own_core():
            _StockStandard.__init__(self, iterator, optimizer, **options)
            self._place_models(models, devices)
            return
        self._start_summing("ParallelUpdater", iterator, optimizer, len(named), **options)
        target = self.get_optimizer("main").target
        self._copies = [model for model in (models or {}).values() if model is not target]

    def update(self) -> None:
        super().update()
        for model in self._copies:  # as in Chainer, where the script's extensions may read them
            model.copyparams(self.get_optimizer("main").target, copy_persistent=False)

    def _place_models(self, models: Any, devices: Any) -> None:
        """Under the names by which an ``update_core`` finds them in Chainer."""
        target = self.get_optimizer("main").target
        if models is None:
            models = {"main": target}
            for name in devices:
                if name != "main":
                    models[name] = copy.deepcopy(target)
            for name, model in models.items():
                model.to_device(devices[name])
        self._models, self._devices = models, devices


class MultiprocessParallelUpdater(_Updater):
    _iterators: dict[str, Any]

    def __init__(
        self,
        iterators: Sequence[Any],
        optimizer: Any,
        converter: Any = concat_examples,
        devices: Any = None,
        auto_new_epoch: bool = True,
        **options: Any,
    ) -> None:
        options.update(converter=converter, auto_new_epoch=auto_new_epoch)
        _rescale_for_summed_gradients(optimizer, len(iterators))
        self._start_summing(
            "MultiprocessParallelUpdater", list(iterators), optimizer, len(iterators), **options
        )

    def serialize(self, serializer: chainer.AbstractSerializer) -> None:
        """Chainer's snapshots have only the first iterator, so the others then start afresh."""
        iterators = self._iterators
        self._iterators = {"main": iterators["main"]}
        try:
            super().serialize(serializer)
        finally:
            self._iterators = iterators
        for name in list(iterators)[1:]:
            with contextlib.suppress(KeyError):
                iterators[name].serialize(serializer[f"iterator:{name}"])

    @staticmethod
    def available() -> bool:
        return True


def _context() -> Context:
    assert contexts.current is not None
    return contexts.current


def _rescale_for_summed_gradients(optimizer: Any, n_devices: int) -> None:
    """What Chainer's ``MultiprocessParallelUpdater`` does to its optimizer."""
    kind = type(optimizer).__name__
    if kind in ("Adam", "AdaGrad", "RMSprop"):
        name, value = "eps", optimizer.eps * n_devices
    elif kind in ("RMSpropGraves", "AdaDelta"):
        name, value = "eps", optimizer.eps * n_devices**2
    elif hasattr(optimizer, "lr"):
        name, value = "lr", optimizer.lr / n_devices
    else:
        return
    setattr(optimizer, name, value)
    warnings.warn(f"MultiprocessParallelUpdater sets optimizer.{name} to {value}.", stacklevel=3)
