"""``Replicas``: one model on several devices, for the updater and for custom loops."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import chainer
from chainer.backend import Device
from chainer.dataset import concat_examples

from chainer_mgpu._cuda.devices import DeviceSpec, parse_devices
from chainer_mgpu._runtime.ranks import Communicator, Ranks, refuse_under_per_device
from chainer_mgpu.errors import InputError
from chainer_mgpu.parallel.options import Loss, Options
from chainer_mgpu.parallel.replica.job import Job
from chainer_mgpu.parallel.sharding import ShardWeight, check_shares
from chainer_mgpu.parallel.stepper import Stepper


class Replicas:
    """Computes the gradient of a batch on several devices, and leaves it on ``model``.

    ``model`` moves to the first device and stays the only truth: before every call the other
    replicas take its weights and attributes. Any number of optimizers may update parts of it.

    Args:
        model: The link to copy.
        devices: ``"0,1"``, ``[0, 1]``, ``{"main": 0, "second": 1}``, ``"cpu,cpu"`` or ``"auto"``.
        workers: ``"thread"``; ``"process"``, for steps that Python itself limits; or ``"auto"``,
            which times both early in the run, if forward is self-contained, and keeps the faster.
        shares: How to divide a batch, such as ``(2, 1)``. Evenly by default.
        micro_batch: The most examples in one forward pass on a device, or ``"auto"`` to halve
            that number whenever a device runs out of memory.
        sync_batchnorm: Normalise by the statistics of the whole batch instead of the shard.
            ``"auto"`` does so if a shard has fewer than 16 examples.
        overlap: Exchange weights and gradients while forward and backward run.
        check: False skips the probe for a loss that has a ``shard_weight`` or a ``reduction``. Any
            other loss needs the probe, and gets it.
        replay: Record forward and backward on each GPU, and replay them as CUDA graphs. ``"auto"``
            does so for a self-contained forward. True is your word that forward does the same at
            every step; what it does on the host, such as a ``print``, is then skipped.
        comm: An mpi4py communicator. A step's batch is then the union of all ranks' batches.

    Attributes:
        model: The user's link.
        devices: The Chainer devices, the model's first.
    """

    _is_in_use = False  # whether this process has made any

    def __init__(
        self,
        model: chainer.Link,
        devices: DeviceSpec,
        *,
        workers: str = "auto",
        shares: Sequence[float] | None = None,
        micro_batch: int | str | None = None,
        sync_batchnorm: bool | str = "auto",
        overlap: bool = True,
        check: bool = True,
        replay: bool | str = "auto",
        comm: Communicator | None = None,
    ) -> None:
        ranks = Ranks(comm)  # first, so that any refusal ends the whole job
        refuse_under_per_device("Replicas")
        Replicas._is_in_use = True
        if not isinstance(model, chainer.Link):
            raise InputError(
                f"The model is a {type(model).__name__}, not a chainer.Link. Put several models "
                "into one chainer.Chain, and call optimizer.setup(model) first."
            )
        self.model = model
        self.devices: list[Device] = parse_devices(devices)
        shares = check_shares(shares, len(self.devices))
        options = Options(
            self.devices, workers, shares, micro_batch, sync_batchnorm, overlap, check, replay
        )
        self.stepper = Stepper(model, options, ranks)  # for this package's own use
        weakref.finalize(self, self.stepper.supervisor.close)

    def backward(
        self,
        batch: Sequence[Any],
        loss_func: Callable[..., chainer.Variable] | None = None,
        converter: Callable[..., Any] = concat_examples,
        shard_weight: ShardWeight | None = None,
        reduction: str = "mean",
        loss_scale: float | None = None,
    ) -> float:
        """Replace every ``grad`` of the model with the whole batch's, and return the loss.

        What the model reports goes to the current reporter, merged over the shards.

        Args:
            batch: A list of examples, or a tuple of arrays that have a row for each.
            loss_func: The model (the default), one of its links or methods, or a
                ``functools.partial`` that holds it.
            converter: Called as ``converter(shard, device)`` on each replica.
            shard_weight: Takes a shard's examples and returns what its loss was divided by. That
                is then taken on trust; without it, the divisors are read from the loss's graph.
            reduction: ``"mean"`` gives one device's step for any loss. ``"summed_loss"`` states
                that the loss is a sum over the examples.
                ``"sum"`` adds the gradients of the shards' means, as Chainer's ``ParallelUpdater``.
            loss_scale: Backward runs at this scale. The gradients come back unscaled, and hold
                infinities or NaN after an overflow.
        """
        func = self.model if loss_func is None else loss_func
        loss = Loss(func, converter, shard_weight, reduction, loss_scale)
        return self.stepper.step(batch, loss).loss

    def map(self, func: Callable[[Any, list[Any]], Any], batch: Sequence[Any]) -> list[Any]:
        """Call ``func(replica_of_model, examples)`` on every device, and list the results.

        Each call gets a shard, or one micro-batch of it, in the batch's order. ``func`` runs under
        the caller's ``chainer.config``, and should return data on the host.
        """
        outcomes = self.stepper.infer(Job("map", func, target=self.model), batch).sums.outcomes
        return [result for outcome in outcomes for result in outcome.results]

    def timing(self, phase: str) -> contextlib.AbstractContextManager[None]:
        """Count a block of a custom loop as ``"data"`` or ``"update"`` for ``StepTimes``."""
        return self.stepper.timing(phase)

    def serialize(self, serializer: chainer.AbstractSerializer) -> None:
        """Save or load the seeds, the step count, how steps are divided, and recurrent state.

        Every key is optional on load.
        """
        if isinstance(serializer, chainer.Serializer):
            self.stepper.supervisor.ends.confirm()
        self.stepper.serialize(serializer)

    def close(self) -> None:
        """End the workers and free the buckets. A later call starts them again."""
        self.stepper.close()

    def __enter__(self) -> Replicas:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
