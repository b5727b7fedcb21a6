"""Send a call that cuDNN does not support down Chainer's plain CuPy path.

The repaired Chainer wraps its functions with these as it is imported.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import chainer
import numpy as np
from chainer.backends import cuda

from chainer_mgpu._cuda.cudnn.api import Refused, Unsupported
from chainer_mgpu.errors import MgpuWarning

Arrays = tuple[Any, ...]

_CUPY_WORKSPACE = 8 << 20  # CuPy 13's default


class SlowPathWarning(MgpuWarning):
    """cuDNN refused a call. A damaged copy of it refuses all, which would only show as slowness."""


def guard(kind: type, method: str, prepare: Callable[[Any, Arrays], None] | None = None) -> None:
    """Wrap a ``FunctionNode``'s forward method. ``prepare`` readies the node for the plain path."""
    forward: Callable[[Any, Arrays], Arrays] = vars(kind)[method]

    @functools.wraps(forward)
    def guarded(node: Any, inputs: Arrays) -> Arrays:
        try:
            return forward(node, inputs)
        except Unsupported as error:
            if any(node.input_layouts):  # the plain path knows no channels-last arrays
                raise
            if isinstance(error, Refused):
                _warn_of_refusal(error)
        except MemoryError:
            if not _shrink_cupy_workspace():
                raise
            return guarded(node, inputs)
        with chainer.using_config("use_cudnn", "never"):
            if prepare is not None:
                prepare(node, inputs)
            return forward(node, inputs)

    if cuda.cudnn_enabled:
        setattr(kind, method, guarded)


def prepare_pooling(node: Any, inputs: Arrays) -> None:
    node._cudnn_pool, node._used_cudnn = None, False


def prepare_pooling_gradient(node: Any, inputs: Arrays) -> None:
    """Repeat the forward pass, which leaves the shapes and indices that the gradient needs."""
    pool = vars(node).get("func") or node.apool2d
    prepare_pooling(pool, inputs)
    prepare_pooling(node, inputs)
    pool.forward_gpu((pool.get_retained_inputs()[0].array,))
    node._in_shape, node._in_dtype = pool._in_shape, pool._in_dtype


def prepare_batch_normalization_gradient(node: Any, inputs: Arrays) -> None:
    from chainer.functions.normalization import batch_normalization

    dtype = np.promote_types(inputs[0].dtype, inputs[1].dtype)
    node._impl = batch_normalization.GeneralBatchNormalizationImpl()
    node.mean, node.inv_std = node.mean.astype(dtype), node.inv_std.astype(dtype)


def _warn_of_refusal(error: Refused) -> None:
    cause = str(error).partition(" (")[0]  # without its details, Python shows each cause once
    warnings.warn(
        f"cuDNN refused a layer ({cause}), so that layer runs without it, more slowly. If training "
        "is slow, run `chainer-mgpu doctor`.",
        SlowPathWarning,
        stacklevel=1,
    )


def _shrink_cupy_workspace() -> bool:
    """CuPy 13 allocates its whole limit to time algorithms; our binding looks after itself."""
    size = cuda.get_max_workspace_size()
    if not cuda.has_cupy_cudnn or size <= _CUPY_WORKSPACE or chainer.config.cudnn_deterministic:
        return False
    cuda.set_max_workspace_size(max(size // 4, _CUPY_WORKSPACE))
    return True
