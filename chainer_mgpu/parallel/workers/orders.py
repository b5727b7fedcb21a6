"""Write the order for a job, with what has changed since the last one."""

from __future__ import annotations

import dataclasses
from typing import Any, TypeVar

import chainer

from chainer_mgpu.parallel.model import closures
from chainer_mgpu.parallel.model.cloning import Packer
from chainer_mgpu.parallel.model.watcher import Edit
from chainer_mgpu.parallel.replica.job import Job
from chainer_mgpu.parallel.replica.thread_state import ThreadState
from chainer_mgpu.parallel.workers.messages import Order

T = TypeVar("T")


class OrderWriter:
    def __init__(self, packer: Packer) -> None:
        self._packer = packer
        self._sent: dict[str, Any] = {}
        self._seen_losses: set[object] = set()

    def write(
        self, job: Job, edits: list[Edit], reporter: chainer.Reporter | None, loads_state: bool
    ) -> Order:
        """The order that every worker gets, as yet without its pieces."""
        packer, members = self._packer, self._packer.members
        is_new_loss = self._is_new_loss(job)
        guard = None
        if is_new_loss and not packer.by_value:
            guard = closures.main_model_guard(members)
        observers, foreign_observers = self._observers(reporter)
        return Order(
            job=dataclasses.replace(
                job, func=None, converter=None, target=None, input_device=None, around_call=None
            ),
            func=packer.pack_callable(job.func, "the loss function"),
            converter=packer.pack_callable(job.converter, "the converter"),
            target=packer.pack(job.target, "the target"),
            thread_state=packer.share(ThreadState.capture(), "chainer.config and the hooks"),
            edits=packer.pack(edits, "the model's changed attributes"),
            loads_state=loads_state,
            flags=self.if_changed("flags", members.flags()),
            observers=self.if_changed("observers", observers),
            foreign_observers=foreign_observers,
            guard=guard,
            checks_graph=is_new_loss and packer.by_value,
            pieces=[],
        )

    def if_changed(self, topic: str, value: T) -> T | None:
        if self._sent.get(topic) == value:
            return None
        self._sent[topic] = value
        return value

    def _is_new_loss(self, job: Job) -> bool:
        kind = closures.kind_of(job.func)
        if job.kind != "backward" or kind in self._seen_losses:
            return False
        self._seen_losses.add(kind)
        return True

    def _observers(
        self, reporter: chainer.Reporter | None
    ) -> tuple[dict[int, str], dict[int, str] | None]:
        """The names of the model's links by number, and of other observers by ``id``."""
        if reporter is None:
            return {}, None
        names = dict(reporter._observer_names)
        own = {}
        for i, link in enumerate(self._packer.members.links):
            if id(link) in names:
                own[i] = names.pop(id(link))
        if self._packer.by_value:  # an id means nothing in another process
            names = {}
        return own, names
