"""Copy a model, and things that point into it, to another replica.

Everything goes through pickle, for threads too: that finds every array wherever it hides, and
carries it through the host. Threads share code and foreign objects; processes get them by value.
"""

from __future__ import annotations

import copyreg
import io
import pickle
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

import chainer
from chainer.backend import Device
from chainer.backends import cuda

from chainer_mgpu._runtime import spawn
from chainer_mgpu.errors import InputError
from chainer_mgpu.parallel.model import graphs, guards
from chainer_mgpu.parallel.model.attributes import FOREIGN, VARIABLES_OWN, Watched
from chainer_mgpu.parallel.model.members import Members


class Packed(NamedTuple):
    data: bytes
    shared: list[Any]  # what a thread takes by reference
    is_bound: bool  # whether it points into the model or at a device

    def is_same_as(self, other: Packed) -> bool:
        same_objects = list(map(id, self.shared)) == list(map(id, other.shared))
        return same_objects and self.data == other.data


class Packer:
    """Packs for the replicas of one model, whose first copy is ``members`` on ``device``."""

    def __init__(self, members: Members, device: Device, by_value: bool) -> None:
        self.members = members
        self.device = device
        self.by_value = by_value
        self._callables: dict[str, tuple[Watched, Packed]] = {}
        self.numbers = {id(link): ("link", i) for i, link in enumerate(members.links)}
        self.numbers.update((id(v), ("variable", i)) for i, v in enumerate(members.variables))

    def pack_model(self, given_links: Mapping[int, chainer.Link]) -> Packed:
        """The model without its weights. ``given_links`` are to be filled, by original ``id``."""
        return self._pack(self.members, "the model", given_links)

    def pack(self, obj: Any, what: str) -> Packed:
        """``obj``, with the model's links and variables standing for the replica's own."""
        return self._pack(obj, what, None)

    def share(self, obj: Any, what: str) -> Packed:
        """``obj`` itself for a thread, and a copy for a process."""
        return self.pack(obj if self.by_value else _Shared(obj), what)

    def pack_callable(self, func: Any, what: str) -> Packed:
        """A copy if ``func`` points into the model or at a device, else as :meth:`share`."""
        if what in self._callables:
            last, packed = self._callables[what]
            if last.value is func and (self._is_shared(packed) or self._is_unchanged(last)):
                return packed
        packed = self.pack(func, what)
        if self._is_shared(packed):
            packed = self.share(func, what)
        self._callables[what] = Watched(func, for_copies=True), packed
        return packed

    def _is_shared(self, packed: Packed) -> bool:
        return not (packed.is_bound or self.by_value)

    def _is_unchanged(self, watched: Watched) -> bool:
        # Nothing watches the weights of a link outside the model, such as a teacher.
        is_own = all(id(member) in self.numbers for member in watched.members)
        return is_own and watched.is_unchanged()

    def _pack(self, obj: Any, what: str, given_links: Mapping[int, chainer.Link] | None) -> Packed:
        file = io.BytesIO()
        pickler = _Pickler(file, self, given_links)
        try:
            pickler.dump(obj)
        except (TypeError, ValueError, pickle.PicklingError, RecursionError) as error:
            raise InputError(
                f"Cannot copy {what} to another replica ({type(error).__name__}: {error}). Keep "
                "open files, locks and connections out of it"
                + (', or use workers="thread".' if self.by_value else ".")
            ) from error
        return Packed(file.getvalue(), pickler.shared, pickler.is_bound)


def unpack(packed: Packed, device: Device, members: Members | None = None) -> Any:
    return _Unpickler(packed, device, members).load()


def closure_values(function: types.FunctionType) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # not assigned yet
            values.append(None)
    return values


class _Shared(NamedTuple):
    target: Any


