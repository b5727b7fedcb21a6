"""Names that Python and its libraries have dropped since Chainer 7, put back for a script."""

from __future__ import annotations

import collections.abc
import contextlib
import importlib
import inspect
import multiprocessing
import multiprocessing.spawn
import sys
import time
from typing import Any

import numpy as np
import yaml
from PIL import Image

from chainer_mgpu._runtime import spawn
from chainer_mgpu.launch.resuming.fingerprint import own_modules

_BUILT_IN = {"bool": bool, "complex": complex, "float": float, "int": int}
_OF_NUMPY: dict[str, Any] = {
    **_BUILT_IN,
    **{"object": object, "str": str, "long": int, "unicode": str, "bool8": np.bool_},
    **{"complex_": np.complex128, "float_": np.float64, "string_": np.bytes_, "unicode_": np.str_},
    **dict.fromkeys(("Inf", "Infinity", "PINF", "infty"), np.inf),
    **dict.fromkeys(("NAN", "NaN"), np.nan),
    "NINF": -np.inf,
    **{"alltrue": np.all, "cumproduct": np.cumprod, "product": np.prod, "sometrue": np.any},
    **{"alen": len, "round_": np.round, "row_stack": np.vstack},
    "asscalar": lambda array: array.item(),
    "asfarray": lambda array, dtype=np.float64: np.asarray(array, dtype),
    "in1d": lambda values, *args, **kwargs: np.isin(values, *args, **kwargs).ravel(),
}
_NOW_PRIVATE_IN_CUPY = (
    *("binary", "core", "creation", "indexing", "io", "logic", "manipulation", "math", "misc"),
    *("padding", "sorting", "statistics", "util"),
)


def restore() -> None:
    """Names that are still there stay as they are."""
    _add(np, _OF_NUMPY)
    _add(collections, {name: getattr(collections.abc, name) for name in collections.abc.__all__})
    _add(time, {"clock": time.perf_counter})
    _add(Image, {"ANTIALIAS": Image.Resampling.LANCZOS})
    for load in (yaml.load, yaml.load_all):
        load.__defaults__ = (yaml.FullLoader,)
    chainer = importlib.import_module("chainer")  # it imports CuPy, if this process may have that
    _restore_function_classes(chainer)
    if cupy := sys.modules.get("cupy"):
        _restore_cupy(cupy)


def _restore_function_classes(chainer: Any) -> None:
    """Before Chainer 5, ``F.AveragePooling2D`` and the like stood beside their functions."""
    classes: dict[str, type] = {}
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("chainer.functions."):
            classes.update(inspect.getmembers(module, inspect.isclass))
    for name, kind in classes.items():
        is_function = issubclass(kind, chainer.Function | chainer.FunctionNode)
        if is_function and not hasattr(chainer.links, name):  # Chainer 1 meant the link by that
            _add(chainer.functions, {name: kind})


def _restore_cupy(cupy: Any) -> None:
    for name in _NOW_PRIVATE_IN_CUPY:
        _add(cupy, {name: importlib.import_module(f"cupy._{name}")})
        for private, module in list(sys.modules.items()):
            if f"{private}.".startswith(f"cupy._{name}."):
                sys.modules.setdefault(private.replace("._", ".", 1), module)
    _add(cupy, {**_BUILT_IN, "bool8": np.bool_, "scatter_add": cupy.add.at})
    with contextlib.suppress(ImportError):  # NVIDIA's libraries are absent
        sparse = sys.modules["cupy.sparse"] = importlib.import_module("cupyx.scipy.sparse")
        _add(cupy, {"sparse": sparse})
    for module in (cupy.cuda, cupy.cuda.compiler):
        _add(module, {"compile_with_cache": cupy.cuda.compiler._compile_module_with_cache})


def _add(module: Any, names: dict[str, Any]) -> None:
    for name, value in names.items():
        vars(module).setdefault(name, value)


def _mentions_cupy() -> bool:
    """Whether a child may import a module of the script's that cannot do without CuPy."""
    paths = [path for name, path in own_modules().items() if name != "__main__"]
    return any(b"cupy" in path.read_bytes() for path in paths if path.is_file())


class _RestoreOnUnpickling:
    def __reduce__(self) -> tuple[Any, ...]:
        return restore, ()


def restore_here_and_in_children() -> None:
    """``multiprocessing`` runs the script again in each child, after unpickling this data."""
    restore()
    spawn.Child.prepare, spawn.Child.needs_cupy = restore, _mentions_cupy
    stock = multiprocessing.spawn.get_preparation_data

    def get_preparation_data(name: str) -> dict[str, Any]:
        return {**stock(name), "old_names": _RestoreOnUnpickling()}

    multiprocessing.spawn.get_preparation_data = get_preparation_data
    multiprocessing.set_forkserver_preload([])  # else the server would run the script first
