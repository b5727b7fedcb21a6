"""Compare a model with saved arrays, and load what ``Link.serialize`` cannot."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import chainer
import numpy as np
from chainer import links as L
from chainer.link_hooks import SpectralNormalization

from chainer_mgpu._runtime.messages import join_few
from chainer_mgpu.checkpoint.state.scope import unsaved_attributes
from chainer_mgpu.checkpoint.state.serializers import ARRAYS, Lister, Undo
from chainer_mgpu.checkpoint.storage.values import freeze, tag_of, thaw


def list_values(model: chainer.Link) -> dict[str, Any]:
    """The model's parameters and persistents by key. A lazy parameter is None."""
    lister = Lister()
    model.serialize(lister)
    return lister.values


def under(values: dict[str, Any], prefix: str) -> dict[str, Any]:
    return {key[len(prefix) :]: value for key, value in values.items() if key.startswith(prefix)}


def _key(link_name: str, name: str) -> str:
    return f"{link_name}/{name}".lstrip("/")


@dataclass
class Difference:
    """Keys that only the model has, keys that only the file has, and keys that do not fit."""

    missing: list[str]
    extra: list[str]
    unequal: dict[str, str] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.missing or self.extra or self.unequal)

    def __str__(self) -> str:
        parts = [join_few(f"{key} {how}" for key, how in self.unequal.items())]
        if self.missing:
            parts.append(f"only the model has {join_few(self.missing)}")
        if self.extra:
            parts.append(f"only the file has {join_few(self.extra)}")
        return "; ".join(filter(None, parts))


def compare(model: chainer.Link, saved: dict[str, Any], same_dtype: bool) -> Difference:
    values = list_values(model)
    late = {key for _, _, keys in _late_hooks(model) for key in keys}
    optional: set[str] = set()  # a link may save a key only at times, and load it if it is there
    for name, link in model.namedlinks():
        optional.update(_key(name, key) for key in getattr(link, "optional_keys", ()))
    difference = Difference(
        missing=sorted(values.keys() - saved.keys() - optional),
        extra=sorted(saved.keys() - values.keys() - late - optional),
    )
    params = {name.lstrip("/"): param for name, param in model.namedparams()}
    sizes = _lazy_output_sizes(model)
    for key in sorted(values.keys() & saved.keys()):
        here, there = values[key], saved[key]
        is_array = isinstance(there, np.ndarray) and there.dtype.kind in "biufc"
        if tag_of(there) == "pickle" or (key in params and there is not None and not is_array):
            difference.unequal[key] = "is not an array of numbers in the file"
        elif not is_array:
            continue
        elif isinstance(here, ARRAYS) and here.shape != there.shape:
            difference.unequal[key] = f"has shape {there.shape} in the file and {here.shape} here"
        elif key in sizes and there.shape[:1] != (sizes[key],):
            difference.unequal[key] = (
                f"has shape {there.shape} in the file and ({sizes[key]}, ...) here"
            )
        elif same_dtype and key in params and (dtype := _dtype(params[key])) != there.dtype:
            difference.unequal[key] = f"is {there.dtype} in the file and {dtype} here"
    return difference


def _dtype(param: chainer.Parameter) -> np.dtype:
    if param.array is not None:
        return param.array.dtype
    dtype = getattr(param.initializer, "dtype", None)
    return np.dtype(chainer.get_dtype(dtype))


def _lazy_output_sizes(model: chainer.Link) -> dict[str, int]:
    """A lazy weight would take any shape, although its layer knows how many outputs it has."""
    sizes = {}
    for name, link in model.namedlinks():
        if isinstance(link, (L.Linear, L.Convolution2D)) and link.W.array is None:
            size = link.out_size if isinstance(link, L.Linear) else link.out_channels
            sizes[_key(name, "W")] = size
    return sizes


def _late_hooks(model: chainer.Link) -> list[tuple[Any, Any, list[str]]]:
    """Hooks on lazy layers, with the keys that they add at the first forward pass."""
    found = []
    for name, link in model.namedlinks():
        for hook in (link._local_link_hooks or {}).values():
            if isinstance(hook, SpectralNormalization) and not hook._initialized:
                found.append((link, hook, [_key(name, hook.vector_name), _key(name, "gamma")]))
    return found


def prepare_load(model: chainer.Link, saved: dict[str, Any], undo: Undo) -> Callable[[], None]:
    """Get a model ready for ``serialize``. Call the result once that has loaded it."""
    for link in model.links():
        undo.remember(link)
    for param in model.params():
        if param.array is None:
            undo.remember(param)
            undo.add(lambda cell=param._data: cell.__setitem__(0, None))  # type: ignore[misc]
    for link, hook, (vector, gamma) in _late_hooks(model):
        if isinstance(saved.get(vector), np.ndarray):
            undo.remember(hook)
            link._persistent, link._params = set(link._persistent), set(link._params)
            link.add_persistent(hook.vector_name, None)
            if hook.use_gamma and gamma in saved:
                link.add_param("gamma", initializer=link.device.send(saved[gamma].copy()), shape=())
            hook._initialized = True
    lazy = []
    for link in model.links():
        lazy += [(link, name) for name in link._persistent if getattr(link, name) is None]

    def move_lazy_persistents() -> None:
        for link, name in lazy:
            if isinstance(getattr(link, name), np.ndarray):
                setattr(link, name, link.device.send(getattr(link, name)))

    return move_lazy_persistents


def capture_recurrent_state(model: chainer.Link) -> dict[str, dict[str, Any]]:
    """The variables that links keep from step to step, such as an LSTM's ``h`` and ``c``."""
    found: dict[str, dict[str, Any]] = {}
    for name, link in model.namedlinks():
        skipped = unsaved_attributes(type(link))  # type: ignore[arg-type]
        for key, value in vars(link).items():
            if type(value) is chainer.Variable and key not in skipped:
                found.setdefault(name, {})[key] = freeze(value)
    return found


def restore_recurrent_state(model: chainer.Link, state: dict[str, dict[str, Any]]) -> None:
    for name, link in model.namedlinks():
        for key, frozen in state.get(name, {}).items():
            variable = thaw(frozen)
            variable.to_device(link.device)
            setattr(link, key, variable)
