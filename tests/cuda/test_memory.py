"""A card that would spill into RAM, as on Windows, gives an error with the fix instead."""

import collections
import gc
import shutil

import chainer
import chainer.functions as F
import numpy as np
import pytest
from chainer.backends import cuda

import chainer_mgpu as mgpu
from chainer_mgpu._cuda import memory
from chainer_mgpu.inference import Classifier
from tests.inference.conftest import FROZEN
from tests.launch.commands import run_body

pytestmark = pytest.mark.gpu
ROOM = 16 << 20


def pool():
    return cuda.cupy.get_default_memory_pool()


def limit_of(card):
    with cuda.Device(card):
        return pool().get_limit()


@pytest.fixture
def spilling_card(monkeypatch):
    """It reports that ROOM bytes are free, and allocations beyond them still succeed."""
    gc.collect()
    monkeypatch.setattr(memory, "_n_users", collections.Counter())  # earlier tests' open replicas
    pool().set_limit(size=0)
    pool().free_all_blocks()
    size = pool().total_bytes() + ROOM

    def memory_info():
        return max(size - pool().total_bytes(), 0), size

    monkeypatch.setattr(cuda.cupy.cuda.runtime, "memGetInfo", memory_info)
    return size


class Wide(chainer.Chain):
    """Each example takes 32 KiB in each of its arrays."""

    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.fc = chainer.links.Linear(2, 8192)

    def forward(self, x):
        return F.mean(F.tanh(self.fc(x)))


def examples(count):
    return list(np.ones((count, 2), np.float32))


def test_a_step_that_does_not_fit_names_the_card_and_the_fix(spilling_card):
    cuda.cupy.empty(8 * ROOM, np.uint8)  # it has spilled already, and stays in the pool
    with mgpu.Replicas(Wide(), "0") as replicas:
        replicas.backward(examples(8))
        with pytest.raises(mgpu.RunError, match=r"GPU 0.*ran out of memory.*micro_batch"):
            replicas.backward(examples(1024))
    assert pool().total_bytes() <= spilling_card
    assert limit_of(0) == 0


def test_an_evaluation_that_does_not_fit(spilling_card):
    batches = chainer.iterators.SerialIterator(examples(1024), 1024, repeat=False)
    with pytest.raises(mgpu.RunError, match="ran out of memory"):
        mgpu.Evaluator(batches, Wide(), devices="0")()
    assert limit_of(0) == 0


def test_a_prediction_that_does_not_fit(spilling_card, tmp_path):
    shutil.unpack_archive(FROZEN / "classifier.tar.xz", tmp_path)
    classifier = Classifier.load(tmp_path / "out", device=0)
    picture = np.zeros((8, 8, 3), np.uint8)
    classifier.predict(picture)
    pool().free_all_blocks()
    ballast = cuda.cupy.empty(ROOM, np.uint8)  # noqa: F841
    with pytest.raises(mgpu.RunError, match=r'GPU 0.*ran out of memory.*device="cpu"'):
        classifier.predict([picture] * 32)
    assert limit_of(0) == 0


def share_of_the_card(model, shard):
    return pool().get_limit() / cuda.Device().mem_info[1]


@pytest.mark.gpu(2)
@pytest.mark.parametrize("workers", ["thread", "process"])
def test_every_replica_has_a_limit(workers):
    with mgpu.Replicas(Wide(), "1,0", workers=workers) as replicas:
        assert all(0 < share <= 0.92 for share in replicas.map(share_of_the_card, range(2)))


@pytest.mark.filterwarnings("ignore:2 replicas share")
def test_the_last_user_of_a_card_lifts_the_limit(spilling_card):
    first, second = mgpu.Replicas(Wide(), "0,0"), mgpu.Replicas(Wide(), "0")
    first.backward(examples(2))
    second.backward(examples(2))
    first.close()
    assert limit_of(0) == int(0.92 * spilling_card)
    second.close()
    assert limit_of(0) == 0


@pytest.mark.parametrize("is_set_first", [True, False])
def test_a_users_own_limit_stays(is_set_first):
    try:
        with mgpu.Replicas(Wide(), "0") as replicas:
            if not is_set_first:
                replicas.backward(examples(2))
            pool().set_limit(size=3 << 30)
            replicas.backward(examples(2))
        assert limit_of(0) == 3 << 30
    finally:
        pool().set_limit(size=0)


def test_a_script_without_a_trainer_has_a_limit(tmp_path):
    body = "import cupy; print(cupy.get_default_memory_pool().get_limit() > 0)"
    assert run_body(tmp_path, body, devices="0").stdout.strip() == "True"
