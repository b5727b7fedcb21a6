"""One ONNX file from a picture to results. Only this package needs the ``onnx`` extra."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import Any

from chainer_mgpu._runtime.files import make_folder, replacing
from chainer_mgpu._runtime.findings import pip_command
from chainer_mgpu.errors import InputError


def export(loaded: Any, path: Path) -> None:
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise InputError(f"{path} is no name for an ONNX file. Name a file that ends in .onnx.")
    for name in ("onnx", "onnxruntime"):
        try:
            importlib.import_module(name)
        except ImportError as error:
            raise InputError(
                f"Exporting needs {name}, which cannot be imported ({error}). Run python run.py "
                f"--setup onnx, or: {pip_command('install', 'onnx', 'onnxruntime')}"
            ) from None
    from chainer_mgpu.inference.onnx.checks import checked_file

    content = checked_file(loaded)
    make_folder(path.parent)
    with replacing(path) as file:
        file.write(content)
