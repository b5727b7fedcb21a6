"""What was wrong with a data set: collected in full for check-data, told briefly in training."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from chainer_mgpu._runtime.messages import warn
from chainer_mgpu.errors import InputError

_WARNINGS_SHOWN = 10
_already_told: set[tuple[str, str]] = set()


class Problems:
    """``errors`` stop a run. ``notes`` say what was skipped, clipped or assumed."""

    def __init__(self) -> None:
        # Dicts, as ordered sets.
        self.errors: dict[str, None] = {}
        self._notes: dict[str, dict[str, None]] = {}

    def note(self, message: str, kind: str = "") -> None:
        """Of the notes of one ``kind``, which have one remedy, only the first is shown."""
        self._notes.setdefault(kind or message, {})[message] = None

    def error(self, message: str) -> None:
        """Record an error and go on, so that check-data can list them all."""
        self.errors[message] = None

    @property
    def notes(self) -> list[str]:
        shown = []
        for first, *others in self._notes.values():
            shown.append(f"{first} ({len(others):,} more like it.)" if others else first)
        return shown

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Record an ``InputError`` of the block and go on."""
        try:
            yield
        except InputError as error:
            self.error(str(error))

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        """Forget what the block reports, for files that are read only to compare."""
        kept = self.errors, self._notes
        self.errors, self._notes = {}, {}
        try:
            yield
        finally:
            self.errors, self._notes = kept

    def raise_first_error(self, root: str) -> None:
        if self.errors:
            first, *others = self.errors
            raise InputError(f"{first} {_more(others, root)}" if others else first)

    def tell(self, root: str) -> None:
        """Raise the first error, or else warn of the notes that this process has not yet given."""
        self.raise_first_error(root)
        new = [note for note in self.notes if (root, note) not in _already_told]
        _already_told.update((root, note) for note in new)
        if len(new) > _WARNINGS_SHOWN:
            new[_WARNINGS_SHOWN:] = [_more(new[_WARNINGS_SHOWN:], root)]
        for note in new:
            warn(note, stacklevel=3)


def _more(others: list[str], root: str) -> str:
    count = "1 more problem" if len(others) == 1 else f"{len(others):,} more problems"
    return f'To list {count}, run: chainer-mgpu check-data "{root}"'
