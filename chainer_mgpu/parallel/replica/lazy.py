"""Initialise lazy parameters on the first replica, with the values that one device would draw."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import chainer
from chainer.backend import Device

from chainer_mgpu.parallel import sharding
from chainer_mgpu.parallel.failures import Failure, Location, NeedsInitialising
from chainer_mgpu.parallel.model import recurrent
from chainer_mgpu.parallel.model.members import ARRAY_TYPES, Members
from chainer_mgpu.parallel.replica.job import Job
from chainer_mgpu.parallel.replica.randomness import Generators
from chainer_mgpu.parallel.replica.reports import silent_reporter
from chainer_mgpu.parallel.replica.scratch import Scratch
from chainer_mgpu.parallel.replica.thread_state import added


def uninitialised(members: Members) -> list[chainer.Parameter]:
    return [v for v in members.variables if isinstance(v, chainer.Parameter) and v._data[0] is None]


def _is_lazy(members: Members) -> bool:
    """Whether a first forward pass may have anything to set up."""
    return bool(uninitialised(members)) or any(
        vars(link).get(name) is None for link in members.links for name in link._persistent
    )


def owners(members: Members, lazy: list[chainer.Parameter]) -> list[chainer.Link]:
    ids = set(map(id, lazy))
    return [link for link in members.links if not ids.isdisjoint(map(id, vars(link).values()))]


@contextlib.contextmanager
def held_back(lazy: list[chainer.Parameter], links: list[chainer.Link]) -> Iterator[None]:
    """Stop a step that reaches one of the ``lazy`` parameters of ``links``, before it draws."""
    if not lazy:
        yield
        return
    before = [dict(vars(link)) for link in links]

    def refuse(parameter: chainer.Parameter, shape: Any) -> None:
        if any(parameter is held for held in lazy):
            raise NeedsInitialising
        parameter._initialize(shape)

    try:
        with chainer.using_config("_initialize_hook", refuse):
            yield
    except NeedsInitialising:
        for link, attributes in zip(links, before, strict=True):
            vars(link).update(attributes)  # BatchNorm is half set up by then
        raise


def initialise(members: Members, device: Device, job: Job, parts: list[list[Any]]) -> None:
    """Run forward on each of ``parts``, the examples of one pass each, until nothing is lazy."""
    if not _is_lazy(members):
        return
    pending = _most_reaching_first(members, device, job, parts)
    keeps_graph = False  # saves memory, but a gradient penalty needs one
    while pending and _is_lazy(members):
        examples = pending[0]
        try:
            with chainer.using_device(device):
                _dry_run(members, functools.partial(job.run, examples, device), keeps_graph)
            del pending[0]
        except Exception as error:
            if isinstance(error, MemoryError) and len(examples) > 1:
                pending[:1] = sharding.split(examples, [1, 1])
            elif not keeps_graph:
                keeps_graph = True
            else:
                raise Failure.of(error, Location.of(0, device)).exception() from None


def _most_reaching_first(
    members: Members, device: Device, job: Job, parts: list[list[Any]]
) -> list[list[Any]]:
    """One device draws the weights in the order in which its whole batch reaches them.

    So does a part that reaches as many. Copies of the model show which one does.
    """
    if len(parts) < 2:
        return list(parts)
    lazy = uninitialised(members)
    n_left = []
    with contextlib.suppress(Exception, NeedsInitialising):  # the real pass says what is wrong
        scratch = Scratch(members, device, job)
        for examples in parts:
            with scratch.copy(0) as (copy, copied_job), held_back(lazy, owners(members, lazy)):
                with chainer.no_backprop_mode():
                    copied_job.run(examples, device)
                n_left.append(len(uninitialised(copy)))
            if not n_left[-1]:
                break
    best = n_left.index(min(n_left)) if n_left else 0
    return [parts[best], *parts[:best], *parts[best + 1 :]]


def _dry_run(members: Members, forward: Callable[[], object], keeps_graph: bool) -> None:
    """Call ``forward`` for what it initialises, and undo the rest of what it does."""
    attributes = [dict(vars(link)) for link in members.links]
    sizes = [_state_size(link) for link in members.links]
    recurrent.clear(members)  # it has one shard's rows
    keeper = _Keeper()
    for link in members.links:
        keeper.keep(link)
    try:
        with (
            added(chainer.get_function_hooks(), {keeper.name: _FunctionWatcher(keeper)}),
            added(chainer._get_link_hooks(), {keeper.name: keeper}),
            silent_reporter(),
            chainer.using_config("enable_backprop", keeps_graph),
        ):
            forward()
    finally:
        keeper.restore()
        for link, before, size in zip(members.links, attributes, sizes, strict=True):
            has_initialised = _state_size(link) != size
            for name, value in list(vars(link).items()):
                is_set_up = has_initialised and type(value) is not chainer.Variable
                if name in link._persistent or is_set_up:
                    continue
                if name in before:
                    vars(link)[name] = before[name]
                elif not has_initialised:
                    del vars(link)[name]


class _Keeper(chainer.LinkHook):
    """Remembers the first value of every persistent, also of those that forward creates."""

    name = "chainer_mgpu.DryRun"

    def __init__(self) -> None:
        self.running: list[chainer.Link] = []
        self.generators = Generators()
        self.depth = 0
        self._first: dict[tuple[int, str], tuple[chainer.Link, Any, Any]] = {}

    def forward_preprocess(self, args: Any) -> None:
        self.running.append(args.link)

    def forward_postprocess(self, args: Any) -> None:
        self.running.pop()

    def keep(self, link: chainer.Link) -> None:
        for name in link._persistent:
            value = vars(link).get(name)
            if value is not None and (id(link), name) not in self._first:
                contents = value.copy() if isinstance(value, ARRAY_TYPES) else None
                self._first[id(link), name] = link, value, contents

    def restore(self) -> None:
        if self.depth:  # a function raised
            self.generators.__exit__()
        for (_, name), (link, value, contents) in self._first.items():
            vars(link)[name] = value
            if contents is not None:
                value[...] = contents


class _FunctionWatcher(chainer.FunctionHook):
    """Initialisers draw outside functions, from the global generators. Dropout draws inside."""

    def __init__(self, keeper: _Keeper) -> None:
        self._keeper = keeper

    def forward_preprocess(self, function: Any, in_data: Any) -> None:
        keeper = self._keeper
        if keeper.running:
            keeper.keep(keeper.running[-1])
        keeper.depth += 1
        if keeper.depth == 1:
            keeper.generators.__enter__()

    def forward_postprocess(self, function: Any, in_data: Any) -> None:
        self._keeper.depth -= 1
        if self._keeper.depth == 0:
            self._keeper.generators.__exit__()


def _state_size(link: chainer.Link) -> int:
    values = [vars(link).get(name) for name in (*link._params, *link._persistent)]
    n_arrays = sum(chainer.as_array(value) is not None for value in values)
    return n_arrays + len(getattr(link, "_children", ()))
