"""``Evaluator``: Chainer's, on every device."""

from __future__ import annotations

import contextlib
import copy
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import chainer
from chainer import training
from chainer.backend import Device
from chainer.dataset import concat_examples
from chainer.training.extensions.evaluator import _IteratorProgressBar

from chainer_mgpu._cuda.devices import parse_devices
from chainer_mgpu._runtime.ranks import Communicator, Ranks
from chainer_mgpu.errors import InputError
from chainer_mgpu.parallel.epochs import has_no_examples
from chainer_mgpu.parallel.model import closures
from chainer_mgpu.parallel.options import Loss
from chainer_mgpu.parallel.replica import reports
from chainer_mgpu.parallel.replica.job import Job
from chainer_mgpu.parallel.replicas import Replicas
from chainer_mgpu.parallel.sharding import ShardWeight
from chainer_mgpu.parallel.step import Accepted
from chainer_mgpu.parallel.weighting import Weighting


class Evaluator(training.extensions.Evaluator):
    """Takes the arguments of Chainer's ``Evaluator``, and gives each batch the values that it does.

    A value that is a mean over the examples becomes the mean over all of them, so a short last
    batch counts for what it is. Any other becomes the mean over the batches, as in Chainer.

    Args:
        devices: Where to evaluate. By default, on the replicas of the trainer's updater; without
            those, on ``device``, or else where ``target`` is.
        shard_weight: What a shard's reported values were divided by. It is taken on trust, and
            weighs the batches too.
        reduction: With ``"summed_loss"``, a value with ``loss`` in its name is taken for a sum
            where the probe does not tell. By default, as the trainer's updater has it.
        comm: An mpi4py communicator. Each rank evaluates its own iterator, and all get the
            values for the union.
    """

    _weighs_batches = True  # under ``run`` they count alike, as in the script's own evaluator

    def __init__(
        self,
        iterator: Any,
        target: Any,
        converter: Callable[..., Any] = concat_examples,
        device: Any = None,
        eval_hook: Callable[..., Any] | None = None,
        eval_func: Callable[..., Any] | None = None,
        *,
        progress_bar: bool = False,
        devices: Any = None,
        shard_weight: ShardWeight | None = None,
        reduction: str | None = None,
        comm: Communicator | None = None,
    ) -> None:
        device = None if device is None else parse_devices(device, "device")[0]
        super().__init__(
            iterator, target, converter, device, eval_hook, eval_func, progress_bar=progress_bar
        )
        if getattr(self._iterators["main"], "repeat", False):
            raise InputError("The Evaluator's iterator never ends. Make it with repeat=False.")
        self._shard_weight = shard_weight
        self._reduction = reduction
        self._ranks = Ranks(comm)
        self._finder = _ReplicaFinder(None if devices is None else parse_devices(devices), device)

    def __call__(self, trainer: training.Trainer | None = None) -> Any:
        if trainer is not None:
            self._finder.trainers = getattr(trainer.updater, "replicas", None)
            if self._reduction is None and self._finder.trainers is not None:
                self._reduction = getattr(trainer.updater, "reduction", None)
        try:
            return super().__call__(trainer)
        finally:
            if trainer is None:
                self._finder.close()  # nobody will call finalize

    def evaluate(self) -> dict[str, Any]:
        """Return the mean of every reported scalar over all examples."""
        func = self._targets["main"] if self.eval_func is None else self.eval_func
        replicas = self._finder.find(self._targets["main"])
        if len(replicas.devices) > 1:
            closures.refuse_named_model(func, replicas.model, "eval_func")
        reduction = "summed_loss" if self._reduction == "summed_loss" else "mean"
        loss = Loss(func, self.converter, self._shard_weight, reduction)
        job = Job("forward", func, self.converter)
        own = [(found.sums.reports, found.known) for found in self._sweep(replicas, job, loss)]
        batches = list(itertools.chain(*self._ranks.gather("an evaluation", own)))
        weighting = None
        if self._shard_weight is None:
            rules = self._ranks.gather("an evaluation", replicas.stepper.ways.weighting(job, loss))
            weighting = next((found for found in rules if found.rules), None)
        return _means(batches, loss, weighting, self._weighs_batches)

    def map_examples(self, func: Callable[[Any, list[Any]], list[Any]]) -> list[Any]:
        """For subclasses whose metric is no mean: one pass of ``func`` over all examples.

        ``func(replica_of_target, examples)`` returns a list with an item on the host for each
        example. Returns all the items in the iterator's order, rank after rank.
        """
        job = Job("map", func, target=self._targets["main"])
        items: list[Any] = []
        for found in self._sweep(self._finder.find(self._targets["main"]), job, None):
            for outcome in found.sums.outcomes:
                items += itertools.chain(*outcome.results)
        return list(itertools.chain(*self._ranks.gather("an evaluation", items)))

    def finalize(self) -> None:
        self._finder.close()
        super().finalize()

    def _sweep(self, replicas: Replicas, job: Job, loss: Loss | None) -> Iterator[Accepted]:
        iterator = self._iterators["main"]
        if self.eval_hook:
            self.eval_hook(self)
        if has_no_examples(iterator):
            return
        if hasattr(iterator, "reset"):
            iterator.reset()
        else:
            iterator = copy.copy(iterator)
        with contextlib.ExitStack() as stack:
            bar = _IteratorProgressBar(iterator) if self._progress_bar else None
            if bar:
                stack.callback(bar.close)
            for i, batch in enumerate(iterator):
                with chainer.using_config("train", False), chainer.no_backprop_mode():
                    found = replicas.stepper.infer(job, batch, loss, i > 0)
                yield found
                if bar:
                    bar.update()


def _means(
    batches: list[tuple[list[reports.Report], dict[str, float]]],
    loss: Loss,
    weighting: Weighting | None,
    weighs_batches: bool,
) -> dict[str, Any]:
    passes = [report for batch, _ in batches for report in batch]
    has_weight = any(report.weight for report in passes)
    plain, weighted = chainer.DictSummary(), chainer.DictSummary()
    for batch, known in batches:
        for key, value in reports.merge(batch, loss.adds_up, known).items():
            plain.add({key: value})
            reporting = [report for report in batch if key in report.values]
            weight = sum(r.weight if has_weight else r.n_examples for r in reporting)
            if weight and not (isinstance(value, tuple) or loss.adds_up(key)):
                weighted.add({key: (value, weight)})
    means = dict(plain.compute_mean())
    if not weighs_batches:
        return means
    if weighting is None:
        return means | dict(weighted.compute_mean())
    of_all = weighting.merge(passes)
    for key, value in weighted.compute_mean().items():
        is_mean = math.isclose(value, of_all.values.get(key, math.nan), rel_tol=1e-5)
        if is_mean and key not in of_all.doubts.values():
            means[key] = value
    return means


class _ReplicaFinder:
    """Borrows the trainer's replicas where they hold the target, and else makes some."""

    def __init__(self, devices: list[Device] | None, fallback: Device | None) -> None:
        self.trainers: Replicas | None = None
        self._devices = devices
        self._fallback = fallback
        self._own: Replicas | None = None

    def find(self, target: chainer.Link) -> Replicas:
        shared = self.trainers
        if (
            shared is not None
            and self._devices in (None, shared.devices)
            and any(link is target for link in shared.model.links())
        ):
            return shared
        if self._own is None:
            default = shared.devices if shared else [self._fallback or target.device]
            self._own = Replicas(target, self._devices or default)
        return self._own

    def close(self) -> None:
        if self._own is not None:
            self._own.close()
