"""The first replica, on the caller's thread, and its workers, for one shape of the model.

A group that has failed is closed and never used again, so nothing has to be put back in order.
"""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import chainer
import numpy as np
from chainer.backend import Device
from chainer.backends import cuda
from chainer.dataset import concat_examples

from chainer_mgpu._cuda.devices import is_gpu
from chainer_mgpu._runtime.ranks import Ranks
from chainer_mgpu.parallel.exchange import transfer
from chainer_mgpu.parallel.exchange.broadcaster import Broadcaster
from chainer_mgpu.parallel.exchange.buckets import HostBuckets, Layout
from chainer_mgpu.parallel.exchange.staging import Stage
from chainer_mgpu.parallel.model import recurrent
from chainer_mgpu.parallel.model.cloning import Packer
from chainer_mgpu.parallel.model.members import Place, specs_of
from chainer_mgpu.parallel.model.watcher import Edit, Watcher
from chainer_mgpu.parallel.replica.job import Job, Outcome
from chainer_mgpu.parallel.replica.replica import Destinations, Replica
from chainer_mgpu.parallel.sharding import Piece
from chainer_mgpu.parallel.workers.messages import (
    Finished,
    RecurrentState,
    SendRecurrentState,
    TakeBack,
    WeightsReady,
)
from chainer_mgpu.parallel.workers.orders import OrderWriter
from chainer_mgpu.parallel.workers.pool import Launch, Pool
from chainer_mgpu.parallel.workers.step_ends import StepEnds


