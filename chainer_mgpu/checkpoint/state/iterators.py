"""The updater's iterators: the size of their data, and what a stock one has prefetched."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import chainer
import numpy as np
from chainer.iterators import MultiprocessIterator, MultithreadIterator

from chainer_mgpu.checkpoint.state.serializers import Mismatch
from chainer_mgpu.checkpoint.storage.values import NotPlain, freeze, thaw


class _Fetched:
    """Stands in for the thread pool's result."""

    def __init__(self, batch: list[Any]) -> None:
        self._batch = batch

    def ready(self) -> bool:
        return True

    def wait(self, timeout: float | None = None) -> None:
        pass

    def successful(self) -> bool:
        return True

    def get(self) -> list[Any]:
        return self._batch


class IteratorState:
    """What one of the updater's iterators needs beyond its ``serialize``."""

    def __init__(self, name: str, iterator: chainer.dataset.Iterator) -> None:
        self.iterator = iterator
        self.sampler = getattr(iterator, "order_sampler", None)
        self._name = name

    def _orders_ahead(self) -> dict[int, np.ndarray] | None:
        """The orders that a stock prefetch has drawn, by epoch. See ``repairs/resuming.py``."""
        if isinstance(self.iterator, MultiprocessIterator):
            return getattr(self.iterator._comm, "orders_ahead", None)
        if isinstance(self.iterator, MultithreadIterator):
            return self.iterator._orders_ahead
        return None

    def _pending_batch(self) -> Any:
        return self.iterator._next if isinstance(self.iterator, MultithreadIterator) else None

    @contextlib.contextmanager
    def held_still(self) -> Iterator[None]:
        """Keep the prefetch from drawing random numbers."""
        if pending := self._pending_batch():
            pending.wait()
        with getattr(getattr(self.iterator, "_comm", None), "drawing", contextlib.nullcontext()):
            yield

    def end_prefetch(self) -> None:
        """An order drawn after the last save would pass for an edit of the sampler by hand."""
        if isinstance(self.iterator, MultiprocessIterator) and self.iterator._prefetch_loop:
            with self.held_still():
                self.iterator._prefetch_loop.repeat = False

    def _size(self) -> int | None:
        dataset = getattr(self.iterator, "dataset", None)
        return len(dataset) if hasattr(dataset, "__len__") else None  # type: ignore[arg-type]

    def _batch_size(self) -> int | None:
        batch_size = getattr(self.iterator, "batch_size", None)
        return int(batch_size) if isinstance(batch_size, (int, np.integer)) else None

    def capture(self) -> dict[str, Any]:
        state: dict[str, Any] = {"size": self._size(), "batch_size": self._batch_size()}
        if orders := self._orders_ahead():
            epochs = [epoch for epoch in sorted(orders) if epoch > self.iterator.epoch]
            state["orders_ahead"] = freeze([orders[epoch] for epoch in epochs])
        if pending := self._pending_batch():
            state["batch_ahead"] = None
            if pending.successful():
                state["size_ahead"] = len(pending.get())
                with contextlib.suppress(NotPlain):  # then it is read again
                    state["batch_ahead"] = freeze(pending.get())
        return state

    def check_size(self, saved: int | None) -> None:
        if change := self._change_of_size(saved):
            raise Mismatch(f"the {change}")

    def _change_of_size(self, saved: int | None) -> str:
        size = self._size()
        if None in (saved, size) or saved == size:
            return ""
        return f'data set of iterator "{self._name}" had {saved} examples and now has {size}'

    def fit_size(
        self, state: dict[str, Any], values: dict[str, Any], may_change: bool
    ) -> list[str]:
        """Refuse data of another size, or rewrite what was saved to fit it. Returns notes.

        The epoch and the share of it that is done stay, so triggers that count epochs keep time.
        """
        before, size = state["size"], self._size()
        change = self._change_of_size(before)
        if size is None or not change:
            return []
        prefix = f"updater/iterator:{self._name}/"
        if f"{prefix}current_position" not in values:
            raise Mismatch(f"the {change}")
        if not may_change:
            raise Mismatch(f"the {change} (maybe_load's data_may_change=True accepts that)")
        position = int(thaw(values[f"{prefix}current_position"]))
        values[f"{prefix}current_position"] = min(-(-position * size // before), size - 1)
        for key in ("order", "_order", "orders_ahead"):
            values.pop(prefix + key, None)
        # A stock iterator has drawn an order of the new size. Ours derives one from its seed.
        order = getattr(getattr(self.iterator, "_state", None), "order", None)
        if order is not None:
            values[f"{prefix}order"] = order.copy()
        for key in ("orders_ahead", "batch_ahead"):
            state.pop(key, None)
        return [f"The {change}. The rest of this epoch is in a new order."]

    def resume(self, state: dict[str, Any]) -> list[str]:
        """Bring the prefetch to where it was, and return notes."""
        notes = []
        same_batches = state["batch_size"] == self._batch_size()
        if not same_batches:
            notes.append(
                f"The batch size was {state['batch_size']} and is now {self._batch_size()}."
            )
        if (orders := self._orders_ahead()) is not None:
            orders.update(enumerate(thaw(state.get("orders_ahead", [])), self.iterator.epoch + 1))
        if "batch_ahead" in state and isinstance(self.iterator, MultithreadIterator):
            self.iterator._next = None
            batch_size = self.iterator.batch_size
            if same_batches:  # the run may have changed the size since it began that prefetch
                self.iterator.batch_size = state.get("size_ahead", batch_size)
            try:
                self.iterator._invoke_prefetch()
            finally:
                self.iterator.batch_size = batch_size
            if self.iterator._next is not None:
                self.iterator._next.wait()
                if same_batches and state["batch_ahead"] is not None:
                    self.iterator._next = _Fetched(thaw(state["batch_ahead"]))
        if isinstance(self.iterator, MultiprocessIterator):
            notes.append(
                "MultiprocessIterator resumes its order, but not the random transforms in its "
                "workers. chainer_mgpu.PrefetchIterator resumes both."
            )
        return notes
