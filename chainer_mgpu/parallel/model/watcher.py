"""Finds the members of the user's model, and notices what changes in it between steps."""

from __future__ import annotations

from typing import Any, NamedTuple

import chainer

from chainer_mgpu._runtime import messages
from chainer_mgpu.parallel.model.attributes import VARIABLES_OWN, Snapshot, Watched
from chainer_mgpu.parallel.model.members import (
    Members,
    Place,
    is_persistent_array,
    is_recurrent_state,
)

# Comparing either takes about 20 ms.
_MANY_BYTES = 50_000_000
_MANY_ITEMS = 500_000


class Edit(NamedTuple):
    link: int
    name: str
    value: Any
    deleted: bool


class Watcher:
    """Watches the user's model, and tells their edits from what forward writes.

    Args:
        outputs: ``(id(link), name)`` of attributes in which forward is known to leave variables,
            such as ``Classifier.y``. They are no weights. The set grows, and outlives this object.
        has_copies: Without any, edits inside arrays and in outputs concern nobody.
    """

    def __init__(self, model: chainer.Link, outputs: set[tuple[int, str]], has_copies: bool):
        self.members = Members([], [], [])
        self.link_paths: list[str] = []
        self.variable_paths: list[str] = []
        self.is_stale = False  # the model has gained or lost members
        self.has_grown = False  # forward has registered parameters or persistent arrays
        self._outputs = outputs
        self._has_copies = has_copies
        self._snapshots: list[Snapshot | None] = []
        self._structures: list[tuple[Any, ...]] = []
        self._leftovers: dict[int, dict[str, list[int]]] = {}
        self._holds_results: set[int] = set()
        self._edited: dict[Place, None] = {}
        self._walked: dict[int, dict[str, Watched]] = {}  # of the snapshots that were let go
        self._collect(model, "", set(), {})
        self._tags = _Tags(self.members.variables if has_copies else [])

    def paths(self) -> list[str]:
        """A name for each of ``members.arrays()``."""
        places = (first for first, *_ in self.members.persistents)
        return self.variable_paths + [f"{self.link_paths[i]}/{name}" for i, name in places]

    def before_forward(self) -> list[Edit]:
        """Return the user's edits since the last forward."""
        links = self.members.links
        for i, snapshot in enumerate(self._snapshots):
            if snapshot is not None and not snapshot.is_unchanged():
                changed = snapshot.changed_names()
                self._edited.update(dict.fromkeys((i, name) for name in changed))
                kept = {n: w for n, w in snapshot.without_members().items() if n not in changed}
                self._snapshot_again(i, self._snapshot(links[i], kept))
        self.is_stale |= self._tags.have_changed()
        edits = [
            Edit(i, name, vars(links[i]).get(name), name not in vars(links[i]))
            for i, name in self._edited
            if not is_persistent_array(links[i], name)
        ]
        self._edited.clear()
        # A snapshot would keep the last step's graph alive while the next one is built.
        for i in self._holds_results:
            if (snapshot := self._snapshots[i]) is not None:
                self._leftovers[i] = _plain_variables(snapshot)
                self._walked[i] = snapshot.without_members()
                self._snapshots[i] = None
        return edits

    def after_forward(self) -> None:
        """Take note of what forward wrote, which stays each replica's own."""
        self._tags.have_changed()
        for i, before in enumerate(self._snapshots):
            if before is not None and before.accept_gpu_arrays():
                continue
            link = self.members.links[i]
            walked = self._walked.pop(i) if before is None else before.without_members()
            after = self._snapshot(link, walked)
            after.accept_gpu_arrays()
            old = self._leftovers.pop(i) if before is None else _plain_variables(before)
            new = _plain_variables(after)
            self._outputs.update((id(link), n) for n in {*old, *new} if old.get(n) != new.get(n))
            # Persistent numbers, such as BatchNorm's N, are the first replica's everywhere.
            self._edited.update(dict.fromkeys((i, name) for name in sorted(link._persistent)))
            (self._holds_results.add if new else self._holds_results.discard)(i)
            registered = self._structures[i][0]
            self._snapshot_again(i, after)
            self.has_grown |= self._structures[i][0] != registered

    def _snapshot(self, link: chainer.Link, earlier: dict[str, Watched]) -> Snapshot:
        names = () if self._has_copies else vars(link)
        ignored = [name for name in names if (id(link), name) in self._outputs]
        return Snapshot(link, self._has_copies, ignored, earlier)

    def _snapshot_again(self, i: int, snapshot: Snapshot) -> None:
        link = self.members.links[i]
        self._snapshots[i] = snapshot
        structure = self._structure(link, snapshot)
        self.is_stale |= structure != self._structures[i]
        self._structures[i] = structure

    def _structure(self, link: chainer.Link, snapshot: Snapshot) -> tuple[Any, ...]:
        found = [member for _, member in self._tracked(link, snapshot)]
        registered = (
            {id(member) for member in found if not _is_plain_variable(member)},
            _persistent_names(link),
        )
        return registered, {id(member) for member in found if _is_plain_variable(member)}

    def _tracked(self, link: chainer.Link, snapshot: Snapshot) -> list[tuple[str, Any]]:
        tracked = []
        for name, members in snapshot.members().items():
            is_output = (id(link), name) in self._outputs or is_recurrent_state(link, name)
            for k, member in enumerate(members):
                if not _is_plain_variable(member) or not (is_output or member.creator_node):
                    tracked.append((name if member is vars(link)[name] else f"{name}/{k}", member))
        return tracked

    def _collect(
        self, link: chainer.Link, path: str, seen: set[int], shared: dict[int, list[Place]]
    ) -> None:
        index = len(self.members.links)
        snapshot = self._snapshot(link, {})
        _warn_if_slow(snapshot, path)
        seen.add(id(link))
        self.members.links.append(link)
        self.link_paths.append(path)
        self._snapshots.append(snapshot)
        self._structures.append(self._structure(link, snapshot))
        if any(map(_is_plain_variable, (m for ms in snapshot.members().values() for m in ms))):
            self._holds_results.add(index)
        for name in _persistent_names(link):
            places = shared.setdefault(id(vars(link)[name]), [])
            if not places:
                self.members.persistents.append(places)
            places.append((index, name))
        for name, member in self._tracked(link, snapshot):
            if id(member) in seen:
                continue
            member_path = f"{path}/{name.removeprefix('_children/')}"
            if isinstance(member, chainer.Link):
                self._collect(member, member_path, seen, shared)
            else:
                seen.add(id(member))
                self.members.variables.append(member)
                self.variable_paths.append(member_path)


