"""The exchange that runs beside forward and backward, with a bucket for nearly every array."""

import copy
import threading

import chainer
import chainer.functions as F
import numpy as np
import pytest
from chainer.dataset import concat_examples

import chainer_mgpu as mgpu
from chainer_mgpu.parallel.exchange import reducer, staging

from .cases import CASES
from .harness import (
    TWO,
    UNPROBED,
    Case,
    Net,
    assert_close,
    assert_equals_stock,
    labelled,
    make_updater,
    state_of,
    train,
    with_batchnorm,
)
from .test_equality import Noisy

pytestmark = pytest.mark.usefixtures("small_buckets")


class Forgetting(Net):
    def predict(self, x):
        return self.l3(F.forget(lambda h: F.tanh(self.l2(h)), self.l1(x)))


class ForgettingAndNot(Net):
    """The hidden use of ``l2`` adds to its gradient after the graph's last use of it."""

    def predict(self, x):
        return self.l3(F.tanh(self.l2(F.forget(lambda h: F.tanh(self.l2(h)), self.l1(x)))))


class ReadsArrays(Net):
    """Reads the last layer's weights first, and not through a function."""

    def predict(self, x):
        return super().predict(x * self.l3.W.array.sum())


class SumsLazily(Net):
    def predict(self, x):
        with chainer.using_config("lazy_grad_sum", True):
            return self.l3(self.l2(F.tanh(self.l2(self.l1(x)))))


@pytest.mark.parametrize("devices", TWO)
@pytest.mark.parametrize("model", [Forgetting, ForgettingAndNot, ReadsArrays, SumsLazily])
def test_unusual_ways_to_a_weight_or_a_gradient(model, devices, tmp_path):
    assert_equals_stock(Case(model, between=CASES["edited weights"].between), devices, tmp_path)


@pytest.mark.parametrize("devices", TWO)
def test_the_same_bits_with_and_without_it(devices, tmp_path):
    expected, _ = train(Case(Noisy), devices, tmp_path, overlap=False)
    for workers in ("thread", "process"):
        assert_close(train(Case(Noisy), devices, tmp_path, workers=workers)[0], expected, 0)


class InBackward(chainer.FunctionNode):
    def __init__(self, action):
        self.action = action

    def forward(self, inputs):
        return inputs

    def backward(self, indexes, gradients):
        self.action()
        return gradients


def acting_in_backward(action):
    """A model that calls ``action(n_examples)`` when only its first layer is left to do."""
    model = with_batchnorm()
    model.predictor.insert(1, lambda h: InBackward(lambda: action(len(h))).apply((h,))[0])
    return model


@pytest.fixture
def first_sum(monkeypatch):
    """Set once a bucket has been added up."""
    event, add = threading.Event(), reducer.Reducer._add

    def add_and_tell(*arguments):
        add(*arguments)
        event.set()

    monkeypatch.setattr(reducer.Reducer, "_add", add_and_tell)
    return event


@pytest.mark.parametrize("overlap", [True, False])
def test_a_bucket_is_added_up_before_backward_ends(overlap, first_sum):
    seen = []
    model = acting_in_backward(lambda n: seen.append(first_sum.wait(30 if overlap else 0)))
    with mgpu.Replicas(
        model, "cpu,cpu", overlap=overlap, check=False, sync_batchnorm=False
    ) as replicas:
        replicas.backward(labelled(5), shard_weight=len)
    assert seen == [overlap, overlap]


@pytest.mark.parametrize("devices", TWO)
@pytest.mark.parametrize("workers", ["thread", "process"])
@pytest.mark.parametrize("replica", [0, 1])
def test_a_failure_with_buckets_in_flight_changes_nothing(devices, workers, replica):
    def fail(n_examples):
        if n_examples == 3 - replica:
            raise ValueError("boom")

    threads = set(threading.enumerate())
    model = acting_in_backward(fail)
    before = state_of(model)
    updater = make_updater(model, devices, batch_size=5, workers=workers, **UNPROBED)
    with pytest.raises(mgpu.RunError, match="boom") as caught:
        updater.update()
    assert caught.value.location.replica == replica
    assert_close(state_of(model), before, 0)
    assert set(threading.enumerate()) <= threads


@pytest.mark.parametrize("devices", TWO)
@pytest.mark.parametrize("full_at", [4, 3])
def test_a_card_that_fills_up_with_buckets_in_flight_takes_the_step_again(devices, full_at):
    def fill(n_examples):
        if n_examples == full_at:
            raise MemoryError

    def train_with(micro_batch):
        np.random.seed(0)
        model = acting_in_backward(fill)
        options = {"micro_batch": micro_batch, "sync_batchnorm": False, **UNPROBED}
        updater = make_updater(model, devices, batch_size=7, **options)
        for _ in range(2):
            updater.update()
        updater.finalize()
        return state_of(model)

    with pytest.warns(UserWarning, match="one sample"):
        assert_close(train_with("auto"), train_with(2), 0)


@pytest.mark.parametrize("devices", TWO)
def test_a_failure_of_the_exchange_thread_ends_the_step(devices, monkeypatch):
    monkeypatch.setattr(reducer.Reducer, "_add", lambda *_: 1 / 0)
    with pytest.raises(mgpu.RunError, match=r"Replica 0 .*ZeroDivisionError"):
        make_updater(Net(), devices).update()


class Peeking(chainer.iterators.SerialIterator):
    """Shows its next batch, or at some steps another."""

    def _final_batch(self):
        if self.current_position % 3 == 1:
            return self.dataset[: self.batch_size]
        return next(copy.copy(self))


@pytest.mark.gpu(2)
@pytest.mark.parametrize("workers", ["thread", "process"])
def test_batches_that_are_stacked_ahead_or_grow_are_the_right_ones(workers, monkeypatch):
    n_stacked, stack = [], staging._stack
    monkeypatch.setattr(staging, "_stack", lambda *a: n_stacked.append(1) or stack(*a))
    model = Net()
    reference = copy.deepcopy(model)
    ours, theirs = (Peeking(labelled(), 2, shuffle=False) for _ in range(2))
    optimizer, stock = (chainer.optimizers.SGD(0.1).setup(m) for m in (model, reference))
    updater = mgpu.ParallelUpdater(ours, optimizer, devices="1,0", workers=workers)
    counts = []
    for ours.batch_size in (2, 2, 2, 2, 20, 3):
        theirs.batch_size = ours.batch_size
        n_stacked.clear()
        updater.update()
        counts.append(len(n_stacked))
        stock.update(reference, *concat_examples(theirs.next()))
    updater.finalize()
    assert_close(state_of(model), state_of(reference))
    assert counts == [8, 4, 8, 4, 8, 8]  # two columns for two cards: ahead, and again if wrong


@pytest.mark.parametrize("devices", TWO)
def test_a_type_error_is_found_after_steps_that_passed(devices):
    data = labelled(16) + [(x.astype("d"), t) for x, t in labelled(8)]
    updater = make_updater(Net(), devices, data)
    updater.update()
    updater.update()
    with pytest.raises(mgpu.RunError, match="InvalidType"):
        updater.update()


def test_types_are_checked_once_for_each_shape(monkeypatch):
    checked, kind = [], type(F.tanh(chainer.Variable(np.ones(1))).creator)
    monkeypatch.setattr(kind, "check_type_forward", lambda _, types: checked.append(types[0].shape))
    with mgpu.Replicas(Net(), "cpu") as replicas:
        for n_examples in (3, 3, 4, 4):
            replicas.backward(labelled(n_examples))
    assert checked == [(3, 5), (3, 5), (4, 5), (4, 5)]
