"""List the objects of a trainer that have state, each as a ``Part``."""

from __future__ import annotations

from collections.abc import Sized
from typing import Any

import chainer
import numpy as np
from chainer.training import Trainer
from chainer.training.extensions import Evaluator

from chainer_mgpu.checkpoint.state import scope
from chainer_mgpu.checkpoint.state.attribute_scan import AttributeScan
from chainer_mgpu.checkpoint.state.extensions import ExtensionState
from chainer_mgpu.checkpoint.state.iterators import IteratorState
from chainer_mgpu.checkpoint.state.optimizers import OptimizerState
from chainer_mgpu.checkpoint.state.parts import Look, Part

_LISTS = (list, tuple, np.ndarray)


class Members:
    """``earlier`` is of the same trainer's last run, whose parts know what has changed since.

    Attributes:
        parts: By label, all but those of the extensions and the stop trigger.
        of_forward: Those among them that reading a batch and computing its loss may change.
    """

    def __init__(
        self,
        trainer: Trainer,
        optimizers: dict[str, OptimizerState],
        iterators: dict[str, IteratorState],
        earlier: Members | None,
    ) -> None:
        self._known = _find_known(trainer, optimizers, iterators)
        self._earlier = {part.label: part for part in earlier.all()} if earlier else {}
        self.extensions = []
        for name, entry in trainer._extensions.items():
            label = f'extension "{name}"'
            extension = self._part(label, name, entry.extension)
            trigger = self._part(f"the trigger of {label}", f"{name}.trigger", entry.trigger)
            self.extensions.append(ExtensionState(name, extension, trigger))
        self.stop_trigger = self._part("the stop trigger", "stop_trigger", trainer.stop_trigger)

        self.parts: dict[str, Part] = {}
        self.of_forward = [self._add("the updater", "updater", trainer.updater)]
        for name, state in optimizers.items():
            self.of_forward.append(self._add(f'model "{name}"', name, state.model))
            self._add(f'optimizer "{name}"', f"{name}.optimizer", state.optimizer)
            for key, rule in state.rules.items():
                self._add(f'the update rule of "{name}{key}"', f"{name}{key}.update_rule", rule)
        for name, reader in iterators.items():
            iterator, label = reader.iterator, f'iterator "{name}"'
            self.of_forward.append(self._add(label, f"{name}.iterator", iterator))
            self.of_forward.append(self._add(data_label(name), name, iterator, AttributeScan.data))
            serializes = type(iterator).serialize is not chainer.dataset.Iterator.serialize
            if serializes and reader.sampler is not None:
                part = self._part(
                    f"the order sampler of {label}", f"{name}.order_sampler", reader.sampler
                )
                self.parts[part.label] = part
        code = [each for part in self.all() for each in part.attributes.first.code]
        self.of_forward.append(
            self._add("the globals", "globals", trainer, lambda scan, _: scan.globals(code))
        )
        self._earlier.clear()

    def of_extensions(self) -> list[Part]:
        return [part for state in self.extensions for part in (state.extension, state.trigger)]

    def all(self) -> list[Part]:
        return [*self.parts.values(), *self.of_extensions(), self.stop_trigger]

    def describe_validation(self) -> dict[str, list[Any]]:
        """The evaluators' data sets: their sizes, and checksums of the arrays and lists in each."""
        sizes, marks = [], []
        for state in self.extensions:
            if isinstance(state.extension.target, Evaluator):
                for iterator in getattr(state.extension.target, "_iterators", {}).values():
                    dataset = getattr(iterator, "dataset", None)
                    sizes.append(len(dataset) if isinstance(dataset, Sized) else 0)
                    scan = AttributeScan(self._known)
                    scan.data(iterator)
                    plain = [slot for slot in scan.slots.values() if slot.how == "plain"]
                    marks.append([slot.mark for slot in plain if isinstance(slot.value, _LISTS)])
        return {"validation_sizes": sorted(sizes), "validation_marks": sorted(marks)}

    def _add(self, label: str, name: str, target: Any, look: Look | None = None) -> Part:
        """For an object whose ``serialize`` the updater calls."""
        self.parts[label] = self._part(label, name, target, False, look)
        return self.parts[label]

    def _part(
        self, label: str, name: str, target: Any, serializes: bool = True, look: Look | None = None
    ) -> Part:
        if label in self._earlier and self._earlier[label].target is target:
            return self._earlier[label]
        return Part(label, name, target, self._known, serializes, look)


def data_label(iterator: str) -> str:
    return f'the data set of iterator "{iterator}"'


def _find_known(
    trainer: Trainer, optimizers: dict[str, OptimizerState], iterators: dict[str, IteratorState]
) -> scope.Known:
    known = scope.Known()
    known.add(np.random.mtrand._rand)
    for name, entry in trainer._extensions.items():
        known.add(entry.extension, name)
    for name, reader in iterators.items():
        known.add(reader.iterator, name)
        if hasattr(reader.iterator, "dataset"):
            known.add(reader.iterator.dataset, f"{name}.dataset")
    if hasattr(trainer.updater, "replicas") and scope.has_own_serialize(trainer.updater):
        known.add(trainer.updater.replicas)
    for name, state in optimizers.items():
        known.add(state.optimizer, name)
        known.add(getattr(state.optimizer, "hyperparam", state.optimizer), name)
        for key, link in state.model.namedlinks():
            known.add(link, name + key)
        for key, param in state.model.namedparams():
            known.add(param, name + key)
            known.add(param._data)
        for key, rule in state.rules.items():
            known.add(rule, name + key)
            known.add(rule.hyperparam, name + key)
    return known
