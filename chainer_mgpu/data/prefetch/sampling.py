"""Which examples make a batch, and their seeds, as a function of where the run stands."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from chainer_mgpu._runtime.seeds import derive_seed
from chainer_mgpu.errors import InputError

_ORDER_STREAM = -1  # no position is negative, so no example shares a seed with the shuffle
_OWN_STREAM = 3  # 0 and 1 seed the global generators, and 2 chooses substitutes

OrderSampler = Callable[[np.ndarray, int], ArrayLike]


def seed_generators(*keys: int, own: Sequence[Any] = ()) -> None:
    """Seed the global generators, and a data set's ``own``."""
    # Each has another seed, because most are Mersenne Twisters.
    np.random.seed(derive_seed(*keys, 0))
    random.seed(derive_seed(*keys, 1))
    for index, generator in enumerate(own):
        seed = derive_seed(*keys, _OWN_STREAM, index)
        if isinstance(generator, random.Random):
            generator.seed(seed)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        elif isinstance(generator._bit_generator, np.random.MT19937):
            generator.seed(seed)
        else:
            generator.set_state(type(generator._bit_generator)(seed).state)


@contextlib.contextmanager
def keeping_generators(own: Sequence[Any] = ()) -> Iterator[None]:
    """Leave the global generators, and a data set's ``own``, as they were."""
    with contextlib.ExitStack() as stack:
        for generator in (np.random, random, *own):
            if isinstance(generator, np.random.Generator):
                bits = generator.bit_generator
                stack.callback(setattr, bits, "state", bits.state)
            elif hasattr(generator, "getstate"):
                stack.callback(generator.setstate, generator.getstate())
            else:
                stack.callback(generator.set_state, generator.get_state(legacy=False))
        yield


class Cursor(NamedTuple):
    epoch: int
    position: int


class Draw(NamedTuple):
    """One example to load, and the keys that its randomness is derived from."""

    example: int
    seed: int
    epoch: int
    position: int


class Sampler:
    """The order of ``size`` examples in every epoch."""

    def __init__(
        self,
        size: int,
        shuffle: bool,
        seed: int,
        balance: ArrayLike | None,
        order_sampler: OrderSampler | None = None,
    ) -> None:
        if order_sampler is not None and (balance is not None or not shuffle):
            raise InputError("order_sampler decides the order. Leave out shuffle and balance.")
        self._order_sampler = order_sampler
        self.size = size
        self.shuffle = shuffle
        self.seed = seed
        self._classes = None if balance is None else _group_by_class(balance, size, shuffle)
        self._orders: dict[int, np.ndarray] = {}

    def order(self, epoch: int) -> np.ndarray:
        """Return the ``(size,)`` integer indices of a shuffled epoch."""
        if epoch not in self._orders and self._order_sampler is not None:
            self._orders[epoch] = self._ask(self._order_sampler, epoch)
        if epoch not in self._orders:
            # RandomState's stream is frozen; Generator's may change with NumPy's version.
            rng = np.random.RandomState(derive_seed(self.seed, epoch, _ORDER_STREAM))
            if self._classes is None:
                order = np.arange(self.size, dtype=np.int32 if self.size < 2**31 else np.int64)
            else:
                order = _balanced(self._classes, self.size, rng)
            rng.shuffle(order)
            self._orders[epoch] = order
        return self._orders[epoch]

    def orders_after(self, epoch: int) -> np.ndarray:
        """The ``(n, size)`` orders of the following epochs that have been drawn already."""
        orders = [self._orders[later] for later in sorted(self._orders) if later > epoch]
        return np.array(orders, np.int64).reshape(len(orders), self.size)

    def _ask(self, order_sampler: OrderSampler, epoch: int) -> np.ndarray:
        previous = self._orders.get(epoch - 1, np.arange(self.size))
        with keeping_generators():
            seed_generators(self.seed, epoch, _ORDER_STREAM)
            order = np.array(order_sampler(previous.copy(), 0))
        if order.shape != (self.size,):
            raise InputError(
                f"order_sampler gave an order of shape {order.shape}. Return one index for each "
                f"of the {self.size} examples; an index may repeat."
            )
        return order

    def restart(self, seed: int, orders: dict[int, np.ndarray]) -> None:
        """Go on from ``seed``, except in the epochs whose order is given."""
        self.seed = seed
        self._orders = orders

    def forget_before(self, epoch: int) -> None:
        self._orders = {key: order for key, order in self._orders.items() if key >= epoch}

    def take(self, cursor: Cursor, batch_size: int, repeat: bool) -> tuple[list[Draw], Cursor]:
        """Return the batch that starts at ``cursor``, and the cursor after it."""
        epoch, start = cursor
        draws: list[Draw] = []
        while len(draws) < batch_size and (repeat or epoch == 0):
            stop = min(self.size, start + batch_size - len(draws))
            indices = self.order(epoch)[start:stop].tolist() if self.shuffle else range(start, stop)
            draws += [Draw(i, self.seed, epoch, at) for at, i in enumerate(indices, start)]
            epoch, start = (epoch + 1, 0) if stop == self.size else (epoch, stop)
        return draws, Cursor(epoch, start)


def _group_by_class(balance: ArrayLike, size: int, shuffle: bool) -> list[np.ndarray]:
    labels = np.asarray(balance)
    if labels.shape != (size,):
        raise InputError(
            f"balance has shape {labels.shape}, but it needs one label for each of the {size} "
            "examples. Pass, for instance, balance=dataset.labels."
        )
    if not shuffle:
        raise InputError("balance draws examples at random. Use it with shuffle=True.")
    _, counts = np.unique(labels, return_counts=True)
    return np.split(np.argsort(labels, kind="stable"), np.cumsum(counts)[:-1])


def _balanced(classes: list[np.ndarray], size: int, rng: np.random.RandomState) -> np.ndarray:
    """Give each class an equal share; no example repeats before its whole class has been used."""
    shares = np.full(len(classes), size // len(classes))
    shares[rng.permutation(len(classes))[: size % len(classes)]] += 1
    pairs = zip(classes, shares, strict=True)
    return np.concatenate([np.resize(rng.permutation(members), n) for members, n in pairs])
