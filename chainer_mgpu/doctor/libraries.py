"""Checks of NVIDIA's libraries. Each is loaded the way training loads it; none needs a card."""

from __future__ import annotations

import ctypes
import importlib
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator

from chainer_mgpu._nvidia_libraries import CUBLAS, CUDNN, CURAND, NVRTC, RUNTIME, Library
from chainer_mgpu.doctor.findings import (
    Finding,
    Status,
    cuda_requirements,
    describe_error,
    pip_command,
)

# It includes CuPy's headers and the runtime's, as every real kernel does.
_KERNEL = """
#include <cupy/carray.cuh>
extern "C" __global__ void probe(float16* x) { x[0] = float16(1.0f); }
"""
_CUDNN_PARTS = ("ops_infer", "ops_train", "cnn_infer", "cnn_train")


def check_libraries() -> Iterator[Finding]:
    """The libraries without which no GPU works. Call it only once CuPy imports."""
    yield _check_compiler()
    yield _check(CUBLAS, lambda: _import_binding("cublas"), Status.FAIL)
    yield _check(CURAND, lambda: _import_binding("curand"), Status.FAIL)


def check_cudnn() -> Finding:
    import cupy

    if int(cupy.__version__.partition(".")[0]) >= 14:
        fix = f"To use it, run: {pip_command('install', *cuda_requirements())}"
        return Finding(Status.WARN, "cuDNN", f"CuPy {cupy.__version__} has no cuDNN.", fix)
    return _check(CUDNN, _load_cudnn, Status.WARN)


def _check_compiler() -> Finding:
    import cupy

    finding = _check(NVRTC, _compile_kernel, Status.FAIL)
    paths = f"{cupy.cuda.get_cuda_path()}{tempfile.gettempdir()}"
    if finding.status is Status.FAIL and sys.platform == "win32" and not paths.isascii():
        fix = r"NVRTC reads only ASCII paths. Move this folder and TEMP to ones such as C:\mgpu."
        return finding._replace(fix=fix)
    return finding


def _check(library: Library, load: Callable[[], str], failure: Status) -> Finding:
    try:
        return Finding(Status.OK, library.title, load())
    except Exception as error:
        cause = describe_error(error)[:400]
    needed = (library, RUNTIME) if library is NVRTC else (library,)
    absent = [each for each in needed if not each.find_in_wheel()]
    pins = [pin for each in absent or needed for pin in cuda_requirements(each.distribution)]
    if absent:
        text = f"{absent[0].filename} is missing ({cause})."
        command = pip_command("install", *pins)
    else:
        text = f"{library.find_in_wheel()} is there but does not work ({cause})."
        command = pip_command("install", "--force-reinstall", "--no-deps", *pins)
    return Finding(failure, library.title, text, f"Run: {command}")


def _import_binding(name: str) -> str:
    importlib.import_module(f"cupy_backends.cuda.libs.{name}")
    return "loads"


def _compile_kernel() -> str:
    import cupy

    compiler = cupy.cuda.compiler
    version = "{}.{}".format(*cupy.cuda.nvrtc.getVersion())
    # CuPy's own options. Its public way to compile asks for the current card.
    options = cupy._core.core.assemble_cupy_compiler_options(())
    options += (*compiler._get_extra_include_dir_opts(), "--device-as-default-execution-space")
    compiler._NVRTCProgram(_KERNEL, os.path.join(tempfile.gettempdir(), "probe.cu")).compile(
        options
    )
    return f"{version}, compiles a kernel"


def _load_cudnn() -> str:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        importlib.import_module("cupy.cuda.cudnn")  # loads a copy that CuPy's own tool installed
    version = importlib.import_module("cupy_backends.cuda.libs.cudnn").getVersion()
    # cuDNN loads its parts at the first convolution, and ends the process if one is missing.
    if in_wheel := CUDNN.find_in_wheel():
        for part in _CUDNN_PARTS:
            name = f"cudnn_{part}64_8.dll" if sys.platform == "win32" else f"libcudnn_{part}.so.8"
            ctypes.CDLL(str(in_wheel.with_name(name)))
    return f"{version // 1000}.{version % 1000 // 100}.{version % 100}"
