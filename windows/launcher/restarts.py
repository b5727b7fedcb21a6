"""Run a training command with its console copied to a file, and restart it after a crash."""

from __future__ import annotations

import codecs
import contextlib
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Sequence, Sized
from pathlib import Path

SECONDS_BEFORE_RESTART = 15.0  # for the driver to come back after a reset
# Success, and a stop that was asked for: Ctrl-C, SIGTERM, Ctrl-Break, a closed window.
FINAL_EXIT_CODES = (0, 130, 143, 149, 0xC000013A)
BAD_INPUT_EXIT_CODE = 2


class ConsoleLog:
    """Writes to a file at once, and to the console from a thread.

    Selecting text in a console blocks writes to it, which must not hold up the training.
    """

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        self._file = path.open("a", encoding="utf-8")
        self._line = ""
        self._backlog: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._printer = threading.Thread(target=self._print_backlog)
        self._printer.start()

    def write(self, text: str) -> None:
        self._backlog.put(text)
        *lines, unfinished = (self._line + text).split("\n")
        self._line = _as_shown(unfinished) + ("\r" if unfinished.endswith("\r") else "")
        with contextlib.suppress(OSError):  # a full disk is the run's to report
            self._file.writelines(f"{_as_shown(line)}\n" for line in lines)
            self._file.flush()

    def close(self) -> None:
        with contextlib.suppress(OSError), self._file:
            self._file.write(_as_shown(self._line))
        self._backlog.put(None)
        self._printer.join()

    def _print_backlog(self) -> None:
        for text in iter(self._backlog.get, None):
            with contextlib.suppress(OSError):  # whoever read the output has gone
                sys.stdout.buffer.write(text.encode(errors="replace"))
                sys.stdout.buffer.flush()


def _as_shown(line: str) -> str:
    """The last state of a line that a progress bar has redrawn."""
    return line.rstrip("\r").rpartition("\r")[2]


def supervise(
    command: Sequence[str], log_folder: Path, name: str, restarts: int, interrupts: Sized = ()
) -> int:
    """Run `command` until it ends for good, at most ``restarts + 1`` times. Returns its code.

    Nothing restarts once `interrupts`, which a signal handler fills, holds anything.
    """
    path = log_folder / f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log"
    with contextlib.closing(ConsoleLog(path)) as log:
        log.write(f"This output is also written to {path}{os.linesep}")
        code = _run_logged(command, log)
        for restart in range(1, restarts + 1):
            # Input that was good at first is bad later while its drive is still away.
            is_refused = code == BAD_INPUT_EXIT_CODE and restart == 1
            if code in FINAL_EXIT_CODES or is_refused or interrupts:
                break
            log.write(
                f"{time.strftime('%Y-%m-%d %H:%M:%S')}: training ended with exit code {code}. "
                f"Restart {restart} of {restarts} in {SECONDS_BEFORE_RESTART:g} s.{os.linesep}"
            )
            deadline = time.monotonic() + SECONDS_BEFORE_RESTART
            while time.monotonic() < deadline and not interrupts:
                time.sleep(0.1)
            if interrupts:
                break
            code = _run_logged(command, log)
    return code


def _run_logged(command: Sequence[str], log: ConsoleLog) -> int:
    environment = {
        **os.environ,
        "PYTHONUNBUFFERED": "1",
        "PYTHONIOENCODING": "utf-8:backslashreplace",
    }
    if sys.stdout.isatty():
        environment["TTY_COMPATIBLE"] = "1"  # keeps the progress bar, pipe or not
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=environment, bufsize=0
    ) as process:
        assert process.stdout is not None
        output = process.stdout
        for chunk in iter(lambda: output.read(65536), b""):
            log.write(decoder.decode(chunk))
    return process.returncode
