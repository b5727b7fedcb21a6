"""Plain data, frozen into a tree of JSON values and host arrays, and thawed with its types.

Types matter for exactness: a float32 sum that came back as a Python float would round differently.
"""

from __future__ import annotations

import collections
import datetime
import hashlib
import itertools
import json
import random
import re
import zlib
from pathlib import Path
from typing import Any

import chainer
import numpy as np
from chainer.backends import cuda

SCALARS = (type(None), bool, int, float, str)
ARRAY_KINDS = "biufcSU"
MAX_DEPTH = 32

_SEQUENCES = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS = {"dict": dict, "OrderedDict": collections.OrderedDict, "Counter": collections.Counter}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


class NotPlain(TypeError):
    """The value holds something other than plain data."""


def tagged(tag: str, value: Any, **more: Any) -> dict[str, Any]:
    return {"$": tag, "value": value, **more}


def tag_of(frozen: Any) -> str | None:
    return frozen["$"] if isinstance(frozen, dict) else None


def to_host(array: Any, copy: bool = True) -> np.ndarray:
    if isinstance(array, cuda.ndarray):
        with array.device:  # get() waits for the current device's stream only
            return array.get()
    return np.array(array, order="C") if copy else np.asarray(array)


def freeze(value: Any, copy: bool = True, depth: int = 0) -> Any:
    """Return ``value`` as JSON values and NumPy arrays, or raise :class:`NotPlain`."""
    kind = type(value)
    if kind in SCALARS:
        return value
    if depth > MAX_DEPTH:
        raise NotPlain("data that contains itself")

    def inner(item: Any) -> Any:
        return freeze(item, copy, depth + 1)

    def pairs(mapping: Any) -> list[Any]:
        return [[inner(key), inner(item)] for key, item in mapping.items()]

    if kind is np.ndarray and value.dtype.kind in ARRAY_KINDS:
        return to_host(value, copy)
    if isinstance(value, cuda.ndarray):
        return tagged("gpu", to_host(value), device=value.device.id)
    if isinstance(value, np.generic) and value.dtype.kind in "biufc":
        return tagged("scalar", value.tobytes().hex(), dtype=value.dtype.str)
    if kind is np.str_:
        return str(value)
    if isinstance(value, Path):
        return tagged("Path", value.as_posix())
    if kind is bytes:
        return tagged("bytes", value.hex())
    if kind is datetime.datetime:
        return tagged("datetime", value.isoformat())
    if kind is datetime.timedelta:
        return tagged("timedelta", [value.days, value.seconds, value.microseconds])
    if kind is itertools.count and re.fullmatch(r"count\([-+\de., ]+\)", repr(value)):
        return tagged("count", json.loads(f"[{repr(value)[6:-1]}]"))
    if kind is list:
        return [inner(item) for item in value]
    if kind in (set, frozenset):
        return tagged(kind.__name__, [inner(item) for item in sorted(value, key=repr)])
    if kind is tuple:
        return tagged("tuple", [inner(item) for item in value])
    if kind is collections.deque:
        return tagged("deque", [inner(item) for item in value], maxlen=value.maxlen)
    if kind in _MAPPINGS.values():
        return tagged(kind.__name__, pairs(value))
    if kind is collections.defaultdict and value.default_factory in _FACTORIES.values():
        return tagged("defaultdict", pairs(value), factory=value.default_factory.__name__)
    if kind is chainer.Variable:
        return tagged("Variable", inner(value.array))
    if kind is chainer.Summary:
        return tagged("Summary", inner([value._x, value._x2, value._n]))
    if kind is chainer.DictSummary:
        return tagged("DictSummary", pairs(value._summaries))
    if kind is random.Random:
        return tagged("Random", inner(value.getstate()))
    if kind is np.random.RandomState:
        return tagged("RandomState", inner(value.get_state(legacy=False)))
    if kind is np.random.Generator:
        return tagged("Generator", inner(value.bit_generator.state))
    raise NotPlain(kind.__name__)


