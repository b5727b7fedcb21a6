"""Several machines: get a communicator, split the data, and end the job when a rank fails."""

from __future__ import annotations

import sys
from typing import Any

from chainer_mgpu._runtime.findings import pip_command
from chainer_mgpu._runtime.ranks import Communicator, abort, abort_on_uncaught_error
from chainer_mgpu.errors import InputError

__all__ = ["abort", "split_dataset", "world"]


def world() -> Communicator:
    """Return mpi4py's ``COMM_WORLD``, or say what to install.

    From then on, an uncaught error on any rank ends the job.
    """
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError, OSError) as error:
        library = (
            "Microsoft MPI (`winget install Microsoft.msmpi`) or Intel MPI (`pip install impi_rt`)"
            if sys.platform == "win32"
            else "an MPI library, from your distribution or with `pip install mpich`"
        )
        cause = str(error).splitlines()[0] if str(error) else type(error).__name__
        install = pip_command("install", "mpi4py")
        raise InputError(
            f"MPI is not available ({cause}). Install mpi4py (`{install}`) "
            f"and {library}. Then start the script with mpiexec."
        ) from None
    abort_on_uncaught_error(MPI.COMM_WORLD)
    return MPI.COMM_WORLD


def split_dataset(dataset: Any, comm: Communicator, shuffle: bool = False, seed: int = 0) -> Any:
    """Return this rank's part of ``dataset``, which every rank has opened for itself.

    Every example is in exactly one part, and sizes differ by one at most. Without ``shuffle``,
    rank ``r`` of ``n`` gets examples ``r``, ``r + n``, ..., so a set sorted by class is spread too.
    """
    import chainer
    import numpy as np

    sizes, seeds = zip(*comm.allgather((len(dataset), seed)), strict=True)
    if len(set(sizes)) > 1:
        found = ", ".join(f"{size} on rank {rank}" for rank, size in enumerate(sizes))
        raise InputError(
            f"The data set has a different number of examples on each rank ({found}). Copy the "
            "same data to every machine."
        )
    order = np.random.RandomState(seeds[0]).permutation(sizes[0]) if shuffle else range(sizes[0])
    parts = [np.asarray(order[rank :: len(sizes)], np.int64) for rank in range(len(sizes))]
    start = sum(len(part) for part in parts[: comm.Get_rank()])
    finish = start + len(parts[comm.Get_rank()])
    return chainer.datasets.SubDataset(dataset, start, finish, np.concatenate(parts))
