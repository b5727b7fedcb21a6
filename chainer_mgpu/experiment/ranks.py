"""What ``--mpi`` means for a script: who joins the job, who prints, and who takes which batch."""

from __future__ import annotations

import argparse
import os
import sys
from typing import Any

import chainer_mgpu as mgpu
from chainer_mgpu.errors import InputError


def join_ranks(args: argparse.Namespace) -> Any:
    """The communicator of all ranks under ``--mpi``, else None. Only rank 0 keeps its stdout."""
    if not args.mpi:
        for name in ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE"):
            if os.environ.get(name, "1") != "1":  # each would train alone, into the same folder
                raise InputError(
                    f"mpiexec started {os.environ[name]} ranks. Add --mpi to join them."
                )
        return None
    comm = mgpu.mpi.world()
    if comm.rank > 0:
        sys.stdout = open(os.devnull, "w", encoding="utf-8")  # noqa: SIM115
    return comm


def share_of_batch(batchsize: int, comm: Any) -> int:
    """This rank's part of the global batch. The parts add up to ``batchsize``."""
    if comm is None:
        return batchsize
    if batchsize < comm.size:
        raise InputError(
            f"--batchsize {batchsize} is shared by {comm.size} ranks. "
            f"Use --batchsize {comm.size} or more."
        )
    return len(range(comm.rank, batchsize, comm.size))