class Group:
    """Every method but ``close`` runs inside ``pool.working()``.

    Attributes:
        edits: What the user has changed in the model since the workers last heard.
    """

    def __init__(
        self, watcher: Watcher, devices: Sequence[Device], ranks: Ranks, ends: StepEnds
    ) -> None:
        members = watcher.members
        self.watcher = watcher
        self.layout = Layout(specs_of(members.arrays()), len(members.variables))
        self.first = Replica(0, devices[0], members, self.layout)
        self.pool = Pool(devices)
        self.ranks = ranks
        self.ends = ends
        self.edits: list[Edit] = []
        self._devices = devices
        self._own_results: HostBuckets | None = None
        self._stages: dict[int, Stage] = {}
        self._shares_events = False
        self._has_sent_weights = False
        self._has_workers_in_job = False
        self._unsent_edits: dict[Place, Edit] = {}

    def start(self, launch: Launch) -> None:
        device = self.first.device
        for index, other in enumerate(self._devices):
            if is_gpu(other):
                self._stages[index] = Stage(other, shared=launch.in_processes and index > 0)
        is_one_process = not launch.in_processes and self.ranks.size == 1
        self._shares_events = is_one_process and all(map(is_gpu, self._devices))
        if is_gpu(device) and self.ranks.size > 1:
            self._own_results = HostBuckets(self.layout.result_forms(), shared=False)
            self._own_results.pin(device)
        if len(self._devices) > 1:
            packer = Packer(self.first.members, device, launch.in_processes)
            self._orders = OrderWriter(packer)
            self.pool.start(packer, self.layout, launch)
            self._broadcaster = Broadcaster(self.layout, device, self.pool.state.flats)

    def stage_ahead(self, shards: list[list[list[Any]]]) -> None:
        """Stack the next step's examples, while the cards are busy."""
        self._stack(shards, is_ahead=True)

    def infer(self, job: Job, shards: list[list[Piece]], same_weights: bool) -> list[Outcome]:
        self.send_orders(job, shards, not (same_weights and self._has_sent_weights))
        self.first.compute(job, shards[0], Destinations(None, None))
        self.watcher.after_forward()
        outcomes = [self.first.outcome()]
        if len(shards) > 1:
            outcomes += self.pool.receive_from_all(Outcome)
            self.pool.receive_from_all(Finished)
        return outcomes

    def take_back(self) -> None:
        """Leave no trace of the job that has just ended, but for the gradients."""
        self.first.take_back()
        self.watcher.after_forward()  # so that none of it is taken for the user's edit
        if self._has_workers_in_job:
            self.pool.send_to_all(TakeBack())

    def recurrent_states(self) -> list[recurrent.State]:
        self.pool.send_to_all(SendRecurrentState())
        return [message.state for message in self.pool.receive_from_all(RecurrentState)]

    def close(self) -> None:
        self.pool.close()
        self.first.recordings.drop()
        for stage in self._stages.values():
            stage.close()
        if self._own_results is not None:
            self._own_results.close()

    @property
    def own_hosts(self) -> list[np.ndarray] | None:
        return self._own_results.flats if self._own_results else None

    def send_orders(
        self, job: Job, shards: list[list[Piece]], loads_state: bool, runs_ahead: bool = False
    ) -> None:
        """The workers hear of nothing if ``shards`` has only the first replica's."""
        first, connections = self.first, self.pool.connections
        reporters = chainer.reporter._get_reporters()
        first.reporter = reporters[-1] if reporters else None
        for edit in self.edits:
            first.models_generators.look_in((edit.link, edit.name), edit.value)
            self._unsent_edits[edit.link, edit.name] = edit
        self._has_workers_in_job = len(shards) > 1
        if not self._has_workers_in_job:
            self._has_sent_weights = False
            return
        edits, self._unsent_edits = list(self._unsent_edits.values()), {}
        order = self._orders.write(job, edits, first.reporter, loads_state)
        sends_events = self._shares_events and runs_ahead
        if job.kind == "backward" and is_gpu(first.device) and not loads_state:
            # Waiting for weights is what keeps a worker from overwriting results still in use.
            transfer.mark().synchronize()
        for index, connection in enumerate(connections, 1):
            block = self._stages[index].block if index in self._stages else None
            inputs = self._orders.if_changed(f"inputs of {index}", block)
            connection.send(
                dataclasses.replace(
                    order, pieces=shards[index], inputs=inputs, sends_events=sends_events
                )
            )
        if loads_state:
            self._has_sent_weights = True
            threads = self.pool.threads if job.overlap else None
            self._broadcaster.start(
                first.members.arrays(), self._tell_weights_ready, threads, sends_events
            )

    def stages_inputs(self, job: Job) -> bool:
        """Whether the GPUs' examples are stacked here, in place of Chainer's default converter."""
        goes_elsewhere = job.input_device not in (None, self.first.device)
        return bool(self._stages) and job.converter is concat_examples and not goes_elsewhere

    def staged(self, job: Job, shards: list[list[Piece]]) -> list[list[Piece]]:
        """``shards``, with stacked examples where that is possible."""
        if not self.stages_inputs(job):
            return shards
        start = time.perf_counter()
        self._stack([[piece.examples for piece in shard] for shard in shards], is_ahead=False)
        self.first.stacking_seconds = time.perf_counter() - start
        shards = list(shards)
        for index, stage in self._stages.items():
            if stage.stacked and index < len(shards):
                pairs = zip(shards[index], stage.stacked, strict=True)
                shards[index] = [piece._replace(examples=stacked) for piece, stacked in pairs]
        if 0 in self._stages:
            self.first.inputs.block = self._stages[0].block
        return shards

    def _tell_weights_ready(self, k: int, event: cuda.Event | None) -> None:
        self.pool.send_to_all(WeightsReady(k, event))

    def _stack(self, shards: list[list[list[Any]]], is_ahead: bool) -> None:
        tasks = []  # one for each card, as waking a thread costs more than a small column
        for index, stage in self._stages.items():
            if copies := stage.plan(shards[index] if index < len(shards) else [], is_ahead):
                tasks.append(functools.partial(_call_all, copies))
        if tasks:
            self.pool.threads.spread(tasks, sum(stage.n_bytes for stage in self._stages.values()))


def _call_all(calls: list[Callable[[], object]]) -> None:
    for call in calls:
        call()
