"""Telling files apart by their bytes, while reading few of them."""

from __future__ import annotations

import collections
import contextlib
import functools
import hashlib
import os
from collections.abc import Hashable, Iterable, Sequence

from tqdm import tqdm

_SAMPLE_BYTES = 1024
_MOST_WITH_NO_BAR = 50_000


def mark_files(paths: Sequence[str]) -> list[str]:
    """For each file a short text that only equal files share. It is empty for an unreadable one.

    It comes from the size and a sample, and from the whole file where those are not enough.
    """
    each: Iterable[str] = paths
    if len(paths) > _MOST_WITH_NO_BAR:
        each = tqdm(paths, "Comparing pictures", unit=" files", leave=False, disable=None)
    marks = list(map(_mark_of_sample, each))
    for alike in group_equal(marks):
        whole = [_mark_of_all(paths[i]) for i in alike]
        if len(set(whole)) > 1:
            for i, mark in zip(alike, whole, strict=True):
                marks[i] = mark
    return marks


def find_equal_files(paths: Sequence[str]) -> list[list[int]]:
    """The positions of each set of equal files. One whose size no other has is not opened."""
    return _find_equal(tuple(paths), tuple(map(version_of, paths)))


@functools.lru_cache(maxsize=1)  # each side of a made split asks about the same files
def _find_equal(paths: Sequence[str], versions: Sequence[tuple[int, int]]) -> list[list[int]]:
    suspects = [i for alike in group_equal(size for size, _ in versions) for i in alike]
    marks = mark_files([paths[i] for i in suspects])
    return [[suspects[i] for i in equal] for equal in group_equal(marks)]


def group_equal(values: Iterable[Hashable]) -> list[list[int]]:
    """The positions of each value that occurs more than once, and is not empty."""
    values = list(values)
    counts, groups = collections.Counter(values), collections.defaultdict(list)
    for i, value in enumerate(values):
        if value and counts[value] > 1:
            groups[value].append(i)
    return list(groups.values())


def mark_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def version_of(path: str) -> tuple[int, int]:
    """A file's size and the time of its last change, or zeros if it is not there."""
    try:
        status = os.stat(path)
    except OSError:
        return 0, 0
    return status.st_size, status.st_mtime_ns


def _mark_of_sample(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - _SAMPLE_BYTES, 0) // 2)
            return mark_of(b"%d %b" % (size, file.read(_SAMPLE_BYTES)))
    except OSError:
        return ""


def _mark_of_all(path: str) -> str:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return mark_of(file.read())
    return ""
