"""What a file that is sent to others says of the model and the data. It has no absolute path."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from chainer_mgpu._runtime.messages import warn
from chainer_mgpu.data.base import Pictures
from chainer_mgpu.data.history import History, mark_pictures


def fit_to_share(about: Mapping[str, Any] | None) -> dict[str, Any]:
    """Of an absolute path only the name is kept, and for the model its folder's too."""
    facts = dict(about or {})
    for key, value in facts.items():
        if isinstance(value, str | os.PathLike):
            facts[key] = _last_parts(value, 2 if key == "model" else 1)
    return facts


def describe_scoring(about: Mapping[str, Any] | None, dataset: Any) -> dict[str, Any]:
    """:func:`fit_to_share`, with a caution if the ``"model"`` was trained on some of the data."""
    facts = fit_to_share(about)
    if about and "model" in about and isinstance(dataset, Pictures):
        trained = History.read(Path(str(about["model"])).parent).trained_in(str(_root(about)))
        if trained and (count := sum(mark in trained for mark in mark_pictures([dataset]))):
            facts["caution"] = (
                f"The model was trained on {count:,} of these {len(dataset):,} pictures, so its "
                "scores are too high for new ones."
            )
            warn(facts["caution"])
    return facts


def picture_namer(dataset: Any, about: Mapping[str, Any] | None) -> Callable[[int], str]:
    """Gives each picture's path within the ``"data"`` of ``about``."""
    root = _root(about or {})

    def name_of(i: int) -> str:
        path = Path(dataset.path(i))
        return path.relative_to(root).as_posix() if root in path.parents else _last_parts(path, 2)

    return name_of


def _root(about: Mapping[str, Any]) -> Path:
    path = Path(os.path.abspath(str(about.get("data", "-"))))
    return path.parent if os.path.isfile(path) else path


def _last_parts(path: str | os.PathLike[str], count: int) -> str:
    return "/".join(Path(path).parts[1:][-count:]) if os.path.isabs(path) else os.fspath(path)
