"""Reading users' data, and feeding it to training from worker processes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from chainer_mgpu.data.iterator import PrefetchIterator

__all__ = ["PrefetchIterator"]


def __getattr__(name: str) -> Any:
    # Only the iterator needs Chainer, and workers import this package too.
    if name == "PrefetchIterator":
        from chainer_mgpu.data.iterator import PrefetchIterator

        return PrefetchIterator
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
