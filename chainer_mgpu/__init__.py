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
    from chainer_mgpu.errors import InputError, MgpuError, MgpuWarning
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
    "StepTimes": "parallel",
    "load_weights": "checkpoint",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
