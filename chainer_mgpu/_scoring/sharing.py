"""Paths as they stand in files that are sent to others: with nothing of the user's own folders."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any


def fit_to_share(about: Mapping[str, Any] | None) -> dict[str, Any]:
    """Of an absolute path only the name is kept, and for the model its folder's too."""
    facts = dict(about or {})
    for key, value in facts.items():
        if isinstance(value, str | os.PathLike):
            facts[key] = _last_parts(value, 2 if key == "model" else 1)
    return facts


def picture_namer(dataset: Any, about: Mapping[str, Any] | None) -> Callable[[int], str]:
    """Gives each picture's path within the ``"data"`` of ``about``."""
    root = Path(os.path.abspath(str((about or {}).get("data", "-"))))
    if os.path.isfile(root):
        root = root.parent

    def name_of(i: int) -> str:
        path = Path(dataset.path(i))
        return path.relative_to(root).as_posix() if root in path.parents else _last_parts(path, 2)

    return name_of


def _last_parts(path: str | os.PathLike[str], count: int) -> str:
    return "/".join(Path(path).parts[1:][-count:]) if os.path.isabs(path) else os.fspath(path)
