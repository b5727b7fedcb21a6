import subprocess
import sys
from pathlib import Path

from ..mpiexec import on_ranks


def test_two_ranks_with_and_without_a_shared_disk(tmp_path):
    command = [sys.executable, "-m", "mpi4py", "-m", f"{__package__}.mpi_ranks", str(tmp_path)]
    result = subprocess.run(
        on_ranks(2, command),
        cwd=Path(__file__).parents[2],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=240,
    )
    assert result.returncode == 0, result.stderr.decode(errors="replace")
    assert result.stdout.count(b"all scenes passed") == 2