class _Tags:
    """The attributes that the user has put on variables, such as a mask on its weights."""

    def __init__(self, variables: list[chainer.Variable]) -> None:
        self._variables = variables
        self._attributes = list(map(vars, variables))
        self._remember()

    def have_changed(self) -> bool:
        """Since the last call."""
        has_same_sizes = list(map(len, self._attributes)) == self._sizes
        if has_same_sizes and all(snapshot.is_unchanged() for snapshot in self._snapshots):
            return False
        had_any = bool(self._snapshots)
        self._remember()
        return had_any or bool(self._snapshots)

    def _remember(self) -> None:
        self._sizes = list(map(len, self._attributes))
        tagged = [variable for variable in self._variables if vars(variable).keys() - VARIABLES_OWN]
        self._snapshots = [Snapshot(variable, True, VARIABLES_OWN) for variable in tagged]


def _warn_if_slow(snapshot: Snapshot, path: str) -> None:
    for name, watched in snapshot.attributes.items():
        n_bytes = sum(getattr(array, "nbytes", 0) for array in watched.contents.arrays)
        if n_bytes > _MANY_BYTES or len(watched.contents.items) > _MANY_ITEMS:
            messages.warn(
                f"The model's attribute {path}/{name} is large, and looking for edits in it slows "
                "every step. Keep it outside the model if you can."
            )


def _is_plain_variable(member: Any) -> bool:
    return isinstance(member, chainer.Variable) and not isinstance(member, chainer.Parameter)


def _plain_variables(snapshot: Snapshot) -> dict[str, list[int]]:
    found = {
        name: [id(member) for member in members if _is_plain_variable(member)]
        for name, members in snapshot.members().items()
    }
    return {name: ids for name, ids in found.items() if ids}


def _persistent_names(link: chainer.Link) -> list[str]:
    return [name for name in sorted(link._persistent) if is_persistent_array(link, name)]
