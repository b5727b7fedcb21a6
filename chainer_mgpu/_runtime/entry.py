"""How a command starts and ends: one line for an error, and an exit code for a launcher."""

from __future__ import annotations

import argparse
import contextlib
import difflib
import io
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from chainer_mgpu._runtime.messages import note, report_failure
from chainer_mgpu.errors import InputError, MgpuError, MgpuWarning

_SECONDS_FOR_RANK_0_TO_SPEAK = 2.0


class OneLineParser(argparse.ArgumentParser):
    """Refuses a bad flag in one line, without a page of usage."""

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        parsed, unknown = self.parse_known_args(args, namespace)
        if unknown:
            raise InputError(f"unrecognized arguments: {' '.join(unknown)}. {self._hint(unknown)}")
        return parsed

    def _hint(self, unknown: list[str]) -> str:
        known = [flag[2:] for flag in self._option_string_actions if flag.startswith("--")]
        for word in unknown:
            name = word.lstrip("-").partition("=")[0]
            nearest = difflib.get_close_matches(name, known, n=1)
            if word.startswith("-") and nearest:
                return f"Did you mean --{nearest[0]}?"
        return "See --help."

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message.rstrip('.')}. See --help.")


def run_command(command: Callable[[], int | None]) -> int:
    """Returns the command's own exit code, 2 for bad input, 1 for a failure or 130 for Ctrl-C."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a Windows pipe cannot encode most of Unicode
            stream.reconfigure(errors="backslashreplace", line_buffering=True)
    with having_streams(), warnings.catch_warnings():
        _shorten_our_warnings()
        try:
            return command() or 0
        except KeyboardInterrupt as error:
            return report_failure(error)
        except Exception as error:
            _end_other_ranks(error)
            if not isinstance(error, MgpuError | OSError):
                raise
            return report_failure(error)
        finally:
            _drop_undeliverable_output()


@contextlib.contextmanager
def having_streams() -> Iterator[None]:
    """Under pythonw.exe they are None, which tables and progress bars cannot write to."""
    with contextlib.ExitStack() as stack:
        for name in ("stdout", "stderr"):
            if getattr(sys, name) is None:
                nowhere = stack.enter_context(
                    open(os.devnull, "w", encoding="utf-8", errors="replace")
                )
                stack.callback(setattr, sys, name, None)
                setattr(sys, name, nowhere)
        yield


def _drop_undeliverable_output() -> None:
    """Python would try again as it exits, complain, and replace the exit code."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _shorten_our_warnings() -> None:
    show_others = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any) -> None:
        if issubclass(category, MgpuWarning):
            note(f"warning: {message}")
        else:
            show_others(message, category, *args, **kwargs)

    warnings.showwarning = show


def _end_other_ranks(error: Exception) -> None:
    """Never returns if this process is one of several, which would wait for it for ever."""
    api = sys.modules.get("mpi4py.MPI")
    if api and api.Is_initialized() and not api.Is_finalized() and api.COMM_WORLD.size > 1:
        from chainer_mgpu._runtime.ranks import abort  # the doctor starts without NumPy

        if isinstance(error, InputError) and api.COMM_WORLD.rank > 0:
            time.sleep(_SECONDS_FOR_RANK_0_TO_SPEAK)  # an error that all share is printed once
        abort(api.COMM_WORLD, error)
