"""Shared memory that the operating system frees itself, however its processes end.

``multiprocessing.shared_memory`` leaves files in /dev/shm after a kill, starts a tracker
process, and is bound by the 64 MB that containers give /dev/shm.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import secrets
import sys
import tempfile
import weakref
from collections.abc import Callable

import numpy as np

from chainer_mgpu.errors import RunError

_Mapped = tuple[str, mmap.mmap, Callable[[], None]]  # name, memory, how to withdraw the name


class SharedBlock:
    """Bytes that several processes see. Make one with :meth:`create` or :meth:`attach`.

    Attributes:
        name: What another process passes to :meth:`attach` while the creator has it open.
        array: ``(nbytes,)`` uint8, page aligned, zero at first.
    """

    def __init__(self, mapped: _Mapped, nbytes: int) -> None:
        self.name, memory, withdraw = mapped
        self.array = np.frombuffer(memory, np.uint8, nbytes)
        self._withdraw = weakref.finalize(self, withdraw)

    @classmethod
    def create(cls, nbytes: int) -> SharedBlock:
        try:
            return cls(_create(f"chainer_mgpu_{secrets.token_hex(8)}", max(nbytes, 1)), nbytes)
        except OSError as error:
            raise RunError(
                f"Cannot allocate {nbytes / 1e6:,.0f} MB of shared memory ({error}). "
                "Use fewer workers or a smaller batch, or enlarge the paging file."
            ) from error

    @classmethod
    def attach(cls, name: str, nbytes: int) -> SharedBlock:
        try:
            return cls((name, _attach(name, max(nbytes, 1)), lambda: None), nbytes)
        except OSError as error:
            raise RunError(
                f"Cannot open the shared memory {name} ({error}). Its owner has closed it or ended."
            ) from error

    def close(self) -> None:
        """Let go of the block. Views of ``array`` stay valid; the last one unmaps it."""
        self.array = np.empty(0, np.uint8)
        self._withdraw()


if sys.platform == "win32":
    import _winapi

    def _create(token: str, nbytes: int) -> _Mapped:
        return token, mmap.mmap(-1, nbytes, tagname=token), lambda: None

    def _attach(name: str, nbytes: int) -> mmap.mmap:
        # mmap alone would silently make a fresh block if this one were gone.
        handle = _winapi.OpenFileMapping(_winapi.FILE_MAP_READ, False, name)
        try:
            return mmap.mmap(-1, nbytes, tagname=name)
        finally:
            _winapi.CloseHandle(handle)

else:

    def _create(token: str, nbytes: int) -> _Mapped:
        owner = os.getpid()
        anonymous = os.path.isdir("/proc/self/fd")
        if anonymous and hasattr(os, "memfd_create"):
            descriptor = os.memfd_create(token)
        else:  # macOS, or a Python built for an old C library
            descriptor, path = tempfile.mkstemp(prefix=token)
            if anonymous:
                os.unlink(path)
        if anonymous:
            path = f"/proc/{owner}/fd/{descriptor}"

        def withdraw() -> None:
            os.close(descriptor)
            if not anonymous and os.getpid() == owner:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(path)

        try:
            os.ftruncate(descriptor, nbytes)
            return f"{token}:{path}", mmap.mmap(descriptor, nbytes), withdraw
        except OSError:
            withdraw()
            raise

    def _attach(name: str, nbytes: int) -> mmap.mmap:
        token, _, path = name.partition(":")
        # After a close, the descriptor's number may belong to another file.
        if token not in os.path.realpath(path):
            raise FileNotFoundError("no such block")
        with open(path, "r+b", buffering=0) as file:
            return mmap.mmap(file.fileno(), nbytes)
