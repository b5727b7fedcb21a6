"""The first replica's part in synchronised BatchNorm: it adds up everybody's sums."""

from __future__ import annotations

import numpy as np

from chainer_mgpu._runtime.ranks import Ranks
from chainer_mgpu.parallel.failures import CannotSynchronise
from chainer_mgpu.parallel.replica.sync_batchnorm import END_OF_STEP, SECOND_DERIVATIVE, Position
from chainer_mgpu.parallel.workers.connections import Connection
from chainer_mgpu.parallel.workers.messages import BatchNormSums


class BatchNormAdder:
    """For one step. ``connections`` lead to the workers that have examples in it."""

    def __init__(self, connections: list[Connection], ranks: Ranks, link_paths: list[str]) -> None:
        self._connections = connections
        self._ranks = ranks
        self._link_paths = link_paths

    def add_up(self, position: Position, values: np.ndarray) -> np.ndarray:
        return self._exchange([BatchNormSums(position, values)]).values

    def serve_others(self) -> None:
        """For a first replica that has no examples itself."""
        while self._exchange([]).position != END_OF_STEP:
            pass

    def _exchange(self, own: list[BatchNormSums]) -> BatchNormSums:
        local = own + [connection.receive(BatchNormSums) for connection in self._connections]
        parts = [sums for rank in self._ranks.gather("BatchNorm", local) for sums in rank]
        positions = list(dict.fromkeys(sums.position for sums in parts))
        if SECOND_DERIVATIVE in positions:
            raise CannotSynchronise("the loss takes a second derivative through it")
        if len(positions) > 1:
            a, b = map(self._describe, positions[:2])
            raise CannotSynchronise(f"one shard is at {a} while another is at {b}")
        total = BatchNormSums(positions[0], np.sum([sums.values for sums in parts], axis=0))
        for connection in self._connections:
            connection.send(total)
        return total

    def _describe(self, position: Position) -> str:
        phase, link = position
        return phase if link < 0 else f"{self._link_paths[link]} in {phase}"
