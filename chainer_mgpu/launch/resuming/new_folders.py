"""Show a resumed script its output folder as the first start found it: not there yet.

So a script may make the folder, refuse or empty one that exists, or take the next free number.
"""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import Any

from chainer_mgpu.launch.patching import Stock, around


class NewFolders:
    """
    Attributes:
        hidden: Folders that look absent until the script makes them. So does all in a trainer's.
        made: Folders that the script has made, at this start or the first.
    """

    def __init__(self, hidden: set[Path], of_trainers: set[Path]) -> None:
        self.hidden = hidden
        self._of_trainers = of_trainers
        self.made = set(hidden)
        for name in ("exists", "isdir", "isfile"):
            around(os.path, name)(self._unless_hidden)
        for name in ("exists", "is_dir", "is_file"):
            around(Path, name)(self._unless_hidden)
        around(shutil, "rmtree")(self._unless_hidden)
        for owner in (os, Path):
            around(owner, "mkdir")(self._make)

    def _unless_hidden(self, stock: Stock, path: Any, *args: Any, **kwargs: Any) -> Any:
        whole = _absolute(path) if self.hidden else None
        if whole and self.hidden & {whole, *self._of_trainers.intersection(whole.parents)}:
            return False
        return stock(path, *args, **kwargs)

    def _make(self, stock: Stock, path: Any, *args: Any, **kwargs: Any) -> None:
        whole = _absolute(path)
        is_there = whole is None or os.path.lexists(whole)
        if not (is_there and whole in self.hidden):
            stock(path, *args, **kwargs)
        if whole is not None:
            self.hidden -= {whole, *whole.parents}
            if not is_there:
                self.made.add(whole)


def _absolute(path: Any) -> Path | None:
    return Path(os.path.abspath(path)) if isinstance(path, str | os.PathLike) else None
