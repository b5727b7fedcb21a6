"""Starts a command on several ranks, with the environment's own MPI or else the system's."""

import shutil
import sys
from pathlib import Path

import pytest

# Where pip puts MPICH, and on Windows Intel MPI.
OWN_FOLDERS = [Path(sys.executable).parent, Path(sys.prefix, "Library", "bin")]


def on_ranks(n_ranks, command):
    """Skips the test where there is no MPI."""
    pytest.importorskip("mpi4py")
    for folder in [*OWN_FOLDERS, None]:
        if mpiexec := shutil.which("mpiexec", path=folder):
            return [mpiexec, "-n", str(n_ranks), *command]
    pytest.skip("needs mpiexec")
