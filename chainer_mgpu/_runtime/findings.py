"""The result of one check of this machine, and the commands that fixes are written with."""

from __future__ import annotations

import ctypes
import enum
import re
import sys
from typing import NamedTuple

_BLOCKED_BY_POLICY = 4551  # ERROR_SYSTEM_INTEGRITY_POLICY_VIOLATION


class Status(enum.Enum):
    OK = "ok"
    WARN = "warn"  # training works, but worse than it could
    FAIL = "FAIL"


class Finding(NamedTuple):
    status: Status
    topic: str
    text: str
    fix: str = ""

    def __str__(self) -> str:
        line = f"{self.status.value:<5}{self.topic:<15}{self.text}"
        return f"{line}\n{'':<20}{self.fix}" if self.fix else line


def describe_error(error: BaseException) -> str:
    """The innermost cause on one line: CuPy wraps import errors in a page of general advice."""
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {' '.join(str(error).split()).rstrip('.')}"


def how_to_unblock(error: BaseException) -> str | None:
    """The fix if Windows refused to load an unsigned library, which no new installation mends."""
    signs = ["Application Control policy"]
    if sys.platform == "win32":  # an ImportError has no code, only its text in the user's language
        signs.append(ctypes.FormatError(_BLOCKED_BY_POLICY).strip(" .。\r\n"))
    if not any(sign in describe_error(error) for sign in signs):
        return None
    return (
        "Windows blocks this library because it is unsigned. Turn off Smart App Control (Windows "
        "Security > App & browser control); turning it on again may take a reset of Windows. On a "
        "company's machine, ask its administrator to allow this Python's folder."
    )


def pip_command(*arguments: str) -> str:
    """A command for this very Python, which on Windows is seldom the one on PATH."""
    words = (sys.executable, "-m", "pip", *arguments)
    return " ".join(word if re.fullmatch(r"[\w./:\\-]+", word) else f'"{word}"' for word in words)


def format_size(n_bytes: float) -> str:
    return f"{n_bytes / 2**30:.1f} GiB"
