import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")


@pytest.mark.skipif(not (MPIEXEC and importlib.util.find_spec("mpi4py")), reason="needs MPI")
def test_two_ranks_with_and_without_a_shared_disk(tmp_path):
    command = [MPIEXEC, "-n", "2", sys.executable, "-m", "mpi4py", "-m", f"{__package__}.mpi_ranks"]
    result = subprocess.run(
        [*command, str(tmp_path)],
        cwd=Path(__file__).parents[2],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=240,
    )
    assert result.returncode == 0, result.stderr.decode(errors="replace")
    assert result.stdout.count(b"all scenes passed") == 2
