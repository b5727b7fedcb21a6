"""The workers of a group and their host buckets: starting them, hearing of failures, closing."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import chainer
from chainer.backend import Device
from chainer.backends import cuda

from chainer_mgpu._cuda.devices import is_gpu
from chainer_mgpu.parallel.exchange import transfer
from chainer_mgpu.parallel.exchange.buckets import HostBuckets, Layout
from chainer_mgpu.parallel.exchange.host_threads import HostThreads
from chainer_mgpu.parallel.exchange.reducer import Reducer
from chainer_mgpu.parallel.failures import Cancel, Cancelled, Failure, Location, Retry
from chainer_mgpu.parallel.model import recurrent
from chainer_mgpu.parallel.model.cloning import Packer
from chainer_mgpu.parallel.workers.connections import (
    Connection,
    ProcessConnection,
    ThreadConnection,
)
from chainer_mgpu.parallel.workers.messages import Finished, GradientsReady, Setup, ToWorker

T = TypeVar("T")


class Launch(NamedTuple):
    """How to start the workers. The sequences begin with replica 1, and may be empty."""

    in_processes: bool
    blas_threads: int
    given_links: Sequence[Mapping[int, chainer.Link]]  # the user's own objects for the copies
    recurrent_states: Sequence[recurrent.State]


class Pool:
    """The first failure of any worker or of the exchange thread stops all of them.

    Attributes:
        state: The buckets through which the weights go out, once there are workers.
        results: Each worker's buckets, through which its results come back.
    """

    def __init__(self, devices: Sequence[Device]) -> None:
        self.connections: list[Connection] = []
        self.state = HostBuckets([], shared=False)
        self.results: list[HostBuckets] = []
        self._reducer: Reducer | None = None
        self.threads = HostThreads(self._run_in_background)
        self._devices = devices
        self._location = Location.of(0, devices[0])
        self._lock = threading.Lock()
        self._failure: Failure | None = None
        self._caller_hooks: dict[str, Any] | None = None

    def start(self, packer: Packer, layout: Layout, launch: Launch) -> None:
        devices, in_processes = self._devices, launch.in_processes
        self.state = HostBuckets(layout.state_forms(), in_processes)
        self.state.pin(devices[0])
        model = packer.pack_model({})
        for index, device in enumerate(devices[1:], 1):
            self.results.append(HostBuckets(layout.result_forms(), in_processes))
            self.results[-1].pin(devices[0])
            if not in_processes:  # a worker process pins for itself
                self.state.pin(device)
                self.results[-1].pin(device)
            self.connections.append(self._connect(index, launch))
        states = launch.recurrent_states
        if len(states) != len(self.connections):
            states = [{}] * len(self.connections)
        for index, connection in enumerate(self.connections, 1):
            shares_card = not in_processes and devices[index] in devices[:index]
            if launch.given_links:
                model = packer.pack_model(launch.given_links[index - 1])
            setup = Setup(
                replica=index,
                device=devices[index].name,
                model=model,
                layout=layout,
                state=self.state,
                results=self.results[index - 1],
                recurrent_state=states[index - 1],
                is_process=in_processes,
                avoids_cudnn=shares_card and cuda.has_cupy_cudnn,
            )
            connection.send(setup)
        self.receive_from_all(Finished)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Enter the first device, and raise another thread's failure here as soon as it happens."""
        hooks = chainer.get_function_hooks()
        try:
            with self._lock:
                self._caller_hooks = hooks
            if self._failure is not None:
                raise Cancelled
            with chainer.using_device(self._devices[0]):
                yield
            return
        except (Exception, Cancelled, Retry) as error:
            failure = self._failure or Failure.of(error, self._location)
        finally:
            with self._lock:
                self._caller_hooks = None
                hooks.pop(Cancel.name, None)
        raise failure.exception() from None

    def pass_gradients_to(self, reducer: Reducer | None) -> None:
        """``reducer`` gets the workers' ``GradientsReady``, and is cancelled by any failure."""
        self._reducer = reducer

    def send_to_all(self, message: ToWorker) -> None:
        for connection in self.connections:
            connection.send(message)

    def receive_from_all(self, kind: type[T]) -> list[T]:
        return [connection.receive(kind) for connection in self.connections]

    def close(self) -> None:
        """Afterwards no thread, process or stream uses the step's memory."""
        if self._reducer is not None:
            self._reducer.cancel()
        self.threads.close()
        for connection in self.connections:
            connection.close()
        transfer.drain(self._devices[0])
        self._reducer = None
        for host in (self.state, *self.results):
            host.close()

    def _connect(self, index: int, launch: Launch) -> Connection:
        device = self._devices[index]
        name = f"replica {index} on {Location.of(index, device).device}"
        on_gradients = functools.partial(self._on_gradients, index)
        if not launch.in_processes:
            return ThreadConnection(name, self._fail, on_gradients)
        needs_cuda = is_gpu(device) or is_gpu(self._devices[0])
        return ProcessConnection(name, self._fail, on_gradients, needs_cuda, launch.blas_threads)

    def _on_gradients(self, replica: int, message: GradientsReady) -> None:
        if (reducer := self._reducer) is not None:
            reducer.ready(replica, message.bucket, message.has_gradient, message.event)

    def _run_in_background(self, task: Callable[[], None]) -> None:
        try:
            with contextlib.suppress(Cancelled), chainer.using_device(self._devices[0]):
                task()
        except BaseException as error:
            self._fail(Failure.of(error, self._location))

    def _fail(self, failure: Failure) -> None:
        with self._lock:
            self._failure = self._failure or failure
            if self._caller_hooks is not None:
                self._caller_hooks[Cancel.name] = Cancel()
        if (reducer := self._reducer) is not None:
            reducer.cancel()
        for connection in self.connections:
            connection.interrupt()
