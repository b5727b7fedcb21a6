"""What the processes of an MPI job tell each other. Without a communicator there is one rank."""

from __future__ import annotations

import socket
import sys
import time
import traceback
from collections.abc import Callable
from typing import NoReturn, Protocol, TypeVar

import numpy as np

from chainer_mgpu._runtime import messages
from chainer_mgpu.errors import InputError, MgpuError, RunError

T = TypeVar("T")

_FORWARDING_SECONDS = 0.3  # mpiexec drops output that it has not yet forwarded


class Communicator(Protocol):
    """The part of mpi4py's ``Comm`` that the package uses."""

    def Get_rank(self) -> int: ...
    def Get_size(self) -> int: ...
    def allgather(self, value: T, /) -> list[T]: ...
    def Allreduce(self, source: np.ndarray, target: np.ndarray, /) -> None: ...
    def Bcast(self, array: np.ndarray, /, root: int) -> None: ...
    def Dup(self) -> Communicator: ...
    def Abort(self, exit_code: int, /) -> NoReturn: ...


per_device_job: Communicator | None = None  # the processes of ``run --per-device``


class Ranks:
    """Every exchange names its ``topic``, so that ranks which are out of step say so.

    Once it is made, an uncaught error on any rank ends the job.
    """

    def __init__(self, comm: Communicator | None = None) -> None:
        self.comm = comm
        self.rank, self.size = 0, 1
        if comm is None:
            return
        if not hasattr(comm, "Allreduce"):
            raise InputError(
                f"comm={comm!r} is not an mpi4py communicator. Pass comm=chainer_mgpu.mpi.world()."
            )
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        abort_on_uncaught_error(comm)

    def gather(self, topic: str, value: T) -> list[T]:
        """Every rank's ``value``, in rank order, on every rank."""
        if self.comm is None or self.size == 1:
            return [value]
        topics, values = zip(*self.comm.allgather((topic, value)), strict=True)
        if len(set(topics)) > 1:
            places = ", ".join(f"rank {rank} is at {topic}" for rank, topic in enumerate(topics))
            raise RunError(
                f"The ranks are out of step: {places}. Give every rank the same stop trigger and "
                "the same calls of optimizer.update, and register each extension that takes comm= "
                "on all ranks, with one trigger."
            )
        return list(values)

    def together(self, topic: str, action: Callable[[], T]) -> T:
        """Run ``action`` on every rank. If it fails on one it fails on all, so none is left."""
        if self.size == 1:
            return action()
        failure = None
        try:
            result = action()
        except MgpuError as error:
            failure = (InputError if isinstance(error, InputError) else RunError, str(error))
        for rank, found in enumerate(self.gather(topic, failure)):
            if found is not None:
                raise found[0](f"Rank {rank}: {found[1]}")
        return result

    def add_up(self, flat: np.ndarray) -> None:
        """Replace ``flat`` with its sum over the ranks."""
        if self.comm is not None and self.size > 1:
            self.comm.Allreduce(flat.copy(), flat)

    def broadcast(self, flat: np.ndarray, root: int) -> None:
        """Replace ``flat`` with that of rank ``root``."""
        if self.comm is not None and self.size > 1:
            self.comm.Bcast(flat.view(np.uint8), root=root)

    def duplicate(self) -> Ranks:
        """The same ranks on a channel of their own, for another thread. All must call it."""
        if self.comm is None or self.size == 1:
            return self
        return Ranks(self.comm.Dup())

    def count_on_this_host(self) -> int:
        return self.gather("the start", socket.gethostname()).count(socket.gethostname())

    def note(self, text: str) -> None:
        """Print once what all ranks have to say."""
        if self.rank == 0:
            messages.note(text)


def refuse_under_per_device(name: str) -> None:
    if per_device_job is not None:
        raise InputError(
            f"The script's {name} divides each batch between devices itself. "
            "Leave out --per-device."
        )


def abort(comm: Communicator, error: BaseException) -> NoReturn:
    """Say which rank failed and why, and end every rank: the others would wait for ever."""
    is_bad_input = isinstance(error, InputError)
    details = f"{error}\n" if is_bad_input else "".join(traceback.format_exception(error))
    where = f"Rank {comm.Get_rank()} of {comm.Get_size()} on {socket.gethostname()}"
    sys.stdout.flush()
    sys.stderr.write(f"{where} failed, which ends the job:\n{details}")
    sys.stderr.flush()
    time.sleep(_FORWARDING_SECONDS)
    comm.Abort(messages.exit_code_of(error))
    raise SystemExit(1)  # the standard lets Abort return


def abort_on_uncaught_error(comm: Communicator) -> None:
    if comm.Get_size() > 1:
        sys.excepthook = lambda kind, error, frames: abort(comm, error)
