"""Checks of the GPU side, each with its fix. Training and the doctor both ask them.

Importing this package needs neither Chainer nor CuPy.
"""

from __future__ import annotations

from chainer_mgpu._cuda.checks import cards, libraries, packages
from chainer_mgpu._runtime.findings import Status


def explain_no_gpu() -> str:
    """Why no GPU can be used, with the fix: the first failure, from the driver upwards."""
    for check in (cards.check_driver, packages.check_cupy, libraries.check_libraries):
        for finding in check():
            if finding.status is Status.FAIL:
                return f"{finding.text} {finding.fix}"
    return "CUDA could not be started. Run `chainer-mgpu doctor` to find out why."
