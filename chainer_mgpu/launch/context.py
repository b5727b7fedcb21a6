"""What the parts of ``run`` share inside a script's process."""

from __future__ import annotations

from dataclasses import dataclass, field

from chainer.backend import Device

from chainer_mgpu._runtime.messages import note
from chainer_mgpu.launch.processes.communicator import LocalCommunicator


@dataclass
class Context:
    """
    Attributes:
        devices: This process's: all of ``--devices``, or one with ``--per-device``.
        comm: The processes of ``--per-device``, else None.
        uses_chainermn: Whether the script has made a communicator, and so divides its own work.
    """

    devices: list[Device]
    comm: LocalCommunicator | None
    workers: str = "auto"
    uses_chainermn: bool = False
    _told: set[str] = field(default_factory=set)

    def tell(self, text: str) -> None:
        """Say once what was replaced."""
        if text not in self._told:
            self._told.add(text)
            note(f"chainer-mgpu: {text}")


current: Context | None = None  # None unless the script was started by ``run``
