"""The few things that the launcher asks of Windows itself. Elsewhere they do nothing."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from collections.abc import Iterator
from pathlib import Path

_ES_CONTINUOUS = 0x80000000
_ES_SYSTEM_REQUIRED = 0x00000001
_PROCESS_QUERY_LIMITED_INFORMATION = 0x1000


@contextlib.contextmanager
def keep_awake() -> Iterator[None]:
    """The machine does not go to sleep inside this block. The screen may still turn off."""
    set_execution_state(_ES_CONTINUOUS | _ES_SYSTEM_REQUIRED)
    try:
        yield
    finally:
        set_execution_state(_ES_CONTINUOUS)


def set_execution_state(flags: int) -> int:
    """Returns the state before."""
    if sys.platform != "win32":
        return 0
    return ctypes.windll.kernel32.SetThreadExecutionState(ctypes.c_uint(flags)) & 0xFFFFFFFF


def owns_console() -> bool:
    """Whether the window closes when we end: no shell but our own cmd is attached to it."""
    others = [name for name in console_programs() if not name.startswith("py")]
    return others == ["cmd.exe"]


def console_programs() -> list[str]:
    """The lower-case file names of the programs that share this console."""
    if sys.platform != "win32":
        return []
    kernel32 = ctypes.WinDLL("kernel32")
    kernel32.OpenProcess.restype = ctypes.c_void_p
    ids = (ctypes.c_uint * 64)()
    names = []
    for process_id in ids[: kernel32.GetConsoleProcessList(ids, len(ids))]:
        path = ctypes.create_unicode_buffer(32768)
        handle = ctypes.c_void_p(
            kernel32.OpenProcess(_PROCESS_QUERY_LIMITED_INFORMATION, False, process_id)
        )
        kernel32.QueryFullProcessImageNameW(handle, 0, path, ctypes.byref(ctypes.c_uint(len(path))))
        kernel32.CloseHandle(handle)
        names.append(Path(path.value).name.lower())
    return names


def wait_for_user() -> None:
    with contextlib.suppress(EOFError):
        input("\nPress Enter to close this window.")
