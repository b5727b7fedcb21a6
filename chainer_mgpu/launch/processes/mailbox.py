"""One process's end of its connection to the supervisor."""

from __future__ import annotations

import collections
import contextlib
import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection

from chainer_mgpu.errors import RunError
from chainer_mgpu.launch.processes.messages import Ended, PeerMessage, Route, Signal

_POLL_SECONDS = 0.2  # on Windows, a wait with no limit keeps signal handlers from running


class Mailbox:
    """A thread takes in all that comes, so a sender never waits for its receiver.

    Any thread may send and receive. Messages from one process on one route keep their order.
    """

    def __init__(self, connection: Connection, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self.has_sent = False
        self._connection = connection
        self._sending = threading.Lock()
        self._arrival = threading.Condition()
        self._letters: dict[tuple[int, Route], collections.deque[bytes]] = collections.defaultdict(
            collections.deque
        )
        self._ended: set[int] = set()
        threading.Thread(target=self._take_in, daemon=True).start()

    def send(self, destination: int, route: Route, content: bytes) -> None:
        self.has_sent = True
        with self._sending:
            self._connection.send(PeerMessage(self.rank, destination, route, content))

    def receive(self, source: int, route: Route) -> bytes:
        with self._arrival:
            letters = self._letters[source, route]
            self._wait_until(lambda: bool(letters) or source in self._ended)
            if letters:
                return letters.popleft()
        raise RunError(
            f"Process {source + 1} of {self.size} has ended, and process {self.rank + 1} still "
            "waits for it. Every process must call optimizer.update, and each of the "
            "communicator's methods, the same number of times."
        )

    def wait_for_first_message(self, source: int) -> bool:
        """Return whether one came before the process ended. It stays to be received."""

        def has_come() -> bool:
            return any(sender == source for sender, _ in self._letters)

        with self._arrival:
            self._wait_until(lambda: has_come() or source in self._ended)
            return has_come()

    def report_end(self, exit_code: int, cause: str) -> None:
        with self._sending:
            self._connection.send(Ended(self.rank, exit_code, cause))

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._arrival.wait(_POLL_SECONDS)

    def _take_in(self) -> None:
        with contextlib.suppress(EOFError, OSError):  # the supervisor has hung up
            while True:
                self._file(self._connection.recv())

    def _file(self, message: PeerMessage | Ended | Signal) -> None:
        if isinstance(message, Signal):
            _signal_main_thread(message.number)
            return
        with self._arrival:
            if isinstance(message, Ended):
                self._ended.add(message.rank)
            else:
                self._letters[message.source, message.route].append(message.content)
            self._arrival.notify_all()


def _signal_main_thread(number: int) -> None:
    if sys.platform == "win32":
        signal.raise_signal(number)
    else:
        signal.pthread_kill(threading.main_thread().ident or 0, number)
