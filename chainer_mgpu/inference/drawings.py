"""The drawings of a prediction folder. A new prediction removes the last one's, and only those."""

from __future__ import annotations

import itertools
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

from chainer_mgpu._runtime.files import make_folder, rename, write_error, write_json
from chainer_mgpu._runtime.messages import note
from chainer_mgpu.data.files.images import is_drawing, is_video
from chainer_mgpu.data.picture_files import name_drawings
from chainer_mgpu.errors import InputError
from chainer_mgpu.inference.videos import is_drawn_video

PREDICTIONS = "predictions.json"
_LIST = ".drawings.json"  # written first, so that it also covers a prediction that was stopped
_OUR_START = re.compile(rb'\{\s*"info": \{(\}|\s*"model":)|\[\s*\{\s*"path":')


def prepare_drawings(paths: Sequence[str], out: Path) -> list[Path]:
    """Remove the results of the last prediction into ``out``, and name a drawing for each path."""
    drawings = name_drawings(paths, out)
    earlier = _earlier_drawings(out)
    for drawing in drawings:
        if os.path.exists(drawing) and drawing not in earlier and not _is_marked(drawing):
            raise InputError(
                f"{drawing} is no drawing of an earlier prediction, and would be replaced by one. "
                "Move it, or pass another --out."
            )
    protect_other_predictions(out)
    for path in [*earlier, out / PREDICTIONS]:
        path.unlink(missing_ok=True)
    for folder in sorted({path.parent for path in earlier} - {out}, reverse=True):
        if not any(folder.iterdir()):
            folder.rmdir()
    names = [drawing.relative_to(out).as_posix() for drawing in drawings]
    write_json(make_folder(out) / _LIST, names, ascii_only=True)
    return drawings


def protect_other_predictions(out: Path) -> None:
    """Give a ``predictions.json`` that another program wrote a new name."""
    path = out / PREDICTIONS
    if not path.is_file():
        return
    try:
        with path.open("rb") as file:
            if _OUR_START.match(file.read(100)):
                return
        names = (out / f"predictions-earlier-{number}.json" for number in itertools.count(1))
        aside = next(name for name in names if not os.path.lexists(name))
        rename(path, aside, retry_seconds=1)
    except OSError as error:
        raise write_error(path, error) from error
    note(f"{path} was written by another program, so it is now called {aside.name}.")


def _earlier_drawings(out: Path) -> set[Path]:
    try:
        listed = [out / name for name in json.loads((out / _LIST).read_bytes())]
    except (OSError, ValueError, TypeError):
        return set()
    top = out.resolve()
    return {path for path in listed if _is_marked(path) and top in path.resolve().parents}


def _is_marked(path: Path) -> bool:
    return is_drawn_video(path) if is_video(path) else is_drawing(os.fspath(path))
