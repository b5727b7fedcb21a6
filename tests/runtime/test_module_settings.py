"""A child process sees what the script has set in imported modules."""

import functools
import importlib
import sys
import threading
import types

import chainer
import chainer.functions as F
import numpy as np
import pytest
from PIL import ImageFile

import chainer_mgpu as mgpu
from chainer_mgpu._runtime import module_settings

CONFIG = """
import threading

SCALE = 1
table = {"gain": 1}
with_lock = {"gain": 1, "lock": threading.Lock()}
weights = None
kind = None
UNSET = object()

class Options:
    size = 1

Options.usual = Options()  # pickling it adds an attribute to the class

def activation(x):
    return "stock"
"""
USER = """
import chainer.functions as F
from PIL import ImageFile

import own_config
from own_config import UNSET, table

DOUBLE = 2 * own_config.SCALE

class Kind:
    name = "kind"

class Seen:
    def __len__(self):
        return 1

    def __getitem__(self, i, scale=own_config.SCALE, unset=UNSET):
        import own_late
        return {
            "number": own_config.SCALE,
            "taken at import": (DOUBLE, scale),
            "edited in place": table["gain"],
            "beside a lock": own_config.with_lock["gain"],
            "array": own_config.weights.tolist(),
            "class of the importer": own_config.kind is Kind,
            "class attribute": own_config.Options.size,
            "function": own_config.activation(0),
            "new name": own_config.added,
            "identity": unset is UNSET is own_config.UNSET,
            "imported on use": own_late.RATE,
            "option of a library": ImageFile.LOAD_TRUNCATED_IMAGES,
            "patch of a library": F.relu(0),
        }
"""


@pytest.fixture
def modules(tmp_path, monkeypatch):
    texts = {"own_config": CONFIG, "own_user": USER, "own_late": "RATE = 1"}
    for name, text in texts.items():
        (tmp_path / f"{name}.py").write_text(text, encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    yield [importlib.import_module(name) for name in texts]
    for name in texts:
        del sys.modules[name]


def first_example(model, shard):
    return shard[0][0]


@pytest.mark.windows
def test_loaders_and_workers_see_them(modules, monkeypatch):
    config, user, late = modules
    config.SCALE, config.added, config.weights, config.kind = 5, 6, np.arange(2), user.Kind
    config.table["gain"] = config.with_lock["gain"] = config.Options.size = late.RATE = 7
    config.activation, config.lock = lambda x: "own", threading.Lock()
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    monkeypatch.setattr(F, "relu", functools.wraps(F.relu)(lambda x: "patched"))
    expected = {
        "number": 5,
        "taken at import": (2, 1),
        "edited in place": 7,
        "beside a lock": 7,
        "array": [0, 1],
        "class of the importer": True,
        "class attribute": 7,
        "function": "own",
        "new name": 6,
        "identity": True,
        "imported on use": 7,
        "option of a library": True,
        "patch of a library": "patched",
    }
    with mgpu.PrefetchIterator(user.Seen(), 1, n_workers=1) as iterator:
        assert iterator.next() == [expected]
    with mgpu.Replicas(chainer.Link(), "cpu,cpu", workers="process") as replicas:
        assert replicas.map(first_example, [user.Seen()] * 2) == [expected] * 2


def test_packages_of_another_environment_are_not_the_users(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    for name, folder in (("borrowed", tmp_path / "site-packages"), ("own", tmp_path)):
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
        sys.modules[name].__file__ = str(folder / f"{name}.py")
    assert module_settings.libraries() & {"borrowed", "own"} == {"borrowed"}


def test_parts_that_point_back_to_a_locked_holder_are_pickled_a_few_times():
    visits = []

    class Part:
        def __reduce__(self):
            visits.append(self)
            return dict, (vars(self),)

    holder = types.SimpleNamespace(parts=[Part() for _ in range(50)], lock=threading.Lock())
    for number, part in enumerate(holder.parts):
        part.holder, part.number = holder, number
    found = dict(module_settings._pickles((), holder))
    assert list(found) == [("parts", number, "number") for number in range(50)]
    assert len(visits) <= 200
