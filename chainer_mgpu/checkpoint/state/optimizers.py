"""What ``Optimizer.serialize`` leaves out: hyperparameters, master weights, hooks, loss scale."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from typing import Any

import chainer

from chainer_mgpu._runtime.messages import join_few
from chainer_mgpu.checkpoint.state import links
from chainer_mgpu.checkpoint.state.serializers import Mismatch, Undo
from chainer_mgpu.checkpoint.storage.values import NotPlain, freeze, thaw, to_host

SCRIPT_WINS = "CHAINER_MGPU_SCRIPT_WINS"
Hyperparameters = dict[str, dict[str, Any]]  # by parameter name; "" is the optimizer itself


class OptimizerState:
    """One optimizer, its update rules and its model.

    Args:
        prefixes: Where ``serialize`` puts the optimizer and where the model.
    """

    def __init__(self, name: str, optimizer: chainer.Optimizer, prefixes: tuple[str, str]) -> None:
        self.name = name
        self.optimizer = optimizer
        self.model = optimizer.target
        self.prefix, self.model_prefix = prefixes
        self._params = {
            name: param
            for name, param in self.model.namedparams()
            if getattr(param, "update_rule", None) is not None
        }
        self.rules = {name: param.update_rule for name, param in self._params.items()}
        self._script_values = self.hyperparameters()
        self._first_values = self._script_values
        self._script_frozen = [name for name, rule in self.rules.items() if not rule.enabled]

    def _holders(self) -> dict[str, Any]:
        owners = {"": self.optimizer, **self.rules}
        return {name: o.hyperparam for name, o in owners.items() if hasattr(o, "hyperparam")}

    def hyperparameters(self) -> Hyperparameters:
        """Each holder's own values, frozen. A rule inherits the rest."""
        found: Hyperparameters = {}
        for name, holder in self._holders().items():
            for key, value in vars(holder).items():
                if key != "_parent":
                    with contextlib.suppress(NotPlain):  # a function is part of the script
                        frozen = freeze(value)
                        found.setdefault(name, {})[key] = frozen
        return found

    def capture(self) -> dict[str, Any]:
        return {
            "class": type(self.optimizer).__name__,
            "hyperparameters": self.hyperparameters(),
            "first_hyperparameters": self._first_values,
            "frozen": self._script_frozen,
            "dynamic_loss_scale": bool(self.optimizer._loss_scaling_is_dynamic),
            "master_weights": {
                name: to_host(rule._fp32_param.array)
                for name, rule in self.rules.items()
                if rule._fp32_param is not None and rule._fp32_param.array is not None
            },
            "recurrent_state": links.capture_recurrent_state(self.model),
        }

    def replaced_rules(self) -> list[str]:
        """A resumed script would load the state of these into the rules that it began with."""
        return [
            f"{self.name}{name}.update_rule"
            for name, param in self.model.namedparams()
            if getattr(param, "update_rule", None) is not self.rules.get(name)
        ]

    def kept_by_the_script(self, script_wins: Collection[str]) -> set[str]:
        """Adam and its kin call their rate alpha."""
        has_lr = hasattr(getattr(self.optimizer, "hyperparam", None), "lr")
        return {*script_wins, *(["alpha"] if "lr" in script_wins and not has_lr else [])}

    def drop_stale_master_weights(self) -> None:
        """Or the next update would undo an edit of the weights."""
        for name, rule in self.rules.items():
            if rule._fp32_param is not None and rule._fp32_param.array is not None:
                weights = to_host(self._params[name].array)
                if (to_host(rule._fp32_param.array).astype(weights.dtype) != weights).any():
                    rule._fp32_param = None

    def check(self, state: dict[str, Any]) -> None:
        if state["class"] != type(self.optimizer).__name__:
            raise Mismatch(
                f'optimizer "{self.name}" was {state["class"]} and is now '
                f"{type(self.optimizer).__name__}"
            )

    def remember(self, undo: Undo) -> None:
        for target in (self.optimizer, *self.rules.values(), *self._holders().values()):
            undo.remember(target)
        for rule in self.rules.values():
            if rule.state is not None:
                undo.remember(rule.state)

    def create_state_keys(self, values: dict[str, Any]) -> None:
        """Give each rule the saved state's keys, which may depend on saved hyperparameters."""
        keys: dict[str, list[str]] = {}
        for key in links.under(values, self.prefix):
            name, _, last = f"/{key}".rpartition("/")
            if last != "t":
                keys.setdefault(name, []).append(last)
        for name, rule in self.rules.items():
            if name in keys and type(rule).serialize is chainer.UpdateRule.serialize:
                rule._state = dict.fromkeys(keys[name])

    def restore_master_weights(self, state: dict[str, Any]) -> None:
        for name, master in state["master_weights"].items():
            if name in self.rules:
                param = self._params[name]
                rule = param.update_rule
                rule._fp32_param = chainer.Parameter(param.device.send(master), name=param.name)

    def restore_hyperparameters(
        self, state: dict[str, Any], script_wins: Collection[str]
    ) -> list[str]:
        """Put the saved values back, and return notes on what the script had changed."""
        saved, first = state["hyperparameters"], state["first_hyperparameters"]
        overridden, kept = [], self.kept_by_the_script(script_wins)
        for name, holder in self._holders().items():
            values, first_values = saved.get(name, {}), first.get(name, {})
            for key in first_values.keys() - values.keys() - kept:
                vars(holder).pop(key, None)  # the run had gone back to inheriting it
            for key in values.keys() - kept:
                setattr(holder, key, thaw(values[key], self.model.device))
                script = _show(self._script_values.get(name, {}), key)
                if script not in (_show(first_values, key), _show(values, key)):
                    label = f"{key} of {name}" if name else key
                    overridden.append(f"{label} = {_show(values, key)} (the script says {script})")
        self._first_values = first
        notes = []
        if overridden:
            notes.append(
                f'The checkpoint overrides the script for optimizer "{self.name}": '
                f"{join_few(sorted(overridden))}. To change a value, name it in "
                f"script_wins, or in the environment variable {SCRIPT_WINS}."
            )
        before, now = set(state["frozen"]), set(self._script_frozen)
        for label, names in (("unfrozen", before - now), ("frozen", now - before)):
            if names:
                notes.append(f"Newly {label}: {join_few(sorted(names))}.")
        return notes


def _show(values: dict[str, Any], key: str) -> str:
    return str(thaw(values[key])) if key in values else "nothing"
