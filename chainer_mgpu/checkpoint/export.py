"""Write one model of a checkpoint or snapshot as a plain ``.npz``."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import numpy as np

from chainer_mgpu._runtime import files
from chainer_mgpu._runtime.messages import join_few, warn
from chainer_mgpu.checkpoint.state import links
from chainer_mgpu.checkpoint.storage import archive
from chainer_mgpu.checkpoint.storage.archive import Saved
from chainer_mgpu.checkpoint.storage.discovery import read_source
from chainer_mgpu.checkpoint.storage.folder import FileName
from chainer_mgpu.checkpoint.storage.values import ARRAY_KINDS, thaw
from chainer_mgpu.errors import InputError


def export(path: Path, output: Path, *, best: bool, model: str | None, link: str) -> Path:
    """Write ``output`` and return the file that the weights came from."""
    if output.suffix == ".ckpt" or output.is_dir() or not output.parent.is_dir():
        raise InputError(f"Cannot write {output}. Name an .npz file in a folder that exists.")
    saved = read_source(path)
    if best:
        saved = _read_best(saved)
    weights = _model_values(saved, model)
    if link:
        children = sorted({key.partition("/")[0] for key in weights if "/" in key})
        weights = links.under(weights, link.strip("/") + "/")
        if not weights:
            raise InputError(f"--link {link}: the model's children are {join_few(children)}.")
    arrays = {key: _as_array(value) for key, value in weights.items()}
    if absent := [key for key, array in arrays.items() if array is None]:
        warn(
            f"{join_few(absent)} held no array and cannot be exported without a pickle. "
            "Load the file with strict=False."
        )
    with files.replacing(output) as file:
        archive.write_npz(file, {key: array for key, array in arrays.items() if array is not None})
    return saved.path


def _read_best(saved: Saved) -> Saved:
    name = FileName.parse(saved.path.name)
    if name is None or saved.header is None or saved.header["best"] is None:
        raise InputError(f"--best: {saved.path} names no best. Train with Checkpointer(best=...).")
    name = name._replace(iteration=saved.header["best"]["iteration"])
    return archive.read(saved.path.with_name(str(name)))


def _model_values(saved: Saved, model: str | None) -> dict[str, Any]:
    names = sorted({m[1] for key in saved.values if (m := re.match("updater/model:(.+?)/", key))})
    if not names:
        raise InputError(f"{saved.path} is not a checkpoint or a snapshot of a trainer.")
    if model is None:
        model = names[0] if len(names) == 1 else "main"
    if model not in names:
        raise InputError(f"{saved.path} holds the models {join_few(names)}. Choose with --model.")
    return links.under(saved.values, f"updater/model:{model}/")


def _as_array(frozen: Any) -> np.ndarray | None:
    try:
        array = frozen if isinstance(frozen, np.ndarray) else np.asarray(thaw(frozen))
    except (ValueError, TypeError, KeyError):
        return None
    return array if array.dtype.kind in ARRAY_KINDS else None
