"""What ``run`` writes beside the checkpoints of one trainer, and how it moves them."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from chainer_mgpu._runtime import files
from chainer_mgpu.checkpoint.storage import archive
from chainer_mgpu.checkpoint.storage.folder import Folder, list_checkpoints
from chainer_mgpu.errors import InputError


class Record(NamedTuple):
    """How a trainer began.

    Attributes:
        number: How many trainers the script had run before it.
        read, written: Digests of the files that the script had opened, by their paths.
        origin: The folder that ``--resume-from`` named.
        run_id: The same for all trainers of one run, over all its starts.
    """

    number: int
    is_finished: bool
    settings: dict[str, str]
    read: dict[str, str]
    written: dict[str, str]
    origin: str | None = None
    run_id: int = 0

    def changed_since(self, earlier: Record) -> list[str]:
        """A file that the first start has written, such as a vocabulary, may now be read."""
        before = earlier.written | earlier.read | earlier.settings
        now = self.read | self.settings
        return [name for name, value in now.items() if before.get(name, value) != value]


class Place(NamedTuple):
    """The checkpoints of one name in one folder, of all ranks, and their record."""

    folder: Path
    name: str

    @property
    def _record_file(self) -> Path:
        return self.folder / f"{self.name}.run.json"

    def checkpoints(self) -> list[Path]:
        found = list_checkpoints(self.folder)
        return [self.folder / str(each) for each in found if each.name == self.name]

    def read(self) -> Record | None:
        """None for the checkpoints of 0.2.0. A damaged record vouches for no run."""
        try:
            return Record(**read_json(self._record_file))
        except FileNotFoundError:
            return None
        except (OSError, TypeError, ValueError):
            return Record(0, False, {"the command": "unknown"}, {}, {})

    def write(self, record: Record) -> None:
        files.write_json(self._record_file, record._asdict(), ascii_only=True)

    def has_finished(self) -> bool:
        if record := self.read():
            return record.is_finished
        for path in reversed(self.checkpoints()):
            with contextlib.suppress(archive.Damaged):
                return archive.read_header(path)["finished"]
        return False

    def check_free(self) -> None:
        """Raises ``InputError`` if another run is saving here, or nothing can be saved."""
        folder = Folder(self.folder, self.name)
        folder.lock()
        folder.unlock()

    def is_left(self) -> bool:
        """Whether a run has begun here, and is not running now."""
        if self.read() is None:
            return False
        try:
            self.check_free()
        except InputError:
            return False
        return True

    def set_aside(self, paths: list[Path] | None = None) -> Path:
        """Move the checkpoints and their record, or else ``paths``, into a new subfolder."""
        for number in itertools.count(1):
            aside = self.folder / f"{self.name}_unused_{number}"
            if not aside.exists():
                break
        try:
            aside.mkdir()
            for path in filter(Path.exists, paths or [*self.checkpoints(), self._record_file]):
                files.rename(path, aside / path.name)
        except OSError as error:
            raise files.write_error(aside, error) from error
        return aside

    def copy_to(self, target: Path) -> None:
        """Copy all that ``target`` lacks, since the script may look there for an early snapshot."""
        for path in sorted(self.folder.rglob("*")):
            copy = target / path.relative_to(self.folder)
            is_in_target = self.folder in target.parents and target in path.parents
            is_left_out = is_in_target or path.suffix == ".lock"
            if path.is_file() and not is_left_out and not os.path.lexists(copy):
                with path.open("rb") as source, files.writing(copy) as file:
                    shutil.copyfileobj(source, file)


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())
