"""ChainerMN's communicator, on the processes of ``run --per-device`` or on mpi4py."""

from __future__ import annotations

import functools
import operator
import socket
from collections.abc import Sequence
from typing import Any, NoReturn

import chainer
from chainer.backend import CpuDevice

from chainer_mgpu import mpi
from chainer_mgpu._runtime import ranks
from chainer_mgpu._runtime.messages import warn
from chainer_mgpu._runtime.mpiexec import is_under_mpiexec
from chainer_mgpu.errors import InputError
from chainer_mgpu.launch import context, placement, randomness
from chainer_mgpu.launch.chainermn import refuse
from chainer_mgpu.launch.processes.communicator import LocalCommunicator
from chainer_mgpu.parallel.between_ranks import RankExchange


def create_communicator(
    communicator_name: str = "pure_nccl", mpi_comm: Any = None, **options: Any
) -> CommunicatorBase:
    """Every name gives the same one. Options such as ``allreduce_grad_dtype`` only tune NCCL."""
    run = context.current
    if run is not None:
        return CommunicatorBase(_join(run))
    if mpi_comm is not None:
        return CommunicatorBase(mpi_comm)
    if is_under_mpiexec():
        return CommunicatorBase(mpi.world())
    warn(
        "This ChainerMN script runs as one process, on one device. To use all, start it with "
        "`chainer-mgpu run --per-device`, or with mpiexec.",
        stacklevel=2,
    )
    return CommunicatorBase(LocalCommunicator())


def add_hook() -> None:
    """With or without it, an uncaught error on any rank ends the job."""


def _join(run: context.Context) -> LocalCommunicator:
    if run.processes is None:
        raise InputError(
            "The script uses ChainerMN. Start it with `chainer-mgpu run --per-device`."
        )
    run.comm = ranks.per_device_job = run.processes
    run.devices = run.devices[:1]
    placement.choose_among(run.devices)
    randomness.reseed_host(run.comm.rank)
    randomness.reseed_gpu(run.comm.rank, run.devices[0])
    run.tell("ChainerMN is replaced by chainer_mgpu's. The script divides its own data.")
    return run.comm


class CommunicatorBase:
    """Arrays travel through the host. Those from a GPU arrive on the receiver's GPU."""

    def __init__(self, mpi_comm: Any) -> None:
        self.mpi_comm = mpi_comm
        self.rank, self.size = mpi_comm.Get_rank(), mpi_comm.Get_size()
        hosts = mpi_comm.allgather(socket.gethostname())
        machines = list(dict.fromkeys(hosts))
        own = hosts[self.rank]
        self.intra_rank, self.intra_size = hosts[: self.rank].count(own), hosts.count(own)
        self.inter_rank, self.inter_size = machines.index(own), len(machines)
        self._exchange = RankExchange(mpi_comm)

    def __deepcopy__(self, memo: dict[int, Any]) -> CommunicatorBase:
        return self  # a copy of a link talks to the same processes

    def bcast_obj(self, obj: Any, max_buf_len: int | None = None, root: int = 0) -> Any:
        return self.mpi_comm.bcast(obj, root=root)

    def gather_obj(self, obj: Any, root: int = 0) -> Any:
        return self.mpi_comm.gather(obj, root=root)

    def allreduce_obj(self, obj: Any) -> Any:
        return functools.reduce(operator.add, self.mpi_comm.allgather(obj))

    def send_obj(self, obj: Any, dest: int, tag: int = 0) -> None:
        self.mpi_comm.send(obj, dest=dest, tag=tag)

    def recv_obj(self, source: int, tag: int = 0) -> Any:
        return self.mpi_comm.recv(source=source, tag=tag)

    def bcast(self, x: Any, root: int = 0) -> Any:
        return self.bcast_obj(x, root=root)  # a CuPy array is unpickled on the current device

    def gather(self, x: Any, root: int = 0) -> tuple[Any, ...] | None:
        arrays = self.allgather(x)
        return arrays if self.rank == root else None

    def allgather(self, x: Any) -> tuple[Any, ...]:
        device = chainer.backend.get_device_from_array(x)
        return tuple(device.send(self.mpi_comm.allgather(CpuDevice().send(x))))

    def allreduce(self, x: Any) -> Any:
        device = chainer.backend.get_device_from_array(x)
        return device.send(self.allreduce_obj(CpuDevice().send(x)))

    def scatter(self, xs: Sequence[Any] | None, root: int = 0) -> Any:
        return self.mpi_comm.scatter(xs, root=root)

    def alltoall(self, xs: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(self.mpi_comm.alltoall(xs))

    def send(self, data: Any, dest: int, tag: int) -> None:
        self.send_obj(data, dest, tag)

    def recv(self, source: int, tag: int) -> Any:
        return self.recv_obj(source, tag=tag)

    def bcast_data(self, model: chainer.Link) -> None:
        self._exchange.broadcast_weights(model)

    def multi_node_mean_grad(self, model: chainer.Link, zero_fill: bool = False) -> None:
        self._exchange.average_gradients(model)

    broadcast_data = bcast_data
    allreduce_grad = multi_node_mean_grad

    def finalize(self) -> None:
        self._exchange.close()

    def split(self, color: int, key: int) -> NoReturn:
        refuse("The communicator's split")
