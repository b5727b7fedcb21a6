"""Checks of NVIDIA's libraries. Each is loaded the way training loads it; none needs a card."""

from __future__ import annotations

import functools
import importlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator

from chainer_mgpu._cuda import stack
from chainer_mgpu._cuda.libraries import (
    CUBLAS,
    CUDNN,
    CUFFT,
    CURAND,
    CUSOLVER,
    NVRTC,
    RUNTIME,
    Library,
)
from chainer_mgpu._runtime.findings import (
    Finding,
    Status,
    describe_error,
    how_to_unblock,
    pip_command,
)

# It includes CuPy's headers and the runtime's, as every real kernel does.
_KERNEL = """
#include <cupy/carray.cuh>
#if __has_include(<cupy/float16.cuh>)
#include <cupy/float16.cuh>
#endif
extern "C" __global__ void probe(float16* x) { x[0] = float16(1.0f); }
"""
# The wheel that brings each library, for CUDA 12 and for CUDA 13.
_WHEELS = {
    RUNTIME: ("nvidia-cuda-runtime-cu12==12.9.*", "nvidia-cuda-runtime==13.*"),
    NVRTC: ("nvidia-cuda-nvrtc-cu12==12.9.*", "nvidia-cuda-nvrtc==13.*"),
    CUBLAS: ("nvidia-cublas-cu12==12.9.*", "nvidia-cublas==13.*"),
    CURAND: ("nvidia-curand-cu12==10.3.*", "nvidia-curand==10.4.*"),
    CUSOLVER: ("nvidia-cusolver-cu12==11.7.*", "nvidia-cusolver==12.*"),
    CUFFT: ("nvidia-cufft-cu12==11.4.*", "nvidia-cufft==12.*"),
    CUDNN: ("nvidia-cudnn-cu12==9.10.2.21", "nvidia-cudnn-cu13==9.*"),
}
_CUDNN_8_WHEEL = "nvidia-cudnn-cu12==8.9.*"


def check_libraries() -> Iterator[Finding]:
    """The libraries without which no GPU works. Call it only once CuPy imports."""
    yield _check_compiler()
    yield check(CUBLAS, lambda: _import_binding("cublas"), Status.FAIL)
    yield check(CURAND, lambda: _import_binding("curand"), Status.FAIL)


def check_optional_libraries() -> Iterator[Finding]:
    users = {CUSOLVER: "F.det, F.cholesky and spectral normalisation", CUFFT: "F.fft and F.ifft"}
    for library, functions in users.items():
        finding = check(library, functools.partial(_import_binding, library.name), Status.WARN)
        if finding.status is not Status.OK:
            finding = finding._replace(text=f"{finding.text} Only {functions} need it.")
        yield finding


def check(library: Library, load: Callable[[], str], failure: Status) -> Finding:
    """``load`` returns what to say of a library that works."""
    try:
        return Finding(Status.OK, library.title, load())
    except Exception as error:
        cause = describe_error(error)[:300]
        if fix := how_to_unblock(error):
            return Finding(failure, library.title, f"{library.title} is blocked ({cause}).", fix)
    needed = (library, RUNTIME) if library is NVRTC else (library,)
    absent = [each for each in needed if not each.find_in_wheel()]
    if absent:
        text = f"{absent[0].title} is missing ({cause})."
        command = pip_command("install", *map(wheel_of, absent))
    else:
        text = f"{library.find_in_wheel()} is there but does not work ({cause})."
        command = pip_command("install", "--force-reinstall", "--no-deps", *map(wheel_of, needed))
    return Finding(failure, library.title, text, f"Run: {command}")


def wheel_of(library: Library) -> str:
    """The requirement that brings ``library`` for the installed CuPy."""
    installed = stack.installed()
    if library is CUDNN and installed and installed.has_own_cudnn_binding:
        return _CUDNN_8_WHEEL
    for_12, for_13 = _WHEELS[library]
    return for_13 if stack.cuda_release() == 13 else for_12


def _check_compiler() -> Finding:
    import cupy

    finding = check(NVRTC, _compile_kernel, Status.FAIL)
    paths = f"{cupy.__file__}{tempfile.gettempdir()}"
    if finding.status is Status.FAIL and sys.platform == "win32" and not paths.isascii():
        move = r"If that fails, move this folder and TEMP to ASCII paths such as C:\mgpu."
        return finding._replace(fix=f"{finding.fix}   {move}")
    return finding


def _import_binding(name: str) -> str:
    # As an attribute, because only then does CuPy 14 look for the library.
    getattr(importlib.import_module("cupy.cuda"), name)
    return "loads"


def _compile_kernel() -> str:
    import cupy

    compiler = cupy.cuda.compiler
    version = "{}.{}".format(*cupy.cuda.nvrtc.getVersion())
    # CuPy's own options. Its public way to compile asks for the current card.
    core = cupy._core.core
    options = core.assemble_cupy_compiler_options(())
    if hasattr(core, "add_cupy_include_dirs"):  # a step of its own since CuPy 14.3
        options = core.add_cupy_include_dirs(core.add_runtime_include_dirs(options))
    options += ("--device-as-default-execution-space",)
    source_path = os.path.join(tempfile.gettempdir(), "probe.cu")
    compiler._NVRTCProgram(_KERNEL, source_path).compile(options)
    return f"{version}, compiles a kernel"
