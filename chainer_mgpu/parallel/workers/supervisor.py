"""Keeps a group that fits the user's model, and makes a new one when it no longer does."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import chainer
from chainer.backends import cuda

from chainer_mgpu._cuda import memory
from chainer_mgpu._cuda.devices import is_gpu
from chainer_mgpu._runtime.ranks import Ranks
from chainer_mgpu.parallel.exchange.first_weights import agree_on_weights
from chainer_mgpu.parallel.exchange.persistents import BATCHNORM_LINKS
from chainer_mgpu.parallel.failures import NeedsInitialising
from chainer_mgpu.parallel.model import recurrent
from chainer_mgpu.parallel.model.placement import Forms, place
from chainer_mgpu.parallel.model.watcher import Watcher
from chainer_mgpu.parallel.options import Options
from chainer_mgpu.parallel.replica.job import Job
from chainer_mgpu.parallel.workers.blas import BlasThreads
from chainer_mgpu.parallel.workers.group import Group
from chainer_mgpu.parallel.workers.mode_trial import ModeTrial
from chainer_mgpu.parallel.workers.pool import Launch
from chainer_mgpu.parallel.workers.replay_choice import ReplayChoice
from chainer_mgpu.parallel.workers.step_ends import StepEnds

_Attributes = list[tuple[chainer.Link, dict[str, Any]]]


class Supervisor:
    def __init__(self, model: chainer.Link, options: Options, ranks: Ranks) -> None:
        devices, workers = options.devices, options.workers
        has_batchnorm = any(isinstance(link, BATCHNORM_LINKS) for link in model.links())
        # A trial cannot be taken again on one rank, if the others wait for its BatchNorm.
        waits_for_ranks = options.sync_batchnorm and has_batchnorm and ranks.size > 1
        # CuPy 13's cuDNN serves one thread on each card, so processes would use other kernels.
        shares_cudnn = cuda.has_cupy_cudnn and len(set(devices)) < len(devices)
        if len(devices) == 1 or (workers == "auto" and (waits_for_ranks or shares_cudnn)):
            workers = "thread"
        self._outputs: set[tuple[int, str]] = set()
        self.mode = ModeTrial(workers, model, self._outputs)
        self.replay = ReplayChoice(options, model, self._outputs)
        self.ends = StepEnds()
        self.device = devices[0]
        self.given_copies: list[chainer.Link] = []  # the user's own objects for replicas 1 and up
        self.model = model
        self._devices = devices
        self._ranks = ranks
        n_cpu_replicas = sum(not is_gpu(device) for device in devices)
        self._blas = BlasThreads(n_cpu_replicas * ranks.count_on_this_host())
        self._recurrent_states: list[recurrent.State] = []
        self._group: Group | None = None
        self._caps = contextlib.ExitStack()

    @property
    def is_running(self) -> bool:
        return self._group is not None

    def watch(self) -> Watcher:
        """A new watcher of the model, which is on the first device afterwards."""
        self._caps.enter_context(memory.capped(self.device))  # each worker caps its own
        place(Watcher(self.model, self._outputs, False).members, self.device)
        return Watcher(self.model, self._outputs, len(self._devices) > 1)

    def agree_on_weights(self) -> None:
        if self._ranks.size > 1:
            with chainer.using_device(self.device):
                agree_on_weights(self._ranks, self.watch(), self.device)

    @contextlib.contextmanager
    def running(self, job: Job, examples: list[Any]) -> Iterator[Group]:
        """Yields a group for one job. An exception ends it, and takes the model back."""
        carried: _Attributes = []
        try:
            is_stale = self.mode.before_job(job, examples)
            if is_stale and self._group is not None and self._in_processes:
                self.restart(self.recurrent_states())
            fitting = self._fitting_group()
            group = fitting or self._new_group()
            with self._blas.divided(), group.pool.working():
                if fitting is None:
                    self._start(group)
                may_retry = group.first.lazy or fitting is None or self.mode.may_fall_back
                if may_retry and recurrent.is_used(group.first.members):
                    self._recurrent_states = group.recurrent_states()
                    carried = recurrent.attributes(group.first.members)
                yield group
                if job.kind != "backward":  # a step does this while its cards are busy
                    self.mode.after_passes(self.device)
        except BaseException as error:
            if (failed := self._group) is not None:
                self.close()
                # Link hooks swap a parameter for the time of a call, and never saw it end.
                for link, attributes in self._parameters + carried:
                    vars(link).update(attributes)
                failed.first.persistents.restore()
                if not isinstance(error, NeedsInitialising):  # which keeps what forward has set up
                    failed.first.take_back()
            raise

    def restore_persistents(self) -> None:
        """Put them back to where the last job found them, if that was a step."""
        if self._group is not None:
            self._group.first.persistents.restore()

    def recurrent_states(self) -> list[recurrent.State]:
        """What the further replicas carry, or will be given when they start."""
        if self._group is None or not recurrent.is_used(self._group.first.members):
            return self._recurrent_states
        with self._group.pool.working():
            return self._group.recurrent_states()

    def restart(self, recurrent_states: list[recurrent.State]) -> None:
        self.close()
        self._recurrent_states = recurrent_states

    def close(self) -> None:
        group, self._group = self._group, None
        if group is not None:
            group.close()
        self._caps.close()

    def _fitting_group(self) -> Group | None:
        group = self._group
        if group is None:
            return None
        group.first.forget_job()
        group.edits = group.watcher.before_forward()
        has_same_mode = self._in_processes == self.mode.in_processes
        if group.watcher.is_stale or not has_same_mode or not self._forms.still_hold():
            self.restart(self.recurrent_states())
            return None
        return group

    def _new_group(self) -> Group:
        self._group = group = Group(self.watch(), self._devices, self._ranks, self.ends)
        self._parameters: _Attributes = []
        for link in group.first.members.links:
            self._parameters.append((link, {name: vars(link)[name] for name in link._params}))
        self._forms = Forms(group.first.members, group.layout.specs, self.device)
        self._in_processes = self.mode.in_processes
        return group

    def _start(self, group: Group) -> None:
        if self._in_processes:
            memory.release(self._devices[1:])  # what threads left there
        given_links = [_pair_links(self.model, copy) for copy in self.given_copies]
        states = self._recurrent_states
        group.start(Launch(self._in_processes, self._blas.each, given_links, states))
        self._recurrent_states = []
        group.watcher.before_forward()


def _pair_links(model: chainer.Link, copy: chainer.Link) -> dict[int, chainer.Link]:
    originals, theirs = dict(model.namedlinks()), dict(copy.namedlinks())
    own = set(map(id, originals.values()))
    pairs = {}
    for path, link in originals.items():
        if type(theirs.get(path)) is type(link) and id(theirs[path]) not in own:
            pairs[id(link)] = theirs[path]
    return pairs
