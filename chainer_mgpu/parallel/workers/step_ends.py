"""The host runs ahead of the workers' cards, so a step has not succeeded until they end it."""

from __future__ import annotations

from chainer.backends import cuda

from chainer_mgpu.parallel.failures import Failure, Location


class StepEnds:
    """The events that end the last step on those cards. They outlive a group that has failed."""

    def __init__(self) -> None:
        self._events: dict[Location, cuda.Event] = {}

    def add(self, location: Location, event: cuda.Event) -> None:
        self._events[location] = event

    def confirm(self) -> None:
        """Raise if a card has failed, as its part of the step may then be wrong."""
        for location, event in self._events.items():
            try:
                event.synchronize()
            except cuda.cupy.cuda.runtime.CUDARuntimeError as error:
                raise Failure.of(error, location).exception() from None
        self._events.clear()
