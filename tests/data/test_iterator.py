import copy
import os
import random
import sys
import threading
import time

import chainer
import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chainer_mgpu import PrefetchIterator
from chainer_mgpu.data.prefetch import loaders
from chainer_mgpu.errors import InputError, RunError
from tests.runtime.test_spawn import ends_soon, start_script

pytestmark = pytest.mark.windows


def computed(function, size=10):
    """A data set whose class is local, so that workers need not import this module."""

    class Computed:
        def __len__(self):
            return size

        def __getitem__(self, i):
            return function(i)

    return Computed()


def noisy():
    return computed(lambda i: (i, np.random.rand(), random.random()))


def take(iterator, count):
    return [iterator.next() for _ in range(count)]


def save(iterator):
    serializer = chainer.serializers.DictionarySerializer()
    iterator.serialize(serializer)
    return {key: value.copy() for key, value in serializer.target.items()}


def load(iterator, state):
    iterator.serialize(chainer.serializers.NpzDeserializer(state))
    return iterator


def progress(it):
    return it.epoch, it.current_position, it.is_new_epoch, it.epoch_detail, it.previous_epoch_detail


@given(st.integers(1, 9), st.integers(1, 20), st.booleans())
def test_it_counts_like_the_stock_iterator(size, batch_size, repeat):
    ours = PrefetchIterator(range(size), batch_size, repeat, False, n_workers=0)
    stock = chainer.iterators.SerialIterator(range(size), batch_size, repeat, False)
    for step in range(20):
        assert progress(ours) == progress(stock)
        assert next(ours, None) == next(stock, None)
        if step == 12:
            ours.reset()
            stock.reset()


def test_each_epoch_has_every_example_in_a_new_order_with_new_draws():
    first, second = take(PrefetchIterator(noisy(), 10, n_workers=0), 2)
    orders = [[i for i, _, _ in epoch] for epoch in (first, second)]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(10))
    assert orders[0] != orders[1]
    assert len({draw for _, *draws in first + second for draw in draws}) == 40
    assert PrefetchIterator(noisy(), 10, seed=1, n_workers=0).next() != first


def test_workers_give_the_same_batches_through_saves_loads_and_resets():
    expected = take(PrefetchIterator(noisy(), 4, seed=5, n_workers=0), 9)
    with PrefetchIterator(noisy(), 4, seed=5, n_workers=3) as iterator:
        states = []
        for batch in expected:
            states.append(save(iterator))
            assert iterator.next() == batch
        assert take(load(iterator, states[2]), 7) == expected[2:]
        iterator.reset()
        assert take(iterator, 2) == expected[:2]
        iterator.batch_size = 2
        assert iterator.next() == expected[2][:2]
    for step, state in enumerate(states):
        resumed = load(PrefetchIterator(noisy(), 4, seed=99, n_workers=0), state)
        assert take(copy.copy(resumed), 9 - step) == take(resumed, 9 - step) == expected[step:]


def peeked(iterator):
    deadline = time.monotonic() + 60
    while iterator.peek() is None and time.monotonic() < deadline:
        time.sleep(0.01)
    return iterator.peek()


def test_peek_shows_the_next_batch_and_moves_nothing():
    plain = PrefetchIterator(noisy(), 4, n_workers=0)
    with PrefetchIterator(noisy(), 4, n_workers=2) as iterator:
        assert iterator.peek() is None
        first = iterator.next()
        assert first == plain.next()
        assert plain.peek() is None
        for _ in range(6):
            batch = peeked(iterator)
            assert progress(iterator) == progress(plain)
            np.testing.assert_equal(save(iterator), save(plain))
            assert copy.copy(iterator).peek() is None
            assert iterator.next() is batch
            assert batch == plain.next()
        assert peeked(iterator) is not None
        iterator.reset()
        assert iterator.peek() is None
        assert iterator.next() == first


