import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import chainer_mgpu
from chainer_mgpu._runtime.spawn import Child, ChildDied, dumps
from chainer_mgpu.errors import InputError

pytestmark = pytest.mark.windows


def start_script(tmp_path, source):
    """Run a script that has no main guard, with its output piped."""
    script = tmp_path / "台本 one.py"
    script.write_text(source, encoding="utf-8")
    paths = [str(Path(chainer_mgpu.__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    return subprocess.Popen(
        [sys.executable, str(script)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        env={**os.environ, "PYTHONPATH": os.pathsep.join(paths), "PYTHONUTF8": "1"},
    )


def ends_soon(pid):
    deadline = time.monotonic() + 20
    while time.monotonic() < deadline:
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    return False


def test_a_closure_runs_with_the_parents_path_and_without_cupy(monkeypatch, capfd):
    monkeypatch.syspath_prepend("some folder/日本語")
    offset = 3

    def serve(connection, factor):
        try:
            import cupy  # noqa: F401
        except ImportError:
            connection.send((sys.path[0], sys.prefix, os.environ["EXTRA"], os.getpid()))
        while True:
            connection.send(len(connection.recv_bytes()) * factor + offset)

    worker = Child(serve, 2, name="worker", env={"EXTRA": "1"})
    assert worker.recv(60) == (sys.path[0], sys.prefix, "1", worker.pid)
    with pytest.raises(TimeoutError):
        worker.recv(0.01)
    worker.send_bytes(bytes(5_000_000))
    assert worker.recv() == 10_000_003
    worker.close()
    worker.close()
    assert ends_soon(worker.pid)
    assert capfd.readouterr() == ("", "")


def test_an_exception_arrives_with_its_traceback():
    worker = Child(lambda connection: 1 / 0, name="replica 1")
    with pytest.raises(ChildDied, match=r"(?s)Replica 1 .*test_spawn.py.*ZeroDivisionError"):
        worker.recv()


def test_a_sudden_end_is_noticed_by_recv_and_send():
    worker = Child(lambda connection: os._exit(7), name="worker")
    with pytest.raises(ChildDied, match="exit code 7"):
        worker.recv()
    with pytest.raises(ChildDied, match="exit code 7"):
        worker.send(1)


def test_kill_wakes_a_waiting_thread():
    worker = Child(lambda connection: time.sleep(60), name="worker")
    threading.Timer(0.1, worker.kill).start()
    with pytest.raises(ChildDied, match="ended unexpectedly"):
        worker.recv(30)


def test_a_worker_ignores_ctrl_c():
    def serve(connection):
        signal.raise_signal(signal.SIGINT)
        connection.send("alive")

    worker = Child(serve, name="worker")
    assert worker.recv() == "alive"
    worker.close()


def test_what_cannot_be_pickled_is_named():
    with pytest.raises(InputError, match=r"Cannot send the model .*lock"):
        dumps(threading.Lock(), "the model")


@pytest.mark.gpu(2)
def test_a_cupy_array_arrives_on_its_own_card():
    from chainer.backends import cuda

    array = pickle.loads(dumps(cuda.to_gpu(np.arange(3), 1), "an array"))
    assert (array.device.id, array.get().tolist()) == (1, [0, 1, 2])


def test_a_busy_worker_ends_with_its_killed_parent(tmp_path):
    source = """
import os, time
from chainer_mgpu._runtime.spawn import Child

class Sleeper:
    def __call__(self, connection):
        connection.send(os.getpid())
        time.sleep(60)

worker = Child(Sleeper(), name="worker")
print(os.getpid(), worker.recv(), flush=True)
time.sleep(60)
"""
    with start_script(tmp_path, source) as script:
        parent, worker = map(int, script.stdout.readline().split())
        psutil.Process(parent).kill()
        assert ends_soon(worker)
        assert script.communicate() == ("", "")
