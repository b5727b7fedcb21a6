"""One step, from a batch to its gradient on the user's model. ``retries`` and ``ways`` wrap it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import chainer
import numpy as np

from chainer_mgpu._cuda.devices import Array
from chainer_mgpu.errors import DivergenceError
from chainer_mgpu.parallel.batch import Batch
from chainer_mgpu.parallel.exchange import gradients
from chainer_mgpu.parallel.exchange.rounds import Rounds
from chainer_mgpu.parallel.options import Loss
from chainer_mgpu.parallel.replica import reports
from chainer_mgpu.parallel.replica.job import Job, Outcome
from chainer_mgpu.parallel.replica.terms import LOSS
from chainer_mgpu.parallel.workers.attempt import Attempt, Sums
from chainer_mgpu.parallel.workers.supervisor import Supervisor

Peek = Callable[[], list[Any] | None]  # the next step's examples, if they are known yet


class Accepted(NamedTuple):
    """An attempt that stands."""

    sums: Sums
    known: dict[str, float]  # the whole batch's loss and reported values, where rules give them
    divisor: float = 1.0  # of the summed gradients, besides the loss scale


@dataclass
class StepResult:
    loss: float
    is_finite: bool = True  # false after an overflow under a loss scale
    wide_gradients: dict[int, Array] = field(default_factory=dict)
    seconds: list[dict[str, float]] = field(default_factory=list)  # by replica and phase


def take_step(
    supervisor: Supervisor,
    rounds: Rounds,
    job: Job,
    batch: Batch,
    micro_batch: int | None,
    peek: Peek | None,
) -> Sums:
    def stage_ahead() -> None:
        if peek is not None and group.stages_inputs(job) and not job.skips_backward:
            group.stage_ahead(batch.divide(peek() or [], micro_batch))

    shards = batch.shard(micro_batch)
    with supervisor.running(job, batch.examples) as group:
        job = supervisor.replay.before_step(job)
        attempt = Attempt(group, job, shards, rounds, runs_ahead=True)  # weights travel in forward
        outcomes = attempt.compute(stage_ahead)  # gradients travel in backward
        supervisor.mode.after_passes(supervisor.device)
        supervisor.replay.after_passes(outcomes)
        return attempt.reduce(outcomes)


def finish_step(accepted: Accepted, loss: Loss, may_skip: bool) -> StepResult:
    """Assign the gradients and report. ``may_skip``: a loss that is not finite is no error."""
    sums, known, _ = accepted
    group = sums.group
    value = known[LOSS] if LOSS in known else reports.whole_loss(sums.reports, loss.is_summed)
    result = StepResult(value, seconds=sums.seconds)
    with group.pool.working():
        _assign(accepted, loss, result)
        observation = group.first.take_merged(reports.merge(sums.reports, loss.adds_up, known))
    if not math.isfinite(value):
        group.first.persistents.restore()
        if not may_skip:
            raise _diverged(sums.outcomes, group.ranks.rank)
        result.is_finite = False
    chainer.report(observation)
    return result


def _assign(accepted: Accepted, loss: Loss, result: StepResult) -> None:
    sums, first = accepted.sums, accepted.sums.group.first
    if sums.flats is None:  # one forward pass on one device has left the gradients in place
        return
    if loss.scale is not None or accepted.divisor != 1:
        gradients.divide(sums.flats, accepted.divisor * (loss.scale or 1))
    is_finite = loss.scale is None or gradients.are_finite(sums.flats, first.device)
    has_gradient = np.any([outcome.has_gradient for outcome in sums.outcomes], axis=0)
    result.wide_gradients = gradients.assign(first.members, first.layout, sums.flats, has_gradient)
    result.is_finite = bool(is_finite)  # last, as it waits for the card


def _diverged(outcomes: list[Outcome], own_rank: int) -> DivergenceError:
    for outcome in outcomes:
        for report in outcome.reports:
            if report.weight and not math.isfinite(report.loss or 0):
                where = str(outcome.location)
                if outcome.rank != own_rank:
                    where += f" of rank {outcome.rank}"
                return DivergenceError(f"{where}: the loss is {report.loss}. {_ADVICE}")
    return DivergenceError(f"The shards' losses add up to infinity. {_ADVICE}")


_ADVICE = (
    "The run stops with the weights as they were before this step. Lower the learning rate or add "
    "a warm-up, and check the batch for NaN and for labels out of range."
)
