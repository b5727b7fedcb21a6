"""What a warm step costs on the bus and in memory, from the counters of cuda-on-cpu."""

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest

from chainer_mgpu import MgpuWarning
from chainer_mgpu._cuda import memory
from chainer_mgpu.parallel.exchange import buckets
from chainer_mgpu.parallel.update import fused

from .cases import CASES
from .harness import assert_equals_stock, make_updater

pytestmark = [pytest.mark.gpu(4), pytest.mark.rig]
WIDTH = 70
BATCH = [(np.ones(WIDTH, np.float32), np.int32(0))] * 8


def deep(n_layers):
    layers = (L.Linear(WIDTH, WIDTH, initialW=np.eye(WIDTH) / 2) for _ in range(n_layers))
    return L.Classifier(chainer.Sequential(*layers))


def warm_counters(updater):
    import cuda_on_cpu

    for _ in range(5):  # the fourth is recorded
        updater.update()
    cuda_on_cpu.reset()
    updater.update()
    counters = cuda_on_cpu.counters()
    updater.finalize()
    return counters


@pytest.mark.parametrize(("devices", "n_layers"), [("1,0", 200), ("0,1,2,3", 20)])
@pytest.mark.parametrize("replay", [False, "auto"])
def test_bytes_and_copies(devices, n_layers, replay):
    model, n = deep(n_layers), len(devices.split(","))
    counters = warm_counters(make_updater(model, devices, BATCH, replay=replay)).values()
    total = {key: sum(device[key] for device in counters) for key in next(iter(counters))}
    batch_bytes, loss_bytes = (
        sum(x.nbytes + t.nbytes for x, t in BATCH),
        n * 3 * 4,
    )  # accuracy, count
    moved = total["h2d_pinned_bytes"] + total["d2h_pinned_bytes"]
    assert moved == (3 * n - 2) * 4 * model.count_params() + batch_bytes + loss_bytes
    assert total["h2d_pinned_copies"] + total["d2h_pinned_copies"] == 6 * n - 2
    for unwanted in ("h2d_pageable_bytes", "d2h_pageable_bytes", "peer_bytes", "mallocs"):
        assert total[unwanted] == 0, unwanted
    assert total["pinned_allocs"] == 0


@pytest.mark.parametrize("overlap", [False, True])
def test_at_most_one_wait_for_each_bucket_and_direction_plus_one(overlap, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 2 * 4 * (WIDTH + 1) * WIDTH)
    counters = warm_counters(make_updater(deep(6), "1,0", BATCH, overlap=overlap, replay=False))
    replayed = warm_counters(make_updater(deep(6), "1,0", BATCH, overlap=overlap))
    assert all(replayed[card]["sync_calls"] == counters[card]["sync_calls"] for card in (0, 1))
    assert 0 < counters[1]["blocking_syncs"] <= 2 * 3 + 1
    assert 0 < counters[0]["blocking_syncs"] <= 3 + 1
    assert (counters[0]["event_waits"] > 0) == overlap


@pytest.mark.parametrize("name", ["overlap", "micro-batches", "branch", "batchnorm"])
def test_many_small_buckets_give_the_same_step(name, monkeypatch, tmp_path):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 64)
    assert_equals_stock(CASES[name], "2,0,1", tmp_path, overlap=True)


def test_the_update_launches_by_kind_of_parameter_not_by_their_number():
    import cuda_on_cpu

    optimizer = chainer.optimizers.MomentumSGD()
    updater = make_updater(deep(20), "0", BATCH, optimizer=optimizer)
    optimizer.add_hook(chainer.optimizer_hooks.WeightDecay(0.1))
    warm_counters(updater)
    kernels = cuda_on_cpu.kernel_counts(0)
    assert (kernels["momentum_sgd"], kernels["weight_decay"]) == (1, 1)


class Large(chainer.ChainList):
    def __init__(self):
        super().__init__(*(L.Linear(WIDTH, 2000) for _ in range(6)))

    def forward(self, x, t):
        return sum(F.mean(link(x)) for link in self)


@pytest.mark.parametrize(
    ("micro_batch", "is_fused", "allowed"), [(None, False, 2), (2, False, 3), (None, True, 2 + 3)]
)
def test_memory_above_standard_updater(micro_batch, is_fused, allowed, monkeypatch):
    import cupy

    if not is_fused:
        monkeypatch.setattr(fused, "_MAX_GPU_ELEMENTS", 0)

    def pool_bytes(gpus):
        held = []
        for gpu in gpus:
            with cupy.cuda.Device(gpu):
                held.append(cupy.get_default_memory_pool().total_bytes())
        return np.array(held)

    def peak_bytes(make, gpus):
        memory.release([chainer.get_device(gpu) for gpu in gpus])
        before, updater = pool_bytes(gpus), make()
        for _ in range(5):
            updater.update()
        peak = pool_bytes(gpus) - before  # the pool shrinks only after the probe
        updater.finalize()
        return peak

    def stock_updater():
        optimizer = chainer.optimizers.MomentumSGD().setup(Large())
        iterator = chainer.iterators.SerialIterator(BATCH, 4)
        return chainer.training.StandardUpdater(iterator, optimizer, device=2)

    def our_updater():
        optimizer = chainer.optimizers.MomentumSGD()
        options = {"micro_batch": micro_batch, "replay": False}  # which takes only spare memory
        return make_updater(Large(), "0,1", BATCH, 8, optimizer, **options)

    (stock,), ours = peak_bytes(stock_updater, [2]), peak_bytes(our_updater, [0, 1])
    assert max(ours) - stock <= allowed * 4 * Large().count_params()


def test_training_goes_on_when_memory_cannot_be_pinned(monkeypatch, tmp_path):
    import cuda_on_cpu

    pin = buckets.HostBuckets.pin

    def pin_nothing(self, device):  # CUDA refuses an empty range
        self._bytes = self._bytes[:0]
        pin(self, device)

    monkeypatch.setattr(buckets.HostBuckets, "pin", pin_nothing)
    with pytest.warns(MgpuWarning, match="Cannot pin"):
        assert_equals_stock(CASES["batchnorm"], "0,1", tmp_path)
    assert cuda_on_cpu.counters()[1]["h2d_pageable_bytes"] > 0


def test_a_copy_may_get_memory_that_the_users_own_kernels_still_use(small_buckets, tmp_path):
    import cupy

    with cupy.cuda.Device(1):
        cupy.get_default_memory_pool().free_all_blocks()
        cupy.ones(1 << 16, np.float32)  # back in the pool, with nothing waiting for its kernel
    assert_equals_stock(CASES["batchnorm"], "0,1", tmp_path)
