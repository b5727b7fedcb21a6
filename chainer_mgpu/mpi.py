"""Several machines: get a communicator, split the data, and end the job when a rank fails."""

from __future__ import annotations

import socket
import sys
import time
import traceback
from typing import Any, NoReturn

from chainer_mgpu.errors import BAD_INPUT_EXIT_CODE, InputError

__all__ = ["abort", "split_dataset", "world"]

_FORWARDING_SECONDS = 0.3  # mpiexec drops output that it has not yet forwarded


def world() -> Any:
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
        raise InputError(
            f"MPI is not available ({cause}). Install mpi4py (`python run.py --setup mpi`, or "
            f"`pip install mpi4py`) and {library}. Then start the script with mpiexec."
        ) from None
    abort_on_uncaught_error(MPI.COMM_WORLD)
    return MPI.COMM_WORLD


def split_dataset(dataset: Any, comm: Any, shuffle: bool = False, seed: int = 0) -> Any:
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


def abort(comm: Any, error: BaseException) -> NoReturn:
    """Say which rank failed and why, and end every rank: the others would wait for ever."""
    is_bad_input = isinstance(error, InputError)
    details = f"{error}\n" if is_bad_input else "".join(traceback.format_exception(error))
    where = f"Rank {comm.Get_rank()} of {comm.Get_size()} on {socket.gethostname()}"
    sys.stdout.flush()
    sys.stderr.write(f"{where} failed, which ends the job:\n{details}")
    sys.stderr.flush()
    time.sleep(_FORWARDING_SECONDS)
    comm.Abort(BAD_INPUT_EXIT_CODE if is_bad_input else 1)
    raise SystemExit(1)  # the standard lets Abort return


def abort_on_uncaught_error(comm: Any) -> None:
    if comm.Get_size() > 1:
        sys.excepthook = lambda kind, error, frames: abort(comm, error)
