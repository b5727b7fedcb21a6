"""The log as JSON and as CSV. A new row costs the same however many there are."""

from __future__ import annotations

import abc
import codecs
import csv
import io
import json
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from chainer_mgpu._runtime import files

Rows = Sequence[Mapping[str, Any]]
_FIRST_COLUMNS = ("epoch", "iteration", "elapsed_time", "lr")
_RETRY_SECONDS = 0.2  # a spreadsheet holds its file for hours, and the next row tries again


class LogFile(Protocol):
    def update(self, rows: Rows) -> None:
        """Takes the whole log, which only ever grows. Raises ``RunError``."""


class _GrowingFile(abc.ABC):
    """Appends rows. A file that is not as this process left it is written again, whole."""

    ending = b""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._n_rows = 0
        self._size: int | None = None

    @abc.abstractmethod
    def _whole(self, rows: Rows) -> bytes: ...

    @abc.abstractmethod
    def _more(self, rows: Rows) -> bytes | None:
        """What takes the place of ``ending``, or None if these rows cannot simply be added."""

    def update(self, rows: Rows) -> None:
        try:
            if not self._append(rows[self._n_rows :]):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                with files.writing_atomically(self._path, retry_seconds=_RETRY_SECONDS) as file:
                    size = file.write(self._whole(rows))
                self._size = size
        except OSError as error:
            raise files.write_error(self._path, error) from error
        self._n_rows = len(rows)

    def _append(self, rows: Rows) -> bool:
        if not self._path.exists() or self._path.stat().st_size != self._size:
            return False
        more = self._more(rows)
        if more is None:
            return False
        with self._path.open("r+b") as file:
            file.seek(-len(self.ending), io.SEEK_END)
            file.write(more + self.ending)
            size = file.tell()
        self._size = size
        return True


class JsonLog(_GrowingFile):
    """The same text as Chainer's ``LogReport`` writes."""

    ending = b"\n]\n"

    def _whole(self, rows: Rows) -> bytes:
        return json.dumps(rows, indent=4).encode() + b"\n"

    def _more(self, rows: Rows) -> bytes:
        texts = [textwrap.indent(json.dumps(row, indent=4), "    ") for row in rows]
        return "".join(f",\n{text}" for text in texts).encode()


class CsvLog(_GrowingFile):
    """UTF-8 with the mark that Excel needs. A value that a row lacks is an empty cell."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._columns = dict.fromkeys(_FIRST_COLUMNS)

    def _whole(self, rows: Rows) -> bytes:
        self._size = None  # the file has other columns until this is written
        for row in rows:
            self._columns.update(dict.fromkeys(sorted(row)))
        titles = [f"'{name}" if name[:1] in "=+-@\t\r" else name for name in self._columns]
        return codecs.BOM_UTF8 + _as_csv([titles]) + self._lines(rows)

    def _more(self, rows: Rows) -> bytes | None:
        has_same_columns = all(row.keys() <= self._columns.keys() for row in rows)
        return self._lines(rows) if has_same_columns else None

    def _lines(self, rows: Rows) -> bytes:
        return _as_csv([row.get(name, "") for name in self._columns] for row in rows)


def _as_csv(lines: Iterable[Sequence[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(lines)
    return text.getvalue().encode("utf-8", "backslashreplace")
