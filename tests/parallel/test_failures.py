import _thread
import functools
import os
import subprocess
import sys
import threading
import traceback

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import psutil
import pytest

import chainer_mgpu as mgpu

from .harness import (
    TWO,
    UNPROBED,
    Net,
    assert_close,
    labelled,
    make_updater,
    state_of,
    with_batchnorm,
)

pytestmark = pytest.mark.usefixtures("small_buckets")
GLOBAL_MODEL = Net()


@pytest.fixture(autouse=True)
def nothing_left_behind():
    threads, children = set(threading.enumerate()), set(psutil.Process().children())
    yield
    assert set(threading.enumerate()) <= threads
    assert set(psutil.Process().children()) <= children
    assert not chainer.get_function_hooks()


class FailsInBackward(chainer.FunctionNode):
    def forward(self, inputs):
        return inputs

    def backward(self, indexes, gradients):
        raise ValueError("boom")


class Faulty(Net):
    """Fails on the shard of ``size`` examples. The other shard would never end by itself."""

    def __init__(self, phase, size):
        super().__init__()
        self.phase, self.size = phase, size

    def predict(self, x):
        while len(x) != self.size:
            x = F.identity(x).array
        if self.phase == "forward":
            raise ValueError("boom")
        if self.phase == "exit":
            os._exit(3)
        if self.phase == "interrupt":
            _thread.interrupt_main()
        return (
            FailsInBackward().apply((super().predict(x),))[0]
            if self.phase == "backward"
            else super().predict(x)
        )


@pytest.mark.parametrize("devices", TWO)
@pytest.mark.parametrize(
    ("workers", "phase", "replica"),
    [
        ("thread", "forward", 0),
        ("thread", "forward", 1),
        ("thread", "backward", 0),
        ("thread", "backward", 1),
        ("process", "forward", 0),
        ("process", "backward", 1),
    ],
)
def test_an_exception_on_one_replica_ends_the_others(devices, workers, phase, replica):
    model = Faulty(phase, 3 - replica)
    before = state_of(model)
    updater = make_updater(model, devices, batch_size=5, workers=workers, **UNPROBED)
    where = "CPU" if "cpu" in devices else f"GPU {devices.split(',')[replica]}"
    with pytest.raises(mgpu.RunError, match=f"Replica {replica} on {where}.*boom") as caught:
        updater.update()
    text = "".join(traceback.format_exception(caught.value))
    assert text.count("Traceback") == 1
    assert 'raise ValueError("boom")' in text
    assert_close(state_of(model), before, 0)


@pytest.mark.windows
def test_a_dead_process_is_named():
    updater = make_updater(
        Faulty("exit", 2), "cpu,cpu", batch_size=5, workers="process", **UNPROBED
    )
    with pytest.raises(mgpu.RunError, match=r"(?s)replica 1 on CPU.*exit code 3"):
        updater.update()


@pytest.mark.windows
@pytest.mark.parametrize("size", [2, 3])
def test_ctrl_c_ends_the_step(size):
    updater = make_updater(Faulty("interrupt", size), "cpu,cpu", batch_size=5, **UNPROBED)
    with pytest.raises(KeyboardInterrupt):
        updater.update()


