"""On Windows, hear that the console is closing or the user is logging off, and delay the end.

Windows ends a process as soon as its handler returns, and after about five seconds in any case.
It tells the processes of a console one at a time, so a worker may hear it first. Whoever hears it
sets an event that is named after the training process, and waits.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import threading

_CLOSE_LOGOFF_SHUTDOWN = (2, 5, 6)  # CTRL_CLOSE_EVENT, CTRL_LOGOFF_EVENT, CTRL_SHUTDOWN_EVENT
_WM_QUIT, _WM_ENDSESSION = 0x0012, 0x0016
_GWLP_WNDPROC = -4
_FIRST_TO_BE_TOLD = 0x3FF  # the highest shutdown level that applications may take
_USUAL_LEVEL = 0x280
_LONGEST_WAIT_SECONDS = 60.0

if sys.platform == "win32":
    from ctypes import wintypes

    _kernel32 = ctypes.WinDLL("kernel32")
    _kernel32.CreateEventW.restype = wintypes.HANDLE
    _MESSAGE = (wintypes.HWND, wintypes.UINT, wintypes.WPARAM, wintypes.LPARAM)
    _ConsoleHandler = ctypes.WINFUNCTYPE(wintypes.BOOL, wintypes.DWORD)
    _WindowProcedure = ctypes.WINFUNCTYPE(wintypes.LPARAM, *_MESSAGE)

    class SessionEnd:
        """Keep it until ``close``. ``owner`` is the pid of the training process."""

        def __init__(self, owner: int) -> None:
            name = f"Local\\chainer-mgpu-session-end-{owner}"
            self._event = wintypes.HANDLE(_kernel32.CreateEventW(None, True, False, name))
            self._may_end = threading.Event()
            self._may_end.set()
            self._console_handler = _ConsoleHandler(self._on_console_event)
            _kernel32.SetConsoleCtrlHandler(self._console_handler, True)
            self._thread = threading.Thread(target=self._keep_window, name="logoff", daemon=True)
            if owner == os.getpid():
                _kernel32.SetProcessShutdownParameters(_FIRST_TO_BE_TOLD, 0)
                self._thread.start()

        @property
        def has_come(self) -> bool:
            return _kernel32.WaitForSingleObject(self._event, 0) == 0

        def delay(self) -> None:
            """From now on, an end waits for :meth:`allow`."""
            self._may_end.clear()

        def allow(self) -> None:
            self._may_end.set()

        def close(self) -> None:
            """Allow an end, and take the handler, the window and its thread away."""
            self.allow()
            _kernel32.SetConsoleCtrlHandler(self._console_handler, False)
            _kernel32.SetProcessShutdownParameters(_USUAL_LEVEL, 0)
            while self._thread.is_alive():  # a message is lost until it has a window
                ctypes.WinDLL("user32").PostThreadMessageW(self._thread.native_id, _WM_QUIT, 0, 0)
                self._thread.join(0.05)
            _kernel32.CloseHandle(self._event)

        def _announce_and_wait(self) -> None:
            _kernel32.SetEvent(self._event)
            self._may_end.wait(_LONGEST_WAIT_SECONDS)

        def _on_console_event(self, event: int) -> bool:
            if event in _CLOSE_LOGOFF_SHUTDOWN:
                self._announce_and_wait()
            return False

        def _keep_window(self) -> None:
            """A process that has loaded user32, as OpenCV does, hears of a logoff by a window."""
            user32 = ctypes.WinDLL("user32")
            user32.CreateWindowExW.restype = wintypes.HWND
            user32.DefWindowProcW.argtypes = _MESSAGE
            user32.DefWindowProcW.restype = wintypes.LPARAM

            @_WindowProcedure
            def procedure(window: int, message: int, wparam: int, lparam: int) -> int:
                if message == _WM_ENDSESSION and wparam:
                    self._announce_and_wait()
                return user32.DefWindowProcW(window, message, wparam, lparam)

            title = f"chainer-mgpu {os.getpid()}"
            window = user32.CreateWindowExW(0, "STATIC", title, 0, 0, 0, 0, 0, *[None] * 4)
            if not window:  # no desktop, and so no logoff
                return
            user32.SetWindowLongPtrW(wintypes.HWND(window), _GWLP_WNDPROC, procedure)
            message = wintypes.MSG()
            while user32.GetMessageW(ctypes.byref(message), None, 0, 0) > 0:
                user32.DispatchMessageW(ctypes.byref(message))
            user32.DestroyWindow(wintypes.HWND(window))

else:

    class SessionEnd:
        """Other systems send SIGHUP or SIGTERM instead."""

        has_come = False

        def __init__(self, owner: int) -> None: ...
        def delay(self) -> None: ...
        def allow(self) -> None: ...
        def close(self) -> None: ...


@functools.cache
def watch_session(owner: int) -> SessionEnd:
    """This process's watch on behalf of ``owner``. The cache keeps its callbacks alive."""
    return SessionEnd(owner)
