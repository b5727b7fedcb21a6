"""Write one checkpoint at a time in the background."""

from __future__ import annotations

import threading
from collections.abc import Callable


class Writer:
    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    def start(self, job: Callable[[], None]) -> None:
        """Run ``job`` in a thread. Call :meth:`wait` first."""

        def work() -> None:
            try:
                job()
            except BaseException as error:
                self._error = error

        # Not a daemon: the interpreter finishes the file before it exits.
        self._thread = threading.Thread(target=work, name="checkpoint writer", daemon=False)
        self._thread.start()

    def wait(self) -> None:
        """Wait for the write in progress, and raise its failure here, once."""
        while self._thread is not None and self._thread.is_alive():
            self._thread.join(0.1)  # on Windows, Ctrl-C cannot interrupt a wait without an end
        error, self._error = self._error, None
        if error is not None:
            raise error
