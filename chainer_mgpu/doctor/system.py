"""Checks of what the operating system provides: the C++ runtime and memory."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator

from chainer_mgpu.doctor.findings import Finding, Status, describe_error, format_size

VC_RUNTIME = "MSVCP140.dll"
_PINNED_PROBE_BYTES = 512 * 2**20  # about what SSD300 needs on four cards
# Windows charges all reserved memory, a card's included, to RAM plus the paging file.
_SMALLEST_PAGING_FILE = 2**30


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


def check_memory() -> Iterator[Finding]:
    try:
        import psutil

        ram = psutil.virtual_memory()
        paging = psutil.swap_memory().total
    except Exception as error:  # also where Windows' performance counters are turned off
        yield Finding(Status.WARN, "Memory", f"cannot be read ({describe_error(error)}).")
        return
    yield Finding(
        Status.OK, "Memory", f"{format_size(ram.total)}, {format_size(ram.available)} free"
    )
    if sys.platform == "win32":
        yield check_paging_file(paging)
    else:
        yield Finding(Status.OK, "Swap", format_size(paging))


def check_paging_file(n_bytes: int) -> Finding:
    if n_bytes >= _SMALLEST_PAGING_FILE:
        return Finding(Status.OK, "Paging file", format_size(n_bytes))
    return Finding(
        Status.WARN,
        "Paging file",
        f"It has {format_size(n_bytes)}, so starting workers may fail with WinError 1455.",
        "Run SystemPropertiesPerformance, and under Advanced > Virtual memory let Windows "
        "manage its size.",
    )


def check_pinned_memory(n_bytes: int = _PINNED_PROBE_BYTES) -> Finding:
    """Needs a working GPU."""
    from cupy.cuda import runtime

    try:
        runtime.freeHost(runtime.hostAlloc(n_bytes, 0))
    except runtime.CUDARuntimeError as error:
        return Finding(
            Status.WARN,
            "Pinned memory",
            f"{format_size(n_bytes)} cannot be pinned ({describe_error(error)}).",
            "Copies between cards will be slower. Close other programs that use the GPUs or RAM.",
        )
    return Finding(Status.OK, "Pinned memory", f"{format_size(n_bytes)} can be pinned")