class _Pickler(spawn.Pickler):
    def __init__(
        self, file: io.BytesIO, packer: Packer, given_links: Mapping[int, chainer.Link] | None
    ) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.shared: list[Any] = []
        self.is_bound = False
        self._packer = packer
        self._given_links = given_links

    def persistent_id(self, obj: Any) -> tuple[str, int] | None:
        packer = self._packer
        if self._given_links is None and id(obj) in packer.numbers:
            self.is_bound = True
            return packer.numbers[id(obj)]
        if isinstance(obj, Device) and obj == packer.device:
            self.is_bound = True
            return "device", 0
        if obj is chainer.mixed16:
            return "mixed16", 0
        if isinstance(obj, _Shared) or (not packer.by_value and self._is_shared(obj)):
            self.shared.append(obj.target if isinstance(obj, _Shared) else obj)
            return "shared", len(self.shared) - 1
        return None

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, chainer.Link):
            return self._reduce_link(obj)
        if isinstance(obj, chainer.Variable):
            return self._reduce_variable(obj)
        if isinstance(obj, cuda.ndarray):
            return _send, (self._packer.device, cuda.to_cpu(obj))
        if cuda.available and isinstance(obj, cuda.cupy.random.RandomState):
            return type(obj), (0,)  # on the replica's device, and seeded for each job
        if isinstance(obj, chainer.dataset.ConcatWithAsyncTransfer):
            self.is_bound = True  # each instance serves one device
            return type(obj), ()
        if isinstance(obj, types.MethodType) and isinstance(obj.__self__, chainer.Link):
            if getattr(type(obj.__self__), obj.__name__, None) is obj.__func__:
                return getattr, (obj.__self__, obj.__name__)
        elif isinstance(obj, types.FunctionType) and not self._packer.by_value:
            return _rebind, (_Shared(obj), closure_values(obj))
        if self._packer.by_value or isinstance(obj, type | types.FunctionType):
            return super().reducer_override(obj)
        if isinstance(obj, types.MethodType):
            return _bind, (obj.__func__, obj.__self__)
        try:
            reduced = obj.__reduce_ex__(4)
        except (TypeError, RuntimeError, pickle.PicklingError):  # a lock, a file, a generator
            reduced = None
        return reduced if isinstance(reduced, tuple) else (_same, (_Shared(obj),))

    def _is_shared(self, obj: Any) -> bool:
        if isinstance(obj, types.FunctionType):
            # A lambda that closes over `self` must close over the replica's `self`.
            return not any(id(value) in self._packer.numbers for value in closure_values(obj))
        return isinstance(obj, FOREIGN)

    def _reduce_link(self, link: chainer.Link) -> tuple[Any, ...]:
        # Not the link's own __reduce__: Sequential's refuses lambdas.
        state = link.__getstate__() if hasattr(link, "__getstate__") else vars(link)
        if self._given_links and id(link) in self._given_links:
            return _emptied, (_Shared(self._given_links[id(link)]),), state
        return copyreg._reconstructor, (type(link), object, None), state  # type: ignore[attr-defined]

    def _reduce_variable(self, variable: chainer.Variable) -> tuple[Any, ...]:
        is_member = id(variable) in self._packer.numbers
        if not is_member and variable.creator_node is not None:
            leaves = graphs.leaves(variable.node)
            is_from_weights = any(id(leaf) in self._packer.numbers for leaf in leaves)
            value = chainer.Variable(variable.raw_array, layout=variable.layout)
            return guards.severed if is_from_weights else _same, (value,)
        state = {k: v for k, v in vars(variable).items() if k not in VARIABLES_OWN}
        if variable.raw_array is None and "initializer" in vars(variable):
            state["initializer"] = variable.initializer  # later it may hold a copy of the weights
        arguments = (
            type(variable),
            None if is_member else variable.raw_array,
            self._packer.device if is_member else variable.device,
            variable.name,
            variable.requires_grad,
            variable.layout,
        )
        return _new_variable, arguments, state


class _Unpickler(pickle.Unpickler):
    def __init__(self, packed: Packed, device: Device, members: Members | None) -> None:
        super().__init__(io.BytesIO(packed.data))
        self._tables = {"shared": packed.shared, "device": [device], "mixed16": [chainer.mixed16]}
        if members is not None:
            self._tables.update(link=members.links, variable=members.variables)

    def persistent_load(self, number: tuple[str, int]) -> Any:
        table, index = number
        return self._tables[table][index]


def _new_variable(
    kind: type[chainer.Variable], array: Any, device: Device, name: str, grad: bool, layout: Any
) -> chainer.Variable:
    variable = object.__new__(kind)
    array = None if array is None else device.send(array)
    variable._init_impl(array, device, name, None, True, grad, False, None, layout)
    if isinstance(variable, chainer.Parameter):
        variable._initial_device = device
        variable.update_rule = chainer.UpdateRule()  # never run; it carries `enabled`
    return variable


def _rebind(function: types.FunctionType, values: list[Any]) -> types.FunctionType:
    cells = tuple(map(types.CellType, values))
    rebound = types.FunctionType(
        function.__code__, function.__globals__, function.__name__, function.__defaults__, cells
    )
    rebound.__kwdefaults__ = function.__kwdefaults__
    return rebound


def _bind(function: Any, owner: Any) -> types.MethodType:
    return types.MethodType(function, owner)


def _emptied(link: chainer.Link) -> chainer.Link:
    vars(link).clear()
    return link


def _send(device: Device, array: Any) -> Any:
    return device.send(array)


def _same(obj: Any) -> Any:
    return obj
