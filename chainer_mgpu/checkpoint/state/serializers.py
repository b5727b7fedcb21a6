"""Chainer serializers that copy on saving, and that check and can be undone on loading."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import chainer
import numpy as np
from chainer.backend import Device
from chainer.backends import cuda

from chainer_mgpu.checkpoint.storage.values import (
    NotPlain,
    freeze,
    tag_of,
    tagged,
    thaw,
    to_host,
    write_array,
)

ARRAYS = (np.ndarray, cuda.ndarray)


class Mismatch(Exception):
    """The saved state does not fit this script. The message says how."""


class Undo:
    """Takes back the changes of a load that failed, newest first."""

    def __init__(self) -> None:
        self._steps: list[Callable[[], object]] = []

    def add(self, step: Callable[[], object]) -> None:
        self._steps.append(step)

    def remember(self, target: Any) -> None:
        """Note the entries of a dict, or the attributes of any other object."""
        entries = target if isinstance(target, dict) else vars(target)
        before = dict(entries)

        def put_back() -> None:
            entries.clear()
            entries.update(before)

        self.add(put_back)

    def remember_array(self, array: Any) -> None:
        before = to_host(array)
        self.add(lambda: write_array(array, before))

    def run(self) -> None:
        while self._steps:
            self._steps.pop()()


class _Scoped:
    prefix = ""

    def __getitem__(self, key: str) -> Any:
        child = copy.copy(self)
        child.prefix = f"{self.prefix}{key.strip('/')}/"
        return child


class Recorder(_Scoped, chainer.Serializer):
    """Collects frozen values. Arrays are copied, so training may go on while they are written."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.skipped: list[str] = []

    def __call__(self, key: str, value: Any) -> Any:
        key = self.prefix + key.lstrip("/")
        try:
            if isinstance(value, ARRAYS):  # a download is a copy already
                on_host = isinstance(value, np.ndarray)
                self.values[key] = freeze(to_host(value, copy=False), copy=on_host)
            else:
                self.values[key] = freeze(value)
        except NotPlain:
            self.values[key] = tagged("skipped", None)
            self.skipped.append(key)
        return value


def record(target: Any) -> dict[str, Any]:
    recorder = Recorder()
    target.serialize(recorder)
    return recorder.values


class Lister(_Scoped, chainer.Serializer):
    """Collects the live values, to see which keys and shapes an object has."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}

    def __call__(self, key: str, value: Any) -> Any:
        self.values[self.prefix + key.lstrip("/")] = value
        return value


class Loader(_Scoped, chainer.Deserializer):
    """Fills arrays in place and returns other values with the type that they were saved with.

    Args:
        values: Frozen values by key.
        undo: Receives the old content of each array.
        device: The model's device.
        is_stock: The values come from an ``.npz``, where every scalar is an array.
        optional: Prefixes under which a missing key leaves the value as it is.
    """

    def __init__(
        self,
        values: dict[str, Any],
        undo: Undo,
        device: Device | None = None,
        is_stock: bool = False,
        optional: tuple[str, ...] = (),
    ) -> None:
        self._values = values
        self._undo = undo
        self._device = device
        self._is_stock = is_stock
        self._optional = optional

    def __call__(self, key: str, value: Any) -> Any:
        key = self.prefix + key.lstrip("/")
        if key not in self._values and key.startswith(self._optional):
            return value
        saved = self._values[key]
        if tag_of(saved) == "skipped":
            return value
        if tag_of(saved) == "pickle":
            raise Mismatch(f"{key} is a pickled object, and pickles are never loaded")
        if not isinstance(saved, np.ndarray):
            return thaw(saved, self._device)
        if isinstance(value, ARRAYS):
            if value.shape != saved.shape:
                raise Mismatch(f"{key} has shape {saved.shape} in the file and {value.shape} here")
            self._undo.remember_array(value)
            write_array(value, saved)
            return value
        if value is None:
            return saved.copy()
        if not self._is_stock:
            return saved.copy()[()]
        if isinstance(value, np.generic):
            return saved[()]
        return type(value)(saved.tolist()) if saved.ndim else saved.item()
