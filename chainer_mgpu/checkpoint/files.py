"""Atomic writes and a lock, on Windows and POSIX."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import IO

from chainer_mgpu.checkpoint.messages import warn

PARTIAL_SUFFIX = ".partial"
RETRY_SECONDS = 20.0

_locks: weakref.WeakSet[Lock] = weakref.WeakSet()


def partial_path(path: Path) -> Path:
    return path.with_name(path.name + PARTIAL_SUFFIX)


def write_atomically(path: Path, write: Callable[[IO[bytes]], None]) -> None:
    """Make ``path`` appear whole and on the disk, or not at all."""
    partial = partial_path(path)
    try:
        with partial.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        replace(partial, path)
    except BaseException:
        with contextlib.suppress(OSError):  # the next run removes what stays
            partial.unlink()
        raise
    if sys.platform != "win32":
        _sync_folder(path.parent)


def replace(source: Path, target: Path) -> None:
    """Rename, and wait out a virus scanner or viewer that holds either file open."""
    deadline = time.monotonic() + RETRY_SECONDS
    while True:
        try:
            os.replace(source, target)
            return
        except PermissionError:
            if sys.platform != "win32" or time.monotonic() > deadline:
                raise
            time.sleep(0.1)


def _sync_folder(folder: Path) -> None:
    """The new name must reach the disk before older checkpoints are deleted."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network disks cannot
            raise
    finally:
        os.close(descriptor)


class Lock:
    """A lock that the system releases when its process ends, however that happens.

    Raises ``BlockingIOError`` if another holds it.
    """

    def __init__(self, path: Path) -> None:
        self._file = path.open("ab", buffering=0)
        try:
            if sys.platform == "win32":
                import msvcrt

                try:
                    msvcrt.locking(self._file.fileno(), msvcrt.LK_NBLCK, 1)
                except PermissionError:
                    raise BlockingIOError from None
            else:
                import fcntl

                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            self._file.close()
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):
                raise
            warn(f"The disk of {path.parent} has no locks. Start only one run in that folder.")
        _locks.add(self)

    def release(self) -> None:
        self._file.close()


def _release_inherited_locks() -> None:
    """Forked data workers can outlive a killed run, and must not keep its folder locked."""
    for lock in list(_locks):
        lock.release()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_release_inherited_locks)
