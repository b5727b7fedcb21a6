"""ChainerMN's data-parallel names, on this package's parts. ``import chainermn`` leads here.

Names resolve on first use, because ChainerCV imports ChainerMN wherever it is imported.
"""

from __future__ import annotations

import functools
import importlib
import importlib.machinery
import sys
import types
from typing import Any, NoReturn

from chainer_mgpu.errors import InputError

_UNSUPPORTED = ""
# For each module of ChainerMN: which module here holds its names.
_MODULES = {
    "chainermn": {
        "communicator": "CommunicatorBase create_communicator",
        "datasets": "DataSizeError scatter_dataset scatter_index",
        "training": "create_multi_node_checkpointer create_multi_node_evaluator "
        "create_multi_node_optimizer",
        _UNSUPPORTED: "MultiNodeChainList",
    },
    "chainermn.communicators": {"communicator": "CommunicatorBase create_communicator"},
    "chainermn.datasets": {
        "datasets": "DataSizeError scatter_dataset scatter_index",
        _UNSUPPORTED: "create_empty_dataset",
    },
    "chainermn.extensions": {
        "training": "AllreducePersistent ObservationAggregator create_multi_node_checkpointer "
        "create_multi_node_evaluator",
        _UNSUPPORTED: "GenericMultiNodeEvaluator MultiNodeEarlyStoppingTrigger multi_node_snapshot",
    },
    "chainermn.functions": {
        _UNSUPPORTED: "allgather alltoall bcast gather pseudo_connect recv scatter send"
    },
    "chainermn.global_except_hook": {"communicator": "add_hook"},
    "chainermn.iterators": {
        _UNSUPPORTED: "create_multi_node_iterator create_synchronized_iterator"
    },
    "chainermn.links": {
        "links": "MultiNodeBatchNormalization create_mnbn_model",
        _UNSUPPORTED: "MultiNodeChainList create_multi_node_n_step_rnn",
    },
    "chainermn.optimizers": {"training": "create_multi_node_optimizer"},
}
# Scripts also import those names from the files that defined them.
_FILES = (
    "chainermn.communicators.communicator_base",
    "chainermn.datasets.scatter",
    "chainermn.extensions.allreduce_persistent",
    "chainermn.extensions.checkpoint",
    "chainermn.extensions.multi_node_evaluator",
    "chainermn.links.batch_normalization",
)


def fill(package: types.ModuleType) -> None:
    """Give the module ``chainermn`` its names and submodules."""
    vars(package)["__getattr__"] = functools.partial(_resolve, "chainermn")
    for name in (*_MODULES, *_FILES):
        parent, _, child = name.rpartition(".")
        if not parent:
            continue
        module = sys.modules[name] = types.ModuleType(name)
        module.__spec__ = importlib.machinery.ModuleSpec(name, None)
        listed_under = parent if name in _FILES else name
        vars(module)["__getattr__"] = functools.partial(_resolve, listed_under)
        setattr(sys.modules[parent], child, module)


def refuse(name: str) -> NoReturn:
    raise InputError(
        f"{name} is not supported. This ChainerMN serves data-parallel training only, with the "
        "whole model on every device."
    )


def _resolve(module: str, name: str) -> Any:
    for home, names in _MODULES[module].items():
        if name not in names.split():
            continue
        if home == _UNSUPPORTED:  # a class, so that a script may import it or derive from it
            return type(name, (), {"__init__": lambda *_, **__: refuse(f"{module}.{name}")})
        return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {module!r} has no attribute {name!r}")
