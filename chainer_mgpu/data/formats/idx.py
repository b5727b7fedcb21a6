"""IDX files, the format of MNIST and Fashion-MNIST, plain or gzipped."""

from __future__ import annotations

import gzip
import math
import posixpath
import re
import struct
import zlib

import numpy as np

from chainer_mgpu.data.files import limits
from chainer_mgpu.data.files.tree import Tree
from chainer_mgpu.errors import InputError

_NAME = re.compile(r"(?i)(.*)(images|labels)[-._]idx\d(?:[-._]ubyte|[-._]int)?(?:\.gz)?")
_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4"}


def find_pairs(tree: Tree) -> dict[str, tuple[str, str]]:
    """Return the image file and the label file for each prefix, such as ``train-``."""
    found: dict[str, dict[str, str]] = {}
    for path in tree.others:
        if match := _NAME.fullmatch(posixpath.basename(path)):
            # The same file often lies there twice, packed and unpacked.
            found.setdefault(match[1].lower(), {}).setdefault(match[2].lower(), path)
    if tree.entry:
        match = _NAME.fullmatch(posixpath.basename(tree.entry))
        found = {key: files for key, files in found.items() if match and key == match[1].lower()}
    for files in found.values():
        for kind in {"images", "labels"} - set(files):
            raise InputError(
                f"{tree.show(*files.values())}: its IDX file of {kind} is missing. Put it beside "
                "this one."
            )
    return {prefix: (files["images"], files["labels"]) for prefix, files in found.items()}


def read_pair(tree: Tree, images_path: str, labels_path: str) -> tuple[np.ndarray, np.ndarray]:
    """Return ``(N, H, W, C)`` uint8 images, with 1 or 3 channels, and ``(N,)`` integer labels."""
    shown = tree.show(images_path)
    pixels, labels = _read(images_path, shown), _read(labels_path, tree.show(labels_path))
    if pixels.ndim == 3:
        pixels = pixels[..., None]
    if pixels.dtype != np.uint8 or pixels.ndim != 4 or pixels.shape[3] not in (1, 3):
        raise InputError(
            f"{shown}: holds {pixels.dtype.name} of shape {pixels.shape}, not grey or RGB pictures "
            "of bytes. Check that it is the file of pictures."
        )
    if labels.shape != pixels.shape[:1]:
        raise InputError(
            f"{shown}: holds {len(pixels):,} pictures, but {tree.show(labels_path)} has labels of "
            f"shape {labels.shape}. Use the two files of one set."
        )
    return pixels, labels


def _read(path: str, shown: str) -> np.ndarray:
    try:
        with open(path, "rb") as raw:
            # Browsers unpack downloads and keep the name, so the content decides.
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            zero, code, ndim = struct.unpack(">HBB", file.read(4))
            if zero or code not in _DTYPES or not 1 <= ndim <= 4:
                raise ValueError("its first bytes are wrong")
            shape = struct.unpack(f">{ndim}I", file.read(4 * ndim))
            nbytes = math.prod(shape) * np.dtype(_DTYPES[code]).itemsize
            if not 0 < nbytes <= limits.IDX_BYTES:
                raise ValueError(
                    f"it claims {nbytes:,} bytes; the limit is {limits.IDX_BYTES // limits.MB:,} MB"
                )
            data = bytearray()
            while len(data) <= nbytes and (chunk := file.read(limits.MB)):
                data += chunk
            if len(data) != nbytes:
                raise ValueError(
                    f"it is {'shorter' if len(data) < nbytes else 'longer'} than it says"
                )
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise InputError(
            f"{shown}: is not a whole IDX file ({error}). Download it again."
        ) from None
    return np.frombuffer(data, _DTYPES[code]).reshape(shape)
