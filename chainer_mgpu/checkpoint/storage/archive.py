"""Read and write checkpoint files, and read stock ``.npz`` files, without ever unpickling.

A checkpoint is an uncompressed ZIP of ``.npy`` arrays and a JSON manifest that names them all, so
ZIP's CRC-32 of each member covers everything that is loaded. See docs/checkpoint-format.rst.
"""

from __future__ import annotations

import contextlib
import errno
import json
import math
import os
import pickletools
import re
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypedDict, get_type_hints

import numpy as np
import psutil
from numpy.lib import format as npy

from chainer_mgpu.checkpoint.storage.values import ARRAY_KINDS, tagged
from chainer_mgpu.errors import InputError

FORMAT_NAME = "chainer_mgpu checkpoint"
FORMAT_VERSION = 2
MANIFEST = "manifest.json"

_CHUNK_BYTES = 4 << 20
_PORTABLE_NAME = re.compile(r"[\w:/-]{1,500}", re.ASCII)
_HEADER = {"iteration": int, "epoch": float, "time": str, "finished": bool, "ranks": int}
_ORIGIN = {"path": str, "content": str}
_PICKLE_BOOKKEEPING = {"BINPUT", "LONG_BINPUT", "MEMOIZE", "FRAME"}
_PICKLED_NONE = ["EMPTY_LIST", "NONE", "APPEND", "TUPLE", "BUILD", "STOP"]
# What zipfile, NumPy's header parser and json raise for bytes that they cannot make sense of.
_PARSE_ERRORS = (
    zipfile.BadZipFile, zlib.error, tokenize.TokenError, EOFError, LookupError, ValueError,
    TypeError, SyntaxError, RuntimeError, OverflowError,
)  # fmt: skip


class Damaged(InputError):
    """The file's bytes are wrong, so an older checkpoint may stand in for it."""


class Best(TypedDict):
    """The reported value by which checkpoints are compared, and where it was best."""

    key: str
    mode: str
    value: float
    iteration: int


class Header(TypedDict):
    """What a checkpoint says about itself. ``origin`` marks the run's ``source``."""

    iteration: int
    epoch: float
    finished: bool
    time: str
    ranks: int
    best: Best | None
    origin: dict[str, str] | None
    written_by: str


class Unfinished(TypedDict):
    """The extensions that a step still owes, and whether the first one's trigger has fired."""

    extensions: list[str]
    is_first_due: bool


@dataclass
class Saved:
    """The content of a file. A stock ``.npz`` has ``values`` alone.

    Attributes:
        values: Frozen values by the keys that Chainer's ``serialize`` gives them.
        extras: What ``serialize`` leaves out.
    """

    path: Path
    values: dict[str, Any]
    header: Header | None = None
    extras: dict[str, Any] | None = None


def write(file: IO[bytes], saved: Saved) -> None:
    arrays: dict[str, np.ndarray] = {}

    def store(array: np.ndarray, key: str = "") -> dict[str, Any]:
        name = f"{key}.npy" if _PORTABLE_NAME.fullmatch(key) else f"array.{len(arrays)}.npy"
        arrays[name] = array
        return {"$array": name}

    values = {
        key: store(value, key) if isinstance(value, np.ndarray) else value
        for key, value in saved.values.items()
    }
    manifest = {"format": FORMAT_NAME, "version": FORMAT_VERSION, "header": saved.header}
    text = json.dumps({**manifest, "values": values, "extras": saved.extras}, default=store)
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(MANIFEST), text)  # undated: ZIP has no time before 1980
        _write_arrays(archive, arrays)


def write_npz(file: IO[bytes], arrays: dict[str, np.ndarray], comment: bytes = b"") -> None:
    """Write what stock ``load_npz`` reads. It holds no pickle."""
    with zipfile.ZipFile(file, "w") as archive:
        archive.comment = comment
        _write_arrays(archive, {f"{key}.npy": array for key, array in arrays.items()})


def _write_arrays(archive: zipfile.ZipFile, arrays: dict[str, np.ndarray]) -> None:
    """Write each array straight from its own memory."""
    for name, array in arrays.items():
        with archive.open(name, "w", force_zip64=array.nbytes > 1 << 30) as member:
            header = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
            npy.write_array_header_1_0(member, header)
            member.write(_bytes_of(np.ascontiguousarray(array)))


def read(path: Path) -> Saved:
    """Read a whole checkpoint or ``.npz`` file and check every checksum."""
    with _open(path) as archive:
        needed = sum(member.file_size for member in archive.infolist())
        if needed > psutil.virtual_memory().total:
            raise Damaged(
                f"{path} claims to hold {needed / 1e9:.0f} GB, more than this machine's memory. "
                "It is damaged, or needs a larger machine."
            )
        if path.suffix != ".ckpt" and MANIFEST not in archive.namelist():
            return Saved(path, _read_npz(archive))
        manifest = _read_manifest(archive, path, lambda name: _read_array(archive, name))
        return Saved(path, manifest["values"], manifest["header"], manifest["extras"])


