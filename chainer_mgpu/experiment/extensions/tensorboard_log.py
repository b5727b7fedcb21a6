"""The log as TensorBoard's events."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path
from typing import Any

from tensorboardX import RecordWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog

from chainer_mgpu._runtime import files
from chainer_mgpu.experiment.extensions.log_files import Rows

_PREFIX = "events.out.tfevents."


class TensorBoardLog:
    """Each process writes the whole log again, so steps that a kill undid do not stay behind.

    It does without ``SummaryWriter``, whose queue blocks for ever once its thread meets an error.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()  # the library takes "s3:" and the like for a service
        self._writer: Any = None
        self._n_rows = 0

    def update(self, rows: Rows) -> None:
        try:
            if self._writer is None or not Path(self._writer.path).exists():
                self._start()
            for row in rows[self._n_rows :]:
                values = [{"tag": k, "simple_value": v} for k, v in row.items() if k != "iteration"]
                self._write(step=row["iteration"], summary={"value": values})
            self._writer.flush()
        except OSError as error:
            self.close()
            raise files.write_error(self._folder, error) from error
        self._n_rows = len(rows)

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            with contextlib.suppress(OSError):  # update has reported it
                writer.close()

    def _start(self) -> None:
        self.close()
        self._folder.mkdir(parents=True, exist_ok=True)
        for earlier in self._folder.glob(f"{_PREFIX}*"):
            with contextlib.suppress(OSError):  # a viewer holds it
                earlier.unlink()
        self._writer = RecordWriter(str(self._folder / f"{_PREFIX}{time.time_ns()}"))
        self._n_rows = 0
        self._write(file_version="brain.Event:2")
        self._write(step=0, session_log={"status": SessionLog.START})  # drops a viewer's points

    def _write(self, **fields: Any) -> None:
        self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
