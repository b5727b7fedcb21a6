"""Run one link's calls on all devices. Chainer sees each as a single function of the whole batch.

Forward and backward are each an ``Attempt`` of the first way, so the exchange is the same. The
workers are always threads, which keep their parts' graphs in between.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import chainer
import numpy as np
from chainer.backend import Device
from chainer.dataset import convert

from chainer_mgpu._cuda.devices import Array, is_gpu
from chainer_mgpu._runtime.ranks import Ranks
from chainer_mgpu.parallel.divided import calls
from chainer_mgpu.parallel.divided.calls import Call
from chainer_mgpu.parallel.divided.parts import Part, leaving
from chainer_mgpu.parallel.exchange import transfer
from chainer_mgpu.parallel.exchange.rounds import Rounds
from chainer_mgpu.parallel.failures import NotExact
from chainer_mgpu.parallel.options import Options
from chainer_mgpu.parallel.replica.job import Job
from chainer_mgpu.parallel.sharding import Piece
from chainer_mgpu.parallel.workers.attempt import Attempt, Sums
from chainer_mgpu.parallel.workers.group import Group
from chainer_mgpu.parallel.workers.supervisor import Supervisor


class NewTraits(Exception):
    """The call has done something that no probe has seen. The link is as it was before."""

    def __init__(self, traits: set[Any]) -> None:
        self.traits = traits


@dataclasses.dataclass(eq=False)
class Forward:
    """A divided call that has run."""

    job: Job
    parts: list[Part]
    group: weakref.ref[Group]
    variables: list[chainer.Variable]  # of the link
    arrays: list[Array]  # the results of the whole batch
    has_batchnorm: bool


class SharedLink:
    def __init__(self, link: chainer.Link, options: Options) -> None:
        self._supervisor = Supervisor(link, dataclasses.replace(options, workers="thread"), Ranks())
        weakref.finalize(self, self._supervisor.close)
        self._device = options.devices[0]
        self._n_devices = len(options.devices)
        self._overlap = options.overlap
        self._func = functools.partial(_work, link)
        self._sent: list[Array] = []  # the weights that the workers have
        self._compares_first = False

    def forward(self, call: Call, sizes: list[int], job: Job, known: set[Any]) -> Forward:
        """``job`` has the seeds and the choice for BatchNorm. ``known`` are the probed traits."""
        job = dataclasses.replace(
            job, func=self._func, converter=_with_device, skips_backward=True, overlap=self._overlap
        )
        with self._running(job) as group:
            tasks = []
            for i, rows in enumerate(_slices(sizes)):
                arrays = [
                    self._sent_to(i, value, rows if call.has_rows(value) else ...)
                    for value in call.values
                ]
                tasks.append(_Task(Part(call, arrays, rows.stop - rows.start), is_first=i == 0))
            attempt = Attempt(group, job, self._shards(tasks, 0.0), Rounds(Ranks()))
            outcomes = attempt.compute()
            self._sent = _weights(group)
            parts = [task.part for task in tasks]
            parts[0].refuse_other_sources(group.first.members)
            parts[0].refuse_chained_outputs()
            for part in parts[1:]:
                part.refuse_other_shapes(parts[0])
            sums = attempt.reduce(outcomes)
            if sums.has_written:
                raise NotExact("keeps a persistent value from its batch")
            if len({_form(part) for part in parts}) > 1:
                raise NotExact("gives results whose shape depends on the batch")
            traits = set().union(*(part.traits for part in parts))
            if traits <= known:
                arrays = self._joined(list(zip(*(task.results for task in tasks), strict=True)))
            else:
                group.take_back()
        for part in parts:
            part.forget_arrays()
        if not traits <= known:
            raise NewTraits(traits)
        variables = [own for own in group.first.members.variables if calls.needs_gradient(own)]
        has_batchnorm = any(outcome.has_batchnorm for outcome in outcomes)
        return Forward(job, parts, weakref.ref(group), variables, arrays, has_batchnorm)

    def backward(
        self, forward: Forward, gradients: list[Array | None], has_rows: list[bool]
    ) -> tuple[list[Array | None], list[Array | None]]:
        """The gradients of the call's values, and of ``forward.variables``."""
        job = dataclasses.replace(forward.job, skips_backward=False, sync_batchnorm=False)
        parts = forward.parts
        with self._running(job) as group:
            if group is not forward.group():
                raise NotExact("changes its structure between forward and backward")
            sums = self._with_current_weights(
                group, functools.partial(self._start_backward, group, job, parts, gradients)
            )
            group.first.persistents.restore()  # the forward pass has merged them already
            of_inputs = [self._input_gradient(parts, k, own) for k, own in enumerate(has_rows)]
            found = {}
            is_present = np.any([outcome.has_gradient for outcome in sums.outcomes], axis=0)
            for k, flat in (sums.flats or {}).items():
                bucket = group.layout.gradients[k]
                with np.errstate(over="ignore"):
                    views = bucket.views(flat.astype(bucket.dtype, copy=False))
                for i, view in zip(bucket.indices, views, strict=True):
                    if is_present[i]:
                        found[id(group.first.members.variables[i])] = view
        return of_inputs, [found.get(id(variable)) for variable in forward.variables]

    def close(self) -> None:
        self._supervisor.close()
        self._sent = []

    def _start_backward(
        self, group: Group, job: Job, parts: list[Part], gradients: list[Any], sends_weights: bool
    ) -> Attempt:
        job = dataclasses.replace(job, overlap=job.overlap and not sends_weights)
        tasks = [_Task(part, i == 0, []) for i, part in enumerate(parts)]
        for k, gradient in enumerate(gradients):
            for i, rows in enumerate(_slices([len(part.outputs[k]) for part in parts])):
                own = None if gradient is None else self._sent_to(i, gradient, rows)
                tasks[i].gradients.append(own)
        shards = self._shards(tasks, 1.0)
        return Attempt(group, job, shards, Rounds(Ranks()), loads_state=sends_weights)

    def _with_current_weights(self, group: Group, start: Callable[[bool], Attempt]) -> Sums:
        """Chainer's backward uses the weights as they are now, which a GAN has updated.

        Until that has happened once, they are compared while the cards work.
        """
        attempt = start(self._compares_first and self._have_changed(group))
        outcomes = attempt.compute()
        is_outdated = not self._compares_first and self._have_changed(group)
        sums = attempt.reduce(outcomes)
        if not is_outdated:
            return sums
        del sums
        self._compares_first = True
        attempt = start(True)
        return attempt.reduce(attempt.compute())

    def _have_changed(self, group: Group) -> bool:
        """Whether the weights differ from those that were last sent or compared."""
        sent, self._sent = self._sent, _weights(group)
        are_equal = [(a == b).all() for a, b in zip(sent, self._sent, strict=True)]
        return not all(map(bool, are_equal))

    @contextlib.contextmanager
    def _running(self, job: Job) -> Iterator[Group]:
        """A job clears the gradients of the user's link, which may be gathering some."""
        with self._supervisor.running(job, []) as group:
            variables = group.first.members.variables
            kept = [
                (own._grad, own._grad_var, own._grad_valid, own._loss_scale) for own in variables
            ]
            try:
                yield group
            finally:
                for own, state in zip(variables, kept, strict=True):
                    own._grad, own._grad_var, own._grad_valid, own._loss_scale = state

    def _shards(self, tasks: list[_Task], factor: float) -> list[list[Piece]]:
        shards = [[Piece(task, len(task), factor)] for task in tasks]
        return shards + [[]] * (self._n_devices - len(shards))

    def _sent_to(self, replica: int, value: Any, rows: Any) -> Any:
        array = calls.array_of(value)[rows]
        stays = replica == 0 or not self._device.is_array_supported(array)
        return array if stays else leaving(array)

    def _joined(self, columns: Sequence[Sequence[Any]]) -> list[Array]:
        """Each column has the first replica's array, and the others' on their way."""
        joined = []
        for first, *others in columns:
            if not self._device.is_array_supported(first):
                joined.append(np.concatenate([first, *others]))
                continue
            hosts = [own.wait() if isinstance(own, transfer.Download) else own for own in others]
            sizes = [len(first), *map(len, hosts)]
            whole = self._device.xp.empty((sum(sizes), *first.shape[1:]), first.dtype)
            whole[: len(first)] = first
            for host, rows in zip(hosts, _slices(sizes)[1:], strict=True):
                transfer.upload(host, whole[rows])
            joined.append(whole)
        if is_gpu(self._device):
            transfer.mark().synchronize()  # before the pinned memory is used again
        return joined

    def _input_gradient(self, parts: list[Part], k: int, has_rows: bool) -> Array | None:
        inputs = [part.inputs[k] for part in parts]
        if not calls.needs_gradient(inputs[0]) or all(own.grad is None for own in inputs):
            return None
        column = []
        for i, own in enumerate(inputs):
            with chainer.using_device(own.device):
                gradient = own.xp.zeros_like(own.array) if own.grad is None else own.grad
                gradient = gradient if has_rows else gradient[None]
                column.append(gradient if i == 0 else _on_its_way(gradient))
            own.cleargrad()
        joined = self._joined([column])[0]
        return joined if has_rows else chainer.utils.force_array(joined.sum(axis=0))


