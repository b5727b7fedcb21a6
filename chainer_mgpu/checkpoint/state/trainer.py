"""The whole state of a trainer: captured between two steps, and put back all or nothing."""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Collection, Iterator
from typing import Any

import chainer
from chainer.training import Trainer, triggers

from chainer_mgpu._runtime.messages import join_few, warn
from chainer_mgpu.checkpoint.state import links, shifts
from chainer_mgpu.checkpoint.state.extensions import match
from chainer_mgpu.checkpoint.state.iterators import IteratorState
from chainer_mgpu.checkpoint.state.members import Members, data_label
from chainer_mgpu.checkpoint.state.optimizers import SCRIPT_WINS, OptimizerState
from chainer_mgpu.checkpoint.state.parts import Part, is_among
from chainer_mgpu.checkpoint.state.randomness import Randomness
from chainer_mgpu.checkpoint.state.serializers import Loader, Mismatch, Recorder, Undo
from chainer_mgpu.checkpoint.storage.archive import Saved
from chainer_mgpu.checkpoint.storage.values import NotPlain, freeze, thaw
from chainer_mgpu.errors import InputError

_CONTENTS = ("attributes", "values", "lost")


class TrainerState:
    """Made when the run begins, so that it can tell what the run changed from what the script set.

    Args:
        extra_optimizer: One that the updater may not know of.
        script_wins: The hyperparameters and attributes that a load leaves as the script has them.
        earlier: The state of the same trainer's last run.
    """

    def __init__(
        self,
        trainer: Trainer,
        extra_optimizer: chainer.Optimizer | None,
        script_wins: Collection[str],
        earlier: TrainerState | None,
    ) -> None:
        self.script_wins = script_wins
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
        self.members: Members = Members(
            trainer, self.optimizers, self.iterators, earlier.members if earlier else None
        )
        self._validation = self.members.describe_validation()
        self.data_has_changed = self.validation_has_changed = False
        self._loaded: list[tuple[Part, dict[str, Any]]] = []
        self._warned: set[str] = set()

    def _replica_count(self) -> int:
        return len(getattr(self._replicas, "devices", [None]))

    def mark_initialized(self) -> None:
        for part in self.members.all():
            part.mark_initialized()
            self.randomness.own_generators += part.attributes.gpu_generators

    def _serialize(self, serializer: chainer.AbstractSerializer) -> None:
        self.updater.serialize(serializer["updater"])
        if self._extra is not None:
            self._extra.optimizer.serialize(serializer[self._extra.prefix])
            self._extra.model.serialize(serializer[self._extra.model_prefix])

    def end_prefetch(self) -> None:
        """Call before the save after which the run stops early."""
        for iterator in self.iterators.values():
            iterator.end_prefetch()

    def capture(self, stop_trigger: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Copy everything, given the stop trigger's state from before it was last asked."""
        recorder = Recorder()
        with contextlib.ExitStack() as stack:
            for iterator in self.iterators.values():
                stack.enter_context(iterator.held_still())
            self._serialize(recorder)
            parts = {label: part.capture() for label, part in self.members.parts.items()}
            extras = {
                "iterators": {name: state.capture() for name, state in self.iterators.items()},
                "optimizers": {name: state.capture() for name, state in self.optimizers.items()},
                "parts": {k: v for k, v in parts.items() if any(map(v.get, _CONTENTS))},
                "extensions": [state.capture() for state in self.members.extensions],
                "stop_trigger": stop_trigger,
                "observation": _freeze_scalars(self.trainer.observation),
                "elapsed_time": self.trainer.elapsed_time,
                "replicas": self._replica_count(),
                **self._validation,
                "random": self.randomness.capture(),
            }
        extras["lost"] = lost = [key.replace("/", ".") for key in recorder.skipped]
        for optimizer in self.optimizers.values():
            lost += optimizer.replaced_rules()
        self._warn_of_lost([*lost, *(name for part in self.members.all() for name in part.lost)])
        return recorder.values, extras

    def _warn_of_lost(self, lost: list[str]) -> None:
        """Early, while the script can still be changed at little cost."""
        names = [name for name in self._unaccepted(lost) if name not in self._warned]
        self._warned.update(names)
        if names:
            warn(
                f"No checkpoint can hold {join_few(names, 4)}, so a resume will be refused. Keep "
                "such state in plain data, or in an object that has a serialize method and exists "
                f"before training. {_how_to_go_on(names)}"
            )
        if self.randomness.used_cudnn_dropout and "cuDNN" not in self._warned:
            self._warned.add("cuDNN")
            warn("No seed reaches cuDNN's dropout, so no two runs are alike. Use ParallelUpdater.")

    def _unaccepted(self, lost: list[str]) -> list[str]:
        return [name for name in dict.fromkeys(lost) if not is_among(name, self.script_wins)]

    def put_edits_into(self, saved: Saved) -> None:
        """Put what has been changed by hand into the checkpoint at which this run stopped."""
        assert saved.extras is not None
        prefixes: tuple[str, ...] = ()
        for optimizer in self.optimizers.values():
            optimizer.drop_stale_master_weights()
            prefixes += (optimizer.prefix, optimizer.model_prefix)
        values, extras = self.capture(saved.extras["stop_trigger"])
        saved.values |= {key: value for key, value in values.items() if key.startswith(prefixes)}
        saved.extras |= {key: extras[key] for key in ("optimizers", "parts", "extensions")}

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
            if isinstance(error, Exception) and not isinstance(error, _LostState):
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

    def load(self, saved: Saved, data_may_change: bool, is_in_memory: bool) -> list[str]:
        """The part of a resume that comes before ``initialize``. Returns notes.

        With ``is_in_memory``, the objects still have the state that cannot be saved.
        """
        extras = saved.extras
        assert extras is not None
        if is_in_memory:  # a shift must not work out a rate that has been set by hand
            self.script_wins = [name for name in self.script_wins if "." in name]
        with self.all_or_nothing(saved) as undo:
            for kind, here in (("optimizers", self.optimizers), ("iterators", self.iterators)):
                if extras[kind].keys() != here.keys():
                    raise Mismatch(f"the {kind} were {list(extras[kind])} and are now {list(here)}")
            notes = []
            for name, iterator in self.iterators.items():
                state = extras["iterators"][name]
                if changes := iterator.fit_size(state, saved.values, data_may_change):
                    extras["parts"].pop(data_label(name), None)  # it is of other examples
                    notes += changes
            self.data_has_changed = bool(notes)
            for key, now in self._validation.items():  # earlier releases stored fewer of these
                before = extras.get(key, now)
                self.validation_has_changed |= len(before) == len(now) and before != now
            for name, optimizer in self.optimizers.items():
                optimizer.check(extras["optimizers"][name])
            self.load_updater(saved, undo)
            notes += self._load_optimizers(extras) + self._load_parts(extras, undo)
            if not is_in_memory:
                self._refuse_lost_state(saved)
            for part, state in self._loaded:
                try:
                    part.load(state, undo, self.device)
                except (KeyError, Mismatch) as error:
                    raise Mismatch(f"in {part.label}, {_cause(error)}") from error
            self.trainer._snapshot_elapsed_time = float(extras["elapsed_time"])
            self.trainer.observation = thaw(extras["observation"], self.device)
        return notes

    def _refuse_lost_state(self, saved: Saved) -> None:
        lost = list((saved.extras or {}).get("lost", []))
        for part, state in self._loaded:
            lost += map(part.name_of, state.get("lost", []))
        if names := self._unaccepted(lost):
            raise _LostState(
                f"Cannot resume exactly from {saved.path}: the run had changed "
                f"{join_few(names)}, which no checkpoint can hold. {_how_to_go_on(names)}"
            )

    def shifts_of_the_script(self) -> list[Any]:
        """The entries of the shifts whose hyperparameter is to follow the script."""
        found = []
        for entry in shifts.entries_of(self.trainer):
            optimizer = shifts.optimizer_of(entry.extension, self.trainer)
            for state in self.optimizers.values():
                is_kept = entry.extension._attr in state.kept_by_the_script(self.script_wins)
                if state.optimizer is optimizer and is_kept:
                    found.append(entry)
        return found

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
        members = self.members
        pairs = [(p, extras["parts"][k]) for k, p in members.parts.items() if k in extras["parts"]]
        saved = extras["extensions"]
        matched = match(members.extensions, saved)
        for index, current in enumerate(members.extensions):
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
        if type(members.stop_trigger.target) is not triggers.TimeTrigger:
            pairs.append((members.stop_trigger, extras["stop_trigger"]))
        kept = list(self.script_wins)
        afresh = [entry.extension for entry in self.shifts_of_the_script()]
        for part in members.of_extensions():
            if any(part.target is shift for shift in afresh):
                kept += [part.name_of([name]) for name in shifts.DERIVED]
        for part, state in pairs:
            if part.kind == state["kind"] or part in members.of_forward:
                self._loaded.append((part, part.without(state, kept)))
            else:
                notes.append(f"The script has replaced {part.label}, which starts from here.")
                part.start_here(self.updater, undo)
        return notes

    def finish_load(self, saved: Saved) -> list[str]:
        """The part of a resume that comes after ``initialize``. Returns notes."""
        extras = saved.extras
        assert extras is not None
        notes, missing = [], []
        with self.all_or_nothing(saved):
            for name, iterator in self.iterators.items():
                notes += iterator.resume(extras["iterators"][name])
            for part, state in self._loaded:
                missing += part.finish(state, self.device)
            for name, optimizer in self.optimizers.items():
                state = extras["optimizers"][name]
                notes += optimizer.restore_hyperparameters(state, self.script_wins)
            shifts.set_values(self.shifts_of_the_script(), self.trainer, afresh=True)
            self.randomness.restore(extras["random"])
        self._loaded = []
        if missing:
            notes.append(f"The script no longer has {join_few(missing, 4)}.")
        return notes


class _LostState(InputError):
    """The checkpoint fits the script, but is not the whole run."""


def _how_to_go_on(names: list[str]) -> str:
    return (
        f"To go on with the script's first values, pass script_wins={names} to maybe_load, or set "
        f"the environment variable {SCRIPT_WINS}={','.join(names)}."
    )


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
