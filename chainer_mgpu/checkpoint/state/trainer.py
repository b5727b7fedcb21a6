"""The whole state of a trainer: captured between two steps, and put back all or nothing."""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Collection, Iterator, Sized
from typing import Any

import chainer
import numpy as np
from chainer.training import Trainer, extensions, triggers

from chainer_mgpu._runtime.messages import join_few, warn
from chainer_mgpu.checkpoint.state import links
from chainer_mgpu.checkpoint.state.attribute_scan import has_own_serialize, needs_scan
from chainer_mgpu.checkpoint.state.extensions import ExtensionState, Part, match
from chainer_mgpu.checkpoint.state.iterators import IteratorState
from chainer_mgpu.checkpoint.state.optimizers import OptimizerState
from chainer_mgpu.checkpoint.state.randomness import Randomness
from chainer_mgpu.checkpoint.state.serializers import Loader, Mismatch, Recorder, Undo
from chainer_mgpu.checkpoint.storage.archive import Saved
from chainer_mgpu.checkpoint.storage.values import NotPlain, freeze, thaw
from chainer_mgpu.errors import InputError


class TrainerState:
    """Made when the run begins, so that it can tell what the run changed from what the script set.

    Args:
        extra_optimizer: One that the updater may not know of.
    """

    def __init__(self, trainer: Trainer, extra_optimizer: chainer.Optimizer | None) -> None:
        self.trainer = trainer
        self.updater = updater = trainer.updater
        self.optimizers = {
            name: OptimizerState(name, o, (f"updater/optimizer:{name}/", f"updater/model:{name}/"))
            for name, o in updater.get_all_optimizers().items()
        }
        self._replicas = getattr(updater, "replicas", None)
        self._extra = None
        if (
            extra_optimizer is not None
            and extra_optimizer not in updater.get_all_optimizers().values()
        ):
            self._extra = OptimizerState(
                "(extra)", extra_optimizer, ("extra/optimizer/", "extra/model/")
            )
            self.optimizers[self._extra.name] = self._extra
        self.iterators = {
            name: IteratorState(name, iterator)
            for name, iterator in getattr(updater, "_iterators", {}).items()
        }
        devices = [optimizer.model.device for optimizer in self.optimizers.values()]
        self.device = devices[0] if devices else None
        self.randomness = Randomness(devices)

        self._kept_alive: list[Any] = []  # so that no other object gets a known id
        known = self._name_known_objects()
        self.extensions = [
            ExtensionState(name, entry, known) for name, entry in trainer._extensions.items()
        ]
        self.stop_trigger = Part("the stop trigger", trainer.stop_trigger, known)
        self._parts = {
            label: Part(label, target, known, calls_serialize)
            for label, target, calls_serialize in self._updater_parts()
        }
        self.data_has_changed = self.validation_has_changed = False
        self._loaded: list[tuple[Part, dict[str, Any]]] = []
        self._warned: set[str] = set()

    def _name_known_objects(self) -> dict[int, str]:
        known = {id(np.random.mtrand._rand): ""}
        known.update({id(entry.extension): "" for entry in self.trainer._extensions.values()})
        known.update({id(state.iterator): name for name, state in self.iterators.items()})
        if self._replicas is not None and has_own_serialize(self.updater):
            known[id(self._replicas)] = ""
        for name, state in self.optimizers.items():
            known[id(state.optimizer)] = name
            for key, link in state.model.namedlinks():
                known[id(link)] = name + key
            for key, param in state.model.namedparams():
                known[id(param)] = known[id(param._data)] = name + key
                self._kept_alive.append(param._data)
            for key, rule in state.rules.items():
                known[id(rule)] = known[id(rule.hyperparam)] = name + key
        return known

    def _updater_parts(self) -> Iterator[tuple[str, Any, bool]]:
        if needs_scan(self.updater):
            yield "the updater", self.updater, False
        for name, state in self.optimizers.items():
            yield f'optimizer "{name}"', state.optimizer, False
            for key, rule in state.rules.items():
                yield f'the update rule of "{name}{key}"', rule, False
        for name, iterator in self.iterators.items():
            if needs_scan(iterator.iterator):
                yield f'iterator "{name}"', iterator.iterator, False
            serializes = type(iterator.iterator).serialize is not chainer.dataset.Iterator.serialize
            if serializes and iterator.sampler is not None:
                yield f'the order sampler of iterator "{name}"', iterator.sampler, True

    def extension_parts(self) -> list[Part]:
        return [part for state in self.extensions for part in (state.extension, state.trigger)]

    def _all_parts(self) -> list[Part]:
        return [*self._parts.values(), *self.extension_parts(), self.stop_trigger]

    def _replica_count(self) -> int:
        return len(getattr(self._replicas, "devices", [None]))

    def _validation_sizes(self) -> list[int]:
        sizes = []
        for entry in self.trainer._extensions.values():
            if isinstance(entry.extension, extensions.Evaluator):
                for iterator in getattr(entry.extension, "_iterators", {}).values():
                    dataset = getattr(iterator, "dataset", None)
                    sizes.append(len(dataset) if isinstance(dataset, Sized) else 0)
        return sorted(sizes)

    def mark_initialized(self) -> None:
        for part in self._all_parts():
            part.mark_initialized()
        for optimizer in self.optimizers.values():
            optimizer.marks = links.unsaved_marks(optimizer.model)

    def _serialize(self, serializer: chainer.AbstractSerializer) -> None:
        self.updater.serialize(serializer["updater"])
        if self._extra is not None:
            self._extra.optimizer.serialize(serializer[self._extra.prefix])
            self._extra.model.serialize(serializer[self._extra.model_prefix])

    def capture(self, stop_trigger: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Copy everything, given the stop trigger's state from before it was last asked."""
        recorder = Recorder()
        with contextlib.ExitStack() as stack:
            for iterator in self.iterators.values():
                stack.enter_context(iterator.held_still())
            self._serialize(recorder)
            parts = {label: part.capture() for label, part in self._parts.items()}
            extras = {
                "iterators": {name: state.capture() for name, state in self.iterators.items()},
                "optimizers": {name: state.capture() for name, state in self.optimizers.items()},
                "parts": {k: v for k, v in parts.items() if v.get("attributes") or v.get("values")},
                "extensions": [state.capture() for state in self.extensions],
                "stop_trigger": stop_trigger,
                "observation": _freeze_scalars(self.trainer.observation),
                "elapsed_time": self.trainer.elapsed_time,
                "replicas": self._replica_count(),
                "validation_sizes": self._validation_sizes(),
                "random": self.randomness.capture(),
            }
        self._warn_of_lost_state(recorder.skipped)
        return recorder.values, extras

    def _warn_of_lost_state(self, skipped: list[str]) -> None:
        fix = "Keep it in attributes that are plain data, or give the object a serialize method."
        lost = [(part.label, part.lost, fix) for part in self._all_parts()]
        lost.append(("the updater's serialize", skipped, "Serialize arrays, numbers and text."))
        for name, optimizer in self.optimizers.items():
            lost.append((f'model "{name}"', optimizer.changed_values(), "Use add_persistent."))
            keep = "Set update rules before run(), and change only their hyperparam or enabled."
            lost.append((f'the setup of optimizer "{name}"', optimizer.replaced_rules(), keep))
        if self.randomness.used_cudnn_dropout:
            lost.append(("cuDNN", ["the random state of dropout"], "Use ParallelUpdater."))
        for label, names, advice in lost:
            if names and label not in self._warned:
                self._warned.add(label)
                warn(
                    f"Some state of {label} cannot be saved, so a resumed run may differ: "
                    f"{join_few(names, 4)}. {advice}"
                )

    @contextlib.contextmanager
    def all_or_nothing(self, saved: Saved) -> Iterator[Undo]:
        """Take back every change if the block fails, and explain the failure."""
        undo = Undo()
        random_state = self.randomness.capture()
        undo.add(lambda: self.randomness.restore(random_state))
        for target in (self.trainer, self.updater, *(i.iterator for i in self.iterators.values())):
            undo.remember(target)
        if hasattr(self._replicas, "__dict__"):
            undo.remember(self._replicas)
        for optimizer in self.optimizers.values():
            optimizer.remember(undo)
        try:
            yield undo
        except BaseException as error:
            undo.run()
            if isinstance(error, Exception):
                raise _refusal(saved, error) from error
            raise

    def load_updater(self, saved: Saved, undo: Undo) -> None:
        """Check the models, then load all that ``serialize`` covers."""
        finishers = []
        for name, optimizer in self.optimizers.items():
            weights = links.under(saved.values, optimizer.model_prefix)
            if weights:  # else the updater has a layout of its own
                if difference := links.compare(optimizer.model, weights, same_dtype=True):
                    raise Mismatch(f'model "{name}" is different: {difference}')
                finishers.append(links.prepare_load(optimizer.model, weights, undo))
                optimizer.create_state_keys(saved.values)
        # A rule that was frozen, or had not taken a step, saved no state.
        optional = tuple(optimizer.prefix for optimizer in self.optimizers.values())
        if saved.header is None:
            optional += ("extra/",)
        self._serialize(Loader(saved.values, undo, self.device, saved.header is None, optional))
        if not isinstance(self.updater.iteration, numbers.Integral):
            raise Mismatch(f"its iteration is {self.updater.iteration!r}")
        for finish in finishers:
            finish()

    def load(self, saved: Saved, data_may_change: bool = False) -> list[str]:
        """The part of a resume that comes before ``initialize``. Returns notes."""
        extras = saved.extras
        assert extras is not None
        with self.all_or_nothing(saved) as undo:
            for kind, here in (("optimizers", self.optimizers), ("iterators", self.iterators)):
                if extras[kind].keys() != here.keys():
                    raise Mismatch(f"the {kind} were {list(extras[kind])} and are now {list(here)}")
            notes = []
            for name, iterator in self.iterators.items():
                notes += iterator.fit_size(extras["iterators"][name], saved.values, data_may_change)
            self.data_has_changed = bool(notes)
            sizes = self._validation_sizes()
            before = extras.get("validation_sizes", sizes)
            self.validation_has_changed = len(before) == len(sizes) and before != sizes
            for name, optimizer in self.optimizers.items():
                optimizer.check(extras["optimizers"][name])
            self.load_updater(saved, undo)
            notes += self._load_optimizers(extras) + self._load_parts(extras, undo)
            for part, state in self._loaded:
                try:
                    part.load(state, undo, self.device)
                except (KeyError, Mismatch) as error:
                    raise Mismatch(f"in {part.label}, {_cause(error)}") from error
            self.trainer._snapshot_elapsed_time = float(extras["elapsed_time"])
            self.trainer.observation = thaw(extras["observation"], self.device)
        return notes

    def _load_optimizers(self, extras: dict[str, Any]) -> list[str]:
        same_shards = extras["replicas"] == self._replica_count()
        notes = []
        if not same_shards:
            notes.append(
                f"The run had {extras['replicas']} replica(s) and now has {self._replica_count()}. "
                "Random layers and BatchNorm see other shards, and recurrent links start afresh."
            )
        for name, optimizer in self.optimizers.items():
            state = extras["optimizers"][name]
            optimizer.restore_master_weights(state)
            if same_shards:
                links.restore_recurrent_state(optimizer.model, state["recurrent_state"])
            if state["dynamic_loss_scale"] and not optimizer.optimizer._loss_scaling_is_dynamic:
                part = extras["parts"].get(f'optimizer "{name}"', {})
                entries = part.get("attributes", [])
                part["attributes"] = [e for e in entries if e["address"] != ["_loss_scale"]]
        return notes

    def _load_parts(self, extras: dict[str, Any], undo: Undo) -> list[str]:
        """Pair each part with its saved state in ``_loaded``, and start new ones from here."""
        notes = []
        pairs = [(p, extras["parts"][k]) for k, p in self._parts.items() if k in extras["parts"]]
        saved = extras["extensions"]
        matched = match(self.extensions, saved)
        for index, current in enumerate(self.extensions):
            if index in matched:
                state = saved[matched[index]]
                pairs += [
                    (current.extension, state["extension"]),
                    (current.trigger, state["trigger"]),
                ]
            else:
                notes.append(f'Extension "{current.name}" is new, and starts from here.')
                current.extension.start_here(self.updater, undo)
                current.trigger.start_here(self.updater, undo)
        notes += [
            f'Extension "{state["name"]}" is no longer in the script.'
            for index, state in enumerate(saved)
            if index not in matched.values()
        ]
        if list(matched.values()) != sorted(matched.values()):
            notes.append("The extensions are in another order. Each keeps its own state.")
        # A TimeTrigger's only state is its deadline, which the script may have moved.
        if type(self.stop_trigger.target) is not triggers.TimeTrigger:
            pairs.append((self.stop_trigger, extras["stop_trigger"]))
        for part, state in pairs:
            if part.kind == state["kind"]:
                self._loaded.append((part, state))
            else:
                notes.append(f"The script has replaced {part.label}, which starts from here.")
                part.start_here(self.updater, undo)
        return notes

    def finish_load(self, saved: Saved, script_wins: Collection[str]) -> list[str]:
        """The part of a resume that comes after ``initialize``. Returns notes."""
        extras = saved.extras
        assert extras is not None
        notes = []
        with self.all_or_nothing(saved):
            for name, iterator in self.iterators.items():
                notes += iterator.resume(extras["iterators"][name])
            missing = [(part, part.finish(state, self.device)) for part, state in self._loaded]
            for name, optimizer in self.optimizers.items():
                notes += optimizer.restore_hyperparameters(extras["optimizers"][name], script_wins)
            self.randomness.restore(extras["random"])
        self._loaded = []
        for part, names in missing:
            if names:
                warn(f"Saved state has no place in {part.label}: {join_few(names, 4)}.")
        return notes


def _freeze_scalars(observation: dict[str, Any]) -> Any:
    """The stop trigger is asked again on resume, and may look at the step's reports."""
    pairs = []
    for key, value in observation.items():
        if getattr(value, "ndim", 0) == 0:
            with contextlib.suppress(NotPlain):
                pairs.append([freeze(key), freeze(value)])
    return {"$": "dict", "value": pairs}


def _cause(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"the file has no {error}"
    return str(error) if isinstance(error, Mismatch) else f"{type(error).__name__}: {error}"


def _refusal(saved: Saved, error: Exception) -> InputError:
    return InputError(
        f"Cannot resume from {saved.path}: {_cause(error).rstrip('.')}. Run the script as it was, "
        "or start a new run in another folder; load_weights can take the weights there."
    )
