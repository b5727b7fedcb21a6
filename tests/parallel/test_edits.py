"""What the user changes between steps reaches every device, whatever its size or place."""

import time
import types

import chainer
import numpy as np
import pytest

import chainer_mgpu as mgpu
from chainer_mgpu.parallel.exchange import staging
from chainer_mgpu.parallel.model import watcher

from .harness import N_FEATURES, TWO, Case, Net, assert_equals_stock, labelled


class Slotted:
    __slots__ = ("mask",)


def nested(value, depth):
    return nested([value], depth - 1) if depth else value


def innermost(value):
    return innermost(value[0]) if isinstance(value, list) else value


def in_slot(model, mask):
    model.held = Slotted()
    model.held.mask = mask


def in_closure(model, mask):
    model.held = lambda: model and mask


# How a mask is put on the model, and how it is found again.
PLACES = {
    "attribute": (lambda m, mask: setattr(m, "held", mask), lambda m: m.held),
    "deep": (lambda m, mask: setattr(m, "held", nested(mask, 9)), lambda m: innermost(m.held)),
    "long list": (
        lambda m, mask: setattr(m, "held", [*[0] * 110_000, mask]),
        lambda m: m.held[-1],
    ),
    "object": (
        lambda m, mask: setattr(m, "held", types.SimpleNamespace(_mask=mask)),
        lambda m: m.held._mask,
    ),
    "slot": (in_slot, lambda m: m.held.mask),
    "closure": (in_closure, lambda m: m.held()),
    "on a parameter": (lambda m, mask: setattr(m.l1.W, "mask", mask), lambda m: m.l1.W.mask),
}


@pytest.mark.parametrize("devices", TWO)
@pytest.mark.parametrize("place", PLACES)
def test_a_large_mask_is_edited_in_place(place, devices, tmp_path):
    put, find = PLACES[place]

    class Masked(Net):
        is_masked = False

        def predict(self, x):
            return super().predict(x * find(self)[-N_FEATURES:] if self.is_masked else x)

    def edit(model, optimizer, iteration):
        if iteration == 1:
            put(model, model.xp.ones(300_000, np.float32))
            model.is_masked = True
        else:
            find(model)[-iteration] = 0

    assert_equals_stock(Case(Masked, between=edit), devices, tmp_path)


class Accumulating(Net):
    def predict(self, x):
        self.n_seen += len(x)
        return super().predict(x)


def n_seen(model, shard):
    return int(model.n_seen)


@pytest.mark.parametrize("devices", TWO)
def test_what_forward_writes_in_place_is_no_edit(devices):
    model = Accumulating()
    with mgpu.Replicas(model, devices, shares=(3, 1), check=False) as replicas:
        with replicas.devices[0].create_context():
            model.n_seen = model.xp.zeros((), np.int32)
        for _ in range(3):
            replicas.backward(labelled(4), shard_weight=len)
        assert replicas.map(n_seen, range(4)) == [9, 3]


def test_an_attribute_that_is_slow_to_compare_is_named(monkeypatch):
    monkeypatch.setattr(watcher, "_MANY_BYTES", 100)
    model = Net()
    model.l2.table = np.zeros(101, np.uint8)
    with pytest.warns(mgpu.MgpuWarning, match="/l2/table is large"):
        mgpu.Replicas(model, "cpu,cpu")
    mgpu.Replicas(model, "cpu")


@pytest.mark.gpu(2)
@pytest.mark.rig
def test_a_coders_default_boxes_cost_no_wait():
    import cuda_on_cpu
    from chainercv.links.model.ssd import MultiboxCoder

    waits = []
    for has_coder in (False, True):
        model = Net()
        with mgpu.Replicas(model, "0,1", overlap=False, check=False) as replicas:
            if has_coder:
                model.coder = MultiboxCoder((1,), ((2,),), (8,), (2, 4), (0.1, 0.2))
                model.coder.to_gpu(0)
            for _ in range(3):
                cuda_on_cpu.reset()
                replicas.backward(labelled())
            waits.append(cuda_on_cpu.counters()[0]["d2h_pageable_bytes"])
    assert waits == [0, 0]


def halve(batch):
    for x, _ in batch:
        x /= 2
    return batch


class Halving(mgpu.PrefetchIterator):
    def next(self):
        return halve(super().next())


class Wrapper:
    def __init__(self, *args, **kwargs):
        self._inner = mgpu.PrefetchIterator(*args, **kwargs)

    def __getattr__(self, name):
        return getattr(self._inner, name)

    def next(self):
        return halve(self._inner.next())


class Recording(Net):
    def predict(self, x):
        self.largest = float(x.max())
        time.sleep(0.05)  # so that the loader is ahead
        return super().predict(x)


@pytest.mark.gpu
@pytest.mark.parametrize("editor", ["subclass", "wrapper", "peek", "nobody"])
def test_a_batch_that_is_edited_on_its_way_is_not_stacked_before(editor, monkeypatch):
    ahead, plan = [], staging.Stage.plan

    def counting(stage, parts, is_ahead):
        ahead.append(is_ahead and bool(parts))
        return plan(stage, parts, is_ahead)

    monkeypatch.setattr(staging.Stage, "plan", counting)
    kind = {"subclass": Halving, "wrapper": Wrapper}.get(editor, mgpu.PrefetchIterator)
    iterator = kind([(np.full(4, 8, np.float32), np.int32(0)) for _ in range(9)], 1, n_workers=1)
    model, largest = Recording(), []
    updater = mgpu.ParallelUpdater(iterator, chainer.optimizers.SGD().setup(model), devices="0")
    updater.update()
    for _ in range(3):
        if editor == "peek":
            while (batch := iterator.peek()) is None:
                time.sleep(0.01)
            halve(batch)
        updater.update()
        largest.append(model.largest)
    updater.finalize()
    assert largest == [8 if editor == "nobody" else 4] * 3
    assert any(ahead) or editor != "nobody"
