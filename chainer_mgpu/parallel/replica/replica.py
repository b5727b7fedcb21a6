"""What every replica does with its shard, whether it is the user's model or a copy."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import chainer
import numpy as np
from chainer.backend import Device

from chainer_mgpu._cuda.devices import Array, is_gpu
from chainer_mgpu._runtime.seeds import derive_seed
from chainer_mgpu.errors import InputError
from chainer_mgpu.parallel.exchange import transfer
from chainer_mgpu.parallel.exchange.buckets import Layout
from chainer_mgpu.parallel.exchange.persistents import Persistents
from chainer_mgpu.parallel.exchange.staging import Inputs, Stacked
from chainer_mgpu.parallel.failures import Location, NotExact
from chainer_mgpu.parallel.model import closures
from chainer_mgpu.parallel.model.members import Members
from chainer_mgpu.parallel.replica import lazy, reports, terms
from chainer_mgpu.parallel.replica.attributes import Attributes
from chainer_mgpu.parallel.replica.backward import BucketedBackward, Start, backward
from chainer_mgpu.parallel.replica.job import Job, Outcome
from chainer_mgpu.parallel.replica.micro_batches import MicroBatches
from chainer_mgpu.parallel.replica.models_generators import ModelsGenerators
from chainer_mgpu.parallel.replica.randomness import Generators
from chainer_mgpu.parallel.replica.reports import PendingReport
from chainer_mgpu.parallel.replica.stopwatch import Stopwatch
from chainer_mgpu.parallel.replica.sync_batchnorm import AddUp, SyncBatchNorm
from chainer_mgpu.parallel.replica.type_checks import TypeChecks
from chainer_mgpu.parallel.sharding import Piece


class Destinations(NamedTuple):
    """Where a replica's results go while it works."""

    add_batchnorm_sums: AddUp | None
    # Called once for each gradient bucket, with None if it has no gradient. Without it, the
    # gradients of the one piece stay on the variables.
    send_gradients: Callable[[int, Array | None], None] | None
    hosts: list[np.ndarray] | None = None  # where a CPU replica may build the buckets


