import collections
import functools
import itertools
import types

import numpy as np
import pytest

from chainer_mgpu._runtime import walker


class Slotted:
    __slots__ = ("__hidden", "empty")

    def __init__(self, value):
        self.__hidden = value


class Labelled(list):
    def __init__(self, value):
        self.label = value

    def method(self):
        return self.label


def with_default(value):
    return lambda given=value: given


def in_object_array(value):
    array = np.empty((2, 2), object)
    array[1, 0] = value
    return array


PLACES = {
    "name": lambda value: types.SimpleNamespace(name=value),
    "key.1": lambda value: {"key": [0, value]},
    "<(1, 2)>": lambda value: {(1, 2): value},
    "0": lambda value: collections.deque([value]),
    "2": in_object_array,
    "_Slotted__hidden": Slotted,
    "<attributes>.label": Labelled,
    "__self__.<attributes>.label": lambda value: Labelled(value).method,
    "<closure value>": lambda value: lambda: value,
    "keywords.end": lambda value: functools.partial(print, end=value),
}
FIXED_PLACES = {
    "1": lambda value: (0, value),
    "__defaults__.0": with_default,
    "args.0": lambda value: functools.partial(print, value),
}


def everything(value):
    return True


def address_of(wanted, root):
    found = walker.walk(root, everything, atoms=True)
    (address,) = [address for address, value in found if value is wanted]
    return address


@pytest.mark.parametrize("place", PLACES | FIXED_PLACES)
def test_a_value_is_found_and_replaced_at_its_address(place):
    old, new = 1.5, 2.5
    root = (PLACES | FIXED_PLACES)[place](old)
    address = address_of(old, root)
    assert walker.spell(address) == place
    assert walker.follow(root, address) is old
    holder = walker.follow(root, address[:-1])
    views = walker.views(holder)
    assert walker.put(holder, address[-1], new) == (place in PLACES)
    assert walker.follow(root, address) is (new if place in PLACES else old)
    assert any(item is new for item in itertools.chain(*views)) == (place in PLACES)


def test_there_is_no_limit_on_depth_or_length():
    wanted = root = object()
    for _ in range(2000):
        root = [root]
    assert address_of(wanted, [*[0] * 150_000, root]) == (150_000, *[0] * 2000)


def test_an_object_is_entered_once_and_only_if_wanted():
    inner = [object()]
    root = {"a": inner, "again": inner, "closed": {"b": []}, "module": np, "class": Slotted}
    root["self"] = root
    found = walker.walk(root, lambda value: value is not root["closed"])
    addresses = [walker.spell(address) for address, _ in found]
    assert addresses == ["", "a", "a.0", "again", "closed", "module", "class", "self"]


def test_a_missing_address_is_a_lookup_error():
    for step in ("missing", "empty", 3):
        with pytest.raises(LookupError):
            walker.follow(Slotted(1), [step])