def test_peek_neither_waits_nor_raises(tmp_path):
    go_on = tmp_path / "go on"

    def example(i):
        while i == 1 and not go_on.exists():
            time.sleep(0.01)
        return 1 / (i - 1)

    with PrefetchIterator(computed(example), 1, shuffle=False, n_workers=1) as iterator:
        assert iterator.next() == [-1]
        assert iterator.peek() is None
        go_on.touch()
        assert iterator._loaders._loaders[0].process.connection.poll(60)
        assert iterator.peek() is None
        with pytest.raises(RunError, match="Example 1 "):
            iterator.next()


@pytest.mark.parametrize("shuffle", [True, False])
def test_snapshots_pass_to_and_from_the_stock_iterator(shuffle):
    def both():
        stock = chainer.iterators.SerialIterator(range(10), 3, shuffle=shuffle)
        return [stock, PrefetchIterator(range(10), 3, shuffle=shuffle, n_workers=0)]

    for saver, loader in zip(both(), both()[::-1], strict=True):
        take(saver, 4)
        load(loader, save(saver))
        assert progress(loader) == progress(saver)
        assert take(loader, 2) == take(saver, 2)


def test_a_snapshot_of_other_data_is_refused():
    state = save(PrefetchIterator(range(10), 3, n_workers=0))
    with pytest.raises(InputError, match="had 10 examples, but this data set has 11"):
        load(PrefetchIterator(range(11), 3, n_workers=0), state)


def test_loading_in_process_leaves_the_global_generators_alone():
    np.random.seed(1)
    random.seed(1)
    take(PrefetchIterator(noisy(), 4, n_workers=0), 3)
    assert np.random.rand() == np.random.RandomState(1).rand()
    assert random.random() == random.Random(1).random()


def test_batches_stay_valid_and_writable_whatever_their_size():
    def example(i):
        image = np.full((3, 20 * (i + 1), 30), i, np.float32)
        return {"img": image, "turned": image.T, "strided": image[:, ::2], "none": image[:0]}

    with PrefetchIterator(computed(example, 24), 2, False, False, n_workers=1) as iterator:
        rows = [batch[0]["img"][0] for batch in iterator]  # a view alone must hold its memory
        iterator.reset()
        examples = [one for batch in iterator for one in batch]
    assert [np.unique(row).tolist() for row in rows] == [[i] for i in range(0, 24, 2)]
    for i, one in enumerate(examples):
        for key, array in example(i).items():
            np.testing.assert_array_equal(one[key], array, strict=True)
        one["img"] += 1


def test_shared_memory_is_reused():
    with PrefetchIterator(computed(lambda i: np.zeros(5000)), 1, n_workers=1) as iterator:
        assert len({iterator.next()[0].ctypes.data for _ in range(50)}) <= 4


@pytest.mark.parametrize("n_workers", [0, 1])
def test_a_failing_example_is_named_with_its_traceback(n_workers):
    iterator = PrefetchIterator(
        computed(lambda i: 1 / (i - 5)), 2, True, False, n_workers=n_workers
    )
    assert len(take(iterator, 2)) == 2
    with pytest.raises(RunError, match=r"(?s)Example 5 .*test_iterator\.py.*ZeroDivisionError"):
        iterator.next()
    assert iterator.current_position == 4


def test_bad_input_in_a_worker_stays_one_line():
    def example(i):
        raise InputError("a.jpg: is broken.")

    with pytest.raises(InputError, match=r"^Example 0 of the data set: a.jpg: is broken.$"):
        PrefetchIterator(computed(example), 2, shuffle=False, n_workers=1).next()


def test_a_killed_worker_is_noticed_and_the_others_are_stopped():
    iterator = PrefetchIterator(computed(lambda i: os.getpid()), 2, n_workers=2)
    victim, other = iterator.next()
    psutil.Process(victim).kill()
    with pytest.raises(RunError, match=rf"Loader 0 \(process {victim}\) ended unexpectedly"):
        take(iterator, 1000)
    assert ends_soon(other)