@dataclasses.dataclass
class _Task:
    """A piece's examples: a part to run, or with ``gradients`` one to differentiate."""

    part: Part
    is_first: bool
    gradients: Any = None
    results: list[Any] = dataclasses.field(default_factory=list)

    def __len__(self) -> int:
        return len(self.part)


@convert.converter()
def _with_device(task: _Task, device: Device) -> tuple[_Task, Device]:
    return task, device


def _work(link: chainer.Link, task: _Task, device: Device) -> chainer.Variable:
    if task.gradients is not None:
        return task.part.loss_for(task.gradients, device)
    task.part.run(link, device)
    for array in map(calls.array_of, task.part.outputs):
        task.results.append(array if task.is_first else _on_its_way(array))
    return chainer.Variable(np.zeros((), np.float32))


def _on_its_way(array: Array) -> Any:
    return np.ascontiguousarray(array) if isinstance(array, np.ndarray) else leaving(array)


def _weights(group: Group) -> list[Array]:
    """As bytes, so that NaN equals itself."""
    arrays, device = group.first.members.arrays(), group.first.device
    buckets = group.layout.state[len(group.layout.persistents) :]
    return [transfer.gather(own, own.pick(arrays), device).view(np.uint8) for own in buckets]


def _slices(sizes: Sequence[int]) -> list[slice]:
    ends = itertools.accumulate(sizes, initial=0)
    return [slice(start, end) for start, end in itertools.pairwise(ends)]


def _form(part: Part) -> str:
    def describe(leaf: Any) -> Any:
        return (leaf.shape[1:], leaf.dtype) if calls.is_value(leaf) else leaf

    return repr(calls.replaced(part.result, describe))