def thaw(frozen: Any, device: chainer.backend.Device | None = None) -> Any:
    """Undo :func:`freeze`. ``device`` is the model's: arrays that were on a GPU go there."""
    if isinstance(frozen, list):
        return [thaw(item, device) for item in frozen]
    if isinstance(frozen, np.ndarray):
        return frozen.copy()
    if not isinstance(frozen, dict):
        return frozen
    tag, value = frozen["$"], thaw(frozen["value"], device)
    if tag == "gpu":
        if isinstance(device, cuda.GpuDevice) and (
            value.ndim or device.device.id == frozen["device"]
        ):
            return device.send(value)
        return value[()]  # a host scalar can be added to a value on any device
    if tag == "scalar":
        return np.frombuffer(bytes.fromhex(value), frozen["dtype"])[0]
    if tag == "Path":
        return Path(value)
    if tag == "bytes":
        return bytes.fromhex(value)
    if tag == "datetime":
        return datetime.datetime.fromisoformat(value)
    if tag == "timedelta":
        return datetime.timedelta(*value)
    if tag == "count":
        return itertools.count(*value)
    if tag == "log":
        blocks = [thaw(json.loads(block.tobytes()), device) for block in frozen["blocks"]]
        return list(itertools.chain(*blocks, value))
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](value)
    if tag == "deque":
        return collections.deque(value, frozen["maxlen"])
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(value))
    if tag == "defaultdict":
        return collections.defaultdict(_FACTORIES[frozen["factory"]], dict(value))
    if tag == "Variable":
        return chainer.Variable(np.asarray(value) if isinstance(value, np.generic) else value)
    if tag == "Summary":
        summary = chainer.Summary()
        summary._x, summary._x2, summary._n = value
        return summary
    if tag == "DictSummary":
        summary = chainer.DictSummary()
        summary._summaries.update(value)
        return summary
    if tag == "Random":
        generator = random.Random()
        generator.setstate(value)
        return generator
    if tag in ("RandomState", "Generator") and value["bit_generator"] in _BIT_GENERATORS:
        bits = getattr(np.random, value["bit_generator"])()
        return _filled(getattr(np.random, tag)(bits), value)
    raise ValueError(f"unknown kind of value {tag!r}")


def _filled(generator: Any, state: Any) -> Any:
    if isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state
    return generator


def fill(target: Any, value: Any) -> bool:
    """Give ``target`` the content of ``value`` in place, and say whether that was possible."""
    if isinstance(target, (np.ndarray, cuda.ndarray)):
        if not isinstance(value, (np.ndarray, np.generic, cuda.ndarray)):
            return False
        if (target.shape, target.dtype) != (value.shape, value.dtype):
            return False
        write_array(target, to_host(value, copy=False))
    elif type(target) is not type(value):
        return False
    elif isinstance(target, (list, collections.deque)):
        target.clear()
        target.extend(value)
    elif isinstance(target, (dict, set)):
        target.clear()
        target.update(value)
    elif isinstance(target, (chainer.Summary, chainer.DictSummary)):
        vars(target).update(vars(value))
    elif isinstance(target, chainer.Variable):
        target.array = value.array
    elif isinstance(target, random.Random):
        target.setstate(value.getstate())
    elif isinstance(target, np.random.RandomState):
        _filled(target, value.get_state(legacy=False))
    elif isinstance(target, np.random.Generator):
        _filled(target, value.bit_generator.state)
    else:
        return False
    return True


def write_array(target: Any, host: np.ndarray) -> None:
    """Copy a host array into a host or GPU array of the same shape."""
    if isinstance(target, cuda.ndarray):
        with target.device:
            target[...] = cuda.cupy.asarray(host.astype(target.dtype, copy=False))
    else:
        target[...] = host


def digest(frozen: Any) -> str:
    """A short text that changes whenever the frozen value does."""

    def describe(array: np.ndarray) -> list[Any]:
        return [array.dtype.str, array.shape, zlib.crc32(np.ascontiguousarray(array).data)]

    text = repr(frozen) if type(frozen) in SCALARS else json.dumps(frozen, default=describe)
    if len(text) <= 24:
        return text
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=12).hexdigest()
