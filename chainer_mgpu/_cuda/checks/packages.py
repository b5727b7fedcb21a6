"""Checks of CuPy and of the C++ runtime that it needs."""

from __future__ import annotations

import ctypes
import importlib.util
import re
import sys
from collections.abc import Iterator
from importlib import metadata

from chainer_mgpu._cuda import libraries, stack
from chainer_mgpu._runtime.findings import (
    Finding,
    Status,
    describe_error,
    how_to_unblock,
    pip_command,
)

VC_RUNTIME = "MSVCP140.dll"


def check_vc_runtime() -> Iterator[Finding]:
    if sys.platform != "win32":
        return
    try:
        ctypes.CDLL(VC_RUNTIME)
    except OSError:
        yield Finding(
            Status.FAIL,
            "VC++ runtime",
            f"{VC_RUNTIME}, which CuPy needs, is missing.",
            "Install the Visual C++ Redistributable: https://aka.ms/vs/17/release/vc_redist.x64.exe",
        )
    else:
        yield Finding(Status.OK, "VC++ runtime", f"{VC_RUNTIME} loads")


def check_cupy() -> Iterator[Finding]:
    packages = installed_packages(r"cupy([-_](cuda|rocm).*)?")
    if len(packages) > 1:
        text = f"Several CuPy packages have overwritten each other: {', '.join(packages)}."
        yield Finding(Status.FAIL, "CuPy", text, how_to_replace(stack.cuda_release()))
        return
    if importlib.util.find_spec("cupy") is None:
        fix = how_to_replace(stack.cuda_release())
        yield Finding(Status.FAIL, "CuPy", "CuPy is not installed.", fix)
        return
    try:
        libraries.import_cupy()
    except Exception as error:
        fixes = [found.fix for found in check_vc_runtime() if found.status is Status.FAIL]
        fixes.append(how_to_replace(stack.cuda_release()))
        text = f"CuPy cannot be imported ({describe_error(error)})."
        yield Finding(Status.FAIL, "CuPy", text, how_to_unblock(error) or fixes[0])
        return
    yield Finding(Status.OK, "CuPy", f"{sys.modules['cupy'].__version__} ({', '.join(packages)})")


def how_to_replace(cuda: int) -> str:
    """The commands that put this project's CuPy and cuDNN for ``cuda`` in place of any other."""
    install = pip_command("install", *stack.requirements(cuda))
    # Packages of either kind share their folders with those for another CUDA.
    packages = installed_packages(r"cupy([-_](cuda|rocm).*)?|nvidia[-_]cudnn[-_]cu\d+")
    if not packages:
        return f"Run: {install}"
    return f"Run: {pip_command('uninstall', '-y', *packages)}   and then: {install}"


def installed_packages(pattern: str) -> list[str]:
    names = {distribution.name or "" for distribution in metadata.distributions()}
    return sorted(name for name in names if re.fullmatch(pattern, name))
