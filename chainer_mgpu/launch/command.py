"""What the user has typed after ``chainer-mgpu run``."""

from __future__ import annotations

from typing import NamedTuple


class Command(NamedTuple):
    script: str
    arguments: list[str]
    devices: str
    per_device: bool
    seed: int
    resume: bool
    resume_from: str | None
    workers: str = "auto"
    replay: bool | str = "auto"
