"""Throwaway copies of the model for passes that must leave no trace."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import chainer
from chainer.backend import Device

from chainer_mgpu.parallel.model import guards
from chainer_mgpu.parallel.model.cloning import Packer, unpack
from chainer_mgpu.parallel.model.copies import Copy
from chainer_mgpu.parallel.model.members import Members, specs_of
from chainer_mgpu.parallel.replica.job import Job
from chainer_mgpu.parallel.replica.randomness import Generators
from chainer_mgpu.parallel.replica.reports import silent_reporter
from chainer_mgpu.parallel.replica.thread_state import added


class Scratch:
    def __init__(self, members: Members, device: Device, job: Job) -> None:
        self.members = members
        self.device = device
        self._job = job
        packer = Packer(members, device, by_value=False)
        self._model = packer.pack_model({})
        self._func = packer.pack_callable(job.func, "the loss function")
        self._converter = packer.pack_callable(job.converter, "the converter")
        self._target = packer.pack(job.target, "the target")

    @contextlib.contextmanager
    def copy(
        self, seed: int, device: Device | None = None, arrays: list[Any] | None = None
    ) -> Iterator[tuple[Members, Job]]:
        """Yields a new copy, and the job as it reads for that copy.

        By default it is on the model's device and has its weights, and not these host ``arrays``.
        """
        originals, device = self.members.arrays(), device or self.device
        guard = guards.Forbid("original", originals, "the loss reaches past its copy of the model.")
        with (
            chainer.using_device(device),
            Generators().seeded(seed),
            silent_reporter(),
            added(chainer.get_function_hooks(), {guard.name: guard}),
        ):
            copy = Copy(self._model, specs_of(originals), device, {})
            for array, original in zip(copy.arrays, arrays or originals, strict=True):
                if array is not None:
                    array[...] = device.send(original)
            job = dataclasses.replace(
                self._job,
                func=unpack(self._func, device, copy.members),
                converter=unpack(self._converter, device, copy.members),
                input_device=self._job.input_device if device == self.device else None,
                target=unpack(self._target, device, copy.members),
            )
            try:
                yield copy.members, job
            finally:  # a link that refers to itself would hold its arrays until a collection
                for variable in copy.members.variables:
                    variable._data[0] = None
                copy.members.clear_gradients()
