"""Train Chainer models on several GPUs, with no NCCL and no peer access.

Names resolve on first use, so that the doctor and data workers start without Chainer or CuPy.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from chainer_mgpu import classification, datasets, detection, mpi
    from chainer_mgpu.checkpoint import Checkpointer, load_weights
    from chainer_mgpu.data import PrefetchIterator
    from chainer_mgpu.errors import InputError, MgpuError, MgpuWarning, RunError
    from chainer_mgpu.parallel import Evaluator, ParallelUpdater, Replicas, StepTimes

__version__ = "0.1.0"

__all__ = [
    "Checkpointer",
    "Evaluator",
    "InputError",
    "MgpuError",
    "MgpuWarning",
    "ParallelUpdater",
    "PrefetchIterator",
    "Replicas",
    "RunError",
    "StepTimes",
    "classification",
    "datasets",
    "detection",
    "load_weights",
    "mpi",
]

_HOMES = {
    "Checkpointer": "checkpoint",
    "Evaluator": "parallel",
    "InputError": "errors",
    "MgpuError": "errors",
    "MgpuWarning": "errors",
    "ParallelUpdater": "parallel",
    "PrefetchIterator": "data",
    "Replicas": "parallel",
    "RunError": "errors",
    "StepTimes": "parallel",
    "load_weights": "checkpoint",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        module = importlib.import_module(f"{__name__}.{_HOMES.get(name, name)}")
    except (ImportError, AttributeError):
        from chainer_mgpu import doctor

        doctor.require_chainer()  # names a broken Chainer that shadows the repaired one
        raise
    return getattr(module, name) if name in _HOMES else module


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
