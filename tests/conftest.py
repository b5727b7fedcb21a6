import collections
import gc
import os
import random
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

SHARED = Path(__file__).resolve().parents[2] / "shared"
UNDER_RIG = "CUDA_ON_CPU_DEVICES" in os.environ

# RTX cards round float32 to ten bits, and these tests compare to twenty. It reaches children too.
os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")
# A shell's background job ignores Ctrl-C, and the tests that send one would never end.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def count_gpus():
    try:
        import cupy

        return cupy.cuda.runtime.getDeviceCount()
    except Exception:  # no CuPy or no driver
        return 0


def pytest_addoption(parser):
    add = parser.addoption
    add("--sample", type=int, default=1, metavar="N", help="run every Nth test of each file")
    add("--shuffle", type=int, metavar="SEED", help="run the tests in a random order")
    add("--no-skips", action="store_true", help="fail if a test is skipped")


def pytest_sessionfinish(session):
    if not session.config.option.no_skips:
        return
    if session.config.pluginmanager.get_plugin("terminalreporter").stats.get("skipped"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def sample_and_shuffle(items, option):
    by_file = collections.defaultdict(list)
    for item in items:
        by_file[item.path].append(item)
    if option.sample > 1:
        items[:] = [item for group in by_file.values() for item in group[:: option.sample]]
    if option.shuffle is not None:
        random.Random(option.shuffle).shuffle(items)


@pytest.hookimpl(trylast=True)  # after -m and -k have chosen
def pytest_collection_modifyitems(config, items):
    from chainer.backends import cuda

    if os.environ.get("CUDA_ON_CPU_CUDNN") and not cuda.cudnn_enabled:  # or its tests would skip
        pytest.exit(f"Chainer did not load the rig's cuDNN: {cuda._resolution_error!r}", 1)
    sample_and_shuffle(items, config.option)
    n_gpus = count_gpus()
    has = {"cudnn": cuda.cudnn_enabled, "our_cudnn": cuda.cudnn_enabled and not cuda.has_cupy_cudnn}
    for item in items:
        gpu = item.get_closest_marker("gpu")
        needed = (gpu.args or (1,))[0] if gpu else 0
        if n_gpus < needed:
            item.add_marker(pytest.mark.skip(reason=f"needs {needed} GPU(s)"))
        for marker, is_there in has.items():
            if item.get_closest_marker(marker) and not is_there:
                item.add_marker(pytest.mark.skip(reason=f"needs {marker}"))
        if item.get_closest_marker("rig") and not UNDER_RIG:
            item.add_marker(pytest.mark.skip(reason="needs cuda-on-cpu"))
        if item.get_closest_marker("windows_only") and sys.platform != "win32":
            item.add_marker(pytest.mark.skip(reason="needs Windows"))


@pytest.fixture(scope="session")
def shared():
    """The folder of real data and rigs beside the checkout."""
    if not SHARED.is_dir():
        pytest.skip("needs ../shared")
    return SHARED


@pytest.fixture(autouse=True, scope="module")
def short_collections():
    """Recording a step collects garbage, which must not go through all of pytest's objects."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def kernel_choice(monkeypatch):
    """A script that a test runs in this process leaves its choice of kernels to no other test."""
    import chainer

    for name in ("autotune", "cudnn_deterministic", "warn_nondeterministic"):
        monkeypatch.setattr(chainer.global_config, name, getattr(chainer.global_config, name))


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    """A file that a test has broken for good is not waited for."""
    from chainer_mgpu._runtime import files

    monkeypatch.setattr(files, "DRIVE_SECONDS", 0.3)


@pytest.fixture(autouse=True)
def gpu_settings(request, monkeypatch):
    """A GPU test runs with kernels that repeat, and leaves no setting to the next test."""
    if not request.node.get_closest_marker("gpu"):
        yield
        return
    import chainer
    from chainer.backends import cuda

    monkeypatch.setattr(chainer.global_config, "cudnn_deterministic", True)
    monkeypatch.setattr(chainer.global_config, "autotune", False)
    cuda.cupy.random.reset_states()  # as in a new process, where NumPy's seed then reaches CuPy
    workspace = cuda.get_max_workspace_size()
    yield
    cuda.set_max_workspace_size(workspace)
    cuda.Device(0).use()


@pytest.fixture(autouse=True)
def no_gpu_hazards(request):
    """Under cuda-on-cpu, a GPU test also fails on a missing synchronisation."""
    if not (UNDER_RIG and request.node.get_closest_marker("gpu")):
        yield
        return
    import cuda_on_cpu

    cuda_on_cpu.reset()
    yield
    hazards = cuda_on_cpu.hazards()
    cuda_on_cpu.reset()
    assert hazards == []
