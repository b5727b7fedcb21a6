"""Each test produces a fault in a new process and reads the diagnosis."""

import ctypes
import importlib.util
import os
import sys

import pytest

from chainer_mgpu._cuda import libraries, stack
from chainer_mgpu._cuda.checks import packages
from chainer_mgpu._cuda.checks.libraries import check
from chainer_mgpu._cuda.driver import query_driver
from chainer_mgpu._runtime.findings import Status
from chainer_mgpu.doctor import system

DOCTOR = ("-m", "chainer_mgpu", "doctor")
EXPLAIN = ("-c", "from chainer_mgpu._cuda import checks; print(checks.explain_no_gpu())")
CARDS = (
    "-c",
    "from chainer_mgpu._cuda.checks import cards; print(*cards.check_driver(), sep='\\n')",
)
BROKEN_CHAINER = "raise ModuleNotFoundError(\"No module named 'pkg_resources'\")"


@pytest.fixture
def no_driver():
    if "CUDA_ON_CPU_DEVICES" not in os.environ and query_driver() is not None:
        pytest.skip("this machine has a driver")


def plant_distribution(plant, name, version):
    info = f"{name.replace('-', '_')}-{version}.dist-info"
    plant(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")


def test_no_driver_fails_the_doctor(python, no_driver):
    result = python(*DOCTOR, "--no-proof")
    assert result.returncode == 1
    assert "FAIL Driver         No NVIDIA driver" in result.stdout
    assert "nvidia.com/drivers" in result.stdout
    assert "ok   Chainer        7.8.1" in result.stdout
    assert result.stderr == ""


def test_training_gives_the_diagnosis_and_never_takes_the_cpu(python, no_driver):
    script = """
import chainer, chainer_mgpu as mgpu
try:
    mgpu.Replicas(chainer.links.Linear(2, 2), "0")
except mgpu.InputError as error:
    print(error)
"""
    assert "No NVIDIA driver is installed" in python("-c", script).stdout


def test_stock_chainer_gives_the_diagnosis_too(python, plant, fake_driver):
    plant("cupy.py", "raise ImportError('DLL load failed while importing runtime')")
    result = python("-c", "import chainer; chainer.get_device(0)", **fake_driver)
    assert "CuPy cannot be imported (ImportError: DLL load failed" in result.stderr
    assert "not correctly set up" not in result.stderr


@pytest.mark.parametrize(
    ("variables", "cause", "fix"),
    [
        ({"FAKE_CUDA": "11040"}, "too old: it runs up to CUDA 11.4", "nvidia.com/drivers"),
        ({"FAKE_INIT": "803"}, "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", "Restart"),
        ({"FAKE_CARDS": "0"}, "finds no card", "nvidia-smi"),
        ({"FAKE_CARDS": "0"}, "too old for this driver", "branch 580"),
        ({"CUDA_VISIBLE_DEVICES": "-1"}, "'-1' hides 2 of 2", "unset CUDA_VISIBLE_DEVICES"),
        ({"CUDA_VISIBLE_DEVICES": ""}, "'' hides 2 of 2", "unset CUDA_VISIBLE_DEVICES"),
    ],
)
def test_driver_faults(python, fake_driver, variables, cause, fix):
    message = python(*EXPLAIN, **fake_driver, **variables).stdout
    assert cause in message
    assert fix in message


@pytest.mark.parametrize(
    ("variables", "line"),
    [
        ({}, "ok   GPU 1          Fake card 1, 12.0 GiB, compute capability 8.6\n"),
        ({"FAKE_CAPABILITY": "90"}, "ok   GPU 1 "),
        ({"FAKE_CAPABILITY": "120"}, "ok   GPU 1 "),
        ({"FAKE_CAPABILITY": "35"}, "compute capability 3.5, is too old for CUDA 12"),
        (
            {"CUDA_VISIBLE_DEVICES": "1"},
            "warn GPU            CUDA_VISIBLE_DEVICES='1' hides 1 of 2",
        ),
    ],
)
def test_cards(python, fake_driver, variables, line):
    report = python(*CARDS, **fake_driver, **variables).stdout
    assert line in report
    assert "FAIL" not in report


@pytest.mark.skipif(importlib.util.find_spec("cupy") is not None, reason="CuPy is installed")
def test_no_cupy(python, fake_driver):
    message = python(*EXPLAIN, **fake_driver).stdout
    assert message.startswith("CuPy is not installed. Run: ")
    assert message.count('"cupy-cuda12x[ctk]==14.') == 1
    assert '"nvidia-cudnn-cu12==9.10.2.21"' in message


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"FAKE_CUDA": "12090"}, "runs up to CUDA 12.9, and CUDA 13 is needed"),
        ({"FAKE_CUDA": "13000", "FAKE_CAPABILITY": "61"}, "6.1, is too old for CUDA 13"),
    ],
)
@pytest.mark.skipif(importlib.util.find_spec("cupy") is not None, reason="CuPy is installed")
def test_cupy_for_cuda_13_on_an_older_machine(python, plant, fake_driver, variables, cause):
    plant_distribution(plant, "cupy-cuda13x", "14.2.0")
    report = python(*CARDS, **fake_driver, **variables).stdout
    assert cause in report
    assert "uninstall -y cupy-cuda13x" in report
    assert "cupy-cuda12x[ctk]" in report


