"""The log as TensorBoard's events."""

from __future__ import annotations

import contextlib
import struct
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import masked_crc32c

from chainer_mgpu._runtime import files
from chainer_mgpu.experiment.extensions.log_files import Rows

_PREFIX = "events.out.tfevents."


class TensorBoardLog:
    """Each process adds a file, with the rows that the earlier files lack.

    Those stay, as an open viewer would wait for ever on one that has gone. The new file's first
    event makes a viewer drop the steps that a kill undid. It does without ``SummaryWriter``, whose
    queue blocks for ever once its thread meets an error.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._path: Path | None = None
        self._size = self._n_rows = 0

    def update(self, rows: Rows) -> None:
        try:
            if self._path is None or not self._path.exists():
                self._path = self._start(rows)
            events = []
            if self._size == 0:
                step = rows[self._n_rows - 1]["iteration"] + 1 if self._n_rows else 0
                events.append(Event(file_version="brain.Event:2"))
                events.append(Event(step=step, session_log={"status": SessionLog.START}))
            events += map(_event_of, rows[self._n_rows :])
            with self._path.open("r+b") as file:
                file.seek(self._size)  # over what a write that failed has left
                file.write(b"".join(_record(event, rows[-1]) for event in events))
                size = file.truncate()
        except OSError as error:
            raise files.write_error(self._folder, error) from error
        self._size, self._n_rows = size, len(rows)

    def _start(self, rows: Rows) -> Path:
        self._folder.mkdir(parents=True, exist_ok=True)
        earlier = sorted(self._folder.glob(f"{_PREFIX}*"))
        shown = _shown(earlier)
        n_rows = 0
        for event, row in zip(shown, rows, strict=False):
            if (event.step, event.summary) != (row["iteration"], _event_of(row).summary):
                break
            n_rows += 1
        # Viewers go by the order of the names, whatever the clock has done.
        numbers = [int(path.suffix[1:]) for path in earlier if path.suffix[1:].isdecimal()]
        path = self._folder / f"{_PREFIX}{max([time.time_ns(), *numbers]) + 1:019}"
        path.touch()
        self._size, self._n_rows = 0, n_rows
        return path


def _event_of(row: Mapping[str, Any]) -> Any:
    values = [{"tag": k, "simple_value": v} for k, v in row.items() if k != "iteration"]
    return Event(step=row["iteration"], summary={"value": values})


def _record(event: Any, newest_row: Mapping[str, Any]) -> bytes:
    """A length and the event, each with a checksum. A row that is written late is dated back."""
    now = newest_row.get("elapsed_time", 0)
    then = next((v.simple_value for v in event.summary.value if v.tag == "elapsed_time"), now)
    event.wall_time = time.time() - (now - then)
    data = event.SerializeToString()
    parts = (struct.pack("<Q", len(data)), data)
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)


def _shown(paths: list[Path]) -> list[Any]:
    """The rows that a viewer shows for these files."""
    shown: list[Any] = []
    for path in paths:
        for event in _read_events(path.read_bytes()):
            if event.HasField("summary"):
                shown.append(event)
            elif event.HasField("session_log"):
                shown = [earlier for earlier in shown if earlier.step < event.step]
    return shown


def _read_events(data: bytes) -> Iterator[Any]:
    """As far as they are whole: a power cut can leave a part of one, or zeros."""
    start = 0
    with contextlib.suppress(struct.error, DecodeError):
        while length := struct.unpack_from("<Q", data, start)[0]:
            end = start + 12 + length
            if not any(data[end : end + 4]):
                return
            yield Event.FromString(data[start + 12 : end])
            start = end + 4
