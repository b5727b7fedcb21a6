"""The files of an output folder, which is all that evaluation and prediction need."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import shutil
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import chainer
import filelock
import numpy as np

from chainer_mgpu._runtime import files
from chainer_mgpu._runtime.files import (
    build_folder,
    make_folder,
    patiently,
    rename,
    write_error,
    writing,
)
from chainer_mgpu._runtime.messages import note
from chainer_mgpu._runtime.sizes import is_size
from chainer_mgpu.checkpoint.storage.archive import write_npz
from chainer_mgpu.checkpoint.storage.discovery import read_source
from chainer_mgpu.errors import InputError

SETTINGS = "settings.json"
MODEL = "model.npz"
BEST_MODEL = "best_model.npz"
LOG = "log"
GENERATED_DATA = "generated-data"


def _are_names(value: Any) -> bool:
    is_texts = isinstance(value, list) and all(isinstance(name, str) for name in value)
    return is_texts and len(value) == len(set(value))


# People edit these, to rename or to move things. Each has its check, and what passes it.
_EDITED: dict[str, tuple[Callable[[Any], bool], str]] = {
    "data": (lambda value: isinstance(value, str | None), "the data's path in quotes"),
    "model": (lambda value: isinstance(value, str), "the run's --model in quotes"),
    "size": (is_size, 'the size as in 300 or "640x384"'),
    "label_names": (_are_names, 'a different name for each class, as in ["cat", "dog"]'),
}


def save_model(
    path: str | os.PathLike[str], link: chainer.Link, note: Mapping[str, Any] | None = None
) -> None:
    """Writes a stock ``.npz``, whole or not at all. Weights in float16 are widened to float32.

    ``note``, such as the iteration and the score, becomes the archive's comment as JSON.
    """
    with writing(Path(path)) as file:
        write_model(file, link, note)


def write_model(file: IO[bytes], link: chainer.Link, note: Mapping[str, Any] | None) -> None:
    serializer = chainer.serializers.DictionarySerializer()
    serializer.save(getattr(link, "link_to_save", link))
    arrays = {
        key: array.astype(np.float32) if array.dtype == np.float16 else array
        for key, array in serializer.target.items()
        if array.dtype != object  # a lazy parameter that no step has reached
    }
    write_npz(file, arrays, json.dumps(note).encode() if note else b"")


def read_model_note(path: Path) -> dict[str, Any]:
    """A model's ``iteration`` and, if it was scored, its ``key``, ``score`` and ``validation``.

    A detector's also has its ``score_thresh``. It is empty for a file that has no usable note.
    """
    try:
        with patiently(lambda: zipfile.ZipFile(path), _patience) as npz:
            found = json.loads(npz.comment)
    except PermissionError as error:
        if os.path.isdir(path):  # as Windows says it
            return {}
        raise _held(path, error) from error
    except (OSError, ValueError, RecursionError, NotImplementedError, zipfile.BadZipFile):
        return {}
    if not isinstance(found, dict):
        return {}
    fields: dict[str, type] = {"iteration": int}
    if "score_thresh" in found:
        fields["score_thresh"] = float
    if len(found) > len(fields):
        fields |= {"key": str, "score": float, "validation": str}
    return found if all(isinstance(found.get(k), kind) for k, kind in fields.items()) else {}


def _patience(error: OSError) -> float:
    """A backup or a virus scanner may hold a file for a moment."""
    is_held = isinstance(error, PermissionError) and not os.path.isdir(error.filename or "")
    return files.RETRY_SECONDS if is_held else 0


def _held(path: Path, error: OSError) -> InputError:
    return InputError(
        f"{path} cannot be read ({error.strerror}). Close the program that holds it, or get "
        "the right to read it, and try again."
    )


def set_aside(out: Path, names: Sequence[str], reason: str) -> None:
    """Moves those of the models that exist into a new folder, with a copy of the settings."""
    names = [name for name in names if os.path.isfile(out / name)]
    if not names:
        return
    folders = (out / f"earlier_{number}" for number in itertools.count(1))
    aside = next(folder for folder in folders if not any(folder.glob("*.npz")))
    try:
        aside.mkdir(exist_ok=True)
        if (out / SETTINGS).exists():
            shutil.copyfile(out / SETTINGS, aside / SETTINGS)
        for name in names:
            rename(out / name, aside / name, retry_seconds=1)
    except OSError as error:
        raise write_error(aside, error) from error
    note(f"This run {reason}, so the earlier {' and '.join(names)} moved to {aside}.")


def generate_once(out: Path, write: Callable[[Path], object]) -> Path:
    """Has ``write`` fill a folder inside ``out``, unless an earlier run or another rank did."""
    folder = make_folder(out) / GENERATED_DATA
    with filelock.FileLock(out / f".{GENERATED_DATA}.lock"):
        if not folder.is_dir():
            build_folder(folder, write)
    return folder


def folder_of(result: str | os.PathLike[str]) -> Path:
    """The output folder, given that folder or a file in it."""
    return Path(result).parent if Path(result).is_file() else Path(result)


def read_settings(result: str | os.PathLike[str], needs: Sequence[str] = ()) -> dict[str, Any]:
    """The settings of the run that wrote ``result``, its folder or a file in it.

    ``needs`` names the keys without which the folder is refused.
    """
    path = folder_of(result) / SETTINGS
    try:
        content = patiently(path.read_bytes, _patience)
        if not any(content):  # zeroed by a power cut
            content = _settings_in_checkpoint(path.parent) or content
        settings = json.loads(content)  # finds the encoding, should an editor change it
    except PermissionError as error:
        raise _held(path, error) from error
    except OSError as error:
        if any(path.parent.glob("*.ckpt")):
            raise InputError(
                f"{path.parent} has checkpoints, but no {SETTINGS} that names the network and its "
                'classes. Write one, as in {"model": "ssd-tiny", "size": 160, "label_names": '
                '["cat"]}, and load a checkpoint file; or use chainer_mgpu.load_weights.'
            ) from None
        raise InputError(
            f"{path} cannot be read ({error.strerror}). Name the --out folder of a training run."
        ) from None
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not JSON in UTF-8 ({error}). Mend it, or run the whole training command "
            "again to rewrite it."
        ) from None
    settings = settings if isinstance(settings, dict) else {}
    for key in needs:
        if key not in settings:
            raise InputError(
                f'{path} has no usable "{key}". Name the --out folder of a run on pictures.'
            )
        is_valid, wanted = _EDITED.get(key, (None, ""))
        if is_valid and not is_valid(settings[key]):
            raise InputError(f'{path} has no usable "{key}". Write {wanted}.')
    return settings


def _settings_in_checkpoint(folder: Path) -> bytes | None:
    with contextlib.suppress(InputError):
        for state in (read_source(folder).extras or {})["extensions"]:
            if state["identity"] == "Settings":
                return state["extension"]["values"]["settings"].encode()
    return None


def task_of(result: str | os.PathLike[str]) -> str:
    """``"detect"`` or ``"classify"``."""
    settings = read_settings(result, needs=["model"])
    if settings.get("task") in ("detect", "classify"):
        return settings["task"]
    return "detect" if settings["model"].startswith("ssd") else "classify"  # it was not stored


def settings_if_any(folder: Path) -> dict[str, Any]:
    """The settings in a folder, or none if they are missing or damaged."""
    try:
        return read_settings(folder)
    except InputError as error:
        if isinstance(error.__cause__, PermissionError):
            raise
        return {}


def find_weights(result: str | os.PathLike[str], best: bool = False) -> Path:
    """``result`` itself if it is a file, else the last or the best model in that folder."""
    path = Path(result)
    if path.is_dir():
        path /= BEST_MODEL if best else MODEL
    if not path.is_file():
        raise InputError(
            f"{path} does not exist. A training run writes {MODEL} at its first validation."
        )
    return path


def find_data(result: str | os.PathLike[str]) -> str:
    """The data that the run in ``result`` trained on."""
    data = read_settings(result, needs=["data"])["data"]
    return str(folder_of(result) / GENERATED_DATA) if data is None else data
