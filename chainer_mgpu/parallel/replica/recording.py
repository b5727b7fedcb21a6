"""One replica's forward and backward pass as a program of CUDA graphs.

A replay skips forward's Python. So this module also does what that Python would have done: it draws
the random numbers, and leaves the results on the links.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import chainer
import numpy as np
from chainer.backend import Device
from chainer.backends import cuda

from chainer_mgpu._cuda import graphs
from chainer_mgpu._cuda.graphs import CannotRecord
from chainer_mgpu.errors import InputError
from chainer_mgpu.parallel.exchange import transfer
from chainer_mgpu.parallel.exchange.buckets import fill_buckets
from chainer_mgpu.parallel.model.attributes import Watched, is_same
from chainer_mgpu.parallel.model.members import Members, is_recurrent_state, specs_of
from chainer_mgpu.parallel.replica.randomness import Generators

Assigned = list[tuple[chainer.Link, str, Any]]


class Recording:
    """Records ``passes(inputs)``, which must have run eagerly on inputs of the same form.

    Args:
        assigned: What that pass has assigned to ``links``.
    """

    def __init__(
        self,
        passes: Callable[[Any], None],
        inputs: Any,
        links: list[chainer.Link],
        assigned: Assigned,
    ) -> None:
        self._inputs = map_inputs(cuda.cupy.empty_like, inputs)
        with attributes_restored(links) as self._results:
            for link, name, _ in assigned:  # a forward that reads them then fails the comparison
                vars(link)[name] = None
            self._program = graphs.record(functools.partial(passes, self._inputs))
        # Their graph is of no use, and its arrays would outlive the program's memory.
        self._results = [(link, name, _copier(value)) for link, name, value in self._results]

    def replay(self, inputs: Any) -> None:
        for own, given in zip(arrays_in(self._inputs), arrays_in(inputs), strict=True):
            own[...] = given
        self._program.run()
        for link, name, copy in self._results:
            vars(link)[name] = copy()

    def close(self) -> None:
        self._results = []
        self._program.close()


def record_gradients(members: Members, device: Device) -> None:
    """Make each replay leave copies of the variables' gradients on them, as users keep old ones."""
    gradients = members.gradients()
    buckets = fill_buckets(enumerate(specs_of(gradients)))
    flats = [transfer.gather(bucket, bucket.pick(gradients), device) for bucket in buckets]

    def hand_out() -> None:
        for bucket, flat in zip(buckets, flats, strict=True):
            copies = [cuda.ndarray(shape, bucket.dtype) for shape in bucket.shapes]
            transfer.scatter(bucket, flat, copies)
            for variable, copy in zip(bucket.pick(members.variables), copies, strict=True):
                variable._grad, variable._loss_scale = copy, None

    graphs.between(hand_out)


def arrays_in(inputs: Any) -> list[Any]:
    """The arguments that forward gets for a converter's result."""
    if isinstance(inputs, dict):
        return list(inputs.values())
    return list(inputs) if isinstance(inputs, tuple) else [inputs]


def map_inputs(function: Callable[[Any], Any], inputs: Any) -> Any:
    if isinstance(inputs, dict):
        return {key: function(value) for key, value in inputs.items()}
    return tuple(map(function, arrays_in(inputs)))


@contextlib.contextmanager
def attributes_restored(links: list[chainer.Link]) -> Iterator[Assigned]:
    """Yields a list that afterwards has the results which the block assigned. State is refused."""
    assigned: Assigned = []
    tables = [dict(vars(link)) for link in links]
    try:
        yield assigned
        for link, before in zip(links, tables, strict=True):
            for name, value in vars(link).items():
                if name in before and is_same(before[name], value):
                    continue
                is_state = name in link._persistent or name in link._params
                if is_state or is_recurrent_state(link, name) or not _is_result(value):
                    raise CannotRecord(f"forward changes {type(link).__name__}.{name}")
                assigned.append((link, name, value))
    finally:
        for link, before in zip(links, tables, strict=True):
            for name in vars(link).keys() - before.keys():
                del vars(link)[name]
            vars(link).update(before)


@contextlib.contextmanager
def arrays_restored(members: Members) -> Iterator[None]:
    """Take back what the block writes into the model's arrays on the card."""
    attributes = Watched([vars(link) for link in members.links], for_copies=True)
    arrays = [*members.arrays(), *(array for array, _ in attributes.on_gpu)]
    copies = [(array, array.copy()) for array in arrays if isinstance(array, cuda.ndarray)]
    try:
        yield
    finally:
        for array, copy in copies:
            array[...] = copy


class Calls(chainer.FunctionHook):
    """Lists a pass's functions, each with its numbers and the forms of its inputs."""

    name = "chainer_mgpu calls"

    def __init__(self) -> None:
        self.seen: list[Any] = []

    def forward_preprocess(self, function: Any, in_data: tuple[Any, ...]) -> None:
        own = vars(function).items()
        numbers = {name: repr(value) for name, value in own if np.isscalar(value)}
        forms = [getattr(array, "shape", None) for array in in_data]
        self.seen.append((type(function), numbers, forms))


def _is_result(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_result, value))
    return value is None or isinstance(chainer.as_array(value), cuda.ndarray)


def _copier(value: Any) -> Callable[[], Any]:
    """Each step's results have memory of their own, as the user may keep them."""
    if value is None:
        return lambda: None
    if type(value) in (list, tuple):
        kind, copiers = type(value), list(map(_copier, value))
        return lambda: kind(copy() for copy in copiers)
    if isinstance(value, cuda.ndarray):
        return value.copy
    array, requires_grad = value.array, value.requires_grad
    if value.creator_node is None:
        return lambda: chainer.Variable(array.copy(), requires_grad=requires_grad)
    source = chainer.Variable(array, requires_grad=requires_grad)
    return lambda: _Replayed().apply((source,))[0]


class _Replayed(chainer.FunctionNode):
    """Stands for the graph behind a result."""

    def forward(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return (inputs[0].copy(),)

    def backward(self, indexes: Any, grad_outputs: Any) -> Any:
        raise InputError(
            "This variable comes from a replayed step, which keeps no graph to differentiate. "
            "Call the model again, or pass replay=False (--no-replay)."
        )


class RecordedGenerators(Generators):
    """While recording, CuPy's draws become calls of the program, and all others are refused."""

    def get(self, library: str) -> Any:
        if not graphs.is_recording():
            return super().get(library)
        if library != "cupy":
            raise CannotRecord("forward draws random numbers on the host")
        return _Draws(functools.partial(super().get, library))


class _Draws:
    """Stands for CuPy's generator, whose seed a graph would freeze."""

    def __init__(self, get_generator: Callable[[], Any]) -> None:
        self._get_generator = get_generator

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return functools.partial(self._draw, name)

    def _draw(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(own, cuda.ndarray) for own in (*args, *kwargs.values())):
            raise CannotRecord(f"forward passes an array to random.{name}")

        def draw() -> None:
            drawn[...] = getattr(cuda.cupy.random.get_random_state(), name)(*args, **kwargs)

        with graphs.paused(draw):
            sample = getattr(self._get_generator(), name)(*args, **kwargs)
        if not isinstance(sample, cuda.ndarray):
            raise CannotRecord(f"forward calls random.{name}")
        drawn = cuda.cupy.empty_like(sample)
        return drawn