@pytest.mark.windows
def test_two_cupys_and_a_broken_chainer(python, plant):
    plant_distribution(plant, "cupy-cuda11x", "12.0.0")
    plant_distribution(plant, "cupy-cuda12x", "13.6.0")
    plant_distribution(plant, "chainer", "7.8.1")
    folder = plant("chainer/__init__.py", BROKEN_CHAINER).parent
    result = python(*DOCTOR)
    assert result.returncode == 1
    assert f"Another Chainer, at {folder}, comes before the repaired one" in result.stdout
    assert "No module named 'pkg_resources'" in result.stdout
    assert "-m pip uninstall -y chainer\n" in result.stdout
    assert "-m pip uninstall -y cupy-cuda11x cupy-cuda12x" in result.stdout
    assert result.stderr == ""


BLOCKED = "DLL load failed while importing x: An Application Control policy has blocked this file."


@pytest.mark.parametrize(
    ("module", "topic"), [("cupy", "CuPy"), ("cv2", "OpenCV"), ("numpy", "NumPy")]
)
def test_a_library_that_smart_app_control_blocks(python, plant, module, topic):
    plant(f"{module}.py", f"raise ImportError('General advice') from ImportError({BLOCKED!r})")
    fix = python(*DOCTOR, "--no-proof").stdout.partition(f"FAIL {topic}")[2].splitlines()[1]
    assert "Smart App Control" in fix
    assert "pip" not in fix


@pytest.mark.windows
def test_one_of_nvidias_libraries_that_is_blocked():
    def load():
        raise ctypes.WinError(4551) if sys.platform == "win32" else ImportError(BLOCKED)

    assert "Smart App Control" in check(libraries.CUBLAS, load, Status.FAIL).fix


def test_the_package_names_a_stray_file_that_hides_chainer(python, plant):
    path = plant("chainer.py", "import chainer.links")
    result = python("-c", "import chainer_mgpu; chainer_mgpu.ParallelUpdater")
    assert f"Rename {path}" in result.stderr.splitlines()[-1]


@pytest.mark.gpu  # needs CuPy; the child runs with no emulation
@pytest.mark.skipif(bool(libraries.CUBLAS.find_in_wheel()), reason="cuBLAS is installed")
@pytest.mark.skipif(stack.cuda_release() != 12, reason="these are the wheels of CUDA 12")
@pytest.mark.rig
def test_a_missing_and_a_damaged_library(python, plant):
    damaged = plant("nvidia/curand/lib/libcurand.so.10", "cut short")
    report = python(*DOCTOR, "--no-proof").stdout
    assert "FAIL cuBLAS         cuBLAS is missing" in report
    assert 'pip install "nvidia-cublas-cu12==12.9.*"' in report
    assert f"FAIL cuRAND         {damaged} is there but does not work" in report
    assert 'pip install --force-reinstall --no-deps "nvidia-curand-cu12==10.3.*"' in report


@pytest.mark.windows
@pytest.mark.windows_only
def test_no_vc_runtime(monkeypatch):
    assert next(packages.check_vc_runtime()).status is Status.OK
    monkeypatch.setattr(packages, "VC_RUNTIME", "MSVCP999.dll")  # the real one cannot be hidden
    (finding,) = packages.check_vc_runtime()
    assert finding.status is Status.FAIL
    assert finding.fix.endswith("vc_redist.x64.exe")


def test_a_paging_file_that_is_turned_off():
    assert "WinError 1455" in system.check_paging_file(0, 6 * 2**30).text
    assert system.check_paging_file(4 * 2**30, 6 * 2**30).status is Status.OK
    assert system.check_paging_file(0, 60 * 2**30).status is Status.OK


@pytest.mark.gpu
def test_memory_that_cannot_be_pinned():
    assert system.check_pinned_memory(2**20).status is Status.OK
    assert "cannot be pinned" in system.check_pinned_memory(2**50).text
