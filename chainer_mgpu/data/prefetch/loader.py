"""Loading examples under their own seeds, in this process or as a loader."""

from __future__ import annotations

import collections
import pickle
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from chainer_mgpu._runtime.seeds import derive_seed
from chainer_mgpu._runtime.shared_pickles import Slot
from chainer_mgpu.data.base import Examples
from chainer_mgpu.data.prefetch.sampling import Draw, keeping_generators, seed_generators
from chainer_mgpu.errors import InputError, MgpuError, RunError

_SUBSTITUTE_STREAM = 2  # 0 and 1 seed the generators


class Unreadable(NamedTuple):
    """Stands for an example that raised an ``InputError``.

    Attributes:
        errors: The messages by index: the example's own, and those of substitutes that failed.
        substitute: A list of one example to use instead, or of none.
    """

    errors: dict[int, str]
    substitute: list[Any]


def load_here(dataset: Examples, draws: Sequence[Draw], n_substitutes: int = 0) -> list[Any]:
    """Load examples as a loader would, leaving the global generators as they were."""
    with keeping_generators():
        return [_load_or_substitute(dataset, n_substitutes, *draw) for draw in draws]


def serve(connection: Connection, n_substitutes: int) -> None:
    """A loader's life: write each task's examples, or its error, to the slot that it names.

    Replies stay a few bytes long, so the loader never blocks on a full pipe.
    """
    dataset = pickle.loads(connection.recv_bytes())
    slots: dict[int, Slot] = collections.defaultdict(Slot)
    what = "an example of the data set"
    while True:
        slot, draws = connection.recv()
        try:
            examples = [_load_or_substitute(dataset, n_substitutes, *draw) for draw in draws]
            ticket = slots[slot].write(examples, what)
        except MgpuError as error:
            ticket = slots[slot].write(error, what)
        connection.send(ticket)


def _load_or_substitute(dataset: Examples, n_substitutes: int, index: int, *keys: int) -> Any:
    """A substitute depends on the draw's keys alone, so a resumed run picks the same one."""
    errors: dict[int, str] = {}
    for attempt in range(1 + n_substitutes):
        try:
            example = _load(dataset, index, *keys)
        except InputError as error:
            errors[index] = f"Example {index} of the data set: {error}"
            index = derive_seed(*keys, _SUBSTITUTE_STREAM, attempt) % len(dataset)
        else:
            return Unreadable(errors, [example]) if errors else example
    return Unreadable(errors, [])


def _load(dataset: Examples, index: int, *keys: int) -> Any:
    seed_generators(*keys)
    try:
        return dataset[index]
    except InputError:
        raise
    except Exception as error:
        trace = traceback.format_exc().rstrip()
        raise RunError(f"Example {index} of the data set raised an error:\n{trace}") from error
