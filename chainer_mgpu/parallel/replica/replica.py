"""What every replica does with its shard, whether it is the user's model or a copy."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import chainer
import numpy as np
from chainer.backend import Device

from chainer_mgpu._cuda import graphs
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
from chainer_mgpu.parallel.replica.recording import record_gradients
from chainer_mgpu.parallel.replica.recordings import Passes, Recordings, results_on_host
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
    # Around a recording, on a replica whose weights arrive while forward runs.
    record_weights: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext


class _Turn(NamedTuple):
    """The piece that is being trained on. A replay finds the step's own values here."""

    job: Job
    piece: Piece
    destinations: Destinations
    is_last: bool = True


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
        self.recordings = Recordings(members)
        self._generators = Generators()
        self._trained = {variable.node for variable in members.variables}
        self._attributes = Attributes(members.links)
        self._type_checks = TypeChecks()
        self._backward = BucketedBackward(members, layout)
        self._pending: list[tuple[PendingReport, Piece]] = []
        self.stacking_seconds = 0.0  # what the caller took in place of this job's converter
        self._stopwatch = Stopwatch(False)
        self._begin(timed=False)

    def compute(self, job: Job, pieces: list[Piece], destinations: Destinations) -> None:
        """Queue all the work. On a GPU, :meth:`outcome` is the first to wait for it."""
        self._begin(job.timed)
        self._attributes.remember()
        self._outcome.settings = self._attributes.digest()
        may_replay = job.replay is not None and is_gpu(self.device)
        if job.kind == "backward" and not may_replay:
            self.recordings.drop()
        with (
            self._generators.seeded(derive_seed(job.seed, self.index), job.holds_noise_still),
            self.models_generators.seeded(job.models_seed, self.index, job.func),
            lazy.held_back(self.lazy, self._lazy_links),
        ):
            if job.kind != "backward":
                for piece in pieces:
                    self._infer(job, piece)
            elif len(pieces) == 1:
                self._train(_Turn(job, pieces[0], destinations), may_replay)
            elif pieces:
                self._outcome.why_eager = "the shard is cut into micro-batches"
                n_examples = sum(len(piece.examples) for piece in pieces)
                micro_batches = MicroBatches(self.members, self.persistents, n_examples)
                for piece in pieces:
                    with micro_batches.running(len(piece.examples)):
                        self._train(_Turn(job, piece, destinations, piece is pieces[-1]))
            else:
                self._turn = _Turn(job, Piece([], 0.0), destinations)
                self._differentiate([])

    def take_back(self) -> None:
        """Undo what the last job's forward passes assigned to the links."""
        self.persistents.restore()
        self._attributes.restore()

    def forget_job(self) -> None:
        self.persistents.forget()
        self._attributes.forget()

    def outcome(self) -> Outcome:
        # A replay has the report of the piece that it was recorded on.
        self._outcome.reports = [
            pending.wait()._replace(weight=piece.weight, factor=piece.factor)
            for pending, piece in self._pending
        ]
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

    def _new_outcome(self) -> Outcome:
        return Outcome(self.location, np.zeros(len(self.members.variables), bool))

    def _begin(self, timed: bool) -> None:
        self._outcome = self._new_outcome()
        self._earlier_stopwatch = self._stopwatch
        self._stopwatch = Stopwatch(timed and is_gpu(self.device))
        self._pending = []
        self._sums: dict[int, Array] = {}  # by bucket, over micro-batches
        self._unmerged: dict[str, Any] = {}  # reported values that are no scalars
        self._creators: dict[str, Any] = {}  # of reported variables, for DumpGraph

    def _infer(self, job: Job, piece: Piece) -> None:
        inputs, observation = self._convert(job, piece)
        with self._type_checks.remembered():
            result = self._forward(job, inputs, observation)
        if job.kind == "map":
            self._outcome.results.append(result)
        loss = result if job.reads_loss else None
        self._pending.append((self._report(job, piece, inputs, loss, observation), piece))

    def _train(self, turn: _Turn, may_replay: bool = False) -> None:
        self._turn = turn
        inputs, observation = self._convert(turn.job, turn.piece)
        recording = None
        if may_replay and not (observation or self.checks_graph):
            passes = Passes(self._passes, self._recorded_passes, self._rehearse)
            recording = self.recordings.find(turn.job, turn.piece, inputs, passes)
            self._outcome.why_eager = self.recordings.why_eager
        if recording is None:
            self._passes(inputs, observation)
        else:
            self.members.clear_gradients()
            recording.replay(inputs)
            self._outcome.is_replayed = True
        del self._turn

    def _convert(self, job: Job, piece: Piece) -> tuple[Any, dict[str, Any]]:
        """The function's inputs, and what the converter has reported."""
        observation: dict[str, Any] = {}
        if isinstance(piece.examples, Stacked):
            inputs = self.inputs.upload(piece.examples)
        else:
            with self._reporting(observation):
                inputs = job.convert(piece.examples, self.device)
        self._stopwatch.lap("convert")
        return inputs, observation

    def _passes(self, inputs: Any, observation: dict[str, Any] | None = None) -> None:
        """Forward and backward. What a replay must repeat on the host goes through ``between``."""
        job, piece, destinations, _ = self._turn
        add_up = destinations.add_batchnorm_sums if job.sync_batchnorm else None
        batchnorm = SyncBatchNorm(self.members.links, add_up, job.batchnorm_is_auto)
        with self._type_checks.remembered():
            with batchnorm.in_forward(len(piece.examples)):
                starts = self._starts(inputs, observation or {})
            if batchnorm.token is not None:
                starts.append((batchnorm.token.node, batchnorm.token.array, 0.0))
            self._differentiate([] if job.skips_backward else starts)
        batchnorm.finish()
        graphs.between(functools.partial(self._end_backward, batchnorm.was_called))

    def _recorded_passes(self, inputs: Any) -> None:
        destinations = self._turn.destinations
        with destinations.record_weights():
            self._passes(inputs)
        if destinations.send_gradients is None:
            record_gradients(self.members, self.device)
        self.members.clear_gradients()

    def _rehearse(self, run: Callable[[], None]) -> list[np.ndarray]:
        turn, kept = self._turn, (self._outcome, self._stopwatch)
        flats: dict[int, Array | None] = {}
        if turn.destinations.send_gradients is not None:
            collecting = turn.destinations._replace(send_gradients=flats.__setitem__)
            self._turn = turn._replace(destinations=collecting)
        self._outcome, self._stopwatch = self._new_outcome(), Stopwatch(False)
        try:
            run()
            arrays = self.members.gradients() + self.members.persistent_arrays()
            for k, flat in sorted(flats.items()):
                arrays += [] if flat is None else self.layout.gradients[k].views(flat)
            return results_on_host(arrays, self.outcome().reports[0], self.device)
        finally:
            self.members.clear_gradients()
            self._turn, (self._outcome, self._stopwatch) = turn, kept
            self._pending, self._sums, self._unmerged = [], {}, {}

    def _starts(self, inputs: Any, observation: dict[str, Any]) -> list[Start]:
        """Run forward, and return where backward starts."""
        job, piece, destinations, _ = self._turn
        loss = self._forward(job, inputs, observation)
        if not isinstance(loss, chainer.Variable) or loss.size != 1:
            found = f"shape {loss.shape}" if isinstance(loss, chainer.Variable) else type(loss)
            raise InputError(
                f"the loss must be a Variable with one element, not of {found}. Wrap a predictor "
                "in L.Classifier, or return F.mean(loss)."
            )
        if self.checks_graph:
            closures.refuse_foreign_graph(loss, self.members)
        if job.reads_terms or destinations.send_gradients is not None:
            observation |= reports.read_attributes(self.members)
        pending = self._report(job, piece, inputs, loss, observation)
        reading = pending.reading
        nodes, reading.nodes = reading.nodes, []  # a micro-batch's graph must not outlive it
        if isinstance(piece.factor, tuple):
            rows = enumerate(zip(nodes, reading.terms[terms.LOSS], piece.factor, strict=False))
            used = {i: (node, term.value) for i, (node, term, factor) in rows if node and factor}
        else:
            used = {0: (loss.node, loss.array)} if piece.factor or job.lead else {}
        factors = {i: _empty_like(value) for i, (_, value) in used.items()}
        graphs.between(functools.partial(self._end_forward, pending, factors))
        return [(*used[i], factor) for i, factor in factors.items()]

    def _end_forward(self, pending: PendingReport, factors: dict[int, Array]) -> None:
        job, piece, *_ = self._turn
        self._pending.append((pending, piece))
        for i, factor in factors.items():
            with chainer.using_device(chainer.backend.get_device_from_array(factor)):
                if isinstance(piece.factor, tuple):
                    factor[...] = piece.factor[i]
                elif job.lead is not None:
                    factor[...] = job.lead.factor(pending.reading.terms[terms.LOSS]) * piece.factor
                else:
                    factor[...] = piece.factor
        self._stopwatch.lap("forward")

    def _end_backward(self, has_batchnorm: bool) -> None:
        self._outcome.has_batchnorm |= has_batchnorm
        self._stopwatch.lap("backward")

    def _forward(self, job: Job, inputs: Any, observation: dict[str, Any]) -> Any:
        with self._reporting(observation):
            if not job.reads_terms:
                return job.call(inputs)
            try:
                with terms.kept(builds_graph=job.kind == "forward"):
                    return job.call(inputs)
            except ZeroDivisionError as error:
                if not job.is_divided:
                    raise
                raise NotExact.after(error) from error

    def _reporting(self, observation: dict[str, Any]) -> contextlib.AbstractContextManager[Any]:
        return self.reporter.scope(observation) if self.reporter else contextlib.nullcontext()

    def _differentiate(self, starts: list[Start]) -> None:
        self.members.clear_gradients()
        if self._turn.destinations.send_gradients is None:
            backward(starts)
            return

        def on_ready(k: int, gradients: list[Array | None]) -> None:
            graphs.between(functools.partial(self._send, k, gradients))

        self._backward.run(starts, on_ready, self._turn.job.overlap)

    def _send(self, k: int, gradients: list[Array | None]) -> None:
        *_, destinations, is_last = self._turn
        self._add(k, gradients, destinations.hosts)
        if is_last and destinations.send_gradients is not None:
            destinations.send_gradients(k, self._sums.pop(k, None))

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

    def _report(
        self, job: Job, piece: Piece, inputs: Any, loss: Any, observation: dict[str, Any]
    ) -> PendingReport:
        trained = self._trained if job.reads_terms else None
        pending = PendingReport(piece, inputs, loss, observation, trained, job.reads_loss)
        if pending.others and graphs.is_recording():
            raise graphs.CannotRecord(f"the reported {next(iter(pending.others))} is no scalar")
        if chainer.config.keep_graph_on_report:
            self._unmerged = pending.others | self._unmerged
            for key, value in observation.items():
                self._creators[key] = getattr(value, "creator_node", None)
        else:
            for key, value in pending.others.items():
                self._unmerged.setdefault(key, chainer.reporter._copy_variable(value))
        pending.others = {}
        return pending


def _empty_like(array: Array) -> Array:
    device = chainer.backend.get_device_from_array(array)
    with chainer.using_device(device):
        return device.xp.empty_like(array)