def test_finalize_does_not_wait_for_a_stuck_example(capfd):
    dataset = computed(lambda i: time.sleep(600) if i else os.getpid())
    iterator = PrefetchIterator(dataset, 1, shuffle=False, n_workers=1)
    (pid,) = iterator.next()
    iterator.finalize()
    assert ends_soon(pid)
    assert capfd.readouterr() == ("", "")


def test_a_script_needs_no_main_guard_and_ends_in_silence(tmp_path):
    source = """
import collections, os, sys
import chainer
import chainer_mgpu as mgpu

Row = collections.namedtuple("Row", "pid cupy dtype")
chainer.global_config.dtype = chainer.mixed16
describe = lambda i: Row(os.getpid(), sys.modules["cupy"], chainer.get_dtype().name)
iterator = mgpu.PrefetchIterator(chainer.datasets.TransformDataset([0], describe), 1, n_workers=1)
(row,) = iterator.next()
print(*row, type(row) is Row)
"""
    with start_script(tmp_path, source) as script:
        out, err = script.communicate()
    pid, *rest = out.split()
    assert (rest, err, script.returncode) == (["None", "float16", "True"], "", 0)
    assert ends_soon(int(pid))


def test_workers_read_our_data_sets_without_chainer():
    def example(i):
        import chainer_mgpu.datasets  # noqa: F401

        return "chainer" in sys.modules

    with PrefetchIterator(computed(example), 1, n_workers=1) as iterator:
        assert iterator.next() == [False]


def test_balance_gives_each_class_an_equal_share():
    labels = np.array([0] * 50 + [1] * 10)
    iterator = PrefetchIterator(range(60), 60, n_workers=0, balance=labels)
    epochs = take(iterator, 12)
    for epoch in epochs:
        counts = np.bincount(epoch, minlength=60)
        assert counts[50:].tolist() == [3] * 10
        assert sorted(counts[:50]) == [0] * 20 + [1] * 30
    assert set(np.concatenate(epochs)) == set(range(60))


@pytest.mark.parametrize(
    ("free_mb", "dataset_mb", "expected"),
    [(64000, 0, 8), (2000, 0, 3), (9000, 1000, 1), (400, 0, 0)],
)
def test_the_default_worker_count_respects_memory(monkeypatch, free_mb, dataset_mb, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(32), raising=False)
    monkeypatch.setattr(loaders, "free_memory", lambda: free_mb * 2**20)
    monkeypatch.setattr(
        "chainer_mgpu.data.prefetch.iterator.pickled_size", lambda *_: dataset_mb * 2**20
    )
    assert PrefetchIterator(range(3), 1).n_workers == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batch_size": 0}, "batch_size is 0"),
        ({"n_workers": -1}, "n_workers is -1"),
        ({"seed": None}, "seed is None"),
        ({"dataset": []}, "empty"),
        ({"dataset": [threading.Lock()]}, "Cannot send the data set"),
        ({"balance": [0]}, "one label for each of the 2"),
        ({"balance": [0, 1], "shuffle": False}, "shuffle=True"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        PrefetchIterator(**{"dataset": [1, 2], "batch_size": 1, **arguments})


def test_loaders_follow_large_edits_at_the_next_epoch_and_stay_otherwise():
    class PseudoLabelled:
        def __init__(self):
            self.labels = np.asfortranarray(np.zeros((2, 2**18)))
            self.records = [{"weight": 0} for _ in range(2000)]

        def __len__(self):
            return 2

        def __getitem__(self, i):
            return self.labels[i, -1] + self.records[i]["weight"], os.getpid()

    def epoch():
        return {batch[0] for batch in take(iterator, 2)}

    data = PseudoLabelled()
    with PrefetchIterator(data, 1, n_workers=1) as iterator:
        assert epoch() == epoch()
        data.labels += 1
        assert {value for value, _ in epoch()} == {1}
        for record in data.records:
            record["weight"] = 2
        assert {value for value, _ in epoch()} == {3}
