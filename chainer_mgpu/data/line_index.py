"""Where each record of a huge text file starts. The index lives on disk, in the user's cache."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import secrets
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from chainer_mgpu._runtime.files import writing_atomically
from chainer_mgpu.data.files import limits
from chainer_mgpu.data.files.text import ZEROS, zeroed_error
from chainer_mgpu.errors import InputError, RunError

ENTRY = np.dtype([("offset", "<i8"), ("line", "<i8")])
_CHUNK_BYTES = 2**19
_UNITS = {"utf-16-le": "<u2", "utf-16-be": ">u2", "utf-32-le": "<u4", "utf-32-be": ">u4"}
_LF, _CR, _SPACE = 10, 13, 32


def open_index(path: str, shown: str) -> str:
    """Return the index of ``path``, building it unless the cache has one for this very content.

    It holds an ``ENTRY`` for each line that is not blank, and one for the end of the file.
    """
    name = hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()[:24]
    with open(path, "rb") as file:
        version = _fingerprint(file)
        for folder in _cache_folders():
            index = folder / f"{name}-{version}.index"
            try:
                if not _is_whole(index, file):
                    folder.mkdir(parents=True, exist_ok=True)
                    # Ranks and runs that start together share one build.
                    with FileLock(folder / f"{name}.lock"):
                        if not _is_whole(index, file):
                            _build(file, index, shown)
                return str(index)
            except OSError as error:
                failure = f"{folder} ({error.strerror or error})"
    raise RunError(
        f"{shown}: cannot write its index to {failure}. Set CHAINER_MGPU_CACHE to a folder "
        "with free space."
    )


def unicode_form(head: bytes) -> tuple[str, int]:
    """Return the encoding in which a line from mid-file decodes, and where the text starts."""
    encoding: str = json.detect_encoding(head)
    if encoding in ("utf-16", "utf-32"):
        encoding += "-le" if head.startswith(b"\xff") else "-be"
    encoding = encoding.removesuffix("-sig")
    mark = "\ufeff".encode(encoding)
    return encoding, len(mark) if head.startswith(mark) else 0


def _cache_folders() -> Iterator[Path]:
    if chosen := os.environ.get("CHAINER_MGPU_CACHE"):
        yield Path(chosen).absolute() / "line-index"
        return
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    yield Path(base or os.path.expanduser("~/.cache")) / "chainer-mgpu" / "line-index"
    user = os.getuid() if hasattr(os, "getuid") else "user"
    yield Path(tempfile.gettempdir()) / f"chainer-mgpu-{user}-line-index"


def _fingerprint(file: BinaryIO) -> str:
    """Copying tools restore the time of change, so the inode's time and samples count too."""
    status = os.fstat(file.fileno())
    digest = hashlib.sha256(
        f"2 {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}".encode()
    )
    for sixteenth in range(17):
        file.seek(max(status.st_size - 4096, 0) * sixteenth // 16)
        digest.update(file.read(4096))
    return digest.hexdigest()[:16]


def _is_whole(index: Path, file: BinaryIO) -> bool:
    """An index that a power cut left short lacks its last entry."""
    try:
        with open(index, "rb") as entries:
            size = entries.seek(-ENTRY.itemsize, os.SEEK_END)
            last = np.frombuffer(entries.read(), ENTRY)[0]
    except OSError:
        return False
    return size % ENTRY.itemsize == 0 and last.tolist() == (os.fstat(file.fileno()).st_size, -1)


def _build(file: BinaryIO, index: Path, shown: str) -> None:
    for stale in index.parent.glob(index.name.partition("-")[0] + "-*"):
        with contextlib.suppress(OSError):
            stale.unlink()
    partial = index.with_suffix(f".{secrets.token_hex(4)}.partial")
    size = os.fstat(file.fileno()).st_size
    title = f"Indexing {os.path.basename(shown)}"
    with (
        writing_atomically(index, partial=partial) as entries,
        tqdm(desc=title, total=size, unit="B", unit_scale=True, delay=0.5, mininterval=0.5) as bar,
    ):
        for found in _scan(file, size, shown):
            entries.write(found.tobytes())
            bar.update(file.tell() - bar.n)
        entries.write(np.array([(size, -1)], ENTRY).tobytes())


def _scan(file: BinaryIO, size: int, shown: str) -> Iterator[np.ndarray]:
    """Yield the entries of each chunk, holding no more than that chunk."""
    file.seek(0)
    encoding, offset = unicode_form(file.read(256))
    unit = np.dtype(_UNITS.get(encoding, "u1"))
    file.seek(offset)
    # Of the line that runs on into the next chunk:
    start, line, is_listed = offset, 1, False
    previous = 0
    while len(chunk := file.read(min(_CHUNK_BYTES, size - offset))) >= unit.itemsize:
        units = np.frombuffer(chunk, unit, len(chunk) // unit.itemsize)
        breaks = np.flatnonzero(units <= _CR)
        if not units[breaks].all() and ZEROS in chunk:  # they would pass for blank lines
            raise zeroed_error(shown)
        breaks = breaks[(units[breaks] == _LF) | (units[breaks] == _CR)]
        before = np.where(breaks > 0, units[breaks - 1], previous)
        ends_line = (units[breaks] == _CR) | (before != _CR)
        # Pieces lie between breaks; each but the first begins with its break.
        has_text = np.maximum.reduceat(units, np.r_[0, breaks]) > _SPACE
        entries = np.empty(len(breaks) + 1, ENTRY)
        entries["offset"] = np.r_[start, offset + (breaks + 1).astype(np.int64) * unit.itemsize]
        entries["line"] = line + np.r_[0, np.cumsum(ends_line)]
        offset += len(chunk)
        first_end = entries["offset"][1] - unit.itemsize if len(breaks) else offset
        if first_end - start > limits.JSON_LINE_BYTES:
            raise InputError(
                f"{shown}, line {line}: is over the limit of {limits.JSON_LINE_BYTES // limits.MB} "
                "MB. Write one JSON record on each line."
            )
        is_new = has_text.copy()
        is_new[0] &= not is_listed
        is_listed = bool(has_text[-1]) or (is_listed and not len(breaks))
        start, line = entries[-1].tolist()
        previous = int(units[-1])
        yield entries[is_new]