class Replica:
    """One copy of the model on one device. Call it inside that device's context."""

    def __init__(self, index: int, device: Device, members: Members, layout: Layout) -> None:
        self.index = index
        self.device = device
        self.location = Location.of(index, device)
        self.members = members
        self.layout = layout
        self.persistents = Persistents(members, layout, device)
        self.inputs = Inputs(device)
        self.reporter: chainer.Reporter | None = None
        self.checks_graph = False
        self.lazy = lazy.uninitialised(members)
        self._lazy_links = lazy.owners(members, self.lazy)
        self.models_generators = ModelsGenerators(members.links)
        self._generators = Generators()
        self._trained = {variable.node for variable in members.variables}
        self._attributes = Attributes(members.links)
        self._type_checks = TypeChecks()
        self._backward = BucketedBackward(members, layout)
        self._pending: list[PendingReport] = []
        self.stacking_seconds = 0.0  # what the caller took in place of this job's converter
        self._stopwatch = Stopwatch(False)
        self._begin(timed=False)

    def compute(self, job: Job, pieces: list[Piece], destinations: Destinations) -> None:
        """Queue all the work. On a GPU, :meth:`outcome` is the first to wait for it."""
        self._begin(job.timed)
        self._attributes.remember()
        with (
            self._generators.seeded(derive_seed(job.seed, self.index), job.holds_noise_still),
            self.models_generators.seeded(job.models_seed, self.index, job.func),
            lazy.held_back(self.lazy, self._lazy_links),
        ):
            if job.kind != "backward":
                for piece in pieces:
                    self._infer(job, piece)
            elif len(pieces) == 1:
                self._train(job, pieces[0], destinations, is_last=True)
            elif pieces:
                n_examples = sum(len(piece.examples) for piece in pieces)
                micro_batches = MicroBatches(self.members, self.persistents, n_examples)
                for piece in pieces:
                    with micro_batches.running(len(piece.examples)):
                        self._train(job, piece, destinations, is_last=piece is pieces[-1])
            else:
                self._differentiate(job, [], destinations, is_last=True)

    def take_back(self) -> None:
        """Undo what the last job's forward passes assigned to the links."""
        self.persistents.restore()
        self._attributes.restore()

    def forget_job(self) -> None:
        self.persistents.forget()
        self._attributes.forget()

    def outcome(self) -> Outcome:
        self._outcome.reports = [pending.wait() for pending in self._pending]
        self.inputs.wait()
        return self._outcome

    def seconds(self) -> dict[str, float]:
        """By phase. Those of the job before stand in while the card works, so as not to wait."""
        stopwatch = self._stopwatch if self._stopwatch.has_ended else self._earlier_stopwatch
        seconds = stopwatch.seconds()
        seconds["convert"] = seconds.get("convert", 0.0) + self.stacking_seconds
        return seconds

    def take_merged(self, merged: dict[str, Any]) -> dict[str, Any]:
        """Put the whole batch's values in the links' attributes, and return those to report."""
        reports.write_attributes(self.members, merged)
        for key, creator in self._creators.items():
            if isinstance(merged.get(key), chainer.Variable):
                merged[key].creator_node = creator
        return self._unmerged | merged

    def _begin(self, timed: bool) -> None:
        self._outcome = Outcome(self.location, np.zeros(len(self.members.variables), bool))
        self._earlier_stopwatch = self._stopwatch
        self._stopwatch = Stopwatch(timed and is_gpu(self.device))
        self._pending = []
        self._sums: dict[int, Array] = {}  # by bucket, over micro-batches
        self._unmerged: dict[str, Any] = {}  # reported values that are no scalars
        self._creators: dict[str, Any] = {}  # of reported variables, for DumpGraph

    def _infer(self, job: Job, piece: Piece) -> None:
        with self._type_checks.remembered():
            inputs, result, observation = self._forward(job, piece)
        if job.kind == "map":
            self._outcome.results.append(result)
        self._keep_report(job, piece, inputs, result if job.reads_loss else None, observation)

    def _train(self, job: Job, piece: Piece, destinations: Destinations, is_last: bool) -> None:
        add_up = destinations.add_batchnorm_sums if job.sync_batchnorm else None
        batchnorm = SyncBatchNorm(self.members.links, add_up, job.batchnorm_is_auto)
        with self._type_checks.remembered():
            with batchnorm.in_forward(len(piece.examples)):
                starts = self._starts(job, piece, destinations.send_gradients is None)
            self._stopwatch.lap("forward")
            if batchnorm.token is not None:
                starts.append((batchnorm.token.node, batchnorm.token.array, 0.0))
            self._differentiate(job, [] if job.skips_backward else starts, destinations, is_last)
        batchnorm.finish()
        self._outcome.has_batchnorm |= batchnorm.was_called
        self._stopwatch.lap("backward")

    def _starts(self, job: Job, piece: Piece, is_whole: bool) -> list[Start]:
        """Run forward, and return where backward starts."""
        inputs, loss, observation = self._forward(job, piece)
        if not isinstance(loss, chainer.Variable) or loss.size != 1:
            found = f"shape {loss.shape}" if isinstance(loss, chainer.Variable) else type(loss)
            raise InputError(
                f"the loss must be a Variable with one element, not of {found}. Wrap a predictor "
                "in L.Classifier, or return F.mean(loss)."
            )
        if self.checks_graph:
            closures.refuse_foreign_graph(loss, self.members)
        if job.reads_terms or not is_whole:
            observation |= reports.read_attributes(self.members)
        reading = self._keep_report(job, piece, inputs, loss, observation)
        nodes, reading.nodes = reading.nodes, []  # a micro-batch's graph must not outlive it
        if isinstance(piece.factor, tuple):
            rows = zip(nodes, reading.terms[terms.LOSS], piece.factor, strict=False)
            return [(node, term.value, factor) for node, term, factor in rows if node and factor]
        if job.lead is not None:
            lead = job.lead.factor(reading.terms[terms.LOSS])
            return [(loss.node, loss.array, lead * piece.factor)]
        return [(loss.node, loss.array, piece.factor)] if piece.factor else []

    def _forward(self, job: Job, piece: Piece) -> tuple[Any, Any, dict[str, Any]]:
        """The function's inputs, its result and what it has reported."""
        observation: dict[str, Any] = {}
        with self.reporter.scope(observation) if self.reporter else contextlib.nullcontext():
            if isinstance(piece.examples, Stacked):
                inputs = self.inputs.upload(piece.examples)
            else:
                inputs = job.convert(piece.examples, self.device)
            self._stopwatch.lap("convert")
            if not job.reads_terms:
                return inputs, job.call(inputs), observation
            try:
                with terms.kept(builds_graph=job.kind == "forward"):
                    return inputs, job.call(inputs), observation
            except ZeroDivisionError as error:
                if not job.is_divided:
                    raise
                raise NotExact.after(error) from error

    def _differentiate(
        self, job: Job, starts: list[Start], destinations: Destinations, is_last: bool
    ) -> None:
        self.members.clear_gradients()
        send = destinations.send_gradients
        if send is None:
            backward(starts)
            return

        def on_ready(k: int, gradients: list[Array | None]) -> None:
            self._add(k, gradients, destinations.hosts)
            if is_last:
                send(k, self._sums.pop(k, None))

        self._backward.run(starts, on_ready, job.overlap)

    def _add(self, k: int, gradients: list[Array | None], hosts: list[np.ndarray] | None) -> None:
        bucket = self.layout.gradients[k]
        present = [i for i, g in zip(bucket.indices, gradients, strict=True) if g is not None]
        if not present:
            return
        self._outcome.has_gradient[present] = True
        if k in self._sums:
            self._sums[k] += transfer.gather(bucket, gradients, self.device)
        elif hosts is not None and not is_gpu(self.device):
            self._sums[k] = transfer.gather(bucket, gradients, self.device, hosts[k])
        else:
            flat = transfer.gather(bucket, gradients, self.device)
            self._sums[k] = flat.astype(bucket.sum_dtype, copy=False)

    def _keep_report(
        self, job: Job, piece: Piece, inputs: Any, loss: Any, observation: dict[str, Any]
    ) -> terms.Reading:
        trained = self._trained if job.reads_terms else None
        pending = PendingReport(piece, inputs, loss, observation, trained, job.reads_loss)
        self._pending.append(pending)
        if chainer.config.keep_graph_on_report:
            self._unmerged = pending.others | self._unmerged
            for key, value in observation.items():
                self._creators[key] = getattr(value, "creator_node", None)
        else:
            for key, value in pending.others.items():
                self._unmerged.setdefault(key, chainer.reporter._copy_variable(value))
        pending.others = {}
        return pending.reading
