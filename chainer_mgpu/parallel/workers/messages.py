"""All that the first replica and a worker say to each other, besides a ``Failure``.

A message with an ``event`` is sent early, and holds once a card has reached that event. The other
card then waits for it in place of the host. Processes cannot share events.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import chainer
import numpy as np
from chainer.backends import cuda

from chainer_mgpu.errors import RunError
from chainer_mgpu.parallel.exchange.buckets import HostBuckets, Layout
from chainer_mgpu.parallel.failures import Failure
from chainer_mgpu.parallel.model import recurrent
from chainer_mgpu.parallel.model.cloning import Packed
from chainer_mgpu.parallel.replica.job import Job, Outcome
from chainer_mgpu.parallel.replica.sync_batchnorm import Position
from chainer_mgpu.parallel.sharding import Piece

T = TypeVar("T")
Sent_contra = TypeVar("Sent_contra", contravariant=True)
Received_co = TypeVar("Received_co", covariant=True)


@dataclass(frozen=True)
class Setup:
    """All that a worker needs to build its replica. It answers ``Finished``."""

    replica: int
    device: str
    model: Packed
    layout: Layout
    state: HostBuckets
    results: HostBuckets
    recurrent_state: recurrent.State
    is_process: bool
    avoids_cudnn: bool  # CuPy 13 has one handle for each card, and threads may not share it


@dataclass(frozen=True)
class Order:
    """One job. The worker answers with an ``Outcome``, and with ``Finished`` once it is idle."""

    job: Job  # without its callables, which follow
    func: Packed
    converter: Packed
    target: Packed
    thread_state: Packed
    edits: Packed
    loads_state: bool
    flags: list[tuple[bool, bool, bool]] | None  # None: as before
    observers: dict[int, str] | None  # names by link number; None: as before
    foreign_observers: dict[int, str] | None  # names by id; None: there is no reporter
    guard: chainer.FunctionHook | None
    checks_graph: bool
    pieces: list[Piece]
    inputs: HostBuckets | None = None  # where stacked pieces lie; None: as before
    sends_events: bool = False


@dataclass(frozen=True)
class WeightsReady:
    """A state bucket is on the host."""

    bucket: int
    event: cuda.Event | None = None


@dataclass(frozen=True)
class GradientsReady:
    """A worker's gradient bucket is on the host, or it has nothing for that bucket."""

    bucket: int
    has_gradient: bool
    event: cuda.Event | None = None


@dataclass(frozen=True)
class BatchNormSums:
    """A worker's part of a synchronised BatchNorm, or in answer the sum of all parts."""

    position: Position
    values: np.ndarray


@dataclass(frozen=True)
class Finished:
    """The worker is idle, and its persistent arrays are on the host."""

    seconds: dict[str, float]
    event: cuda.Event | None = None


@dataclass(frozen=True)
class TakeBack:
    """The last job will be run again, so the worker undoes what its forward has assigned."""


@dataclass(frozen=True)
class SendRecurrentState:
    """The worker answers ``RecurrentState``."""


@dataclass(frozen=True)
class RecurrentState:
    state: recurrent.State


ToWorker = Setup | Order | WeightsReady | BatchNormSums | TakeBack | SendRecurrentState
FromWorker = Outcome | GradientsReady | BatchNormSums | Finished | RecurrentState | Failure


class Channel(Protocol[Sent_contra, Received_co]):
    """One end of a line. ``receive`` raises ``Cancelled`` once that is closed."""

    def send(self, message: Sent_contra) -> None: ...

    def receive(self) -> Received_co: ...


def expect(kind: type[T], message: Any) -> T:
    if not isinstance(message, kind):
        raise RunError(
            f"got the message {type(message).__name__} in place of {kind.__name__}. This is a "
            "fault in chainer_mgpu. Start the program again to resume, and please report it."
        )
    return message
