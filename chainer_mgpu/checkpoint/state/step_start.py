"""What a step changes before it touches a weight, noted so that a failed step can be taken back."""

from __future__ import annotations

import collections
import random
from typing import Any

import chainer
import numpy as np
from chainer import iterators

from chainer_mgpu.checkpoint.state.scope import package_of
from chainer_mgpu.checkpoint.state.serializers import ARRAYS, Loader, Undo, record
from chainer_mgpu.checkpoint.state.trainer import TrainerState

_MOST_PERSISTENT_BYTES = 4 << 20  # copied before every step; ResNet-50 has 0.2 MB
_STOCK_ITERATORS = (
    iterators.SerialIterator,
    iterators.MultithreadIterator,
    iterators.MultiprocessIterator,
)


class StepStart:
    """Make it after a first step, when lazy layers have their arrays."""

    def __init__(self, state: TrainerState) -> None:
        self._state = state
        self._trainer = state.trainer
        self._optimizers = [each.optimizer for each in state.optimizers.values()]
        self._iterators = [each.iterator for each in state.iterators.values()]
        links: list[Any] = []
        self._params: list[chainer.Parameter] = []
        for optimizer in self._optimizers:
            links += optimizer.target.links()
            self._params += optimizer.target.params()
        self._links_with_persistents = [link for link in links if link._persistent]
        # Stock's other links keep nothing from one step to the next.
        self._links = [link for link in links if link._persistent or not _is_stock(link)]
        is_recurrent = any(hasattr(link, "reset_state") for link in links)
        size = sum(array.nbytes for array in self._persistent_arrays())
        self._is_possible = not is_recurrent and size <= _MOST_PERSISTENT_BYTES
        self._undo = Undo()
        self._counts: list[int] = []
        self._epochs: list[Any] = []
        self._arrays: list[Any] = []

    def mark(self) -> None:
        """Call before each step."""
        if not self._is_possible:
            return
        updater = self._trainer.updater
        self._undo = undo = Undo()
        for target in (updater, *self._iterators, *self._links):
            undo.remember(target)
        replicas: Any = getattr(updater, "replicas", None)
        replicas = getattr(replicas, "stepper", replicas)  # which does not wait for the cards
        if hasattr(replicas, "serialize"):
            before = record(replicas)  # with the count of steps, from which seeds are derived
            undo.add(lambda: replicas.serialize(Loader(before, Undo())))
        self._remember_persistents(undo)
        observation = self._trainer.observation
        numpy_state, python_state = np.random.get_state(legacy=False), random.getstate()
        undo.add(lambda: setattr(self._trainer, "observation", observation))
        undo.add(lambda: np.random.set_state(numpy_state))
        undo.add(lambda: random.setstate(python_state))
        self._counts = self._count_updates()
        self._epochs = [getattr(iterator, "epoch", None) for iterator in self._iterators]
        self.mark_weights()

    def mark_weights(self) -> None:
        self._arrays = [param._data[0] for param in self._params]

    def has_same_weights(self) -> bool:
        """False while code has swapped in other arrays, such as an average of the weights."""
        pairs = zip(self._params, self._arrays, strict=True)
        return all(param._data[0] is array for param, array in pairs)

    def take_back(self) -> bool:
        """Go back to the mark, if that can be done exactly. Returns whether it was."""
        if not self._is_possible or self._counts != self._count_updates():
            return False
        parts = self._state.members.of_forward  # the step may have changed these in place
        if not self.has_same_weights() or not all(part.can_be_undone() for part in parts):
            return False
        if not all(map(_can_go_back, self._iterators, self._epochs)):
            return False
        self._undo.run()
        return True

    def _count_updates(self) -> list[int]:
        return [optimizer.t for optimizer in self._optimizers]

    def _persistent_arrays(self) -> list[Any]:
        values = []
        for link in self._links_with_persistents:
            values += [getattr(link, name) for name in link._persistent]
        return [value for value in values if isinstance(value, ARRAYS)]

    def _remember_persistents(self, undo: Undo) -> None:
        """Running statistics change in place. One copy for each device and dtype holds them."""
        updaters_own = getattr(self._trainer.updater, "_undo_for_persistents", lambda: None)()
        if updaters_own is not None:
            undo.add(updaters_own)
            return
        groups = collections.defaultdict(list)
        for array in self._persistent_arrays():
            gpu = None if isinstance(array, np.ndarray) else array.device.id
            groups[gpu, array.dtype].append(array)
        for arrays in groups.values():
            _remember_arrays(arrays, undo)


def _remember_arrays(arrays: list[Any], undo: Undo) -> None:
    device = chainer.backend.get_device_from_array(arrays[0])
    with chainer.using_device(device):
        flat = device.xp.concatenate(
            [array if array.ndim == 1 else array.ravel() for array in arrays]
        )

    def put_back() -> None:
        start = 0
        with chainer.using_device(device):
            for array in arrays:
                array[...] = flat[start : start + array.size].reshape(array.shape)
                start += array.size

    undo.add(put_back)


def _is_stock(link: chainer.Link) -> bool:
    return package_of(link) in ("chainer", "chainercv", "chainer_mgpu")


def _can_go_back(iterator: Any, epoch: Any) -> bool:
    """Whether the iterator's attributes, put back, are its whole position."""
    if any(kind.__module__.startswith("chainer_mgpu.") for kind in type(iterator).__mro__):
        return True
    if not isinstance(iterator, _STOCK_ITERATORS):
        return False
    generator = getattr(iterator.order_sampler, "_random", None)
    is_global = iterator.order_sampler is None or generator is np.random.mtrand._rand
    return is_global or iterator.epoch == epoch  # a sampler's own state cannot be taken back
