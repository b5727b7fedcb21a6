"""One process of ``run``: prepare Chainer, run the script, and say how it ended."""

from __future__ import annotations

import os
import runpy
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

from chainer_mgpu._runtime.installation import require_chainer
from chainer_mgpu._runtime.messages import exit_code_of, warn
from chainer_mgpu.errors import InputError, MgpuError
from chainer_mgpu.launch.command import Command
from chainer_mgpu.launch.processes.communicator import LocalCommunicator
from chainer_mgpu.launch.processes.mailbox import Mailbox

_INTERRUPTED_EXIT_CODE = 130
# Frames that would make a script's own missing file look like a fault of ours.
_WRAPPERS = tuple(
    str(Path("launch", name))
    for name in ("patching.py", "resuming/fingerprint.py", "resuming/new_folders.py")
)


def main(command: Command, connection: Connection, rank: int, size: int) -> None:
    _stop_at_signals()
    mailbox = Mailbox(connection, rank, size)
    # The first goes ahead until ChainerMN needs the others, so it alone makes folders and caches.
    if rank > 0 and not _is_needed(mailbox):
        mailbox.report_end(0, "")
        return
    if rank > 0:
        sys.stdout = sys.stderr = open(os.devnull, "w", encoding="utf-8")  # noqa: SIM115
    exit_code, cause = 0, ""
    try:
        _run(command, mailbox)
    except BaseException as error:
        exit_code, cause = _explain(error, command.script)
    if (rank > 0 or mailbox.has_sent) and exit_code == 1:
        cause = f"Process {rank + 1} of {size} failed, which ends the job.\n{cause}".rstrip()
    elif rank > 0 and not cause and 0 < exit_code < _INTERRUPTED_EXIT_CODE:
        cause = f"Process {rank + 1} of {size} exited with code {exit_code}, which ends the job."
    mailbox.report_end(exit_code, cause)


def _is_needed(mailbox: Mailbox) -> bool:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)  # it ends with the first
    is_needed = mailbox.wait_for_first_message(0)
    _stop_at_signals()
    return is_needed


def _stop_at_signals() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


def _run(command: Command, mailbox: Mailbox) -> None:
    require_chainer()  # first, as it explains what the next import would only stumble over
    from chainer_mgpu.launch import old_chainer, preparation

    comm = LocalCommunicator(mailbox) if command.per_device else None
    history = preparation.prepare(command, comm)
    sys.argv[:] = [command.script, *command.arguments]
    sys.path.insert(0, str(Path(command.script).resolve().parent))
    try:
        runpy.run_path(command.script, run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise
    except Exception as error:
        if edit := old_chainer.explain(error):
            raise InputError(edit) from None
        raise
    if history is not None:
        history.finish()
    if mailbox.size > 1 and mailbox.rank == 0 and not mailbox.has_sent:
        warn("--per-device is only for ChainerMN, so the script has run once. Leave it out.")


def _explain(error: BaseException, script: str) -> tuple[int, str]:
    """The exit code, and what the user is to read."""
    if isinstance(error, SystemExit):
        if error.code is None or isinstance(error.code, int):
            return error.code or 0, ""
        return 1, str(error.code)
    if isinstance(error, KeyboardInterrupt):
        return _INTERRUPTED_EXIT_CODE, "Interrupted."
    if isinstance(error, MgpuError):
        return exit_code_of(error), f"error: {error}"
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename != script:
        frames = frames.tb_next
    if not isinstance(error, SyntaxError):
        frames = frames or error.__traceback__
    shown = traceback.TracebackException(type(error), error, frames)
    shown.stack[:] = [frame for frame in shown.stack if not frame.filename.endswith(_WRAPPERS)]
    return 1, "".join(shown.format()).rstrip()
