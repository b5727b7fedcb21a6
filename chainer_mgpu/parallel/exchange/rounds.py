"""The ranks' exchanges during one attempt at a step, any of which can call that attempt off."""

from __future__ import annotations

import contextlib
from typing import TypeVar

from chainer_mgpu._runtime.ranks import Ranks
from chainer_mgpu.parallel.failures import RetriedElsewhere, Retry

T = TypeVar("T")


class Rounds:
    """One round for each gradient bucket and a last one for the results. One thread at a time.

    Attributes:
        have_ended: Other ranks may have gone on, so the step cannot be taken again.
    """

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.have_ended = False
        self._have_begun = False
        self._cancellations: list[Retry] = []

    def gather(self, value: T, is_last: bool = False) -> list[T]:
        """Every rank's ``value``. Raises ``RetriedElsewhere`` if a rank has cancelled."""
        self._have_begun = True
        values = self.ranks.gather("the results of a step", value)
        self._cancellations = [found for found in values if isinstance(found, Retry)]
        if self._cancellations:
            raise RetriedElsewhere
        self.have_ended = is_last
        return values

    def cancel(self, reason: Retry, concerns_all: bool) -> list[Retry]:
        """Tell the ranks that need to know. Returns the reasons of all that have cancelled."""
        if not self._cancellations and (self._have_begun or concerns_all):
            with contextlib.suppress(RetriedElsewhere):
                self.gather(reason)
        return self._cancellations or [reason]
