"""Take each step in the first way that gives one device's result, and say which that is."""

from __future__ import annotations

import dataclasses
import functools
import json
from typing import Any

import chainer

from chainer_mgpu._runtime import messages
from chainer_mgpu._runtime.ranks import Ranks
from chainer_mgpu._runtime.serializing import optional
from chainer_mgpu.errors import InputError
from chainer_mgpu.parallel.batch import Batch
from chainer_mgpu.parallel.batchnorm_choice import BatchNormChoice
from chainer_mgpu.parallel.divided.divider import Divider
from chainer_mgpu.parallel.divided_loss import (
    BESIDE_THE_LOSS,
    BY_COUNT,
    BY_EXAMPLES,
    BY_TERM,
    DividedLoss,
    Run,
)
from chainer_mgpu.parallel.failures import LoneValue, NotExact, TooMuchForOneDevice, WritesWeights
from chainer_mgpu.parallel.model import closures
from chainer_mgpu.parallel.options import Loss, Options
from chainer_mgpu.parallel.probe import Probe, tolerance_for
from chainer_mgpu.parallel.replica.job import Job
from chainer_mgpu.parallel.step import Accepted
from chainer_mgpu.parallel.weighting import Weighting
from chainer_mgpu.parallel.workers.supervisor import Supervisor

# In the order in which a run moves through them. The last is not exact.
DIVIDED_LOSS, DIVIDED_NETWORK = "divided loss", "divided network"
ONE_DEVICE, AVERAGE = "one device", "average"
WHOLE_LOSS = (DIVIDED_NETWORK, ONE_DEVICE)  # the first device computes the whole batch's

_REASONS = {
    BY_EXAMPLES: "the loss is a mean over the examples",
    BY_COUNT: "the loss is a sum over the examples, divided at most by a count that adds up",
    BY_TERM: "the loss's terms have counts that add up, which a forward pass finds first",
}


@dataclasses.dataclass
class _Choice:
    """For one function."""

    divided: DividedLoss
    way: str = DIVIDED_LOSS
    cause: str = ""  # as ``NotExact`` has it
    has_waited: bool = False  # for a forward that sets weights from its first batch
    said: Any = None


