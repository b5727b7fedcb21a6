"""What a self-contained forward may use."""

from __future__ import annotations

import builtins
from typing import Any

import numpy as np

_PACKAGES = {
    *(
        "chainer",
        "chainercv",
        "chainerx",
        "chainer_mgpu",
        "numpy",
        "cupy",
        "cupyx",
        "cupy_backends",
    ),
    *("abc", "argparse", "builtins", "collections", "contextlib", "copy", "dataclasses", "enum"),
    *("functools", "itertools", "math", "numbers", "operator", "random", "six", "types", "typing"),
}
_EXCEPT = ("chainer.serializers", "chainer.training", "chainer.optimizer", "chainer.iterators")

# These look at the values of their arguments, so the host would wait for an array.
READING_BUILTINS = {"all", "any", "bool", "float", "int", "max", "min", "range", "round", "sorted"}
FORM_BUILTINS = {"callable", "hasattr", "isinstance", "issubclass", "len", "type"}
_BUILTINS = {
    *READING_BUILTINS,
    *FORM_BUILTINS,
    *("abs", "dict", "divmod", "enumerate", "filter", "format", "frozenset", "getattr", "iter"),
    *("list", "map", "next", "pow", "reversed", "set", "slice", "str", "sum", "super", "tuple"),
    *("zip", "Ellipsis", "NotImplemented"),
}
SPECIAL_ATTRIBUTES = {"__call__", "__class__", "__dict__", "__init__", "__name__"}
IN_MAKING = {"__init__", "__post_init__", "__setattr__", "__setitem__"}
NOT_IN_A_STEP = {
    *("__annotate__", "__annotate_func__", "__copy__", "__deepcopy__", "__del__", "__delattr__"),
    *("__getstate__", "__reduce__", "__reduce_ex__", "__repr__", "__setstate__", "__str__"),
}
FORM_ATTRIBUTES = {"device", "dtype", "ndim", "shape", "size", "xp"}

# Methods and functions of the known packages, by what they do besides computing.
FILE_CALLS = {
    *("dump", "fromfile", "genfromtxt", "load", "loadtxt", "memmap", "read_image", "save"),
    *("savetxt", "savez", "savez_compressed", "tofile", "write_image"),
}
EDITING_CALLS = {
    *("add", "append", "appendleft", "clear", "discard", "extend", "fill", "insert", "pop"),
    *("popitem", "popleft", "put", "remove", "reverse", "setdefault", "sort", "update"),
}
HOST_CALLS = {
    *("array", "asarray", "asnumpy", "concat_examples", "item", "send", "to_cpu", "to_device"),
    *("to_gpu", "tolist"),
}


def is_known(module: str) -> bool:
    package = module.partition(".")[0].lstrip("_")  # _operator is operator's own
    return package in _PACKAGES and not module.startswith(_EXCEPT)


def is_known_function(function: Any, module: Any) -> bool:
    return is_allowed_builtin(function.__name__) if module == "builtins" else is_known(str(module))


def is_compiled(function: Any) -> bool:
    return "cython_function" in type(function).__name__


def is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def is_allowed_builtin(name: str) -> bool:
    value = getattr(builtins, name, None)
    return name in _BUILTINS or (isinstance(value, type) and issubclass(value, BaseException))


def makes_host_arrays(function: Any) -> bool:
    """Of NumPy, a recorded step may use the dtypes, and arithmetic on its own numbers."""
    if isinstance(function, type) or not callable(function) or function is np.prod:
        return False
    is_numpys = str(getattr(function, "__module__", "")).startswith("numpy")
    return is_numpys and not isinstance(function, np.ufunc)
