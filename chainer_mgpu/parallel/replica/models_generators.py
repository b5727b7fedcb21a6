"""Seed the generators that a model holds, and hold any generator still for the probe."""

from __future__ import annotations

import contextlib
import functools
import pickle
import random
import types
import zlib
from collections.abc import Iterator
from typing import Any

import chainer
import numpy as np
from chainer.backends import cuda

from chainer_mgpu._runtime import walker
from chainer_mgpu._runtime.seeds import derive_seed
from chainer_mgpu.parallel.model.attributes import FOREIGN
from chainer_mgpu.parallel.model.members import ARRAY_TYPES

_MOST_STILL_DRAWS = 10_000


class ModelsGenerators:
    """The generators that the model holds, of which every replica has a copy."""

    def __init__(self, links: list[chainer.Link]) -> None:
        self._links = links
        self._found: dict[walker.Address, Any] = {}
        self._func: Any = None
        for i, link in enumerate(links):
            self.look_in((i,), vars(link))

    def look_in(self, start: walker.Address, root: Any) -> None:
        for address, value in walker.walk(root, _may_hold_own):
            if isinstance(value, _generator_types()):
                self._found[(*start, *address)] = value

    def state_seed(self) -> int | None:
        """A seed that follows the user's seeding of them. CuPy's show no state."""
        states = [_state(own) for own in self._found.values() if _state(own) is not None]
        return zlib.crc32(pickle.dumps(states)) if states else None

    @contextlib.contextmanager
    def seeded(self, seed: int | None, replica: int, func: Any) -> Iterator[None]:
        """They get their states back afterwards, as the user's program may draw from them too."""
        if func is not self._func and isinstance(func, functools.partial):
            self._func = func
            self.look_in(("func",), func)
        if seed is None or not self._found:
            yield
            return
        before = [(generator, _state(generator)) for generator in self._found.values()]
        for address in sorted(self._found, key=str):
            key = zlib.crc32(walker.spell(address).encode())
            _reseed(self._found[address], derive_seed(seed, replica, key))
        try:
            yield
        finally:
            for generator, state in before:
                _restore(generator, state)

    def hold_still(self) -> None:
        """For a copy that the probe throws away."""
        for (i, name, *deeper), generator in self._found.items():
            if isinstance(i, int) and not deeper and not isinstance(generator, random.Random):
                vars(self._links[i])[str(name)] = Still(generator)


class Still:
    """A generator that fills arrays with one number, so an example's noise is the same anywhere.

    Single numbers, integers and draws with arrays as arguments stay random.
    """

    def __init__(self, generator: Any) -> None:
        self._generator = generator
        self._fresh: Any
        if isinstance(generator, np.random.Generator):
            self._fresh = np.random.default_rng()
        else:
            self._fresh = type(generator)(0)
        self._n_left = _MOST_STILL_DRAWS

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._generator, name)
        return functools.partial(self._draw, name) if callable(found) else found

    def _draw(self, name: str, *args: Any, **kwargs: Any) -> Any:
        self._n_left -= 1  # a loop may draw until it gets another number
        has_arrays = any(isinstance(own, ARRAY_TYPES) for own in (*args, *kwargs.values()))
        if self._n_left > 0 and not has_arrays and name != "shuffle":
            _reseed(self._fresh, 1)
            drawn = getattr(self._fresh, name)(*args, **kwargs)
            if getattr(drawn, "ndim", 0) and drawn.size and drawn.dtype.kind == "f":
                is_uniform = name in ("rand", "random", "random_sample")
                drawn[...] = 0.95 if is_uniform else drawn.ravel()[0].copy()  # dropout keeps all
                return drawn
        return getattr(self._generator, name)(*args, **kwargs)


@functools.cache
def _generator_types() -> tuple[type, ...]:
    on_gpu = (cuda.cupy.random.RandomState,) if cuda.available else ()
    return np.random.RandomState, np.random.Generator, random.Random, *on_gpu


def _may_hold_own(value: Any) -> bool:
    """Threads share functions, and what is foreign to the model."""
    shared = (*FOREIGN, chainer.Link, chainer.Variable, types.FunctionType)
    return not isinstance(value, shared)


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if type(generator) is random.Random else None


def _restore(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif state is not None:
        generator.setstate(state)


def _reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed)