@pytest.mark.windows
def test_a_script_with_no_main_guard_works_and_leaves_no_orphan_when_killed():
    script = (
        "import os, sys, chainer, chainer_mgpu as mgpu\n"
        "class Model(chainer.Chain): pass\n"
        "replicas = mgpu.Replicas(Model(), 'cpu,cpu', workers='process')\n"
        "print(*replicas.map(lambda *_: os.getpid(), [0, 1]), flush=True); sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as launcher:
        parent, worker = (psutil.Process(int(pid)) for pid in launcher.stdout.readline().split())
        parent.kill()
        assert launcher.stdout.read() == b""  # the worker holds this pipe while it lives
    assert worker.pid != parent.pid


@pytest.mark.parametrize("devices", TWO)
def test_a_loss_that_is_not_finite_reaches_neither_weights_nor_statistics(devices):
    model, data = with_batchnorm(), labelled(8)
    data[7][0][0] = np.nan
    before = state_of(model)
    updater = make_updater(model, devices, data, sync_batchnorm=False)
    with pytest.raises(mgpu.RunError, match=r"Replica 1 on .*the loss is nan.*learning rate"):
        updater.update()
    updater.finalize()
    assert_close(state_of(model), before, 0)


def global_loss(x, t):
    return indirect(x, t)


def indirect(x, t):
    return GLOBAL_MODEL(x, t)


@pytest.mark.parametrize("workers", ["thread", "process"])
def test_a_loss_closed_over_the_model_is_refused(workers):
    with pytest.raises(mgpu.InputError, match=r"closed over the model.*loss_func=model.method"):
        make_updater(
            GLOBAL_MODEL, "cpu,cpu", loss_func=lambda x, t: GLOBAL_MODEL(x, t), workers=workers
        )
    updater = make_updater(GLOBAL_MODEL, "cpu,cpu", loss_func=global_loss, workers=workers)
    with pytest.raises(mgpu.InputError, match=r"main model.*loss_func=model.method"):
        updater.update()


def test_processes_refuse_what_cannot_be_pickled_and_auto_stays_in_threads():
    model = Net()
    model.lock = threading.Lock()
    with pytest.raises(mgpu.InputError, match=r'lock.*workers="thread"'):
        make_updater(model, "cpu,cpu", workers="process").update()
    updater = make_updater(model, "cpu,cpu", workers="auto")
    for _ in range(32):
        updater.update()
    updater.finalize()
    assert updater.iteration == 32


@pytest.mark.gpu(2)
@pytest.mark.rig
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # CuPy's reductions
@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize("gpu", [0, 1])
def test_a_cuda_fault_at_any_launch_names_the_device(gpu, deferred):
    import cuda_on_cpu

    def warm_updater():
        cuda_on_cpu.reset()
        model = L.Classifier(chainer.Sequential(L.Linear(4, 3), L.BatchNormalization(3)))
        updater = make_updater(model, "1,0", sync_batchnorm=deferred)
        updater.update()
        cuda_on_cpu.reset()
        return updater

    updater = warm_updater()
    updater.update()
    counts = cuda_on_cpu.counters()[gpu]
    n_launches = counts["kernel_launches"] + counts["library_calls"]
    updater.finalize()
    for nth in {*range(1, n_launches, 4), *range(n_launches - 6, n_launches + 1)}:
        updater = warm_updater()
        cuda_on_cpu.fail_launch(gpu, nth, deferred=deferred)
        advice = "(cuDNN failed|CUDA_LAUNCH_BLOCKING)"
        with pytest.raises(mgpu.RunError, match=rf"on GPU {gpu} [^\n]*\n.*{advice}"):
            updater.update()
            updater.update()  # a deferred fault in the last kernel shows in the next step
        updater.finalize()


@pytest.mark.rig
@pytest.mark.gpu(2)
def test_a_step_is_not_saved_before_every_card_has_ended_it(small_buckets):
    import cuda_on_cpu
    import cupy

    updater = make_updater(Net(), "0,1")
    updater.update()
    try:
        with cupy.cuda.Device(1):  # as if the step's last kernel failed only now
            cuda_on_cpu.fail_launch(1, deferred=True)
            cupy.empty(1).fill(1)
        with pytest.raises(mgpu.RunError, match="on GPU 1"):
            updater.serialize(chainer.serializers.DictionarySerializer())
        with pytest.raises(mgpu.RunError, match="on GPU 1"):
            updater.finalize()
    finally:
        cuda_on_cpu.reset()


class Wide(Net):
    """Needs some 1 MB for each example in a forward pass."""

    def predict(self, x):
        x = F.mean(F.broadcast_to(self.l1(x), (12_500, len(x), 5)) * 1.0 + 0.0, axis=0)
        return self.l3(x)


SMALL_CARD = """
import sys, tempfile, chainer, pytest
import chainer_mgpu as mgpu
from tests.parallel.harness import *
from tests.parallel.test_failures import Wide

with pytest.raises(mgpu.RunError, match=r"Replica . on GPU .*out of memory.*micro_batch="):
    make_updater(Wide(), "0,1", batch_size=20, workers=sys.argv[1]).update()
case = Case(Wide, batch_size=20, n_steps=2, tolerance=1e-3)
with tempfile.TemporaryDirectory() as out:
    expected, _ = train(case, "cpu", out, stock=True)
    state, _ = train(case, "0,1", out, micro_batch="auto", workers=sys.argv[1])
assert_close(state, expected, 1e-3)
"""


@pytest.mark.gpu(2)
@pytest.mark.rig
@pytest.mark.parametrize("workers", ["thread", "process"])
def test_a_small_card_is_named_and_auto_halves_until_it_fits(workers, shared):
    rig = [
        shared / "cuda-on-cpu/run",
        "--strict-peer",
        "--memory-mb",
        "64,3",
    ]
    command = [*rig, sys.executable, "-c", SMALL_CARD, workers]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "with 10 examples at a time. Going on with micro_batch=5" in done.stderr


def needs_room(model, x, t):
    loss = model(x, t)
    if len(x) > model.room:
        raise MemoryError("full")
    return loss


def test_auto_keeps_its_choice_across_a_save_and_forgets_the_failed_pass(capsys):
    def make(**options):
        np.random.seed(0)
        model = with_batchnorm()
        model.room = 2
        options["sync_batchnorm"] = False
        return make_updater(
            model, "cpu,cpu", loss_func=functools.partial(needs_room, model), **options
        )

    auto, fixed, resumed = make(micro_batch="auto"), make(micro_batch=2), make(micro_batch="auto")
    auto.update()
    fixed.update()
    assert "micro_batch=2" in capsys.readouterr().err
    assert_close(state_of(auto.replicas.model), state_of(fixed.replicas.model), 0)
    saved = chainer.serializers.DictionarySerializer()
    saved.save(auto)
    chainer.serializers.NpzDeserializer(saved.target).load(resumed)
    resumed.update()
    assert "memory" not in capsys.readouterr().err
    resumed.replicas.model.room = 0
    with pytest.raises(mgpu.RunError, match="one example at a time"):
        resumed.update()
    for updater in (auto, fixed, resumed):
        updater.finalize()


def test_auto_halves_in_evaluation_too(capsys):
    def count(model, shard):
        if len(shard) > 2:
            raise MemoryError
        return len(shard)

    with mgpu.Replicas(Net(), "cpu,cpu", micro_batch="auto") as replicas:
        assert replicas.map(count, range(7)) == [2, 2, 2, 1]
    assert "micro_batch=2 in evaluation" in capsys.readouterr().err


@pytest.mark.gpu(2)
@pytest.mark.rig
@pytest.mark.cudnn
def test_a_cudnn_failure_names_the_card_and_gives_advice():
    import cuda_on_cpu

    class Convolving(chainer.Chain):
        def __init__(self):
            super().__init__()
            with self.init_scope():
                self.conv = L.Convolution2D(1, 1, 1)

        def forward(self, x):
            if x.device.id == 1:
                cuda_on_cpu.fail_launch(1)
            return F.sum(self.conv(x))

    replicas = mgpu.Replicas(Convolving(), "0,1", check=False)
    with pytest.raises(mgpu.RunError, match=r"(?s)GPU 1.*EXECUTION_FAILED.*CHAINER_CUDNN=0"):
        replicas.backward([np.ones((1, 2, 2), np.float32)] * 2, shard_weight=len)
