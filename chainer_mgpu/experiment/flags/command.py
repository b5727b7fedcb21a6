"""A script's parser and its entry."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from typing import Any

from chainer_mgpu._cuda.tuning import choose_kernels
from chainer_mgpu._runtime.entry import OneLineParser, run_command
from chainer_mgpu.experiment.flags.remembering import Flags, Sources, remember


class ArgumentParser(OneLineParser):
    """A parser that refuses a bad flag in one line, without a page of usage.

    With :func:`add_training_flags`, ``--resume FOLDER`` takes every flag that is left out from
    that run's ``settings.json``. So a flag's type must accept the text of its own value, and that
    of a list is its items joined by commas.
    """

    def __init__(self, description: str | None = None, **options: Any) -> None:
        options.setdefault("formatter_class", argparse.RawDescriptionHelpFormatter)
        options.setdefault("allow_abbrev", False)
        super().__init__(description=description, **options)
        self._remembers = False
        self._program = [sys.executable, sys.argv[0]]
        self._call: str | None = None  # such as "Detector.train", if keywords stand for the flags
        self._inherited: list[str] = []
        self._never_remembered: list[str] = []

    def never_remember(self, *names: str) -> None:
        """Has ``--resume`` ask for these flags again, as it must for those that name code."""
        self._never_remembered += names

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        if not self._remembers or namespace is not None:
            return super().parse_args(args, namespace)
        flags = super().parse_args(args, Flags())
        actions: dict[str, argparse.Action] = {}
        for action in self._actions:
            actions.setdefault(action.dest, action)
        flags._sources = Sources(
            actions,
            self._find_given(args),
            inherited=self._inherited,
            program=self._program,
            call=self._call,
        )
        remember(self, flags, self._never_remembered)
        return flags

    def _find_given(self, args: Any) -> set[str]:
        """A flag that is given its default value counts too, so parse again with no defaults."""
        defaults = {action: action.default for action in self._actions}
        parser_defaults, self._defaults = self._defaults, {}
        try:
            for action in defaults:
                action.default = argparse.SUPPRESS
            return set(vars(super().parse_args(args)))
        finally:
            self._defaults = parser_defaults
            for action, default in defaults.items():
                action.default = default


def main(script: Callable[[], object]) -> None:
    """Calls a script's ``main``. Exits with 2 for bad input, 1 for a failure, 130 for Ctrl-C.

    It lets cuDNN time its algorithms, unless the script or its ``Run`` asks for repeatable ones.
    """
    choose_kernels()

    def command() -> None:
        script()  # what it returns is no exit code

    if exit_code := run_command(command):
        sys.exit(exit_code)