def read_header(path: Path) -> Header:
    """Read a checkpoint's header, without reading or checking its arrays."""
    with _open(path) as archive:
        return _read_manifest(archive, path, lambda name: None)["header"]


def fingerprint(path: Path) -> str:
    """Identify a file by the checksums of its members."""
    with _open(path) as archive:
        members = [(member.filename, member.CRC) for member in archive.infolist()]
    return f"{zlib.crc32(json.dumps(members).encode()):08x}"


@contextlib.contextmanager
def _open(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        file = path.open("rb")
    except FileNotFoundError as error:
        raise InputError(f"{path} does not exist. Check the path.") from error
    except OSError as error:
        raise InputError(
            f"{path} cannot be opened: {error.strerror}. Check its permissions, and close any "
            "program that holds it."
        ) from error
    with file:
        if file.read(4) == b"\x89HDF":
            raise InputError(
                f"{path} is an HDF5 file. Load it with chainer.serializers.load_hdf5 and save it "
                "again with save_npz."
            )
        try:
            with zipfile.ZipFile(file) as archive:
                yield archive
        except InputError:
            raise
        except (OSError, *_PARSE_ERRORS) as error:
            cause = "it is empty" if os.fstat(file.fileno()).st_size == 0 else str(error)[:200]
            is_bad_offset = getattr(error, "errno", None) == errno.EINVAL
            raise Damaged(
                f"{path} is damaged, or is neither a checkpoint nor an .npz file ({cause})."
            ) from (None if is_bad_offset else error)


def _member(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    if archive.getinfo(name).compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{name} has an unknown compression")
    return archive.open(name)


def _read_manifest(
    archive: zipfile.ZipFile, path: Path, read_array: Callable[[str], object]
) -> dict[str, Any]:
    with _member(archive, MANIFEST) as member:
        text = member.read()
    outline = json.loads(text)
    if outline["format"] != FORMAT_NAME or not isinstance(outline["version"], int):
        raise ValueError("its manifest is of another program")
    if not 1 <= outline["version"] <= FORMAT_VERSION:
        raise InputError(
            f"{path} has checkpoint format {outline['version']}, and this chainer_mgpu reads "
            f"formats 1 to {FORMAT_VERSION}. Upgrade chainer_mgpu."
        )
    manifest = json.loads(
        text, object_hook=lambda item: read_array(item["$array"]) if "$array" in item else item
    )
    if not all(isinstance(manifest[part], dict) for part in ("header", "values", "extras")):
        raise ValueError("its manifest is malformed")
    header, best = manifest["header"], get_type_hints(Best)
    for record, fields in ((header, _HEADER), (header["best"], best), (header["origin"], _ORIGIN)):
        if record is not None and not all(isinstance(record[k], fields[k]) for k in fields):
            raise ValueError("its header is malformed")
    return manifest


def _read_npz(archive: zipfile.ZipFile) -> dict[str, Any]:
    names = archive.namelist()
    if not names or not all(name.endswith(".npy") for name in names):
        raise ValueError("it is a ZIP archive of other files")
    return {name.removesuffix(".npy"): _read_array(archive, name) for name in names}


def _read_array(archive: zipfile.ZipFile, name: str) -> Any:
    with _member(archive, name) as member:
        version = npy.read_magic(member)
        parse = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about headers that Python 2 wrote
            shape, is_fortran, dtype = parse(member)
        if dtype.kind not in ARRAY_KINDS:
            is_none = dtype.kind == "O" and shape == () and _is_pickled_none(member.read())
            return None if is_none else tagged("pickle", None)
        if math.prod(shape) * dtype.itemsize != archive.getinfo(name).file_size - member.tell():
            raise ValueError(f"the size of {name} does not match its shape")
        array = np.zeros(shape[::-1] if is_fortran else shape, dtype)
        unread = _bytes_of(array) if dtype.itemsize else memoryview(b"")
        while chunk := member.read(_CHUNK_BYTES):  # reaching the end checks the CRC
            unread[: len(chunk)] = chunk
            unread = unread[len(chunk) :]
        if len(unread):
            raise EOFError(f"{name} is cut short")
    array = array.astype(dtype.newbyteorder("="), copy=False)
    return array.T if is_fortran else array


def _bytes_of(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _is_pickled_none(data: bytes) -> bool:
    """Stock ``save_npz`` pickles ``None``. Recognise it by its opcodes, which are not run."""
    opcodes = [opcode.name for opcode, _, _ in pickletools.genops(data)]
    return [name for name in opcodes if name not in _PICKLE_BOOKKEEPING][-6:] == _PICKLED_NONE
