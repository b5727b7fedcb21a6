"""What a replica is asked to do, and what it answers."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal

import chainer
import numpy as np
from chainer.backend import Device
from chainer.dataset import convert

from chainer_mgpu.parallel.failures import Location
from chainer_mgpu.parallel.replica.reports import Report
from chainer_mgpu.parallel.replica.terms import Lead


@dataclass(frozen=True)
class Job:
    """One round of work, the same for all replicas.

    ``"backward"`` and ``"forward"`` call ``func`` on what ``converter`` makes of each piece.
    ``"map"`` calls ``func(target, examples)``.
    """

    kind: Literal["backward", "forward", "map"]
    func: Any
    converter: Callable[..., Any] | None = None
    target: chainer.Link | None = None
    seed: int = 0
    models_seed: int | None = None  # for the generators that the model holds; None: leave them
    holds_noise_still: bool = False  # in the probe
    reads_terms: bool = False  # of the reported values
    reads_loss: bool = False  # and of the loss
    is_divided: bool = False  # whether one pass over the whole batch is still left to try
    is_trial: bool = False  # whether this is that pass, and its failure is no error
    lead: Lead | None = None  # what each piece's factor is multiplied by
    skips_backward: bool = False
    sync_batchnorm: bool = False
    batchnorm_is_auto: bool = False
    overlap: bool = False
    is_scaled: bool = False  # by a loss scale
    timed: bool = False
    replay: int | None = None  # recordings made under this number still hold; None: run eagerly
    input_device: Device | None = None  # None: the replica's own
    # What the first replica enters for the call. It is set when the network is divided.
    around_call: Callable[[], AbstractContextManager[None]] | None = None

    def run(self, examples: list[Any], device: Device) -> Any:
        return self.call(self.convert(examples, device))

    def convert(self, examples: list[Any], device: Device) -> Any:
        if self.kind == "map":
            return self.target, examples
        with chainer.using_config("_through_host", True):  # the data set may lie on another card
            return convert._call_converter(self.converter, examples, self.input_device or device)

    def call(self, inputs: Any) -> Any:
        # A static graph records buffers of its own, which no replica could take over.
        with chainer.using_config("use_static_graph", False), (self.around_call or nullcontext)():
            if isinstance(inputs, tuple):
                return self.func(*inputs)
            if isinstance(inputs, dict):
                return self.func(**inputs)
            return self.func(inputs)


@dataclass
class Outcome:
    location: Location
    has_gradient: np.ndarray  # for each variable
    reports: list[Report] = field(default_factory=list)
    results: list[Any] = field(default_factory=list)  # of "map"
    rank: int = 0
    has_batchnorm: bool = False  # whether one has trained, under "auto"
    is_replayed: bool = False
    why_eager: str = ""  # what keeps this replica from replaying
    settings: int = 0  # a digest of the numbers on the links

    @property
    def n_examples(self) -> int:
        return sum(report.n_examples for report in self.reports)
