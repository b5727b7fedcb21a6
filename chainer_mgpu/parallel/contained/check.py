"""The verdict on a step's code, and the guards under which it holds."""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import chainer
import numpy as np
from chainer.backends import cuda

from chainer_mgpu._runtime import walker
from chainer_mgpu.parallel.contained.survey import KEYS, LIBRARY, Origin, Survey
from chainer_mgpu.parallel.model.attributes import Contents, SomeValues, Watched, is_same
from chainer_mgpu.parallel.model.members import is_recurrent_state

DATA = (np.generic, np.ndarray, cuda.ndarray, chainer.Variable, *walker.ATOMS)


class Change(NamedTuple):
    """A guard that has failed."""

    origin: Origin
    is_state: bool  # false for a new attribute, a persistent, and what only a library reads
    may_bring_code: bool


class Check:
    """Whether a step may be cut off from the user's program.

    The verdict holds while :meth:`changes` finds nothing, before a step and after it. It trusts
    our code, Chainer's and ChainerCV's, whose work on the host only a capture finds.

    Args:
        callables: The loss function and the like. This thread's hooks and ``chainer.config``
            count too.
        outputs: As for ``Watcher``, so check after a first pass.

    Attributes:
        needs_thread: Why another process would compute something else, or None.
        needs_eager: Why a recording would, or None. The first reason is one for this too.
        outer_names: What the user's lines read outside the model.
    """

    def __init__(
        self,
        model: chainer.Link,
        callables: Iterable[Any],
        outputs: Collection[tuple[int, str]],
    ) -> None:
        roots = [
            ("the model", model),
            *(("the loss function or converter", part) for part in callables),
            ("a hook", (chainer.get_function_hooks(), chainer._get_link_hooks())),
            ("chainer.config", (vars(chainer.global_config), vars(chainer.config._local))),
        ]
        survey = Survey(model, roots)
        results = _judge_stores(survey)
        for link in survey.objects:
            for name, value in vars(link).items():
                # Not a list of variables, which may be one that grows.
                if (id(link), name) in outputs and isinstance(value, chainer.Variable | None):
                    results.add((id(link), name))
        self.needs_thread = next(iter(survey.needs_thread), None)
        self.needs_eager = self.needs_thread or next(iter(survey.needs_eager), None)
        outer = [origin for _, _, origin in survey.slots if origin.is_outside]
        self.outer_names = {str(origin) for origin in outer if origin.place != LIBRARY}
        self._persistent = {
            (id(link), name)
            for link in survey.objects
            for name in vars(link).get("_persistent", ())
        }
        self._guards: list[tuple[Contents, list[Origin]]] = []
        self._on_gpu: list[tuple[Watched, Origin]] = []
        self._add_guards(survey, results)

    def changes(self) -> list[Change]:
        """What has changed since the last call."""
        found = []
        for i, (watched, origin) in enumerate(self._on_gpu):
            if not watched.is_unchanged():
                self._on_gpu[i] = Watched(watched.value, for_copies=True), origin
                found.append(Change(origin, True, False))
        if self._all.is_unchanged():
            return found
        for i, (old, origins) in enumerate(self._guards):
            if not old.is_unchanged():
                new = Contents(old.views, old.arrays)
                self._guards[i] = new, origins
                found += self._differences(old, new, origins)
        self._merge()
        return found

    def _add_guards(self, survey: Survey, results: set[tuple[int, str]]) -> None:
        """Results are left out: they change at every step, and hold its graph."""
        tables: dict[Any, dict[str, Any]] = collections.defaultdict(dict)
        for table, name, origin in survey.slots:
            if origin.is_outside or origin.attribute not in results:
                tables[id(table), origin.is_outside][name] = table, origin
        for entries in tables.values():
            (table, *_), origins = zip(*entries.values(), strict=True)
            self._guards.append((Contents([SomeValues(table, list(entries))]), list(origins)))
        for views, arrays, origin in survey.contents:
            if not origin.is_outside and origin.attribute in results:
                continue
            if not any(isinstance(array, cuda.ndarray) for array in arrays):
                self._guards.append((Contents(views, arrays), [origin]))
            elif origin.is_outside:  # the model's own are copied when they change, and replayed
                self._on_gpu.append((Watched(arrays, for_copies=True), origin))
        self._merge()

    def _merge(self) -> None:
        self._all = Contents([])
        for contents, _ in self._guards:
            self._all.include(contents)

    def _differences(self, old: Contents, new: Contents, origins: list[Origin]) -> Iterator[Change]:
        groups: Iterable[Any] = [(origins[0], old.items, new.items)]
        if len(origins) > 1:
            triples = zip(origins, old.items, new.items, strict=True)
            groups = [(origin, [a], [b]) for origin, a, b in triples if not is_same(a, b)]
        for origin, before, after in groups:
            known = set(map(id, before))
            may_bring_code = any(
                id(item) not in known and not isinstance(item, DATA) for item in after
            )
            is_shared = origin.attribute in self._persistent
            is_state = not (is_shared or origin.attribute[1] == KEYS or origin.place == LIBRARY)
            yield Change(origin, is_state, may_bring_code)


def _judge_stores(survey: Survey) -> set[tuple[int, str]]:
    """Find the results that functions leave on links, and object to state that they keep."""
    results = set()
    other_reads = {name for function in survey.functions for name in function.facts.other_reads}
    for value in survey.objects:
        is_link = isinstance(value, chainer.Link)
        owners = {base.__qualname__ for base in type(value).__mro__}
        # A function that stands in no class is taken for a link's.
        methods = [
            f
            for f in survey.functions
            if f.owner in owners or (is_link and f.owner not in survey.classes)
        ]
        reads = other_reads.union(*(method.facts.own_reads for method in methods))
        for method in methods:
            for name, line in method.facts.stores.items():
                reason = f"{method.place(line)} keeps self.{name} between steps"
                if name in vars(value).get("_persistent", ()) or is_recurrent_state(value, name):
                    survey.needs_eager.append(reason)
                elif name in reads or not is_link:
                    survey.needs_thread.append(reason)
                else:
                    results.add((id(value), name))
        if is_link and any(is_recurrent_state(value, name) for name in vars(value)):
            survey.needs_eager.append(f"{type(value).__name__} keeps its state between steps")
    return results
