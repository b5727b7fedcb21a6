"""``StepTimes``: where the time of a step goes, and what to try about it."""

from __future__ import annotations

import collections
import time
from collections.abc import Mapping

import chainer
from chainer import training

from chainer_mgpu._cuda.devices import describe, is_gpu
from chainer_mgpu._runtime import messages
from chainer_mgpu.errors import InputError
from chainer_mgpu.parallel.replicas import Replicas

_NOTABLE = 0.15  # of a step
_DATA, _CONVERTING, _EXTENSIONS = "loading data", "converting", "extensions"
_COMPUTING, _WAITING = "computing", "waiting for a slower device"


class StepTimes(training.Extension):
    """Reports the seconds of each step's phases, and names the bottleneck when the run ends.

    The keys are ``time/data``, ``time/convert``, ``time/forward/<replica>``,
    ``time/backward/<replica>``, ``time/reduce`` (the part of the exchange that no computing hides)
    and ``time/update``. It works with any updater that has a ``replicas`` attribute.
    """

    priority = training.PRIORITY_WRITER

    def __init__(self) -> None:
        self._totals: dict[str, float] = collections.defaultdict(float)
        self._n_calls = 0
        self._replicas: Replicas | None = None
        self._last_call = 0.0
        self._by_extension: dict[str, float] = {}

    def initialize(self, trainer: training.Trainer) -> None:
        self._replicas = getattr(trainer.updater, "replicas", None)
        if not isinstance(self._replicas, Replicas):
            raise InputError(
                f"StepTimes cannot time a {type(trainer.updater).__name__}. Use "
                "chainer_mgpu.ParallelUpdater, or keep your Replicas in `updater.replicas`."
            )
        self._replicas.stepper.take_seconds()
        self._last_call = time.perf_counter()

    def __call__(self, trainer: training.Trainer) -> None:
        assert self._replicas is not None
        seconds = self._replicas.stepper.take_seconds()
        chainer.report({f"time/{phase}": value for phase, value in seconds.items()})
        if self._n_calls == 1:
            self._totals.clear()  # the first step built the replicas and compiled kernels
        self._n_calls += 1
        now = time.perf_counter()
        seconds["iteration"], self._last_call = now - self._last_call, now
        for phase, value in seconds.items():
            self._totals[phase] += value
        for name, entry in trainer._extensions.items():
            self._by_extension[name] = getattr(entry, "seconds", 0.0)

    def serialize(self, serializer: chainer.AbstractSerializer) -> None:
        """Times describe this process, so a resumed run starts them afresh."""

    def finalize(self) -> None:
        if self._replicas is not None and self._totals and self._replicas.stepper.ranks.rank == 0:
            n_steps = max(self._n_calls - 1, 1)
            means = {phase: total / n_steps for phase, total in self._totals.items()}
            extensions = {name: total / n_steps for name, total in self._by_extension.items()}
            messages.note(name_bottleneck(means, self._replicas, extensions))


def name_bottleneck(
    seconds: Mapping[str, float], replicas: Replicas, extensions: Mapping[str, float] | None = None
) -> str:
    """One line about a mean step: its parts, the largest, and the examples' flag that helps."""
    busy = [
        seconds.get(f"forward/{i}", 0.0) + seconds.get(f"backward/{i}", 0.0)
        for i in range(len(replicas.devices))
    ]
    phases = _phases(seconds, busy, sum((extensions or {}).values()))
    step = sum(phases.values()) or 1.0
    parts = ", ".join(f"{name} {s / step:.0%}" for name, s in phases.items() if s / step >= 0.005)
    largest, second = sorted(phases, key=phases.__getitem__, reverse=True)[:2]
    verdict = worst = largest
    if largest == _COMPUTING and phases[second] / step >= _NOTABLE:
        verdict, worst = f"{largest}, and then {second}", second
    if worst == _EXTENSIONS:
        advice = _advice_on_extensions(extensions or {}, phases[worst])
    else:
        advice = _advice(worst, busy, replicas)
    line = f"A step took {step * 1e3:,.1f} ms ({parts}). Bottleneck: {verdict}; {advice}."
    return f"{line} {replicas.stepper.supervisor.replay.sentence}".rstrip()


def _phases(seconds: Mapping[str, float], busy: list[float], extensions: float) -> dict[str, float]:
    """The seconds that each phase adds to an iteration."""
    quickest = min(busy) or max(busy)  # a device with no examples holds nobody up
    in_passes = {
        _CONVERTING: seconds.get("convert", 0.0),
        _COMPUTING: quickest,
        _WAITING: max(busy) - quickest,
        "exchange": seconds.get("reduce", 0.0),
    }
    between = {_DATA: seconds.get("data", 0.0), "update": seconds.get("update", 0.0)}
    counted = sum(in_passes.values()) + sum(between.values())
    iteration = seconds.get("iteration", counted)
    between[_EXTENSIONS] = max(iteration - counted, extensions)
    # A card works on at backward while the host is between two steps, and so hides some of that.
    shown = max(iteration - sum(in_passes.values()), 0.0) / (sum(between.values()) or 1.0)
    return in_passes | {name: own * min(shown, 1.0) for name, own in between.items()}


def _advice_on_extensions(extensions: Mapping[str, float], total: float) -> str:
    slowest = max(extensions, key=extensions.__getitem__, default="")
    if not slowest or extensions[slowest] < _NOTABLE * total:
        return "that is all that runs between two steps, checkpoints too; run it less often"
    return f"the slowest is {messages.quote(slowest)}; give it a rarer trigger"


def _advice(phase: str, busy: list[float], replicas: Replicas) -> str:
    devices, stepper = replicas.devices, replicas.stepper
    if phase == _DATA:
        return "try more loaders, such as --workers 8 (PrefetchIterator's n_workers=8)"
    if phase == _CONVERTING:
        return "move the converter's work into the data set, where the loaders share it"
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
    if not any(map(is_gpu, devices)):
        return "that is as it should be on a CPU"
    return "that is as it should be; try more --devices"
