"""What travels between the supervisor and the processes of a job."""

from __future__ import annotations

from typing import NamedTuple

Route = tuple[int | str, ...]


class PeerMessage(NamedTuple):
    """Pickled data from one process to another. The supervisor passes it on unread."""

    source: int
    destination: int
    route: Route
    content: bytes


class Ended(NamedTuple):
    """A process's last message, which the others get too. ``cause`` is for the user."""

    rank: int
    exit_code: int
    cause: str = ""


class Signal(NamedTuple):
    """The supervisor has received this signal, and the process is to take it as its own."""

    number: int
