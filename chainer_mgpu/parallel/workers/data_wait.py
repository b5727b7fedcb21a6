"""Say early in a run that its cards wait for the iterator."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

from chainer.backend import Device

from chainer_mgpu._cuda.devices import is_gpu
from chainer_mgpu._runtime import messages

_FIRST_STEP = 50  # by then the loaders have started, and what they had stored is used up
_LAST_STEP = 100
_NOTABLE = 0.2  # of the time


class DataWait:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._n_steps = 0
        self._start = 0.0
        self._waited = 0.0

    @contextlib.contextmanager
    def fetching(self) -> Iterator[None]:
        self._n_steps += 1
        start = time.perf_counter()
        yield
        if not (is_gpu(self._device) and _FIRST_STEP <= self._n_steps <= _LAST_STEP):
            return
        now = time.perf_counter()
        if self._n_steps == _FIRST_STEP:
            self._start = start
        if self._device.xp.cuda.get_current_stream().done:  # or backward has hidden the wait
            self._waited += now - start
        share = self._waited / (now - self._start)
        if self._n_steps == _LAST_STEP and share >= _NOTABLE:
            messages.note(
                f"The cards wait for data, which takes {share:.0%} of the time. Try more loaders, "
                "such as --workers 8 (PrefetchIterator's n_workers=8), or smaller picture files."
            )
