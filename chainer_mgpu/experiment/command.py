"""How a script starts and ends: one line for an error, and an exit code that a launcher can use."""

from __future__ import annotations

import argparse
import io
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

from chainer_mgpu.errors import BAD_INPUT_EXIT_CODE, InputError, MgpuError, MgpuWarning

INTERRUPTED_EXIT_CODE = 130
_SECONDS_FOR_RANK_0_TO_SPEAK = 2.0


class ArgumentParser(argparse.ArgumentParser):
    """A parser that refuses a bad flag in one line, without a page of usage."""

    def __init__(self, description: str | None = None, **options: Any) -> None:
        options.setdefault("formatter_class", argparse.RawDescriptionHelpFormatter)
        options.setdefault("allow_abbrev", False)
        super().__init__(description=description, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message.rstrip('.')}. See --help.")


def main(script: Callable[[], object]) -> None:
    """Calls a script's ``main``. Exits with 2 for bad input, 1 for a failure, 130 for Ctrl-C."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a Windows pipe cannot encode most of Unicode
            stream.reconfigure(errors="backslashreplace", line_buffering=True)
    with warnings.catch_warnings():
        _shorten_our_warnings()
        try:
            script()
        except InputError as error:
            _exit(f"error: {error}", BAD_INPUT_EXIT_CODE)
        except (MgpuError, OSError) as error:
            _exit(f"error: {error}", 1)
        except KeyboardInterrupt:
            _exit("Interrupted.", INTERRUPTED_EXIT_CODE)
        except Exception:
            if _running_job() is None:
                raise
            _exit(traceback.format_exc(), 1)


def _shorten_our_warnings() -> None:
    show_others = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any) -> None:
        if issubclass(category, MgpuWarning):
            print(f"warning: {message}", file=sys.stderr)
        else:
            show_others(message, category, *args, **kwargs)

    warnings.showwarning = show


def _running_job() -> Any:
    """The communicator of all ranks, if this process is one of several."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.size > 1:
        return mpi.COMM_WORLD
    return None


def _exit(message: str, code: int) -> NoReturn:
    job = _running_job()
    if job is not None and job.rank > 0:
        time.sleep(_SECONDS_FOR_RANK_0_TO_SPEAK)  # an error that all ranks share is printed once
        message = f"rank {job.rank}: {message}"
    print(message, file=sys.stderr, flush=True)
    if job is not None:
        time.sleep(0.2)  # mpiexec drops output that it has not yet forwarded
        job.Abort(code)  # or the other ranks would wait for this one for ever
    sys.exit(code)
