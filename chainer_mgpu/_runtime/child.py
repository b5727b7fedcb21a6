"""The worker's side of :class:`chainer_mgpu._runtime.spawn.Child`."""

from __future__ import annotations

import contextlib
import multiprocessing.connection
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from typing import Any, NamedTuple

from chainer_mgpu._runtime.pipes import resume_interrupted_waits
from chainer_mgpu._runtime.power import keep_full_speed
from chainer_mgpu._runtime.session_end import watch_session
from chainer_mgpu._runtime.stop_signals import all_signals


class Crash(NamedTuple):
    """A worker's last message: the traceback of the exception that ended it."""

    traceback: str


def main(handle: int, parent_pid: int) -> None:
    _leave_stopping_to(parent_pid)
    threading.Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True).start()
    keep_full_speed()
    resume_interrupted_waits()
    connection = _open_connection(handle)
    try:
        sys.argv[:], cuda = connection.recv()
        if not cuda:
            # Chainer then takes CuPy for absent, and its libraries are never loaded.
            sys.modules.update(dict.fromkeys(("cupy", "cupyx", "cupy_backends")))  # type: ignore[arg-type]
        if prepare := connection.recv():
            prepare()
        target, args = pickle.loads(connection.recv_bytes())
        target(connection, *args)
    except BaseException:
        # If the parent has hung up, that was the cause, and nobody is left to tell.
        with contextlib.suppress(OSError):
            connection.send(Crash(traceback.format_exc()))
            sys.exit(1)


def _leave_stopping_to(parent_pid: int) -> None:
    """The parent decides what a request to stop means; it may want one more step and a save."""
    for number in all_signals():
        signal.signal(number, signal.SIG_IGN)
    # Not SIG_IGN, which the worker's own children would inherit: pools are ended with SIGTERM.
    signal.signal(signal.SIGTERM, lambda number, frame: None)
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    watch_session(parent_pid).delay()


if sys.platform == "win32":
    import _winapi

    def _open_connection(handle: int) -> Any:
        os.set_handle_inheritable(handle, False)
        return multiprocessing.connection.PipeConnection(handle)

    def _exit_with_parent(parent_pid: int) -> None:
        with contextlib.suppress(OSError):  # the parent is gone already
            parent = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, parent_pid)
            _winapi.WaitForSingleObject(parent, _winapi.INFINITE)
        # A normal exit unloads DLLs, which can wait for ever on a busy device.
        _winapi.TerminateProcess(_winapi.GetCurrentProcess(), 1)

else:

    def _open_connection(handle: int) -> Any:
        os.set_inheritable(handle, False)
        return multiprocessing.connection.Connection(handle)

    def _exit_with_parent(parent_pid: int) -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.5)
        os._exit(1)
