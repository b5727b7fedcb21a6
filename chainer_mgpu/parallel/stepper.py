"""The seeds, choices and workers of a run, behind ``Replicas``, the updater and the evaluator."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import math
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

import chainer
from chainer.backend import Device

from chainer_mgpu._cuda.checks.cudnn import prepare_gpus
from chainer_mgpu._cuda.devices import describe, is_gpu
from chainer_mgpu._runtime import messages
from chainer_mgpu._runtime.power import keep_full_speed
from chainer_mgpu._runtime.ranks import Ranks
from chainer_mgpu._runtime.seeds import derive_seed
from chainer_mgpu._runtime.serializing import optional
from chainer_mgpu.errors import InputError
from chainer_mgpu.parallel import sharding
from chainer_mgpu.parallel.batch import Batch
from chainer_mgpu.parallel.divided import interception
from chainer_mgpu.parallel.model import closures, recurrent
from chainer_mgpu.parallel.options import Loss, Options
from chainer_mgpu.parallel.replica import randomness
from chainer_mgpu.parallel.replica.job import Job
from chainer_mgpu.parallel.replica.models_generators import ModelsGenerators
from chainer_mgpu.parallel.retries import Retries
from chainer_mgpu.parallel.step import Accepted, Peek, StepResult, finish_step
from chainer_mgpu.parallel.ways import WHOLE_LOSS, Ways
from chainer_mgpu.parallel.workers.supervisor import Supervisor

_MOST_SKIPPED_STEPS = 10  # in a row. More are a divergence, and no bad batches.


class Stepper:
    """Takes steps, and runs jobs with no gradient, on one model's replicas.

    Attributes:
        n_calls: How often this object was asked for a step.
        seed: With ``n_steps``, it decides every random number that a replica draws.
        is_split: Whether a batch is divided between devices or ranks.
    """

    def __init__(self, model: chainer.Link, options: Options, ranks: Ranks) -> None:
        prepare_devices(options.devices)
        self.model = model
        self.options = options
        self.ranks = ranks
        self.is_split = len(options.devices) * ranks.size > 1
        self.supervisor = Supervisor(model, options, ranks)
        self.seed = ranks.gather("the start", randomness.seed_from_global_state())[0]
        self.n_steps = 0
        self.n_calls = 0
        self._n_inferences = 0  # since the last step
        self._retries = Retries(self.supervisor, options, ranks)
        self.ways = Ways(self.supervisor, options, ranks)
        self._forget_gpu_seed = randomness.seed_unseeded_gpu(options.devices[0], self.seed)
        self._overlaps = _can_overlap(options, ranks)
        self._seconds: dict[str, float] | None = None  # take_seconds turns the timing on
        self._accepted_func: object = None
        self._n_skipped = 0  # steps in a row whose loss was not finite
        links = self.supervisor.watch().members.links  # which moves the model
        own_seed = ModelsGenerators(links).state_seed()
        self._models_seed = self.seed if own_seed is None else own_seed
        self.supervisor.agree_on_weights()

    @interception.removed()
    def step(self, batch: Sequence[Any], loss: Loss, peek: Peek | None = None) -> StepResult:
        """Leave the gradient of ``batch`` on the model."""
        start = time.perf_counter()
        self.n_calls += 1
        self.accept(loss)
        examples, converter = sharding.as_examples(batch, loss.converter)
        job = Job(
            "backward",
            loss.func,
            converter,
            seed=derive_seed(self.seed, self.n_steps, self.ranks.rank),
            models_seed=self._seed_for_models_generators(),
            overlap=self._overlaps,
            is_scaled=loss.scale is not None,
            timed=self._seconds is not None,
            input_device=loss.input_device,
        )
        whole = Batch(examples, loss, self.options, self.ranks, self._retries.micro_batch)
        if not whole.sizes:
            raise InputError("The batch is empty. Give the iterator at least one example.")
        self.supervisor.mode.begin_step()
        accepted = self.ways.take(job, whole, functools.partial(self._retries.step, peek=peek))
        may_skip = loss.is_scale_dynamic and self._n_skipped < _MOST_SKIPPED_STEPS
        result = finish_step(accepted, loss, may_skip)
        self._n_skipped = 0 if math.isfinite(result.loss) else self._n_skipped + 1
        self.n_steps += 1
        self._n_inferences = 0
        self._record(time.perf_counter() - start, result.seconds)
        return result

    @interception.removed()
    def infer(
        self, job: Job, batch: Sequence[Any], loss: Loss | None = None, same_weights: bool = False
    ) -> Accepted:
        """Run a job with no gradient. ``same_weights``: nothing changed since the last one.

        With a ``loss``, what it reports is made to equal one device's values.
        """
        self._n_inferences += 1
        examples, converter = sharding.as_examples(batch, job.converter)
        job = dataclasses.replace(
            job,
            seed=derive_seed(self.seed, self.n_steps, self.ranks.rank, self._n_inferences),
            models_seed=self._seed_for_models_generators(self._n_inferences),
            converter=converter,
        )
        size = self._retries.evaluation_micro_batch
        whole = Batch(examples, loss or Loss(job.func, _nothing), self.options, Ranks(), size)
        run = functools.partial(self._retries.infer, same_weights=same_weights)
        return self.ways.take(job, whole, run) if loss else Accepted(run(job, whole), {})

    def accept(self, loss: Loss) -> None:
        """Refuse a loss that is seen to be wrong before any work."""
        if len(self.options.devices) > 1 and loss.func is not self._accepted_func:
            closures.refuse_named_model(loss.func, self.model)
        self._accepted_func = loss.func

    @contextlib.contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self._seconds is not None:
            self._seconds[phase] += time.perf_counter() - start

    def take_seconds(self) -> dict[str, float]:
        """The seconds by phase since the last call."""
        seconds, self._seconds = self._seconds or {}, collections.defaultdict(float)
        return dict(seconds)

    def serialize(self, serializer: chainer.AbstractSerializer) -> None:
        self.seed = int(optional(serializer, "seed", self.seed))
        self.n_steps = int(optional(serializer, "n_steps", self.n_steps))
        self._models_seed = int(optional(serializer, "models_seed", self._models_seed))
        self.ways.serialize(serializer)
        retries = self._retries
        chosen = retries.micro_batch if retries.halves else None
        chosen = int(optional(serializer, "micro_batch", chosen or 0))
        if retries.halves:
            retries.micro_batch = chosen or None
        if isinstance(serializer, chainer.Serializer):
            recurrent.save(serializer, self.supervisor.recurrent_states())
        else:
            index = str(optional(serializer, "recurrent", "[]"))
            self.supervisor.restart(recurrent.load(serializer, index))

    def close(self) -> None:
        supervisor = self.supervisor
        try:
            if supervisor.is_running:
                supervisor.ends.confirm()
            if supervisor.given_copies and supervisor.is_running:
                self.infer(Job("map", _nothing), [])  # the user's own copies get the last weights
            supervisor.restart(supervisor.recurrent_states())
        finally:
            supervisor.close()
            self.ways.close()
            self._forget_gpu_seed()

    def _seed_for_models_generators(self, *keys: int) -> int | None:
        if not self.is_split:
            return None
        return derive_seed(self._models_seed, self.n_steps, self.ranks.rank, *keys)

    def _record(self, seconds: float, by_replica: list[dict[str, float]]) -> None:
        if self.ways.last not in WHOLE_LOSS:  # processes would only rest
            self.supervisor.mode.record(seconds)
        if self._seconds is None:
            return
        for index, phases in enumerate(by_replica):
            for phase in ("forward", "backward"):
                self._seconds[f"{phase}/{index}"] += phases.get(phase, 0.0)
        self._seconds["convert"] += max(phases.get("convert", 0.0) for phases in by_replica)
        slowest = max(sum(phases.values()) for phases in by_replica)
        self._seconds["reduce"] += max(seconds - slowest, 0.0)


def prepare_devices(devices: list[Device]) -> None:
    keep_full_speed()
    gpus = [device for device in devices if is_gpu(device)]
    for device, n in collections.Counter(gpus).items():
        if n > 1:
            messages.warn(
                f"{n} replicas share {describe(device)}. That is a good test, but no faster than "
                "one. For speed, name each card once.",
                stacklevel=4,
            )
    if gpus:
        prepare_gpus(sorted({device.device.id for device in gpus}))


def _can_overlap(options: Options, ranks: Ranks) -> bool:
    if not options.overlap or ranks.size == 1:
        return options.overlap
    mpi = sys.modules.get("mpi4py.MPI")  # the exchange thread calls it
    return mpi is None or mpi.Query_thread() >= mpi.THREAD_SERIALIZED


def _nothing(model: chainer.Link, examples: list[Any]) -> None:
    return None
