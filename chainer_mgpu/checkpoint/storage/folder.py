"""The checkpoint files of one run: their names, the lock, and which of them are kept."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from chainer_mgpu._runtime import files
from chainer_mgpu.checkpoint.storage import archive
from chainer_mgpu.checkpoint.storage.lock import Lock
from chainer_mgpu.errors import InputError, RunError

_FILE_NAME = re.compile(r"(.+)_iter_(0|[1-9][0-9]*)(?:\.rank([0-9]+)of([0-9]+))?\.ckpt")


class FileName(NamedTuple):
    name: str
    iteration: int
    rank: int = 0
    n_ranks: int = 1

    @classmethod
    def parse(cls, text: str) -> FileName | None:
        match = _FILE_NAME.fullmatch(text)
        if match is None:
            return None
        return cls(match[1], int(match[2]), int(match[3] or 0), int(match[4] or 1))

    def __str__(self) -> str:
        rank = f".rank{self.rank}of{self.n_ranks}" if self.n_ranks > 1 else ""
        return f"{self.name}_iter_{self.iteration}{rank}.ckpt"


def list_checkpoints(path: Path, suffix: str = "") -> list[FileName]:
    """The checkpoints of every name and rank in a folder, oldest first."""
    try:
        texts = [entry.name for entry in path.iterdir() if entry.name.endswith(suffix)]
    except FileNotFoundError:
        return []
    except OSError as error:
        raise InputError(f"The folder {path} cannot be read: {error.strerror}.") from None
    return sorted(filter(None, (FileName.parse(text.removesuffix(suffix)) for text in texts)))


class Folder:
    """The files that one rank of one checkpointer owns. It touches no others.

    Attributes:
        find_not_finite: Returns the keys of a file's values that make it unfit to go on from.
        waits: Whether a write waits for a drive that is away, or for a held file.
    """

    def __init__(self, path: Path, name: str, rank: int = 0, n_ranks: int = 1) -> None:
        self.path = path
        self.name = name
        self.find_not_finite: Callable[[dict[str, Any]], list[str]] = lambda values: []
        self.waits = True
        self._rank = rank
        self._n_ranks = n_ranks
        self._lock: Lock | None = None

    def file(self, iteration: int) -> Path:
        return self.path / str(FileName(self.name, iteration, self._rank, self._n_ranks))

    def iterations(self, suffix: str = "") -> list[int]:
        owner = (self.name, self._rank, self._n_ranks)
        return [
            found.iteration
            for found in list_checkpoints(self.path, suffix)
            if (found.name, found.rank, found.n_ranks) == owner
        ]

    def check_rank_count(self) -> None:
        for found in list_checkpoints(self.path):
            if found.name == self.name and found.n_ranks != self._n_ranks:
                raise InputError(
                    f"{self.path / str(found)} is of a run on {found.n_ranks} MPI rank(s), and "
                    f"this run has {self._n_ranks}. Start it on {found.n_ranks}, or use another "
                    "folder and take the weights with load_weights."
                )

    def lock(self) -> None:
        """Claim the folder, and find out now rather than hours later if it is unwritable."""
        rank = f".rank{self._rank}" if self._rank else ""
        probe = self.path / f"{self.name}{rank}.probe"
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = Lock(self.path / f"{self.name}{rank}.lock")
            probe.touch()
        except BlockingIOError:
            raise InputError(
                f"Another run is saving checkpoints in {self.path}. Stop it, or give this run "
                "a folder of its own."
            ) from None
        except OSError as error:
            raise InputError(
                f"Checkpoints cannot be written to {self.path}: {error.strerror}. "
                "Choose a folder that you can write to."
            ) from None
        with contextlib.suppress(OSError):  # a scanner holds it
            probe.unlink()

    def unlock(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def make_again(self) -> bool:
        """If the folder was deleted during the run, claim it anew. Returns whether it was."""
        if self._lock is None or os.path.exists(self._lock.path):
            return False
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = Lock(self._lock.path)
        except OSError:  # it is the drive that has gone, and only a save has to wait for that
            return False
        self.unlock()
        self._lock = lock
        return True

    def write(self, saved: archive.Saved) -> None:
        def attempt() -> None:
            self.path.mkdir(parents=True, exist_ok=True)
            with files.writing_atomically(saved.path) as file:
                archive.write(file, saved)

        try:
            files.patiently(attempt, lambda _: files.DRIVE_SECONDS if self.waits else 0)
        except OSError as error:
            raise self.write_error(saved.path, error) from error

    def write_error(self, path: Path, error: OSError) -> RunError:
        if error.errno in files.DISK_FULL:
            fix = "Free some space"
        else:
            fix = "Check the drive and its permissions, close any program that holds the file open,"
        return RunError(
            f"{path} could not be written: {error.strerror}. Earlier checkpoints are untouched. "
            f"{fix} and start the run again."
        )

    def prune(self, keep: int | None, protected: Collection[int]) -> None:
        """Delete all but the newest ``keep`` and ``protected``. What is held goes next time."""
        with contextlib.suppress(InputError):  # the drive has dropped out
            for iteration in self.iterations()[:-keep] if keep else []:
                if iteration not in protected:
                    with contextlib.suppress(OSError):
                        self.file(iteration).unlink()

    def remove_partial_files(self) -> None:
        for iteration in self.iterations(files.PARTIAL_SUFFIX):
            with contextlib.suppress(OSError):  # only wastes space
                files.partial_path(self.file(iteration)).unlink()

    def set_aside(self, iterations: Iterable[int]) -> Path:
        """Move files that the run will not continue from into a new subfolder, and return it."""
        for number in itertools.count(1):
            aside = self.path / f"{self.name}_unused_{number}"
            if not Folder(aside, self.name, self._rank, self._n_ranks).iterations():
                break
        try:
            aside.mkdir(exist_ok=True)
            for iteration in iterations:
                files.rename(self.file(iteration), aside / self.file(iteration).name)
        except OSError as error:
            raise self.write_error(aside, error) from error
        return aside
