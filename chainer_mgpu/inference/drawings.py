"""The drawings of a prediction folder. A new prediction removes the last one's, and only those."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path

from chainer_mgpu._runtime.files import make_folder, write_json
from chainer_mgpu.data.files.images import read_header
from chainer_mgpu.data.picture_files import is_video, name_drawings
from chainer_mgpu.errors import InputError

PREDICTIONS = "predictions.json"
_LIST = ".drawings.json"  # written first, so that it also covers a prediction that was stopped


def prepare_drawings(paths: Sequence[str], out: Path) -> list[Path]:
    """Remove the results of the last prediction into ``out``, and name a drawing for each path."""
    drawings = name_drawings(paths, out)
    earlier = _earlier_drawings(out)
    for drawing in drawings:
        if drawing.exists() and drawing not in earlier and not _is_marked(drawing):
            raise InputError(
                f"{drawing} is no drawing of an earlier prediction, and would be replaced by one. "
                "Move it, or pass another --out."
            )
    for path in [*earlier, out / PREDICTIONS]:
        path.unlink(missing_ok=True)
    for folder in sorted({path.parent for path in earlier} - {out}, reverse=True):
        if not any(folder.iterdir()):
            folder.rmdir()
    names = [drawing.relative_to(out).as_posix() for drawing in drawings]
    write_json(make_folder(out) / _LIST, names, ascii_only=True)
    return drawings


def _earlier_drawings(out: Path) -> set[Path]:
    try:
        listed = [out / name for name in json.loads((out / _LIST).read_bytes())]
    except (OSError, ValueError, TypeError):
        return set()
    found = [path for path in listed if is_video(path) or _is_marked(path)]
    top = out.resolve()
    return {path for path in found if path.is_file() and top in path.resolve().parents}


def _is_marked(path: Path) -> bool:
    try:
        return read_header(os.fspath(path)).is_drawing
    except InputError:
        return False
