"""A user's own function, named on the command line. No saved file ever names one to be run."""

from __future__ import annotations

import argparse
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from chainer_mgpu.errors import InputError
from chainer_mgpu.experiment.flags.command import ArgumentParser


class GivenFunction(str):
    """A function that a Python call passed for one of these flags. Settings hold its name."""

    function: Callable[..., Any]

    def __new__(cls, function: Callable[..., Any]) -> GivenFunction:
        name = super().__new__(cls, getattr(function, "__name__", type(function).__name__))
        name.function = function
        return name


def add_network_flag(parser: argparse.ArgumentParser) -> None:
    """Adds ``--network``, which :func:`load_function` reads."""
    parser.add_argument(
        "--network",
        metavar="FILE.py:FUNCTION",
        help="your own network, which FUNCTION(n_class, size) builds",
    )
    _never_remember(parser, "network")


def add_transform_flag(parser: argparse.ArgumentParser) -> None:
    """Adds ``--transform``, which :func:`load_function` reads."""
    parser.add_argument(
        "--transform",
        metavar="FILE.py:FUNCTION",
        help="your own augmentation, which runs before that of --augment",
    )
    _never_remember(parser, "transform")


def _never_remember(parser: argparse.ArgumentParser, name: str) -> None:
    if isinstance(parser, ArgumentParser):
        parser.never_remember(name)


def load_function(name: str | None) -> Callable[..., Any] | None:
    """Runs the file of ``"FILE.py:FUNCTION"`` and returns that function. None gives None."""
    if name is None:
        return None
    if isinstance(name, GivenFunction):
        return name.function
    file, _, function = name.rpartition(":")
    if not file.lower().endswith(".py") or not function.isidentifier():
        raise InputError(f"{name} names no function. Write FILE.py:FUNCTION, as in mine.py:build.")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise InputError(f"{name}: there is no file {path}. Check the path.")
    if str(path.parent) not in sys.path:  # for the modules beside it
        sys.path.append(str(path.parent))
    found = runpy.run_path(str(path), run_name=f"user_{path.stem}").get(function)
    if not callable(found):
        raise InputError(f"{name}: {path} defines no function {function}. Check its name.")
    return found
