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
        devices: This process's: all of ``--devices``, or one under ChainerMN.
        processes: Those of ``--per-device``. All but the first wait until it joins them.
        comm: The same, once the script has made a communicator and so divides its own work.
    """

    devices: list[Device]
    processes: LocalCommunicator | None
    workers: str = "auto"
    replay: bool | str = "auto"
    comm: LocalCommunicator | None = None
    _told: set[str] = field(default_factory=set)

    @property
    def runs_once(self) -> bool:
        """Whether ``--per-device`` was given for a script with no ChainerMN."""
        return self.processes is not None and self.comm is None

    def devices_from(self, of_model: Device | None) -> list[Device]:
        """The script's extensions expect the model where the script has put it."""
        start = self.devices.index(of_model) if of_model in self.devices else 0
        return self.devices[start:] + self.devices[:start]

    def tell(self, text: str) -> None:
        """Say once what was replaced."""
        if text not in self._told:
            self._told.add(text)
            note(f"chainer-mgpu: {text}")


current: Context | None = None  # None unless the script was started by ``run``
