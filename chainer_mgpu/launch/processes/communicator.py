"""A communicator for the processes of one machine, with the method names of mpi4py's."""

from __future__ import annotations

import functools
import itertools
import operator
import os
import pickle
from collections.abc import Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np

from chainer_mgpu._runtime.shared_memory import SharedBlock
from chainer_mgpu.errors import InputError, RunError
from chainer_mgpu.launch.processes.mailbox import Mailbox
from chainer_mgpu.launch.processes.messages import Route

T = TypeVar("T")

_LARGEST_PICKLED_BYTES = 32 * 1024  # a larger array goes through shared memory


class LocalCommunicator:
    """Every collective is a message from each process to each, so a mismatch is an error.

    Args:
        mailbox: None for a process that is alone.
    """

    def __init__(self, mailbox: Mailbox | None = None, route: Route = ()) -> None:
        self.rank = 0 if mailbox is None else mailbox.rank
        self.size = 1 if mailbox is None else mailbox.size
        self._mailbox = mailbox
        self._route = route
        self._duplicates = itertools.count()
        self._blocks: list[SharedBlock] = []

    def __deepcopy__(self, memo: dict[int, Any]) -> LocalCommunicator:
        return self  # a copy of a link talks to the same processes

    def Get_rank(self) -> int:
        return self.rank

    def Get_size(self) -> int:
        return self.size

    def Dup(self) -> LocalCommunicator:
        """An independent route, for another thread. All processes make them in one order."""
        return LocalCommunicator(self._mailbox, (*self._route, next(self._duplicates)))

    def Free(self) -> None:
        for block in self._blocks:
            block.close()
        self._blocks = []

    def Abort(self, exit_code: int = 1) -> NoReturn:
        if self._mailbox is not None:
            cause = f"error: Process {self.rank + 1} of {self.size} aborted the job."
            self._mailbox.report_end(exit_code or 1, cause)
        os._exit(exit_code or 1)

    def Barrier(self) -> None:
        self._exchange("a barrier", [None] * self.size)

    barrier = Barrier

    def allgather(self, value: T) -> list[T]:
        return self._exchange("allgather", [value] * self.size)

    def allreduce(self, value: Any) -> Any:
        return functools.reduce(operator.add, self._exchange("allreduce", [value] * self.size))

    def alltoall(self, values: Sequence[T]) -> list[T]:
        return self._exchange("alltoall", values)

    def bcast(self, value: Any, root: int = 0) -> Any:
        own = value if self.rank == root else None
        return self._exchange(f"bcast from rank {root}", [own] * self.size)[root]

    def gather(self, value: T, root: int = 0) -> list[Any] | None:
        values = [value if rank == root else None for rank in range(self.size)]
        found = self._exchange(f"gather to rank {root}", values)
        return found if self.rank == root else None

    def scatter(self, values: Sequence[Any] | None, root: int = 0) -> Any:
        if self.rank != root or values is None:
            values = [None] * self.size
        return self._exchange(f"scatter from rank {root}", values)[root]

    def send(self, value: Any, dest: int, tag: int = 0) -> None:
        self._mailbox_for(dest).send(dest, (*self._route, "tag", tag), pickle.dumps(value))

    def recv(self, *, source: int, tag: int = 0) -> Any:
        return pickle.loads(self._mailbox_for(source).receive(source, (*self._route, "tag", tag)))

    def Bcast(self, array: np.ndarray, root: int = 0) -> None:
        if self.size == 1 or array.nbytes <= _LARGEST_PICKLED_BYTES:
            array[...] = self.bcast(array, root)
            return
        shared = self._shared_like(array, "Bcast")[root].reshape(array.shape)
        if self.rank == root:
            shared[...] = array
        self.Barrier()
        if self.rank != root:
            array[...] = shared

    def Allreduce(self, source: np.ndarray, target: np.ndarray) -> None:
        """Add in rank order, so all get the same bits. ``target`` may be ``source``."""
        if self.size == 1 or source.nbytes <= _LARGEST_PICKLED_BYTES:
            target[...] = self.allreduce(source)
            return
        arrays = self._shared_like(source, "Allreduce")
        arrays[self.rank][...] = source.reshape(-1)
        self.Barrier()
        start = source.size * self.rank // self.size
        stop = source.size * (self.rank + 1) // self.size
        for array in arrays[1:]:  # each process adds up a part of its own
            arrays[0][start:stop] += array[start:stop]
        self.Barrier()
        target[...] = arrays[0].reshape(target.shape)

    def _shared_like(self, array: np.ndarray, operation: str) -> list[np.ndarray]:
        """A flat shared array for each process. On return, all have done with the last ones."""
        self._exchange(f"{operation} of {array.size} {array.dtype}", [None] * self.size)
        if not self._blocks or len(self._blocks[0].array) < array.nbytes:
            self.Free()
            own = SharedBlock.create(array.nbytes)
            self._blocks = [
                own if rank == self.rank else SharedBlock.attach(name, array.nbytes)
                for rank, name in enumerate(self.allgather(own.name))
            ]
        return [block.array[: array.nbytes].view(array.dtype) for block in self._blocks]

    def _exchange(self, operation: str, values: Sequence[Any]) -> list[Any]:
        """Give ``values[rank]`` to each rank, and return what each has given to this one."""
        if len(values) != self.size:
            raise InputError(f"{operation} got {len(values)} values. Give one for each process.")
        others = [rank for rank in range(self.size) if rank != self.rank]
        for rank in others:
            content = pickle.dumps((operation, values[rank]), pickle.HIGHEST_PROTOCOL)
            self._mailbox_for(rank).send(rank, self._route, content)
        found = list(values)
        for rank in others:
            theirs, found[rank] = pickle.loads(self._mailbox_for(rank).receive(rank, self._route))
            if theirs != operation:
                raise RunError(
                    f"The processes are out of step: rank {self.rank} is at {operation}, and rank "
                    f"{rank} at {theirs}. All must call optimizer.update and the communicator's "
                    "methods in the same order."
                )
        return found

    def _mailbox_for(self, rank: int) -> Mailbox:
        if self._mailbox is None or not 0 <= rank < self.size:
            raise InputError(f"There is no other rank {rank}: the job has {self.size} process(es).")
        return self._mailbox
