"""Start the processes of a job, pass their letters on, and end them all when one fails."""

from __future__ import annotations

import contextlib
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import psutil

from chainer_mgpu._runtime.messages import note
from chainer_mgpu._runtime.session_end import SessionEnd, watch_session
from chainer_mgpu._runtime.spawn import Child, ChildDied
from chainer_mgpu._runtime.stop_signals import FROM_KEYS, all_signals, exit_code
from chainer_mgpu.launch.processes.messages import Ended, PeerMessage, Signal

_STOP_EXIT_CODES = [exit_code(number) for number in (*FROM_KEYS, signal.SIGTERM)]
_SECONDS_AFTER_A_FAILURE = 5.0  # for the others to finish a file that they are writing
_SECONDS_TO_EXIT = 24 * 3600.0  # Python waits for a script's own threads and exit handlers
_POLL_SECONDS = 0.2


def supervise(target: Callable[..., object], size: int, env: Mapping[str, str]) -> int:
    """Run ``target(connection, rank, size)`` in ``size`` processes. Returns the exit code."""
    session = watch_session(os.getpid())
    job = _Job(session)
    with _collecting(job.signals):
        session.delay()  # the processes end with this one, so it must outlast their last save
        try:
            job.start(target, size, env)
            return job.wait()
        finally:
            job.kill()
            session.allow()


class _Job:
    def __init__(self, session: SessionEnd) -> None:
        self.signals: list[int] = []
        self._session = session
        self._n_forwarded = 0
        self._workers: list[Child] = []
        self._locks: list[threading.Lock] = []
        self._relays: list[threading.Thread] = []
        self._endings: queue.SimpleQueue[Ended] = queue.SimpleQueue()

    def start(self, target: Callable[..., object], size: int, env: Mapping[str, str]) -> None:
        for rank in range(size):
            name = "the script" if size == 1 else f"the script's process {rank + 1} of {size}"
            self._workers.append(Child(target, rank, size, name=name, cuda=True, env=env))
            self._locks.append(threading.Lock())
            self._relays.append(threading.Thread(target=self._relay, args=(rank,), daemon=True))
        for relay in self._relays:
            relay.start()

    def wait(self) -> int:
        """The first process that does not end well decides: the others only fail for lack of it."""
        result, deadline = 0, float("inf")
        while self._is_running() and time.monotonic() < deadline:
            self._forward_signals()
            if len(self.signals) > 2:  # the script itself exits at the second, unless it is stuck
                return exit_code(self.signals[0])
            try:
                ended = self._endings.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue
            if ended.exit_code == 0 or result != 0:
                continue
            if len(self.signals) > 1:  # no last message is sent then
                return exit_code(self.signals[0])
            result = ended.exit_code
            if ended.cause:
                note(ended.cause)
            if result not in _STOP_EXIT_CODES:
                deadline = time.monotonic() + _SECONDS_AFTER_A_FAILURE
        return result

    def kill(self) -> None:
        for worker, relay in zip(self._workers, self._relays, strict=True):
            if relay.is_alive():
                _kill_descendants(worker.pid)
                worker.kill()
                relay.join(_SECONDS_AFTER_A_FAILURE)

    def _is_running(self) -> bool:
        return any(relay.is_alive() for relay in self._relays) or not self._endings.empty()

    def _relay(self, rank: int) -> None:
        worker = self._workers[rank]
        try:
            message = worker.recv()
            while isinstance(message, PeerMessage):
                self._send(message.destination, message)
                message = worker.recv()
        except ChildDied as error:
            message = Ended(rank, 1, f"error: {error}")
        self._endings.put(message)
        for other in range(len(self._workers)):
            if other != rank:
                self._send(other, message)
        worker.close(_SECONDS_TO_EXIT)

    def _send(self, rank: int, message: Any) -> None:
        # If the process has ended, its own relay reports that.
        with self._locks[rank], contextlib.suppress(OSError):
            self._workers[rank].connection.send(message)

    def _forward_signals(self) -> None:
        if self._session.has_come and not self.signals:
            self.signals.append(signal.SIGTERM)
        for number in self.signals[self._n_forwarded :]:
            self._n_forwarded += 1
            if sys.platform == "win32" and number == signal.SIGBREAK:
                # The key reaches every process of the console, and twice would mean "at once".
                time.sleep(_POLL_SECONDS)
                number = signal.SIGTERM
            for rank in range(len(self._workers)):
                self._send(rank, Signal(number))


@contextlib.contextmanager
def _collecting(signals: list[int]) -> Iterator[None]:
    def collect(number: int, frame: object) -> None:
        if number not in FROM_KEYS:  # a closed terminal too
            number = signal.SIGTERM
        if not (signals and number == signal.SIGTERM):  # launchers pass it on, so it comes twice
            signals.append(number)

    previous = {number: signal.signal(number, collect) for number in all_signals()}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _kill_descendants(pid: int) -> None:
    """The pool of a ``MultiprocessIterator`` would outlive its process."""
    with contextlib.suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()
