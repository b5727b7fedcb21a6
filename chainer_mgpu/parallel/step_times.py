"""``StepTimes``: where the time of a step goes, and what to try about it."""

from __future__ import annotations

import collections
from collections.abc import Mapping

import chainer
from chainer import training

from chainer_mgpu._cuda.devices import describe
from chainer_mgpu._runtime import messages
from chainer_mgpu.errors import InputError
from chainer_mgpu.parallel.replicas import Replicas

_NOTABLE = 0.15  # of a step
_DATA, _COMPUTING, _WAITING = "loading data", "computing", "waiting for a slower device"


class StepTimes(training.Extension):
    """Reports the seconds of each step's phases, and names the bottleneck when the run ends.

    The keys are ``time/data``, ``time/forward/<replica>``, ``time/backward/<replica>``,
    ``time/reduce`` (the part of the exchange that no computing hides) and ``time/update``. It works
    with any updater that has a ``replicas`` attribute.
    """

    priority = training.PRIORITY_WRITER

    def __init__(self) -> None:
        self._totals: dict[str, float] = collections.defaultdict(float)
        self._n_calls = 0
        self._replicas: Replicas | None = None

    def initialize(self, trainer: training.Trainer) -> None:
        self._replicas = getattr(trainer.updater, "replicas", None)
        if not isinstance(self._replicas, Replicas):
            raise InputError(
                f"StepTimes cannot time a {type(trainer.updater).__name__}. Use "
                "chainer_mgpu.ParallelUpdater, or keep your Replicas in `updater.replicas`."
            )
        self._replicas.stepper.take_seconds()

    def __call__(self, trainer: training.Trainer) -> None:
        assert self._replicas is not None
        seconds = self._replicas.stepper.take_seconds()
        chainer.report({f"time/{phase}": value for phase, value in seconds.items()})
        if self._n_calls == 1:
            self._totals.clear()  # the first step built the replicas and compiled kernels
        self._n_calls += 1
        for phase, value in seconds.items():
            self._totals[phase] += value

    def serialize(self, serializer: chainer.AbstractSerializer) -> None:
        """Times describe this process, so a resumed run starts them afresh."""

    def finalize(self) -> None:
        if self._replicas is not None and self._totals and self._replicas.stepper.ranks.rank == 0:
            n_steps = max(self._n_calls - 1, 1)
            means = {phase: total / n_steps for phase, total in self._totals.items()}
            messages.note(name_bottleneck(means, self._replicas))


def name_bottleneck(seconds: Mapping[str, float], replicas: Replicas) -> str:
    """One line about a mean step: its parts, the largest, and the examples' flag that helps."""
    busy = [
        seconds.get(f"forward/{i}", 0.0) + seconds.get(f"backward/{i}", 0.0)
        for i in range(len(replicas.devices))
    ]
    quickest = min(busy) or max(busy)  # a device with no examples holds nobody up
    phases = {
        _DATA: seconds.get("data", 0.0),
        _COMPUTING: quickest,
        _WAITING: max(busy) - quickest,
        "exchange": seconds.get("reduce", 0.0),
        "update": seconds.get("update", 0.0),
    }
    step = sum(phases.values()) or 1.0
    parts = ", ".join(f"{name} {value / step:.0%}" for name, value in phases.items())
    largest, second = sorted(phases, key=phases.__getitem__, reverse=True)[:2]
    if largest == _COMPUTING and phases[second] / step >= _NOTABLE:
        verdict = f"{largest}, and then {second}; {_advice(second, busy, replicas)}"
    else:
        verdict = f"{largest}; {_advice(largest, busy, replicas)}"
    return f"A step took {step * 1e3:,.1f} ms ({parts}). Bottleneck: {verdict}."


def _advice(phase: str, busy: list[float], replicas: Replicas) -> str:
    devices, stepper = replicas.devices, replicas.stepper
    if phase == _DATA:
        return "try more loaders, such as --workers 8 (n_workers=8)"
    if phase == _WAITING:
        shares = stepper.options.shares_or_even
        speeds = [share / time for share, time in zip(shares, busy, strict=True)]
        advice = ",".join(f"{speed / min(speeds):.2g}" for speed in speeds)
        slowest = busy.index(max(busy))
        return f"that is replica {slowest} on {describe(devices[slowest])}; try --shares {advice}"
    if phase != _COMPUTING:
        return "a larger batch does not lengthen that, so try a larger --batchsize"
    if len(devices) > 1 and stepper.options.workers == "thread":
        return "that is as it should be; try --workers auto or more --devices"
    return "that is as it should be; try more --devices"
