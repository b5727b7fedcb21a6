import os
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

SHARED = Path(__file__).resolve().parents[2] / "shared"
UNDER_RIG = "CUDA_ON_CPU_DEVICES" in os.environ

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


def pytest_collection_modifyitems(items):
    n_gpus = count_gpus()
    for item in items:
        gpu = item.get_closest_marker("gpu")
        needed = (gpu.args or (1,))[0] if gpu else 0
        if n_gpus < needed:
            item.add_marker(pytest.mark.skip(reason=f"needs {needed} GPU(s)"))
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
