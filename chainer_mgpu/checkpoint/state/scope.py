"""What a scan of attributes leaves out: what is saved another way, and what is no state."""

from __future__ import annotations

import functools
import io
import logging
import types
from collections.abc import Collection
from typing import Any

import chainer
from chainer import training
from chainer.training import extensions

from chainer_mgpu._runtime import module_settings

_NO_STATE = (
    type, types.ModuleType, io.IOBase, logging.Logger, training.Trainer, training.Updater,
    chainer.backend.Device, chainer.Reporter, chainer.FunctionNode,
    extensions.snapshot_writers.Writer,
)  # fmt: skip
# Their objects keep their whole state in attributes, as the user's do.
_OPEN_PACKAGES = ("chainer", "chainercv", "chainer_mgpu", "argparse", "types")
_POSITION = {"_state", "_previous_epoch_detail", "order_sampler"}
# Attributes that belong to one process, or that are saved another way.
_SKIPPED: dict[Any, Collection[str]] = {
    extensions.PrintReport: {"_header"},
    extensions.ProgressBar: {"_pbar", "_recent_timing"},
    training.triggers.OnceTrigger: {"_flag_resumed"},
    chainer.Link: {*vars(chainer.Chain()), "__init_done", "_entry_method_info"},
    chainer.links.Classifier: {"y", "loss", "accuracy"},
    chainer.UpdateRule: {"_state", "_fp32_param", "t"},
    chainer.Optimizer: {"t", "epoch"},
    training.Updater: {"_iterators", "_optimizers", "iteration"},
    chainer.dataset.Iterator: {"dataset"},
    chainer.iterators.SerialIterator: _POSITION,
    chainer.iterators.MultithreadIterator: {
        *_POSITION, "_next", "_next_state", "_pool", "_orders_ahead"
    },
    chainer.iterators.MultiprocessIterator: {*_POSITION, "_comm", "_prefetch_loop", "_finalized"},
}  # fmt: skip


class Known:
    """The objects of one trainer that are saved by themselves, and not by whoever holds them."""

    def __init__(self) -> None:
        self.names: dict[int, str] = {}
        self.by_reference: dict[str, Any] = {}
        self._kept_alive: list[Any] = []  # so that no other object gets a known id
        self._libraries: set[str] = set()
        self._own_packages: set[str] = set()

    def add(self, value: Any, name: str = "") -> None:
        """With a ``name``, a checkpoint can refer to it."""
        self.names[id(value)] = name
        self._kept_alive.append(value)
        if name:
            self.by_reference[self.reference(value)] = value

    def reference(self, value: Any) -> str:
        return f"{kind_of(value)} {self.names[id(value)]}"

    def original_of(self, link: Any) -> str | None:
        """The reference to a trained link of which this may be a copy."""
        for reference, other in self.by_reference.items():
            is_alike = isinstance(other, chainer.Link) and type(other) is type(link)
            if is_alike and _shapes(other) == _shapes(link):
                return reference
        return None

    def is_a_view(self, link: Any) -> bool:
        """Whether it is a wrapper or a shallow copy of trained links."""
        is_link = isinstance(link, chainer.Link)
        return is_link and all(id(param._data) in self.names for param in link.params())

    def is_left_out(self, value: Any) -> bool:
        is_a_plot = package_of(value) == "matplotlib"
        return id(value) in self.names or isinstance(value, _NO_STATE) or is_a_plot

    def is_users(self, module: str | None) -> bool:
        package = (module or "").partition(".")[0]
        if package not in self._libraries and package not in self._own_packages:
            self._libraries = module_settings.libraries()  # it may have been imported since
            self._own_packages.add(package)
        return package not in self._libraries

    def is_open(self, value: Any) -> bool:
        """False for an object of another library, which is only compared as a whole."""
        if isinstance(value, types.FunctionType | types.MethodType | functools.partial):
            return True
        return package_of(value) in _OPEN_PACKAGES or self.is_users(type(value).__module__)


def _shapes(link: chainer.Link) -> dict[str, Any]:
    return {name: param.shape for name, param in link.namedparams(include_uninit=False)}


def package_of(value: Any) -> str:
    return str(type(value).__module__).partition(".")[0]


def is_ours(value: Any) -> bool:
    return package_of(value) == "chainer_mgpu"


def kind_of(target: Any) -> str:
    """The name of a function, or of an object's class."""
    is_function = isinstance(target, (types.FunctionType, types.MethodType))
    return target.__name__ if is_function else type(target).__name__


def has_own_serialize(target: Any) -> bool:
    """Whether someone other than Chainer wrote the object's ``serialize``."""
    method = getattr(target, "serialize", None)
    return callable(method) and not getattr(method, "__module__", "").startswith("chainer.")


def needs_scan(target: Any) -> bool:
    """False where the object's own ``serialize`` is trusted to be complete."""
    if not has_own_serialize(target) or isinstance(target, chainer.Link):
        return True
    if isinstance(target, (training.Updater, chainer.dataset.Iterator)):
        # Ours save their own state, but not what a subclass adds.
        return target.serialize.__module__.startswith("chainer_mgpu.")
    return any(
        kind.__module__.startswith(("chainer.training.extensions.", "chainer.training.triggers."))
        and "serialize" in vars(kind)
        for kind in type(target).__mro__
    )


@functools.cache
def unsaved_attributes(kind: type) -> frozenset[str]:
    """The attributes that a scan leaves out. Our classes list theirs in ``_unsaved_attributes``."""
    names: set[str] = set()
    for base in kind.__mro__:
        names.update(_SKIPPED.get(base, ()), vars(base).get("_unsaved_attributes", ()))
    return frozenset(names - {"_local_link_hooks"})
