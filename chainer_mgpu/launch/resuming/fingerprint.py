"""What tells one experiment from another, as digests by the names that a message gives them.

Only digests are stored, since a command may hold a password and output folders are passed on.
"""

from __future__ import annotations

import builtins
import hashlib
import io
import numbers
import os
import re
import sys
import sysconfig
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import chainer
from chainer.backend import CpuDevice

from chainer_mgpu._runtime.walker import walk
from chainer_mgpu.launch.patching import Stock, around
from chainer_mgpu.parallel.model.attributes import FOREIGN

_SETTINGS = (".cfg", ".conf", ".csv", ".ini", ".json", ".toml", ".txt", ".yaml", ".yml")
_LIBRARIES = (Path(sysconfig.get_path("stdlib")), Path(__file__).parents[2])
_LOOK_UP = rb"""(?:environ\[|environ\.get\(|getenv\()\s*["'](\w+)"""
_OF_THE_MACHINE = {"CUDA_VISIBLE_DEVICES", "DISPLAY"}
_READ_BYTES = 2**20


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def digest_of_file(path: Path) -> str:
    total = hashlib.sha256()
    try:
        with io.FileIO(path) as file:
            while piece := file.read(_READ_BYTES):
                total.update(piece)
    except OSError:
        return "absent"
    return total.hexdigest()[:16]


def digest_of_weights(updater: Any) -> str:
    total = hashlib.sha256()
    for optimizer in updater.get_all_optimizers().values():
        for param in optimizer.target.params(include_uninit=False):
            total.update(CpuDevice().send(param.raw_array).tobytes())
    return total.hexdigest()[:16]


def own_modules() -> dict[str, Path]:
    """The source files of the script and of what it imports, but for installed libraries."""
    found = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and file.endswith(".py") and is_own(Path(file)):
            found[name] = Path(os.path.abspath(file))
    return found


def is_own(path: Path) -> bool:
    is_installed = {"site-packages", "dist-packages"}.intersection(path.parts)
    return not is_installed and not any(map(path.is_relative_to, _LIBRARIES))


def named_variables(sources: set[Path]) -> dict[str, str]:
    """The environment variables that the script's modules look up by name."""
    text = b"".join(path.read_bytes() for path in sources if path.is_file())
    names = {name.decode() for name in re.findall(_LOOK_UP, text)} - _OF_THE_MACHINE
    return {name: os.environ[name] for name in sorted(names) if name in os.environ}


class OpenedFiles:
    """The files of settings that the script opens, and those that its arguments name."""

    def __init__(self, arguments: list[str]) -> None:
        self.read: set[Path] = set()
        self.written: set[Path] = set()
        self.is_watching = True
        self._named = {Path(os.path.abspath(word.split("=")[-1])) for word in arguments}
        for owner in (builtins, io, Path):
            around(owner, "open")(self._open)

    def _open(self, stock: Stock, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        opened = stock(file, mode, *args, **kwargs)
        if self.is_watching and isinstance(file, str | os.PathLike):
            path = Path(os.path.abspath(file))
            is_input = path in self._named or path.suffix.lower() in _SETTINGS
            if is_input and is_own(path) and path.is_file():  # a pipe can be read only once
                (self.read if "r" in mode else self.written).add(path)
        return opened


def settings_of(trainer: Any) -> Iterator[tuple[str, object]]:
    """The numbers that a search may have chosen, wherever it keeps its trials."""
    updater = trainer.updater
    yield "the run's length", getattr(trainer.stop_trigger, "period", None)
    yield "the loss function", _numbers_in(getattr(updater, "loss_func", None))
    for name, iterator in getattr(updater, "_iterators", {}).items():
        yield f"the batch size of {name}", getattr(iterator, "batch_size", None)
        if hasattr(getattr(iterator, "dataset", None), "__len__"):
            yield f"the number of examples of {name}", len(iterator.dataset)
            yield f"the split of {name}", _split_of(iterator.dataset)
    for name, optimizer in updater.get_all_optimizers().items():
        links = dict(optimizer.target.namedlinks())
        yield f"the layers of {name}", [type(each).__name__ for each in links.values()]
        yield f"the optimizer of {name}", type(optimizer).__name__
        yield f"the hooks of {name}", _numbers_in(optimizer._hookable)
        for key, value in hyperparameters_of(optimizer).items():
            yield f"{key} of {name}", _numbers_in(value)
        for path, link in links.items():
            own = [value for key, value in vars(link).items() if key not in link._persistent]
            methods = [getattr(type(link), method, None) for method in ("forward", "__call__")]
            yield f"the link {name}{path}".rstrip("/"), _numbers_in([own, methods])


def _split_of(dataset: Any) -> list[Any]:
    """Going on with another split would validate on examples that the run has learned."""
    while isinstance(dataset, chainer.datasets.TransformDataset):
        dataset = dataset._dataset
    if isinstance(dataset, chainer.datasets.SubDataset) and dataset._order is not None:
        return list(map(int, dataset._order[dataset._start : dataset._finish]))
    return []


def hyperparameters_of(optimizer: Any) -> dict[str, Any]:
    return optimizer.hyperparam.get_dict() if hasattr(optimizer, "hyperparam") else {}


def _numbers_in(root: Any) -> list[Any]:
    skipped = (*FOREIGN, chainer.Link, chainer.Variable)
    found = []
    for _, value in walk(root, lambda part: not isinstance(part, skipped), atoms=True):
        found.append(value)
        if isinstance(value, types.FunctionType):
            found += map(value.__globals__.get, value.__code__.co_names)
    return [value for value in found if isinstance(value, numbers.Number)]
