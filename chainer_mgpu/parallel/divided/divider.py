"""Decide for each call of a link whether all devices share it, or its children's calls."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from typing import Any

import chainer

from chainer_mgpu._cuda.devices import describe, is_gpu
from chainer_mgpu._runtime import messages
from chainer_mgpu._runtime.seeds import derive_seed
from chainer_mgpu._runtime.serializing import optional_json
from chainer_mgpu.parallel.divided import calls, interception
from chainer_mgpu.parallel.divided.calls import Call
from chainer_mgpu.parallel.divided.link_probe import Finding, probe
from chainer_mgpu.parallel.divided.node import DividedCall, reason_for
from chainer_mgpu.parallel.divided.shared_link import NewTraits, SharedLink
from chainer_mgpu.parallel.exchange.persistents import BATCHNORM_LINKS
from chainer_mgpu.parallel.failures import NeedsInitialising, NotExact, Retry
from chainer_mgpu.parallel.model.watcher import Watcher
from chainer_mgpu.parallel.options import Options
from chainer_mgpu.parallel.replica.job import Job
from chainer_mgpu.parallel.replica.sync_batchnorm import ENOUGH_EXAMPLES
from chainer_mgpu.parallel.sharding import shard_sizes

_STOCK_APPLY = chainer.FunctionNode.apply
_IDLE_STEPS = 200  # after which a link's replicas are freed
_FREE_BYTES = 1 << 20  # less traffic than this is not worth weighing
_FREE_CALLS = 3  # a discriminator or a triplet's network is called that often in a step
# Multiplications in the time that a byte takes to go through the host: a card does 5e12 a second
# beside a bus of 10 GB/s, and a core does 2e10.
_WORK_PER_BYTE_ON_GPU, _WORK_PER_BYTE_ON_CPU = 1000, 10
_WHOLE, _BY_CHILDREN = object(), object()
_SYNCHRONISED = "BatchNorm is synchronised."
_BY_PARTS = "BatchNorm normalises each part of the batch alone."
_TOO_LITTLE_WORK = "computes too little for the data that would cross the bus"


@dataclasses.dataclass
class _Known:
    """Of one link."""

    shared: SharedLink
    has_batchnorm: bool
    findings: dict[str, Finding] = dataclasses.field(default_factory=dict)  # by the calls' key
    nodes: weakref.WeakSet[DividedCall] = dataclasses.field(default_factory=weakref.WeakSet)
    last_step: int = 0


class Divider:
    """Inside :meth:`dividing`, all devices share the outermost links whose parts give the whole.

    Attributes:
        batchnorm_sentence: How the shared links normalise, once one has.
    """

    def __init__(self, options: Options) -> None:
        self.options = options
        self.batchnorm_sentence = ""
        self._links: dict[int, _Known] = {}
        self._undivided: dict[str, str] = {}  # why, by the calls' key, or key and place
        self._promising: set[str] = set()  # the keys of methods that have returned rows
        self._divided: dict[str, None] = {}  # the labels of this step's shared calls
        self._running: list[Call] = []
        self._obstacle = ""
        self._seed = self._n_calls = self._n_steps = 0

    def dividing(self) -> contextlib.AbstractContextManager[None]:
        return interception.handled_by(self._handle)

    def begin_step(self, seed: int) -> None:
        """``seed`` decides the noise of the calls that follow."""
        self._seed, self._n_calls, self._divided = seed, 0, {}
        self._n_steps += 1
        for key, known in list(self._links.items()):
            if known.last_step + _IDLE_STEPS < self._n_steps:
                self._links.pop(key).shared.close()

    @property
    def has_divided(self) -> bool:
        """Whether a call of this step was shared."""
        return bool(self._divided)

    def describe_division(self) -> str:
        """A clause on this step."""
        names = messages.join_few(self._divided, 3)
        return f"runs {names} on {len(self.options.devices)} devices, and the rest on the first"

    def describe_obstacles(self) -> str:
        """Why no call is shared, as a clause. It is empty until one has been met."""
        innermost_first = reversed(self._undivided.values())
        return self._obstacle or messages.join_few(dict.fromkeys(innermost_first), 2)

    def serialize(self, serializer: chainer.AbstractSerializer) -> None:
        """A resumed run must divide the same calls, or its noise and rounding would differ."""
        state = self._undivided, sorted(self._promising)
        self._undivided, promising = optional_json(serializer, "divided_calls", state)
        self._promising = set(promising)

    def close(self) -> None:
        while self._links:
            self._links.popitem()[1].shared.close()

    def _handle(self, call: Call) -> Any:
        is_candidate = self._is_candidate(call)
        # Another method may save pictures or update the weights, so it first shows what it returns.
        if is_candidate and (call.is_forward or call.key in self._promising):
            with interception.suspended():
                result = self._attempt(call)
                if result is _WHOLE:
                    return call.run()
            if result is not _BY_CHILDREN:
                return result
        self._running.append(call)
        try:
            result = call.run()
        finally:
            self._running.pop()
        if is_candidate and not call.is_forward and _has_rows(result, call.n_rows):
            self._promising.add(call.key)
        return result

    def _attempt(self, call: Call) -> Any:
        """The result of a shared call, or else how it is to run."""
        if call.key + call.place in self._undivided:  # its backward needs one device
            return _WHOLE
        try:
            return self._divide(call)
        except NeedsInitialising:
            return _WHOLE
        except (Exception, Retry) as error:  # a fault of the user's comes again when it runs
            self._give_up(call.key, call.label, reason_for(error))
            return _BY_CHILDREN

    def _is_candidate(self, call: Call) -> bool:
        config, device = chainer.config, self.options.devices[0]
        outer = self._running[-1] if self._running else None
        if outer and outer.link is call.link and outer.is_forward and call.is_forward:
            return False
        if not call.n_rows or next(call.link.params(), None) is None:
            return False
        # Such tools expect to see every layer, on the whole batch.
        is_watched = chainer._get_link_hooks() or chainer.FunctionNode.apply is not _STOCK_APPLY
        if is_watched or config._will_recompute or config.in_recomputing or config.schedule_func:
            return False
        if call.link.device != device:
            self._obstacle = f"the script has put {call.label} on {describe(call.link.device)}"
            return False
        if call.n_rows == 1:
            self._obstacle = "a batch of 1 leaves the other devices idle"
            return False
        return call.key not in self._undivided and call.lies_on(device)

    def _divide(self, call: Call) -> Any:
        sizes = list(filter(None, shard_sizes(call.n_rows, self.options.shares_or_even)))
        known = self._known(call.link)
        if call.key not in known.findings:
            known.findings[call.key] = self._probe(call, sizes[0])
        finding = known.findings[call.key]
        if not self._pays(call, known, finding):
            raise NotExact(_TOO_LITTLE_WORK)
        if finding.edits_attributes and len(sizes) < len(self.options.devices):
            return _WHOLE  # an idle replica would miss the edit
        job = self._job(known, sizes)
        try:
            forward = known.shared.forward(call, sizes, job, finding.traits)
        except NewTraits as new:
            finding.traits.update(self._probe(call, sizes[0]).traits, new.traits)
            forward = known.shared.forward(call, sizes, job, finding.traits)
        self._n_calls += 1
        self._divided[call.label] = None
        if forward.has_batchnorm:
            self.batchnorm_sentence = _SYNCHRONISED if job.sync_batchnorm else _BY_PARTS
        give_up = functools.partial(self._give_up, call.key + call.place, call.label)
        node = DividedCall(call, known.shared, forward, give_up)
        known.nodes.add(node)
        return node.result()

    def _known(self, link: chainer.Link) -> _Known:
        if id(link) not in self._links:
            has_batchnorm = any(isinstance(own, BATCHNORM_LINKS) for own in link.links())
            self._links[id(link)] = _Known(SharedLink(link, self.options), has_batchnorm)
        self._links[id(link)].last_step = self._n_steps
        return self._links[id(link)]

    def _probe(self, call: Call, shard_size: int) -> Finding:
        device = self.options.devices[0]
        watcher = Watcher(call.link, set(), False)
        arrays = [array for array in watcher.members.arrays() if array is not None]
        if not all(map(device.is_array_supported, arrays)):
            raise NotExact("has parts on another device")
        return probe(call, watcher, device, shard_size)

    def _pays(self, call: Call, known: _Known, finding: Finding) -> bool:
        """By sizes and not by the clock, so that a run repeats.

        The weights count for a link that is called many times in a step, as in a recurrent net.
        """
        n_calls, n_trips, n_weight_trips = 1, 1, 1
        n_multiplications = finding.n_multiplications * call.n_rows
        if chainer.config.enable_backprop:
            n_calls += sum(node.is_waiting for node in known.nodes)
            n_trips, n_weight_trips = 2, 2 * max(n_calls - _FREE_CALLS, 0)
            n_multiplications *= 3
        n_bytes = finding.n_bytes * call.n_rows * n_trips * n_calls
        if n_weight_trips:
            arrays = (own.raw_array for own in call.link.params(include_uninit=False))
            n_bytes += n_weight_trips * sum(array.nbytes for array in arrays)
        rate = _WORK_PER_BYTE_ON_GPU if is_gpu(self.options.devices[0]) else _WORK_PER_BYTE_ON_CPU
        return n_bytes < _FREE_BYTES or n_multiplications * n_calls > rate * n_bytes

    def _job(self, known: _Known, sizes: list[int]) -> Job:
        choice = self.options.sync_batchnorm
        is_small = min(sizes) < ENOUGH_EXAMPLES
        is_wanted = is_small if choice == "auto" else bool(choice)
        return Job(
            "backward",
            None,
            seed=derive_seed(self._seed, self._n_calls),
            models_seed=derive_seed(self._seed, self._n_calls, 1),
            sync_batchnorm=is_wanted and known.has_batchnorm,
            batchnorm_is_auto=choice is not True,
        )

    def _give_up(self, key: str, label: str, reason: str) -> None:
        self._undivided[key] = f"{label} {reason}"


def _has_rows(result: Any, n_rows: int) -> bool:
    values = calls.values_in(result)
    has_variable = any(isinstance(value, chainer.Variable) for value in values)
    return has_variable and all(value.ndim and not len(value) % n_rows for value in values)
