"""A trained model as an ONNX file. Only this package needs the ``onnx`` extra."""

from __future__ import annotations

import importlib
import json
from pathlib import Path
from typing import Any

from chainer_mgpu._runtime.files import make_folder, replacing
from chainer_mgpu._runtime.findings import how_to_unblock, pip_command
from chainer_mgpu.errors import InputError


def export(loaded: Any, path: Path, network_only: bool = False) -> None:
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise InputError(f"{path} is no name for an ONNX file. Name a file that ends in .onnx.")
    for name in ("onnx", "onnxruntime"):
        try:
            importlib.import_module(name)
        except ImportError as error:
            install = pip_command("install", "onnx", "onnxruntime")
            fix = how_to_unblock(error) or f"Run: {install}"
            raise InputError(
                f"Exporting needs {name}, which cannot be imported ({error}). {fix}"
            ) from None
    from chainer_mgpu.inference.onnx.building import build_file

    content, metadata = build_file(loaded, network_only)
    make_folder(path.parent)
    with replacing(path) as file:
        file.write(content)
    if network_only:  # OpenCV and TensorRT cannot read a file's metadata
        with replacing(metadata_path(path)) as file:
            file.write(json.dumps(metadata).encode())


def metadata_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.json")
