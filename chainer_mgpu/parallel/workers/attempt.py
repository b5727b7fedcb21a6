"""One attempt at a step on a group: from sending the orders to the summed gradients."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from chainer_mgpu._cuda.devices import Array
from chainer_mgpu.parallel.exchange import persistents, transfer
from chainer_mgpu.parallel.exchange.reducer import Reducer, adds_on_card
from chainer_mgpu.parallel.exchange.rounds import Rounds
from chainer_mgpu.parallel.failures import NeedsInitialising
from chainer_mgpu.parallel.replica.job import Job, Outcome
from chainer_mgpu.parallel.replica.replica import Destinations
from chainer_mgpu.parallel.replica.reports import Report
from chainer_mgpu.parallel.sharding import Piece
from chainer_mgpu.parallel.workers.batchnorm_sums import BatchNormAdder
from chainer_mgpu.parallel.workers.group import Group
from chainer_mgpu.parallel.workers.messages import Finished


class Sums(NamedTuple):
    group: Group
    outcomes: list[Outcome]  # of all ranks
    flats: dict[int, Array] | None  # the gradient buckets; None: the variables have the gradients
    seconds: list[dict[str, float]]  # of this rank's replicas, by phase
    has_written: bool = False  # whether the replicas' persistents differ, BatchNorm's aside

    @property
    def reports(self) -> list[Report]:
        return [report for outcome in self.outcomes for report in outcome.reports]


class Attempt:
    """Making it sends each worker the job, its shard and the weights.

    On a single rank, ``shards`` may be the first replica's alone. The workers then rest.
    ``runs_ahead``: the attempt may end while the workers' cards are still at work.
    """

    def __init__(
        self,
        group: Group,
        job: Job,
        shards: list[list[Piece]],
        rounds: Rounds,
        loads_state: bool = True,
        runs_ahead: bool = False,
    ) -> None:
        first, pool = group.first, group.pool
        is_alone = len(shards) * rounds.ranks.size == 1
        overlap = job.overlap and len(group.layout.gradients) > 1 and not is_alone
        self._group = group
        self._job = dataclasses.replace(job, overlap=overlap)
        self._rounds = rounds
        self._reducer: Reducer | None = None
        self._own_flats: dict[int, Array] | None = None
        self._on_card = adds_on_card(first.device, rounds.ranks.size)
        self._own_persistents: list[Any] = []  # on the card, or else their downloads
        first.persistents.remember()
        if not is_alone:
            first.members.clear_gradients()  # so that the weights' buckets take their memory
            hosts = [group.own_hosts, *(results.flats for results in pool.results)]
            self._reducer = Reducer(
                group.layout, first.device, hosts, pool.threads, rounds, overlap
            )
            pool.pass_gradients_to(self._reducer)
        self._shards = group.staged(job, shards)
        group.send_orders(self._job, self._shards, loads_state, runs_ahead and overlap)
        if self._reducer is not None:
            self._reducer.start()

    def compute(self, meanwhile: Callable[[], None] | None = None) -> list[Outcome]:
        """Run the first replica, call ``meanwhile``, and wait for every forward pass to end."""
        group, job, (own, *others) = self._group, self._job, self._shards
        pairs = zip(group.pool.connections, others, strict=False)
        busy = [connection for connection, shard in pairs if shard]
        batchnorm = BatchNormAdder(busy, group.ranks, group.watcher.link_paths)
        if self._reducer is not None:
            destinations = Destinations(batchnorm.add_up, self._reducer.send_own)
        elif len(own) > 1 or job.is_scaled:
            self._own_flats = {}
            destinations = Destinations(batchnorm.add_up, self._keep_own)
        else:
            destinations = Destinations(batchnorm.add_up, None)
        group.first.compute(job, own, destinations)
        if job.sync_batchnorm and not own:
            batchnorm.serve_others()
        group.watcher.after_forward()
        if group.watcher.has_grown and (self._reducer is not None or len(own) != 1):
            raise NeedsInitialising
        if self._reducer is not None and self._on_card:
            self._own_persistents = group.first.persistents.read_to_merge()
        elif self._reducer is not None:
            self._own_persistents = group.first.persistents.download(group.own_hosts)
        if meanwhile is not None:
            meanwhile()
        outcome = group.first.outcome()
        return [outcome, *group.pool.receive_from_all(Outcome)] if others else [outcome]

    def reduce(self, outcomes: list[Outcome]) -> Sums:
        """Wait for the summed gradients, and merge the persistents. The workers are then idle."""
        group, pool = self._group, self._group.pool
        group.ends.confirm()  # of the step before, which is long over
        if self._reducer is None:
            self._rounds.gather(None, is_last=True)
            return Sums(group, outcomes, self._own_flats, [group.first.seconds()])
        flats = self._reducer.finish()
        finished = pool.receive_from_all(Finished)
        pool.pass_gradients_to(None)
        for outcome, message in zip(outcomes[1:], finished, strict=True):
            if message.event is not None:
                transfer.follow(message.event)
                group.ends.add(outcome.location, message.event)
        rows = self._persistents_by_replica()
        for outcome in outcomes:
            outcome.rank = group.ranks.rank
        everyone: list[tuple[Outcome, list[Array]]] = []
        for rank in self._rounds.gather(list(zip(outcomes, rows, strict=True)), is_last=True):
            everyone += rank
        has_written = self._merge_persistents(everyone)
        seconds = [group.first.seconds(), *(message.seconds for message in finished)]
        return Sums(group, [outcome for outcome, _ in everyone], flats, seconds, has_written)

    def _keep_own(self, k: int, flat: Any) -> None:
        if flat is not None and self._own_flats is not None:
            self._own_flats[k] = flat

    def _persistents_by_replica(self) -> list[list[Array]]:
        group, own = self._group, self._own_persistents
        rows = [results.flats[len(group.layout.gradients) :] for results in group.pool.results]
        if not self._on_card:
            return [[download.wait() for download in own], *rows]
        device = group.first.device
        return [own, *([transfer.on_device(host, device) for host in row] for row in rows)]

    def _merge_persistents(self, everyone: list[tuple[Outcome, list[Array]]]) -> bool:
        first = self._group.first
        n_examples = [outcome.n_examples for outcome, _ in everyone if outcome.n_examples]
        rows = [row for outcome, row in everyone if outcome.n_examples]
        has_written = first.persistents.differ_outside_batchnorm(rows)
        merged = []
        for own, flats in zip(self._own_persistents, zip(*rows, strict=True), strict=True):
            mean = persistents.average(flats, n_examples)
            if not self._on_card:
                own.host[...] = mean  # which is pinned
                mean = transfer.on_device(own.host, first.device)
            merged.append(mean)
        if merged:
            first.persistents.write(merged)
        return has_written
