"""Decide for each trainer of a script whether it goes on from checkpoints, and from which."""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from chainer_mgpu._runtime.files import write_json
from chainer_mgpu._runtime.messages import join_few, note
from chainer_mgpu.errors import RunError
from chainer_mgpu.launch import randomness
from chainer_mgpu.launch.command import Command
from chainer_mgpu.launch.resuming import fingerprint
from chainer_mgpu.launch.resuming.fingerprint import digest, digest_of_file
from chainer_mgpu.launch.resuming.new_folders import NewFolders
from chainer_mgpu.launch.resuming.records import Place, Record, read_json

_INDEX = ".chainer-mgpu"


class Start(NamedTuple):
    """The arguments of ``maybe_load``."""

    source: str | None = None
    script_wins: tuple[str, ...] = ()


class _Visit(NamedTuple):
    """Where a trainer of the command has saved, and what its start was given."""

    folder: str
    name: str
    made: list[str]
    entropy: int


class History:
    """Made before the script starts. The index in the working folder says where it wrote last."""

    def __init__(self, command: Command) -> None:
        self._command = command
        self._home = Path.cwd()
        self._script = Path(os.path.abspath(command.script))
        script = self._shorten(self._script)
        self._words = [script, *command.arguments, command.seed]
        self._index = self._home / _INDEX / f"{digest(script)}-{digest(self._words)}.json"
        self._visits = self._read_index(f"{digest(script)}-*.json")
        self._n_trainers = 0
        self._results: list[str] = []
        self._current: tuple[Place, Record] | None = None
        going_on = list(filter(self._may_go_on, self._visits))
        self._shown_as_new = {self._home / path for visit in going_on for path in visit.made}
        of_trainers = {self._home / visit.folder for visit in going_on}
        self._folders = NewFolders(set(self._shown_as_new), of_trainers)
        self._files = fingerprint.OpenedFiles(command.arguments)
        repeats = bool(going_on) and going_on[0] is self._visits[0]
        self._entropy = going_on[0].entropy if repeats else secrets.randbits(64)
        self._run_id = secrets.randbits(64)
        self._setting_up = contextlib.ExitStack()
        self._setting_up.enter_context(randomness.with_entropy(self._entropy))

    def begin(self, trainer: Any, name: str, snapshot: str | None) -> Start:
        """Leave in ``trainer.out`` only checkpoints that this trainer continues.

        Args:
            snapshot: What the script has loaded into the trainer.
        """
        self._setting_up.close()
        self._files.is_watching = False
        self.finish()
        place = Place(Path(os.path.abspath(trainer.out)), name)
        made = self._made_for(place.folder, self._n_trainers)
        record = self._describe(trainer, place.folder)
        place.check_free()
        start = self._choose(place, record, trainer, snapshot)
        record = record._replace(run_id=self._run_id)
        place.write(record)
        self._current = place, record
        self._visits[record.number : record.number + 1] = [
            _Visit(self._shorten(place.folder), name, made, self._entropy)
        ]
        try:
            write_json(self._index, self._visits, ascii_only=True)
        except RunError:
            note(f"{self._index.parent} cannot be written, so a resume needs the same folder name.")
        return start

    @contextlib.contextmanager
    def running(self, trainer: Any) -> Iterator[None]:
        try:
            yield
        except SystemExit as stop:
            if stop.code:  # by Ctrl-C: it stays unfinished, even if the script catches the exit
                self._current = None
            raise
        except Exception:
            self._results.append("failed")
            raise
        else:
            self.finish()
            self._results.append(fingerprint.digest_of_weights(trainer.updater))
        finally:
            self._n_trainers += 1
            self._files.is_watching = True

    def finish(self) -> None:
        """The script is done with its last trainer: it is over, or its error was caught."""
        if self._current is not None:
            place, record = self._current
            if place.read() == record:  # the script may have moved the folder
                place.write(record._replace(is_finished=True))
            self._current = None

    def _choose(self, place: Place, record: Record, trainer: Any, snapshot: str | None) -> Start:
        earlier = self._earlier_place(place, record)
        saved = earlier.read() if earlier else None
        given = self._given_place(place.name, record.number)
        if given not in (None, earlier) and (saved is None or saved.origin != record.origin):
            if earlier == place:
                note(f"The checkpoints of {place.folder} were moved to {place.set_aside()}.")
            earlier = given
        if earlier is None:
            if self._command.resume:
                note(f"{place.folder} holds no checkpoint, so there is nothing to resume.")
            return Start(snapshot)
        saved = earlier.read()
        obstacle = _find_obstacle(earlier, record)
        if self._command.resume and (
            record.number == 0 or earlier == given or saved is None or saved.run_id == self._run_id
        ):  # a later trainer's checkpoints may be those of an older run
            obstacle = ""
            self._run_id = saved.run_id if saved else self._run_id
        if not obstacle:
            if earlier != place:
                note(f"The run in {earlier.folder} goes on in {place.folder}, with its files.")
                earlier.copy_to(place.folder)
            if saved is None and not self._command.resume:
                return Start(snapshot)
            return Start(None, _changed_rates(trainer, record, saved))
        kept = earlier.folder
        if earlier == place:
            kept = place.set_aside()
            if place.folder in self._shown_as_new:  # the script believes that it overwrites nothing
                place.copy_to(kept)
        elif earlier.has_finished():
            return Start(snapshot)
        note(
            f"This is a new run, as {obstacle}. The earlier run's checkpoints are in {kept}. To go "
            f'on from those instead, put --resume-from "{kept}" before the script\'s name.'
        )
        return Start(snapshot)

    def _given_place(self, name: str, number: int) -> Place | None:
        if self._command.resume_from is None:
            return None
        given = Place(self._home / self._command.resume_from, name)
        saved = given.read()
        is_its_own = saved is None or saved.number == number
        return given if is_its_own and given.checkpoints() else None

    def _earlier_place(self, place: Place, record: Record) -> Place | None:
        """The trainer's own folder, or else the one that it had at the last start."""
        if place.checkpoints():
            return place
        for visit in self._visits[record.number : record.number + 1]:
            last = Place(self._home / visit.folder, visit.name)
            if last.name == place.name and last.checkpoints() and last.is_left():
                return last
        return None

    def _may_go_on(self, visit: _Visit) -> bool:
        """As far as that can be told before the script has run."""
        place = Place(self._home / visit.folder, visit.name)
        saved = place.read()
        if saved is None or not place.is_left():
            return False
        if self._command.resume:
            return True
        read = {path: digest_of_file(self._home / path) for path in saved.read}
        now = saved._replace(read=read, settings={"the command": digest(self._words)})
        return not _find_obstacle(place, now)

    def _made_for(self, folder: Path, number: int) -> list[str]:
        """The new folders above, at and below ``folder``. From now on they are not hidden."""
        made = self._folders.made
        made.update(path for path in (folder, *folder.parents) if not path.exists())
        for visit in self._visits[number : number + 1]:
            self._folders.hidden -= {self._home / path for path in visit.made}
        self._folders.hidden -= {folder, *folder.parents}
        related = [path for path in made if folder.is_relative_to(path) or folder in path.parents]
        return sorted(map(self._shorten, related))

    def _describe(self, trainer: Any, folder: Path) -> Record:
        sources = {self._script, *fingerprint.own_modules().values()}
        # A folder inside the working one may move with it, and be named after the time.
        depth = len(folder.parts) - len(self._home.parts)
        settings = {
            "the command": self._words,
            "the working folder": depth if folder.is_relative_to(self._home) else self._home,
            "the environment": fingerprint.named_variables(sources),
            "the result of the script's earlier trainers": self._results,
            **dict(fingerprint.settings_of(trainer)),
        }
        read = sources | self._files.read
        return Record(
            number=self._n_trainers,
            is_finished=False,
            settings={name: digest(value) for name, value in settings.items()},
            read=self._digest_files(read),
            written=self._digest_files(self._files.written - read),
            origin=self._command.resume_from,
        )

    def _digest_files(self, paths: set[Path]) -> dict[str, str]:
        return {self._shorten(path): digest_of_file(path) for path in sorted(paths)}

    def _read_index(self, of_the_script: str) -> list[_Visit]:
        """With ``--resume``, the script's latest command stands in for one that is new."""
        indexes = [self._index]
        if self._command.resume:
            indexes += sorted(self._index.parent.glob(of_the_script), key=os.path.getmtime)[-1:]
        for index in indexes:
            with contextlib.suppress(OSError, TypeError, ValueError):
                return [_Visit(*visit) for visit in read_json(index)]
        return []

    def _shorten(self, path: Path) -> str:
        if path.is_relative_to(self._home):
            path = path.relative_to(self._home)
        return path.as_posix()


def _find_obstacle(place: Place, record: Record) -> str:
    if place.has_finished():
        return "the last one has finished"
    saved = place.read()
    if saved is not None and (changed := record.changed_since(saved)):
        return f"it differs from the last one in {join_few(changed, 3)}"
    return ""


def _changed_rates(trainer: Any, record: Record, saved: Record | None) -> tuple[str, ...]:
    """The hyperparameters to which the command now gives other values."""
    changed = [] if saved is None else record.changed_since(saved)
    found = []
    for name, optimizer in trainer.updater.get_all_optimizers().items():
        keys = fingerprint.hyperparameters_of(optimizer)
        found += [key for key in keys if f"{key} of {name}" in changed]
    return tuple(found)
