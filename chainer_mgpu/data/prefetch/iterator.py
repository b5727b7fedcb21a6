"""An iterator whose batches depend on the seed alone, read ahead by loader processes."""

from __future__ import annotations

import collections
import copy
import math
from typing import Any

import chainer
import numpy as np
from numpy.typing import ArrayLike

from chainer_mgpu._runtime.arguments import check_whole_number
from chainer_mgpu._runtime.messages import warn
from chainer_mgpu._runtime.serializing import optional
from chainer_mgpu._runtime.spawn import pickled_size
from chainer_mgpu.data.base import Examples
from chainer_mgpu.data.prefetch.contents import Edits
from chainer_mgpu.data.prefetch.loaders import DATASET, Loaders, default_loader_count, name_examples
from chainer_mgpu.data.prefetch.reader import Reader
from chainer_mgpu.data.prefetch.sampling import (
    Cursor,
    Draw,
    OrderSampler,
    Sampler,
    keeping_generators,
)
from chainer_mgpu.data.prefetch.skipping import Skipper
from chainer_mgpu.errors import InputError

_BATCHES_AHEAD = 3


class PrefetchIterator(chainer.dataset.Iterator):
    """Takes the place of ``MultiprocessIterator``, with the same batches for any loader count.

    Before each example, ``numpy.random``, ``random`` and the data set's own generators are seeded
    from ``seed``, the epoch and the position in it. So random augmentation is also the same after
    a resume.

    Args:
        dataset: Anything with ``len`` and integer indexing. Loaders get a copy of it, and a new
            one when the run edits its attributes; lambdas and closures are fine.
        batch_size: Examples in a batch.
        repeat: If false, stop after one epoch, whose last batch may be short.
        shuffle: Whether each epoch has its own random order.
        n_processes: ``MultiprocessIterator``'s name for ``n_workers``.
        n_prefetch: Batches to load ahead, if more than the usual three.
        shared_mem: Not needed, as the shared memory grows to fit the examples.
        order_sampler: Called as ``order_sampler(previous_order, 0)`` for each epoch's order, with
            the global generators seeded.
        dataset_timeout: Seconds of waiting for a batch after which a warning names its examples.
        maxtasksperchild: Batches after which the loaders are replaced, which frees what they leak.
        seed: The source of the order and of each example's randomness.
        n_workers: Loader processes; 0 loads in this process. By default, one for each spare
            core, at most 8, and fewer if memory is short.
        balance: ``(len(dataset),)`` labels. Each class then fills an equal share of an epoch.
        skip_unreadable: The share of the examples, rounded up, that may raise ``InputError``.
            Each gets one warning. With ``repeat`` another example takes its place, the same one
            after a resume; without, its batch is shorter.
    """

    is_new_epoch: bool
    previous_epoch_detail: float | None
    _cursor: Cursor
    _loaders: Loaders | None = None  # ``__del__`` also runs after a refused argument
    _peeked: list[Any] | Exception | None = None  # what loading the first of ``_ahead`` gave
    _is_peeked_at = False
    _reader: Reader | None = None
    _edits: Edits | None = None
    # ``serialize`` covers these. A checkpoint saves any other attribute that a subclass changes.
    _unsaved_attributes = (
        *("batch_size", "repeat", "shuffle", "n_workers", "is_new_epoch", "previous_epoch_detail"),
        *("_cursor", "_sampler", "_loaders", "_ahead", "_peeked", "_skipper", "order_sampler"),
        *("n_prefetch", "dataset_timeout", "_batches_before_restart", "_is_peeked_at"),
        *("_reader", "_edits"),
    )

    def __init__(
        self,
        dataset: Examples,
        batch_size: int,
        repeat: bool = True,
        shuffle: bool | None = True,
        n_processes: int | None = None,
        n_prefetch: int = 1,
        shared_mem: int | None = None,
        order_sampler: OrderSampler | None = None,
        dataset_timeout: float | None = None,
        maxtasksperchild: int | None = None,
        *,
        seed: int = 0,
        n_workers: int | None = None,
        balance: ArrayLike | None = None,
        skip_unreadable: float = 0.0,
    ) -> None:
        self.dataset = dataset
        self.batch_size = check_whole_number("batch_size", batch_size, 1)
        self.repeat = repeat
        self.shuffle = shuffle is None or bool(shuffle)  # None is stock's default, and shuffles
        if repeat and len(dataset) == 0:
            raise InputError("The data set is empty, so there is nothing to repeat.")
        seed = check_whole_number("seed", seed, 0) % 2**63  # so that a snapshot can hold it
        self._sampler = Sampler(len(dataset), self.shuffle, seed, balance, order_sampler)
        self._skipper = Skipper(skip_unreadable, len(dataset), substitutes=repeat)
        self.order_sampler = order_sampler
        self.n_prefetch = check_whole_number("n_prefetch", n_prefetch, 0)
        self.dataset_timeout = dataset_timeout
        self._batches_before_restart = math.inf
        if maxtasksperchild is not None:
            self._batches_before_restart = check_whole_number(
                "maxtasksperchild", maxtasksperchild, 1
            )
        if n_processes and n_workers is not None:
            raise InputError("n_processes and n_workers mean the same. Give only one of them.")
        if n_processes:  # stock reads 0 as "choose for me"
            n_workers = check_whole_number("n_processes", n_processes, 1)
        if n_workers is None:
            n_workers = default_loader_count(pickled_size(dataset, DATASET))
        self.n_workers = check_whole_number("n_workers", n_workers, 0)
        self._ahead: collections.deque[tuple[list[Draw], Cursor]] = collections.deque()
        self.reset()

    @property
    def epoch(self) -> int:
        return self._cursor.epoch

    @property
    def current_position(self) -> int:
        return self._cursor.position

    @property
    def epoch_detail(self) -> float:
        return self.epoch + self.current_position / max(self._sampler.size, 1)

    def __next__(self) -> list[Any]:
        batch: list[Any] = []
        after = self._cursor
        while not batch:  # every example of a batch may have been skipped
            draws, after = self._sampler.take(after, self.batch_size, self.repeat)
            if not draws:
                break
            batch = self._load(draws, after)
        self._sampler.forget_before(self.epoch)  # a step that fails may be taken back
        self.previous_epoch_detail = self.epoch_detail
        if after != self._cursor:
            self.is_new_epoch = after.epoch > self.epoch
            self._cursor = after
        if not batch:
            raise StopIteration
        return batch

    next = __next__

    def peek(self) -> list[Any] | None:
        """The very list that ``next`` will return, if the loaders have finished it, else None.

        It does not wait, and the iterator stays where it is. A failure is left for ``next``.
        """
        if not self._is_peeked_at and isinstance(self._peeked, list):
            self._peeked = copy.deepcopy(self._peeked)  # the updater may have stacked those
        self._is_peeked_at = True
        return self._peek()

    def _final_batch(self) -> list[Any] | None:
        """As ``peek``, for the updater, but None if any code could still edit the batch."""
        hands_out_itself = all(
            getattr(getattr(self, name), "__func__", None) is PrefetchIterator.__next__
            for name in ("next", "__next__")
        )
        return self._peek() if hands_out_itself and not self._is_peeked_at else None

    def _peek(self) -> list[Any] | None:
        if self._loaders is None or not self._ahead:
            return None
        draws, _ = self._sampler.take(self._cursor, self.batch_size, self.repeat)
        if self._ahead[0][0] != draws:  # after a reset or a load
            return None
        if self._peeked is None:
            try:
                self._submit_ahead(self._loaders)  # now, so that ``next`` has nothing left to do
                if self._loaders.is_ready():
                    self._peeked = self._skipper.clean(self._loaders.collect())
            except Exception as error:
                self._peeked = error
            except BaseException:
                self.finalize()  # a message may be half read
                raise
        return self._peeked if isinstance(self._peeked, list) and self._peeked else None

    def reset(self) -> None:
        """Go back to the first batch. The loaders stay."""
        self._cursor = Cursor(0, 0)
        self.is_new_epoch = False
        self.previous_epoch_detail = None
        self._sampler.restart(self._sampler.seed, {})

    def finalize(self) -> None:
        """Stop the loaders. Batches handed out stay valid, and ``next`` would start new ones."""
        loaders, self._loaders = self._loaders, None
        if loaders is not None:
            self._ahead.clear()
            self._peeked = None
            loaders.close()

    def serialize(self, serializer: chainer.AbstractSerializer) -> None:
        """Save or load stock's keys and the seed. Saving leaves the prefetched batches alone."""
        position = int(serializer("current_position", self.current_position))
        epoch = int(serializer("epoch", self.epoch))
        is_new_epoch = bool(serializer("is_new_epoch", self.is_new_epoch))
        previous = -1.0 if self.previous_epoch_detail is None else self.previous_epoch_detail
        previous = float(optional(serializer, "previous_epoch_detail", previous))
        seed = int(optional(serializer, "seed", self._sampler.seed))
        if not isinstance(serializer, chainer.Deserializer):
            if self.shuffle:
                serializer("order", self._sampler.order(epoch))
            if self.order_sampler is not None:  # its own state has moved past these
                serializer("orders_ahead", self._sampler.orders_after(epoch))
            return
        order = None
        if self.shuffle:  # MultithreadIterator has a key of its own
            order = optional(serializer, "order", optional(serializer, "_order", None))
        size = self._sampler.size
        if position >= max(size, 1) or (order is not None and len(order) != size):
            saved_size = f"more than {position}" if order is None else len(order)
            raise InputError(
                f"The saved run had {saved_size} examples, but this data set has {size}. "
                "Resume with the same data, or start a new run from the saved weights."
            )
        orders = [] if order is None else [order, *optional(serializer, "orders_ahead", [])]
        self._sampler.restart(seed, dict(enumerate(map(np.array, orders), epoch)))
        self._cursor = Cursor(epoch, position)
        self.is_new_epoch = is_new_epoch
        self.previous_epoch_detail = None if previous < 0 else previous

    def __getstate__(self) -> dict[str, Any]:
        """A copy goes on from the same place, with loaders of its own."""
        sampler = copy.copy(self._sampler)
        unloaded: dict[str, Any] = {
            "_loaders": None,
            "_ahead": collections.deque(),
            "_peeked": None,
            "_reader": None,
            "_edits": None,
        }
        return {**self.__dict__, **unloaded, "_sampler": sampler}

    def _load(self, draws: list[Draw], after: Cursor) -> list[Any]:
        if not self.n_workers:
            return self._load_here(draws)
        if self._edits is None or not self._edits.are_in(self.dataset):
            is_start = self.is_new_epoch or self.current_position == 0
            if is_start and self._loaders is not None and not self._loaders.are_up_to_date():
                self.finalize()
            return self._fetch(draws, after)
        # New loaders would start only to be replaced, if the next step edits the data set too.
        self.finalize()
        self._reader = None
        batch = self._load_here(draws)
        self._edits = Edits(self.dataset)
        return batch

    def _load_here(self, draws: list[Draw]) -> list[Any]:
        if self._reader is None or self._reader.dataset is not self.dataset:
            self._reader = Reader(self.dataset, self._skipper.n_substitutes)
        with keeping_generators(self._reader.generators):
            return self._skipper.clean([self._reader.read(*draw) for draw in draws])

    def _fetch(self, draws: list[Draw], after: Cursor) -> list[Any]:
        peeked, self._peeked = self._peeked, None
        try:
            if isinstance(peeked, Exception):
                if self._ahead[0][0] == draws:
                    raise peeked
                self.finalize()  # the loaders' other replies to that batch are unread
            if self._loaders is not None and self._ahead and self._ahead[0][0] != draws:
                self._ahead.clear()  # after a reset or a load
                self._loaders.discard()
            if not self._ahead:
                peeked = None
                self._submit_first(draws, after)
            assert self._loaders is not None
            self._submit_ahead(self._loaders)
            self._ahead.popleft()
            if isinstance(peeked, list):
                return peeked
            self._warn_if_slow(self._loaders, draws)
            return self._skipper.clean(self._loaders.collect())
        except BaseException:
            self.finalize()  # a message may be half read; the cursor has not moved
            raise

    def _submit_first(self, draws: list[Draw], after: Cursor) -> None:
        if self._loaders is not None and self._loaders.n_submitted >= self._batches_before_restart:
            self.finalize()
        if self._loaders is None:
            env = {"CHAINER_DTYPE": _dtype_name()}
            self._loaders = Loaders(self.dataset, self.n_workers, env, self._skipper.n_substitutes)
            self._edits = Edits(self.dataset)
        self._loaders.submit(draws)
        self._ahead.append((draws, after))

    def _submit_ahead(self, loaders: Loaders) -> None:
        wanted = max(_BATCHES_AHEAD, self.n_prefetch, 2 * self.n_workers // self.batch_size)
        while len(self._ahead) <= wanted and loaders.n_submitted < self._batches_before_restart:
            draws, after = self._sampler.take(self._ahead[-1][1], self.batch_size, self.repeat)
            if not draws:
                break
            loaders.submit(draws)
            self._ahead.append((draws, after))

    def _warn_if_slow(self, loaders: Loaders, draws: list[Draw]) -> None:
        if self.dataset_timeout is not None and not loaders.is_ready(self.dataset_timeout):
            names = name_examples(self.dataset, [draw.example for draw in draws])
            warn(
                f"The examples {names} have not come in {self.dataset_timeout:g} s. Check the "
                "disk and the data set's code, or raise dataset_timeout."
            )


def _dtype_name() -> str:
    """The loaders' ``chainer.get_dtype()`` must agree with this process's."""
    dtype = chainer.config.dtype
    return "mixed16" if dtype is chainer.mixed16 else np.dtype(dtype).name
