"""How a job under ``run`` ends when something goes wrong, or the user stops it."""

import signal
import sys

import numpy as np
import pytest

from chainer_mgpu import cli
from tests.launch.commands import RUN, run_body, start, write_script

OWN_UPDATER = """
    import chainermn
    comm = chainermn.create_communicator()
    RANK = comm.rank

    class Mine(training.StandardUpdater):
        def update_core(self):
            optimizer = self.get_optimizer("main")
            x, t = self.converter(self.get_iterator("main").next(), self.device)
            {}
            optimizer.update(optimizer.target, x, t)

    model = L.Classifier(chainer.Sequential(L.Linear(8), F.dropout, L.Linear(2)))
    optimizer = chainermn.create_multi_node_optimizer(chainer.optimizers.MomentumSGD(), comm)
    updater = Mine(SerialIterator(POINTS, 5), optimizer.setup(model))
    out = sys.argv[1] if sys.argv[1:] else "result"
    training.Trainer(updater, (6, "iteration"), out).run()
    if RANK == 0: chainer.serializers.save_npz(f"{{out}}/model.npz", model)
"""
FAULTS = {
    "error": ("1 / 0", ["Process 2 of 2 failed", 'script.py", line', "ZeroDivisionError"]),
    "death": ("os._exit(9)", ["process 2 of 2", "exit code 9"]),
    "fewer updates": ("return", ["rank 0 is at the update", "same calls of optimizer.update"]),
    "early exit": ("sys.exit()", ["Process 2 of 2 has ended", "same number of times"]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_the_second_process_ends_the_job_with_its_cause(fault, tmp_path):
    action, expected = FAULTS[fault]
    body = OWN_UPDATER.format(f"if RANK == 1 and self.iteration == 2: {action}")
    result = run_body(tmp_path, body, "--per-device", exit_code=1)
    for text in expected:
        assert text in result.stderr
    assert not (tmp_path / "result/model.npz").exists()


WAIT_FOR_A_SIGNAL = """if self.iteration == 2 and RANK == 0 and not os.path.exists("waiting"):
                from chainer_mgpu.checkpoint.signals import _listening
                open("waiting", "w").close()
                while not _listening[0].received: time.sleep(0.01)"""
# The command line, which does something to itself once the script waits for that.
STOPPABLE = """
import ctypes, os, signal, sys, threading, time
from chainer_mgpu import cli

def stop():
    while not os.path.exists("waiting"):
        time.sleep(0.05)
    {}

threading.Thread(target=stop, daemon=True).start()
sys.exit(cli.main(sys.argv[1:]))
"""
CTRL_C = "signal.raise_signal(signal.SIGINT)"


def stop_in_the_third_step(action, folder):
    """Returns the exit code, and the command without its output folder."""
    script = write_script(folder, OWN_UPDATER.format(WAIT_FOR_A_SIGNAL))
    arguments = ["--devices", "cpu,cpu", "--per-device", str(script)]
    command = [sys.executable, "-c", STOPPABLE.format(action), "run", *arguments, "parts"]
    result = start(command, folder, exit_code=None)
    assert "Stopped at iteration 3" in result.stderr
    assert len(list(folder.glob("parts/checkpoint_iter_3.*.ckpt"))) == 2
    return result.returncode, [*RUN, *arguments]


@pytest.mark.windows
def test_a_closed_terminal_saves(tmp_path):
    on_windows = "ctypes.WinDLL('kernelbase').CtrlRoutine(2)"  # CTRL_CLOSE_EVENT
    elsewhere = "signal.raise_signal(signal.SIGHUP)"
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        pytest.skip("under nohup, the signal stays ignored")
    exit_code, _ = stop_in_the_third_step(
        on_windows if sys.platform == "win32" else elsewhere, tmp_path
    )
    if sys.platform != "win32":  # there the system chooses it
        assert exit_code == 128 + signal.SIGTERM


def test_ctrl_c_saves_and_the_same_command_goes_on_exactly(tmp_path):
    exit_code, command = stop_in_the_third_step(CTRL_C, tmp_path)
    assert exit_code == 130
    assert "at iteration 3" in start([*command, "parts"], tmp_path).stderr
    start([*command, "whole"], tmp_path)
    with np.load(tmp_path / "parts/model.npz") as a, np.load(tmp_path / "whole/model.npz") as b:
        np.testing.assert_equal(dict(a), dict(b))


ATTEMPTS = """
    import chainermn
    from chainer_mgpu import InputError

    class MyParallel(training.updaters.MultiprocessParallelUpdater):
        def update_core(self): pass

    batches = SerialIterator(POINTS, 4)
    model = L.Classifier(L.Linear(2, 2))
    optimizer = chainer.optimizers.SGD().setup(model)
    for attempt in ({}):
        try:
            attempt()
            print("accepted")
        except InputError as error:
            print(error)
"""


def test_a_script_that_needs_another_start_or_base_class_is_told(tmp_path):
    attempts = "chainermn.create_communicator, lambda: MyParallel([batches], optimizer)"
    for_chainermn, for_updater = run_body(tmp_path, ATTEMPTS.format(attempts)).stdout.splitlines()
    assert for_chainermn.endswith("run --per-device`.")
    assert "Derive it from StandardUpdater" in for_updater


def test_chainermn_with_a_parallel_updater_is_refused(tmp_path):
    attempts = (
        "chainermn.create_communicator,"
        "lambda: training.ParallelUpdater(batches, optimizer, devices={'main': 0})"
    )
    result = run_body(tmp_path, ATTEMPTS.format(attempts), "--per-device")
    assert result.stdout.endswith("both ChainerMN and ParallelUpdater. Leave out one.\n")


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["missing.py"], {}, "missing.py is not a file"),
        (["--seed", "-1", __file__], {}, "--seed: '-1'"),
        ([__file__], {"PMI_SIZE": "2"}, "Leave out mpiexec"),
    ],
)
def test_a_bad_command_starts_nothing(arguments, variables, message, monkeypatch, capsys):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert cli.main(["run", *arguments]) == 2
    assert message in capsys.readouterr().err
