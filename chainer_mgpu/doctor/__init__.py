"""What is wrong with this machine, and how to fix it.

``python -m chainer_mgpu doctor`` prints every check; training asks the functions here.
Importing this package needs neither Chainer nor CuPy.
"""

from __future__ import annotations

from chainer_mgpu.doctor import cards, libraries, packages
from chainer_mgpu.doctor.cudnn import prepare_gpus
from chainer_mgpu.doctor.findings import Status
from chainer_mgpu.errors import InputError

__all__ = ["explain_no_gpu", "prepare_gpus", "require_chainer"]


def explain_no_gpu() -> str:
    """Why no GPU can be used, with the fix: the first failure, from the driver upwards."""
    for check in (cards.check_driver, packages.check_cupy, libraries.check_libraries):
        for finding in check():
            if finding.status is Status.FAIL:
                return f"{finding.text} {finding.fix}"
    return "CUDA could not be started. Run `python -m chainer_mgpu doctor` to find out why."


def require_chainer() -> None:
    """Raise :class:`InputError`, with the cause and the fix, if Chainer cannot be imported."""
    finding = packages.check_import("Chainer")
    if finding.status is Status.FAIL:
        raise InputError(f"{finding.text} {finding.fix}") from None
