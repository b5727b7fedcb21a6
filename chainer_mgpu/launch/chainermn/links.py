"""BatchNorm over the batches of all ranks."""

from __future__ import annotations

import copy
from typing import Any

import chainer


class MultiNodeBatchNormalization(chainer.links.BatchNormalization):
    def __init__(
        self, size: Any, comm: Any, *args: Any, communication_backend: str = "auto", **kwargs: Any
    ) -> None:
        super().__init__(size, *args, **kwargs)
        self.comm = comm

    def forward(self, x: Any, finetune: bool = False) -> chainer.Variable:
        if not chainer.config.train:
            return super().forward(x, finetune=finetune)
        # Late, because every import of ChainerCV imports this module.
        from chainer_mgpu.parallel.between_ranks import normalise_over_ranks

        return normalise_over_ranks(self, self.comm.mpi_comm, x, finetune)


def create_mnbn_model(link: chainer.Link, comm: Any, communication_backend: str = "auto") -> Any:
    """A copy of ``link`` in which every BatchNorm is over all ranks."""
    copies: dict[int, Any] = {}
    for child in link.links():
        if type(child) is chainer.links.BatchNormalization:
            copies[id(child)] = ours = object.__new__(MultiNodeBatchNormalization)
            ours.__dict__.update(copy.deepcopy(vars(child), copies), comm=comm)
    return copy.deepcopy(link, copies)