class Ways:
    """Holds a choice for each function that is trained or evaluated.

    Attributes:
        last: The way of the last step.
    """

    def __init__(self, supervisor: Supervisor, options: Options, ranks: Ranks) -> None:
        self._supervisor = supervisor
        self._options = options
        self._ranks = ranks
        self._n_devices = sum(ranks.gather("the start", len(options.devices)))
        self._batchnorm = BatchNormChoice(supervisor, options)
        self._divider = Divider(options)
        self._choices: dict[str, _Choice] = {}
        self.last: str | None = None

    def take(self, job: Job, batch: Batch, run: Run) -> Accepted:
        """``run`` makes an attempt: at a step, or at an evaluation of the batch."""
        choice = self._choice(job, batch.loss)
        if job.kind == "backward":
            run = functools.partial(self._batchnorm.run, run)
        else:
            job = dataclasses.replace(job, reads_terms=batch.loss.shard_weight is None)
        before, accepted = dataclasses.replace(choice), None
        try:
            while accepted is None:
                reason, batch.factor = None, None
                if choice.way not in WHOLE_LOSS:
                    try:
                        accepted = self._divided(choice, job, batch, run)
                    except NotExact as error:
                        reason = error.with_traceback(None)
                accepted = accepted or self._undivided(choice, job, batch, run, reason)
        except BaseException:  # an error that every way has is no reason to leave the first
            vars(choice).update(vars(before))
            raise
        self._say(choice, job, batch, len(accepted.sums.reports))
        if job.kind == "backward":
            self.last = choice.way
        return accepted

    def weighting(self, job: Job, loss: Loss) -> Weighting:
        return self._choice(job, loss).divided.weighting

    def serialize(self, serializer: chainer.AbstractSerializer) -> None:
        self._batchnorm.serialize(serializer)
        if self._batchnorm.is_off:
            self._divider.options = dataclasses.replace(self._options, sync_batchnorm=False)
        self._divider.serialize(serializer)
        states = {}
        for key, own in self._choices.items():
            states[key] = [own.way, own.cause, own.has_waited, own.divided.state()]
        text = str(optional(serializer, "ways", json.dumps(states)))
        if isinstance(serializer, chainer.Deserializer):
            self._choices = {}
            for key, (*fields, state) in json.loads(text).items():
                self._choices[key] = _Choice(DividedLoss(state["tolerance"]), *fields)
                self._choices[key].divided.load(state)

    def close(self) -> None:
        self._divider.close()

    def _choice(self, job: Job, loss: Loss) -> _Choice:
        kind: Any = closures.kind_of(job.func)
        name = getattr(kind, "__qualname__", None) or f"{kind.co_name}:{kind.co_firstlineno}"
        key = f"{job.kind} {name} {loss.reduction}{' by weight' if loss.shard_weight else ''}"
        if key not in self._choices:
            self._choices[key] = _Choice(DividedLoss(tolerance_for(self._supervisor.model)))
        return self._choices[key]

    def _divided(self, choice: _Choice, job: Job, batch: Batch, run: Run) -> Accepted:
        loss, is_training = batch.loss, job.kind == "backward"
        if is_training:
            is_trusted = loss.reduction == "sum" or (loss.is_stated and not self._options.check)
        else:
            is_trusted = loss.shard_weight is not None
        if is_trusted or choice.way == AVERAGE:
            return Accepted(run(job, batch), {})
        is_divided = len(batch.sizes) > 1 or self._options.micro_batch == "auto"
        job = dataclasses.replace(
            job,
            reads_terms=is_divided or not is_training,
            reads_loss=is_divided and is_training and not loss.is_stated,
            is_divided=is_divided,
        )
        make_probe = functools.partial(self._probe, job, loss)
        if not (is_training or choice.divided.has_probed) and sum(batch.sizes) > 1:
            choice.divided.probe_reports(batch, make_probe)
        return choice.divided.take(job, batch, run, make_probe)

    def _undivided(
        self, choice: _Choice, job: Job, batch: Batch, run: Run, reason: NotExact | None
    ) -> Accepted | None:
        """Compute the whole batch's loss, or else choose the nearest to that and return None."""
        cause = choice.cause if reason is None else str(reason)
        tolerance = choice.divided.weighting.tolerance
        waits = isinstance(reason, WritesWeights) and not choice.has_waited
        is_passing = isinstance(reason, LoneValue) and bool(choice.said)  # as a short last batch
        sums, obstacle = None, "micro_batch forbids it"
        if batch.fits_one_pass or job.kind != "backward":
            job = dataclasses.replace(job, is_trial=reason is not None)
            self._divider.begin_step(job.seed)
            if len(self._options.devices) > 1 and not (waits or is_passing):
                job = dataclasses.replace(job, around_call=self._divider.dividing)
            try:
                sums = run(job, batch.whole())
            except TooMuchForOneDevice as failure:
                obstacle = f"it {failure}"
        if sums is not None:
            if waits:
                choice.has_waited, choice.divided = True, DividedLoss(tolerance)
            elif not is_passing and (reason or sum(batch.sizes) > 1):
                choice.way = DIVIDED_NETWORK if self._divider.has_divided else ONE_DEVICE
                choice.cause = cause
            return Accepted(sums, {})
        if isinstance(reason, LoneValue):
            raise InputError(cause)
        choice.cause = f"one device cannot take the whole batch ({obstacle}), and {cause}"
        if isinstance(reason, BESIDE_THE_LOSS):
            choice.divided = DividedLoss(tolerance, is_lenient=True)
        else:
            choice.way = AVERAGE
        return None

    def _probe(self, job: Job, loss: Loss, examples: list[Any]) -> Probe:
        return Probe(self._supervisor.watch(), self._supervisor.device, job, loss, examples)

    def _say(self, choice: _Choice, job: Job, batch: Batch, n_passes: int) -> None:
        is_training = job.kind == "backward"
        state = (
            choice.way,
            choice.cause,
            choice.divided.start,
            is_training and self._batchnorm.sentence,
        )
        sentences = []
        if state != choice.said and (choice.cause or (is_training and n_passes > 1)):
            sentences.append(self._describe(choice, job, batch.loss))
            if is_training and choice.way == DIVIDED_NETWORK:
                sentences.append(self._divider.batchnorm_sentence)
            elif is_training and choice.way != ONE_DEVICE:
                sentences.append(self._batchnorm.sentence)
            choice.said = state
        if is_training and batch.n_idle and self.last is None and choice.way != ONE_DEVICE:
            sentences.append(
                f"A batch of {sum(batch.sizes)} leaves {batch.n_idle} of the {self._n_devices} "
                "devices idle. Use a larger batch, or fewer devices."
            )
        if sentences and self._ranks.rank == 0:
            messages.note(" ".join(filter(None, sentences)))

    def _describe(self, choice: _Choice, job: Job, loss: Loss) -> str:
        what = "Each step" if job.kind == "backward" else "Validation"
        if job.kind == "backward" and choice.said:
            what = "From now on, each step"
        if choice.way == DIVIDED_NETWORK:
            fault, _, _ = choice.cause.partition(". To divide")
            return f"{what} {self._divider.describe_division()}, since {fault.rstrip('.')}."
        if choice.way == ONE_DEVICE:
            obstacles = self._divider.describe_obstacles()
            besides = f" No link can be shared either: {obstacles}." if obstacles else ""
            return f"{what} runs on one device, since {choice.cause}{besides}"
        parts = f"{self._n_devices} devices" if self._n_devices > 1 else "micro-batches"
        if choice.cause:
            verb = "averages over" if choice.way == AVERAGE else "is divided between"
            return f"{what} {verb} {parts}, and differs from one device's: {choice.cause}"
        if loss.reduction == "sum":
            return f"{what} adds up the gradients of {parts}, as Chainer's ParallelUpdater does."
        if loss.is_stated:
            return f"{what} is divided between {parts}."
        return f"{what} is divided between {parts}, since {_REASONS[choice.divided.start]}."
