"""Files and folders that appear whole or not at all, and waits for a drive or a held file."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import shutil
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, TypeVar

from chainer_mgpu._runtime.messages import note, printable
from chainer_mgpu.errors import InputError, RunError

Result = TypeVar("Result")

PARTIAL_SUFFIX = ".partial"
DISK_FULL = (errno.ENOSPC, errno.EFBIG, errno.EDQUOT)
DRIVE_SECONDS = 300.0  # for a file server to start again
RETRY_SECONDS = 20.0  # for a scanner or a backup to let go of a file
_RESULT_RETRY_SECONDS = 4.0  # training waits for a result, but not for a checkpoint
_SECONDS_BEFORE_A_NOTE = 2.0
_PAUSE_SECONDS = 0.1
_LONGEST_NAME = 200  # bytes; with the suffix, a longer one may pass the limit of 255


def patiently(
    action: Callable[[], Result], patience: Callable[[OSError], float] = lambda _: DRIVE_SECONDS
) -> Result:
    """Call ``action`` again while a drive or a held file makes it fail, for some seconds."""
    began, is_told = time.monotonic(), False
    while True:
        try:
            return action()
        except Exception as error:
            cause, waited = system_error(error), time.monotonic() - began
            if cause is None or waited >= patience(cause):
                raise
            if waited >= _SECONDS_BEFORE_A_NOTE and not is_told:
                is_told = True
                where = printable(str(cause.filename or "a file"))
                note(f"Waiting up to {patience(cause):g} s for {where}: {cause.strerror}.")
        time.sleep(_PAUSE_SECONDS)


def system_error(error: BaseException | None) -> OSError | None:
    """The system's error that caused ``error``, if it is of a kind that may pass."""
    while error is not None and not isinstance(error, OSError):
        error = error.__cause__
    return None if error is None or error.errno in (None, *DISK_FULL) else error


def is_drive_away(error: OSError) -> bool:
    """Whether the file's whole folder is out of reach."""
    if not isinstance(error.filename, str | os.PathLike):
        return False
    return not os.path.isdir(os.path.dirname(error.filename) or ".")


def patience_to_read(error: OSError) -> float:
    if is_drive_away(error):
        return DRIVE_SECONDS
    if isinstance(error, FileNotFoundError):
        return 2 * _PAUSE_SECONDS  # the drive may have come back this moment
    return RETRY_SECONDS


def partial_path(path: Path) -> Path:
    name = os.fsencode(path.name)
    if len(name) > _LONGEST_NAME:
        return path.with_name(f"{zlib.crc32(name):08x}{PARTIAL_SUFFIX}")
    return path.with_name(path.name + PARTIAL_SUFFIX)


@contextlib.contextmanager
def writing_atomically(
    path: Path, *, partial: Path | None = None, retry_seconds: float | None = None
) -> Iterator[IO[bytes]]:
    """Open ``partial``, which takes the place of ``path`` once it is whole and on the disk."""
    partial = partial or partial_path(path)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        rename(partial, path, retry_seconds)
    except BaseException:
        with contextlib.suppress(OSError):  # what stays only wastes space
            partial.unlink()
        raise
    if sys.platform != "win32":
        _sync_folder(path.parent)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """:func:`writing_atomically` for a result, with a ``RunError`` that says what to do."""
    try:
        with writing_atomically(path, retry_seconds=_RESULT_RETRY_SECONDS) as file:
            yield file
    except OSError as error:
        raise write_error(path, error) from error


@contextlib.contextmanager
def writing(path: Path) -> Iterator[IO[bytes]]:
    """Opens a file that appears whole or not at all, in a folder that may have been deleted."""
    with contextlib.suppress(OSError):  # opening the file then says what is wrong
        path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        yield file


def write_json(path: Path, value: Any, *, ascii_only: bool = False) -> None:
    """Writes ``value`` as indented UTF-8 JSON, whole or not at all."""
    text = json.dumps(value, indent=4, ensure_ascii=ascii_only)
    with writing(path) as file:
        file.write(text.encode("utf-8", "backslashreplace") + b"\n")


def make_folder(path: str | os.PathLike[str], flag: str = "--out") -> Path:
    """Makes the folder that ``flag`` names, or says why it cannot be made."""
    try:
        Path(path).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"{flag} {path}: this folder cannot be made ({error.strerror}). Name another."
        ) from None
    return Path(path)


def write_error(path: Path, error: OSError) -> RunError:
    return RunError(
        f"{path} cannot be written: {error.strerror}. "
        "Free some disk space, connect the drive, or close the program that has it open."
    )


def build_folder(folder: Path, write: Callable[[Path], object]) -> None:
    """Have ``write`` fill a hidden folder, which then gets the name ``folder``."""
    partial = partial_path(folder.with_name(f".{folder.name}"))
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    write(partial)
    for path in filter(Path.is_file, partial.rglob("*")):  # or a power cut could leave zeros
        with path.open("r+b") as file:
            os.fsync(file.fileno())
    rename(partial, folder)


def rename(source: Path, target: Path, retry_seconds: float | None = None) -> None:
    """Replace ``target``, and wait out a virus scanner or viewer that holds either open."""
    for _ in range(round((retry_seconds or RETRY_SECONDS) / _PAUSE_SECONDS)):
        try:
            return os.replace(source, target)
        except PermissionError:
            if target.is_dir():  # Windows replaces no folder, however long we wait
                raise
            time.sleep(_PAUSE_SECONDS)
    os.replace(source, target)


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
