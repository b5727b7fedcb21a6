"""A package's public names, which its ``__init__.pyi`` lists, imported on first use."""

from collections.abc import Callable
from typing import Any

import lazy_loader


def attach(package: str, file: str) -> tuple[Callable[[str], Any], Callable[[], Any], list[str]]:
    """A package's ``__getattr__``, ``__dir__`` and ``__all__``."""
    load, list_names, names = lazy_loader.attach_stub(package, file)

    def load_or_explain(name: str) -> Any:
        try:
            return load(name)
        except (ImportError, AttributeError):
            if name in names:
                from chainer_mgpu._runtime.installation import require_chainer

                require_chainer()  # names a broken Chainer that shadows the repaired one
            raise

    return load_or_explain, list_names, names
