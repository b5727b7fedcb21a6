"""What ``mpiexec`` has told this process, read without loading MPI."""

from __future__ import annotations

import os

_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_RANKS = ("PMI_RANK", "PMIX_RANK")


def is_under_mpiexec() -> bool:
    return any(name in os.environ for name in (*_SIZES, *_RANKS))


def count_ranks() -> int:
    return max(int(os.environ.get(name) or 1) for name in _SIZES)
