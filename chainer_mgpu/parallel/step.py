"""One step, from a batch to its gradient on the user's model. ``retries`` wraps it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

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
from chainer_mgpu.parallel.workers.attempt import Attempt, Sums
from chainer_mgpu.parallel.workers.group import Group
from chainer_mgpu.parallel.workers.supervisor import Supervisor

Peek = Callable[[], list[Any] | None]  # the next step's examples, if they are known yet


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
) -> StepResult:
    shards = batch.shard(micro_batch)
    with supervisor.running(job, batch.examples) as group:
        attempt = Attempt(group, job, shards, rounds)  # weights travel while forward runs
        outcomes = attempt.compute()  # gradients travel while backward runs
        supervisor.mode.after_passes(supervisor.device)
        if peek is not None and group.stages_inputs(job):
            group.stage_ahead(batch.divide(peek() or [], micro_batch))
        sums = attempt.reduce(outcomes)
        result = _assign(group, sums, batch.loss)
        observation = _report(group, sums, batch.loss)
    if not math.isfinite(result.loss):
        supervisor.restore_persistents()
        raise _diverged(sums.outcomes, group.ranks.rank)
    chainer.report(observation)
    return result


def _assign(group: Group, sums: Sums, loss: Loss) -> StepResult:
    result = StepResult(reports.whole_loss(sums.reports, loss.is_summed), seconds=sums.seconds)
    if sums.flats is None:  # one forward pass on one device has left the gradients in place
        return result
    if loss.scale is not None:
        result.is_finite = gradients.unscale(sums.flats, loss.scale, group.first.device)
    has_gradient = np.any([outcome.has_gradient for outcome in sums.outcomes], axis=0)
    members = group.first.members
    result.wide_gradients = gradients.assign(members, group.layout, sums.flats, has_gradient)
    return result


def _report(group: Group, sums: Sums, loss: Loss) -> dict[str, Any]:
    return group.first.take_merged(reports.merge(sums.reports, loss.adds_up))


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
