"""Time contenders against each other on a machine whose speed drifts from second to second.

Each has processes of its own, so none inherits another's heap or garbage. They run one at a time,
in short shuffled turns, while the others sleep.
"""

import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from multiprocessing.connection import Listener
from pathlib import Path

ENV = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"} | (
    {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
)


@dataclass(frozen=True)
class Contender:
    kind: str  # a key of scaling_contender.STEPS
    n_replicas: int = 1
    launcher: str | None = None  # "mpi" or "gloo" for a process each
    baseline: str = "standard"


class Processes:
    def __init__(self, contender, workload, folder):
        script = Path(__file__).with_name("scaling_contender.py")
        n = contender.n_replicas if contender.launcher else 1
        with Listener(backlog=n) as listener:
            command = [sys.executable, script, listener.address, contender.kind, str(workload)]
            env = os.environ | ENV | {"GLOO_STORE": Path(folder, contender.kind).as_uri()}
            if contender.launcher == "mpi":
                mpiexec = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or "mpiexec"
                launches = [([mpiexec, "-n", str(n), *command], env)]
            else:
                launches = [(command, env | {"RANK": str(rank)}) for rank in range(n)]
            self._children = [
                subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL)
                for command, env in launches
            ]
            self._connections = [listener.accept() for _ in range(n)]

    def seconds_a_step(self, n_steps):
        for connection in self._connections:
            connection.send(n_steps)
        return max(connection.recv() for connection in self._connections)

    def close(self):
        for connection in self._connections:
            with contextlib.suppress(OSError), connection:
                connection.send(0)
        for child in self._children:
            child.wait()


@contextlib.contextmanager
def started(contenders, workload):
    """Yields each contender's processes, warm and asleep."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        running = [
            stack.enter_context(contextlib.closing(Processes(contender, workload, folder)))
            for contender in contenders
        ]
        for processes in running:
            processes.seconds_a_step(1)
        yield running


def one_launch(contenders, workload, n_turns, n_steps, random):
    """Mean seconds of a step, by kind. A mean, as pauses count towards images a second."""
    laps = {contender.kind: [] for contender in contenders}
    with started(contenders, workload) as running:
        entrants = list(zip(laps, running, strict=True))
        for _ in range(n_turns):
            random.shuffle(entrants)
            for kind, processes in entrants:
                laps[kind].append(processes.seconds_a_step(n_steps))
    return {kind: statistics.mean(seconds) for kind, seconds in laps.items()}
