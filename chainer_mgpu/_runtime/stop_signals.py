"""The signals that ask a process to stop."""

from __future__ import annotations

import signal
import sys

FROM_KEYS = [getattr(signal, name) for name in ("SIGINT", "SIGBREAK") if hasattr(signal, name)]


def all_signals() -> list[int]:
    """The keys' signals, SIGTERM, and that of a closed terminal unless ``nohup`` ignores it."""
    numbers: list[int] = [*FROM_KEYS, signal.SIGTERM]
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    return numbers


def exit_code(number: int) -> int:
    return 128 + number
