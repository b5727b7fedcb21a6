"""The life of a further replica, in a thread or a process."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from typing import Any

import chainer
import numpy as np
from chainer.backend import Device
from chainer.backends import cuda

from chainer_mgpu._cuda import memory
from chainer_mgpu._cuda.devices import Array, is_gpu
from chainer_mgpu._runtime.walker import ATOMS
from chainer_mgpu.parallel.exchange import transfer
from chainer_mgpu.parallel.exchange.broadcaster import Receiver
from chainer_mgpu.parallel.failures import Cancelled, Failure, Location
from chainer_mgpu.parallel.model import recurrent
from chainer_mgpu.parallel.model.cloning import Packed, unpack
from chainer_mgpu.parallel.model.copies import Copy
from chainer_mgpu.parallel.replica.replica import Destinations, Replica
from chainer_mgpu.parallel.replica.sync_batchnorm import Position
from chainer_mgpu.parallel.replica.thread_state import added
from chainer_mgpu.parallel.workers.messages import (
    BatchNormSums,
    Channel,
    Finished,
    FromWorker,
    GradientsReady,
    Order,
    RecurrentState,
    SendRecurrentState,
    Setup,
    TakeBack,
    ToWorker,
    WeightsReady,
    expect,
)


def serve(channel: Channel[FromWorker, ToWorker]) -> None:
    """Build a replica and work until the channel closes. Any failure is the last message."""
    with contextlib.suppress(Cancelled):
        setup = expect(Setup, channel.receive())
        device = chainer.get_device(setup.device)
        try:
            if is_gpu(device):
                device.use()
            with memory.capped(device):
                _Worker(setup, device, channel).work()
        except Cancelled:
            raise
        except BaseException as error:
            channel.send(Failure.of(error, Location.of(setup.replica, device)))


class _Worker:
    def __init__(self, setup: Setup, device: Device, channel: Channel[FromWorker, ToWorker]):
        self._setup = setup
        self._device = device
        self._channel = channel
        setup.state.pin(device)
        setup.results.pin(device)
        self._copy = Copy(setup.model, setup.layout.specs, device, setup.recurrent_state)
        # The copy's memory comes from the pool, and a side stream will be the first to write to it.
        transfer.drain(device)
        self._replica = Replica(setup.replica, device, self._copy.members, setup.layout)
        self._receiver = Receiver(
            setup.layout, device, setup.state.flats, self._copy, self._await_weights
        )
        self._copier = transfer.Copier(device, False)
        self._sends_events = False
        self._ready_weights: dict[int, cuda.Event | None] = {}
        self._in_flight: collections.deque[tuple[int, transfer.Download]] = collections.deque()
        self._unpacked: dict[str, tuple[Packed, Any]] = {}
        self._observers: dict[int, str] = {}

    def work(self) -> None:
        try:
            self._channel.send(Finished({}))
            while True:
                message = self._receive()
                if isinstance(message, SendRecurrentState):
                    self._channel.send(RecurrentState(recurrent.capture(self._copy.members)))
                elif isinstance(message, TakeBack):
                    self._replica.take_back()
                else:
                    self._carry_out(expect(Order, message))
        finally:
            transfer.drain(self._device)  # side streams may still use this object's arrays
            self._replica.recordings.drop()

    def _carry_out(self, order: Order) -> None:
        replica, hosts = self._replica, self._setup.results.flats
        self._catch_up(order)
        job = dataclasses.replace(
            order.job,
            func=self._unpack("func", order.func),
            converter=self._unpack("converter", order.converter),
            target=self._unpack("target", order.target),
        )
        thread_state = unpack(order.thread_state, self._device, replica.members)
        guards = {order.guard.name: order.guard} if order.guard else {}
        self._copier = transfer.Copier(self._device, job.overlap)
        self._sends_events = order.sends_events
        if order.loads_state:
            self._receiver.start(job.overlap)
        with thread_state.entered(), added(chainer.get_function_hooks(), guards):
            if self._setup.avoids_cudnn:
                chainer.config.use_cudnn = "never"
            destinations = Destinations(
                self._add_up, self._send_gradients, hosts, self._receiver.recorded
            )
            replica.compute(job, order.pieces, destinations)
        self._receiver.finish()
        self._ready_weights.clear()
        if job.kind == "backward":
            replica.persistents.download(hosts)
        self._channel.send(replica.outcome())
        self._finish()

    def _finish(self) -> None:
        """The first replica may then overwrite the state buckets."""
        event = None
        if self._sends_events:
            self._copier.await_downloads()  # so that their sources may go back to the pool
            self._in_flight.clear()
            event = transfer.mark()
        else:
            while self._in_flight:
                self._retire_oldest()
            if is_gpu(self._device):
                transfer.mark().synchronize()
        self._channel.send(Finished(self._replica.seconds(), event))

    def _catch_up(self, order: Order) -> None:
        replica, members = self._replica, self._copy.members
        edits = unpack(order.edits, self._device, members)
        self._copy.apply(edits)
        for edit in edits:
            replica.models_generators.look_in((edit.link, edit.name), edit.value)
            if type(edit.value) not in ATOMS:  # an array that was edited in place is a new one here
                replica.recordings.drop()
        if order.flags is not None:
            members.set_flags(order.flags)
        if order.observers is not None:
            self._observers = {id(members.links[i]): name for i, name in order.observers.items()}
        replica.checks_graph = order.checks_graph
        replica.reporter = None
        if order.foreign_observers is not None:
            replica.reporter = chainer.Reporter()
            replica.reporter._observer_names = order.foreign_observers | self._observers
        if order.inputs is not None:
            if self._setup.is_process and replica.inputs.block is not None:
                replica.inputs.block.close()
            replica.inputs.block = order.inputs
            order.inputs.pin(self._device)

    def _unpack(self, role: str, packed: Packed) -> Any:
        """Keep a callable while it is the same: a converter may hold buffers."""
        kept = self._unpacked.get(role)
        if kept is None or not kept[0].is_same_as(packed):
            kept = self._unpacked[role] = packed, unpack(packed, self._device, self._copy.members)
        return kept[1]

    def _receive(self) -> ToWorker:
        """The next message but for ``WeightsReady``, which may come at any time."""
        while isinstance(message := self._channel.receive(), WeightsReady):
            self._ready_weights[message.bucket] = message.event
        return message

    def _await_weights(self, k: int) -> cuda.Event | None:
        while k not in self._ready_weights:
            message = expect(WeightsReady, self._channel.receive())
            self._ready_weights[message.bucket] = message.event
        return self._ready_weights[k]

    def _add_up(self, position: Position, values: np.ndarray) -> np.ndarray:
        self._channel.send(BatchNormSums(position, values))
        return expect(BatchNormSums, self._receive()).values

    def _send_gradients(self, k: int, flat: Array | None) -> None:
        if flat is None:
            self._channel.send(GradientsReady(k, False))
        else:
            download = self._copier.download(flat, self._setup.results.flats[k])
            self._in_flight.append((k, download))
            if self._sends_events:
                self._channel.send(GradientsReady(k, True, download.event))
        while self._in_flight and self._in_flight[0][1].is_done():
            self._retire_oldest()

    def _retire_oldest(self) -> None:
        k, download = self._in_flight[0]
        download.wait()
        self._in_flight.popleft()
        if not self._sends_events:
            self._channel.send(GradientsReady(k, True))
