"""What a replica is asked to do, and what it answers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import chainer
import numpy as np
from chainer.backend import Device
from chainer.dataset import convert

from chainer_mgpu.parallel.failures import Location
from chainer_mgpu.parallel.replica.reports import Report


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
    sync_batchnorm: bool = False
    overlap: bool = False
    is_scaled: bool = False  # by a loss scale
    timed: bool = False
    input_device: Device | None = None  # None: the replica's own

    def run(self, examples: list[Any], device: Device) -> Any:
        if self.kind == "map":
            return self.call((self.target, examples))
        device = self.input_device or device
        with chainer.using_config("_through_host", True):  # the data set may lie on another card
            inputs = convert._call_converter(self.converter, examples, device)
        return self.call(inputs)

    def call(self, inputs: Any) -> Any:
        # A static graph records buffers of its own, which no replica could take over.
        with chainer.using_config("use_static_graph", False):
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

    @property
    def n_examples(self) -> int:
        return sum(report.n_examples for report in self.reports)
