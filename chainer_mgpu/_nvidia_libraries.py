"""Let CuPy find the libraries in NVIDIA's wheels, so that no CUDA Toolkit is needed.

The repaired Chainer calls :func:`expose` just before it imports CuPy.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.util
import os
import sys
from pathlib import Path
from typing import NamedTuple


class Library(NamedTuple):
    title: str
    folder: str  # under site-packages/nvidia
    linux_file: str
    windows_file: str

    @property
    def filename(self) -> str:
        return self.windows_file if sys.platform == "win32" else self.linux_file

    @property
    def distribution(self) -> str:
        return f"nvidia-{self.folder.replace('_', '-')}-cu12"

    def find_in_wheel(self) -> Path | None:
        namespace = importlib.util.find_spec("nvidia")
        subfolder = "bin" if sys.platform == "win32" else "lib"
        for root in (namespace and namespace.submodule_search_locations) or ():
            if (path := Path(root, self.folder, subfolder, self.filename)).is_file():
                return path
        return None


RUNTIME = Library("CUDA runtime", "cuda_runtime", "libcudart.so.12", "cudart64_12.dll")
NVRTC = Library("NVRTC", "cuda_nvrtc", "libnvrtc.so.12", "nvrtc64_120_0.dll")
CUBLAS = Library("cuBLAS", "cublas", "libcublas.so.12", "cublas64_12.dll")
CURAND = Library("cuRAND", "curand", "libcurand.so.10", "curand64_10.dll")
CUDNN = Library("cuDNN", "cudnn", "libcudnn.so.8", "cudnn64_8.dll")


@functools.cache
def expose() -> None:
    """Make the wheels' libraries and headers the ones in use. Without the wheels, do nothing."""
    if importlib.util.find_spec("cupy") is None:
        return
    for library in (RUNTIME, NVRTC, CUBLAS, CURAND, CUDNN):
        if path := library.find_in_wheel():
            _expose_library(path)
    if (runtime := RUNTIME.find_in_wheel()) and NVRTC.find_in_wheel():
        # Even over an installed Toolkit: the headers must be of NVRTC's own version.
        os.environ["CUDA_PATH"] = str(runtime.parents[1])
        if sys.platform == "win32":
            from chainer_mgpu._ascii_paths import redirect_cupy

            with contextlib.suppress(OSError):  # the doctor's NVRTC check then says what to do
                redirect_cupy(runtime.parents[1])


def _expose_library(path: Path) -> None:
    if sys.platform == "win32":
        # Extension modules search the added folders; cuDNN and NVRTC seek their parts on PATH.
        folder, search_path = str(path.parent), os.environ.get("PATH", "")
        os.add_dll_directory(folder)
        if folder not in search_path.split(os.pathsep):
            os.environ["PATH"] = folder + os.pathsep + search_path
    else:
        # The search path is fixed at start-up, but a loaded library is found by its name.
        # One that fails here fails again where it is needed, and the doctor then says why.
        with contextlib.suppress(OSError):
            ctypes.CDLL(str(path))
