"""Every process walks the same batches, and takes its own part of each."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import chainer
import numpy as np
from chainer.iterators import SerialIterator, ShuffleOrderSampler

from chainer_mgpu._runtime.messages import warn
from chainer_mgpu.data.prefetch.iterator import PrefetchIterator
from chainer_mgpu.errors import InputError
from chainer_mgpu.launch import randomness
from chainer_mgpu.launch.patching import override
from chainer_mgpu.launch.processes.communicator import LocalCommunicator

_PREFETCHING = (chainer.iterators.MultiprocessIterator, chainer.iterators.MultithreadIterator)


class Batches:
    def __init__(self, comm: LocalCommunicator) -> None:
        self._comm = comm
        self._n_examples: int | None = None
        self._is_whole = False

    @contextlib.contextmanager
    def whole(self) -> Iterator[None]:
        """Extensions run one process at a time, and read whole batches."""
        randomness.copy_first_state(self._comm)
        self._is_whole = True
        try:
            yield
        finally:
            self._is_whole = False
            randomness.reseed_host(self._comm.rank)

    def weight(self) -> float:
        """The number of examples in this process's latest part."""
        if self._n_examples is None:
            raise InputError(
                "The script updates its model with no batch from an updater's iterator, so every "
                "process would compute the same. Read the data through a StandardUpdater's "
                "iterator, divide it with chainermn.scatter_dataset, or leave out --per-device "
                "and use chainer_mgpu.Replicas."
            )
        return self._n_examples

    def copy_first_order(self, iterator: Any) -> None:
        """Take the first process's order, in case the script has seeded by the clock."""
        randomness.copy_first_state(self._comm)
        if not isinstance(iterator, (SerialIterator, *_PREFETCHING)):
            return
        own = chainer.serializers.DictionarySerializer()
        iterator.serialize(own)
        iterator.serialize(chainer.serializers.NpzDeserializer(self._comm.bcast(own.target)))
        if isinstance(iterator, _PREFETCHING) and isinstance(
            iterator.order_sampler, ShuffleOrderSampler
        ):  # it shuffles while other threads draw from the global generator
            iterator.order_sampler._random = np.random.RandomState(randomness.current_seed())

    def divide(self, iterator: Any) -> None:
        if hasattr(iterator, "_is_divided"):
            return
        stock = type(iterator).__next__
        take = self._take_after_loading
        if stock is SerialIterator.__next__:
            take = self._load_own_part
        elif stock is PrefetchIterator.__next__:
            take = self._take_prefetched
            self._prefetch_own_part(iterator._sampler)

        def __next__(iterator: Any) -> Any:
            if self._is_whole:
                return stock(iterator)
            randomness.copy_first_state(self._comm)  # so that all shuffle alike
            return take(stock, iterator)

        override(iterator, __next__=__next__, next=__next__, _is_divided=True)

    def _load_own_part(self, stock: Callable[[Any], Any], iterator: Any) -> list[Any]:
        dataset, iterator.dataset = iterator.dataset, _Indices(len(iterator.dataset))
        try:
            indices = self._take_after_loading(stock, iterator)
        finally:
            iterator.dataset = dataset
        return [dataset[index] for index in indices]

    def _prefetch_own_part(self, sampler: Any) -> None:
        stock = type(sampler).take

        def take(sampler: Any, *args: Any) -> Any:
            draws, cursor = stock(sampler, *args)
            return draws[self._part_of(len(draws))], cursor

        override(sampler, take=take)

    def _take_prefetched(self, stock: Callable[[Any], Any], iterator: Any) -> Any:
        randomness.reseed_host(self._comm.rank)
        batch = stock(iterator)
        self._n_examples = len(batch)
        return batch

    def _take_after_loading(self, stock: Callable[[Any], Any], iterator: Any) -> Any:
        try:
            batch = stock(iterator)
        finally:
            randomness.reseed_host(self._comm.rank)
        size = _count_examples(batch, iterator)
        part = self._part_of(size)
        self._n_examples = len(range(size)[part])
        if isinstance(batch, dict):
            return {key: column[part] for key, column in batch.items()}
        if isinstance(batch, tuple):
            return tuple(column[part] for column in batch)
        return batch[part]

    def _part_of(self, size: int) -> slice:
        rank, n_processes = self._comm.rank, self._comm.size
        if size >= n_processes:
            return slice(size * rank // n_processes, size * (rank + 1) // n_processes)
        if size > 0:
            warn(f"A batch of {size} is too small for {n_processes} devices, so each takes it all.")
        return slice(None)


class _Indices:
    """A data set whose examples are their own indices."""

    def __init__(self, size: int) -> None:
        self._size = size

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: Any) -> Any:
        return index


def _count_examples(batch: Any, iterator: Any) -> int:
    arrays: Any = chainer.get_array_types()
    sliceable: Any = (list, *arrays)
    if isinstance(batch, sliceable):
        return len(batch)
    if isinstance(batch, tuple | dict):
        columns = list(batch.values() if isinstance(batch, dict) else batch)
        if all(isinstance(column, arrays) for column in columns):
            lengths = {column.shape[:1] for column in columns}
            if len(lengths) == 1 and () not in lengths:
                return len(columns[0])
    raise InputError(
        f"{type(iterator).__name__} gives a {type(batch).__name__}, which cannot be divided "
        "between the processes. Return a list of examples, or arrays of one length."
    )
