"""Turn Ctrl-C, SIGTERM, a closed terminal or a logoff into a request to stop after this step."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
from typing import Any

from chainer_mgpu._runtime.session_end import SessionEnd
from chainer_mgpu._runtime.stop_signals import FROM_KEYS, all_signals, exit_code

_STOPPING = b"\nStopping after this step. Press Ctrl-C again to exit at once.\n"
_listening: list[StopSignals] = []  # the last one gets the signals; they may close in any order
_previous: dict[int, Any] = {}


class StopSignals:
    def __init__(self) -> None:
        self._first = 0
        self._session: SessionEnd | None = None

    @property
    def received(self) -> int:
        """The first signal's number, or 0. The end of a Windows session counts as SIGTERM."""
        if not self._first and self._session is not None and self._session.has_come:
            return signal.SIGTERM
        return self._first

    def listen(self) -> None:
        if threading.current_thread() is threading.main_thread():  # others cannot take signals
            for number in all_signals():
                _previous.setdefault(number, signal.signal(number, _pass_on))
            self._session = SessionEnd(os.getpid())
            self._session.delay()
            _listening.append(self)

    def close(self) -> None:
        if self in _listening:
            _listening.remove(self)
            session, self._session = self._session, None
            if session is not None:
                session.close()
            while _previous and not _listening:
                number, handler = _previous.popitem()
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int) -> None:
        if not self._first:
            self._first = number
            if sys.__stderr__ is not None:  # with no console, 2 may be any file
                with contextlib.suppress(OSError):  # print() is not reentrant
                    os.write(2, _STOPPING)
        elif number in FROM_KEYS:  # launchers and shells pass the others on, so they come twice
            if hasattr(sys, "ps1"):  # a prompt or a notebook outlives the run
                raise KeyboardInterrupt
            os._exit(exit_code(number))


def _pass_on(number: int, frame: object) -> None:
    if _listening:
        _listening[-1]._handle(number)


def _stop_listening() -> None:
    """A forked pool of loaders is ended with SIGTERM, so it must not inherit the handler."""
    for signals in reversed(_listening.copy()):
        signals.close()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_stop_listening)
