"""Turn a ``MultiprocessIterator`` into a ``PrefetchIterator``, whose augmentation resumes."""

from __future__ import annotations

import multiprocessing
import types
from collections.abc import Iterable
from typing import Any

import chainer
from chainer.backends import cuda
from chainer.iterators import MultiprocessIterator, SerialIterator, ShuffleOrderSampler

from chainer_mgpu._runtime.seeds import derive_seed
from chainer_mgpu._runtime.spawn import Pickler
from chainer_mgpu.data.prefetch.iterator import PrefetchIterator
from chainer_mgpu.launch.context import Context
from chainer_mgpu.launch.randomness import current_seed


def prefetch(iterators: Iterable[Any], context: Context) -> None:
    """The objects themselves change, as the script may hold them. They go on in the same order."""
    for index, iterator in enumerate(iterators):
        _prefetch(iterator, derive_seed(current_seed(), index), context)


def _prefetch(iterator: Any, seed: int, context: Context) -> None:
    if type(iterator) is not MultiprocessIterator:
        return
    if obstacle := _find_obstacle(iterator):
        context.tell(f"MultiprocessIterator stays, as {obstacle}.")
        return
    has_chosen = iterator.n_processes != multiprocessing.cpu_count()
    ours = PrefetchIterator(
        iterator.dataset,
        iterator.batch_size,
        iterator.repeat,
        iterator.order_sampler is not None,
        seed=seed,
        n_workers=iterator.n_processes if has_chosen else None,
    )
    if context.comm is not None and not has_chosen:
        ours.n_workers = -(-ours.n_workers // context.comm.size)
    position = chainer.serializers.DictionarySerializer()
    SerialIterator.serialize(iterator, position)  # its own would start the loaders again
    ours.serialize(chainer.serializers.NpzDeserializer(position.target))
    iterator.finalize()
    iterator.__class__, iterator.__dict__ = PrefetchIterator, dict(vars(ours))
    context.tell("MultiprocessIterator is replaced by PrefetchIterator, for training.")


def _find_obstacle(iterator: MultiprocessIterator) -> str:
    if type(iterator.order_sampler) not in (types.NoneType, ShuffleOrderSampler):
        return "it has an order sampler of its own"
    try:
        _HostOnlyPickler(types.SimpleNamespace(write=lambda data: None)).dump(iterator.dataset)
    except Exception as error:  # whatever a data set's own pickling raises
        return f"the data set cannot be sent to a loader ({error})"
    return ""


class _HostOnlyPickler(Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, cuda.ndarray | cuda.Device):
            raise TypeError("it holds arrays on a GPU")
        return super().reducer_override(obj)
