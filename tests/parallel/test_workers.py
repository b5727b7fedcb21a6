"""Processes are used only where they give what threads give."""

import functools
import types

import chainer
import chainer.functions as F
import numpy as np
import pytest

import chainer_mgpu as mgpu
from chainer_mgpu.parallel.workers import connections, mode_trial

from .harness import (
    TWO,
    Case,
    Net,
    assert_close,
    assert_equals_stock,
    labelled,
    make_updater,
    train,
    with_batchnorm,
)

SETTINGS = {"gain": 1.0}
SEEN = []


@pytest.fixture(autouse=True)
def processes_win_at_the_fifth_step(monkeypatch):
    monkeypatch.setattr(mode_trial, "_FIRST_TIMED_STEP", 1)
    monkeypatch.setattr(mode_trial, "_TIMED_STEPS", 3)
    monkeypatch.setattr(mode_trial, "_NEEDED_GAIN", 0)


@pytest.fixture
def started(monkeypatch):
    """Has an item for each worker process that was started."""
    found, start = [], connections.Child
    monkeypatch.setattr(connections, "Child", lambda *a, **k: found.append(1) or start(*a, **k))
    return found


class Annealed(Net):
    def __init__(self):
        super().__init__()
        self.beta = SETTINGS["gain"] = 1.0

    def predict(self, x):
        return super().predict(x) * SETTINGS["gain"] * self.beta


def anneal_at(*iterations):
    def anneal(model, optimizer, iteration):
        model.beta *= 0.99
        if iteration in iterations:
            SETTINGS["gain"] *= 0.5

    return anneal


def test_a_global_that_is_annealed_at_every_step_keeps_threads(started, tmp_path):
    case = Case(Annealed, n_steps=8, between=anneal_at(*range(8)))
    assert_equals_stock(case, "cpu,cpu", tmp_path)
    assert not started


@pytest.mark.parametrize("devices", TWO)
def test_a_global_that_changes_late_starts_the_processes_again(devices, started, tmp_path, capsys):
    assert_equals_stock(Case(Annealed, n_steps=12, between=anneal_at(10)), devices, tmp_path)
    assert len(started) == 2
    assert "threads" not in capsys.readouterr().err


def test_chosen_processes_give_way_to_a_global_that_keeps_changing(started, tmp_path, capsys):
    case = Case(Annealed, n_steps=6, between=anneal_at(*range(6)))
    assert_equals_stock(case, "cpu,cpu", tmp_path, workers="process")
    assert len(started) == 3
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "threads" in line]
    number = Annealed.predict.__code__.co_firstlineno + 1
    assert f"test_workers.py:{number} reads SETTINGS, which keeps changing" in line


class Logging(Net):
    def predict(self, x):
        SEEN.append(len(x))
        return super().predict(x)


def halve(array):
    array *= 0.5


class Fading(Net):
    def __init__(self):
        super().__init__()
        self.gain = np.ones(1, np.float32)

    def predict(self, x):
        halve(self.gain)
        return super().predict(x)


@pytest.mark.parametrize("model", [Logging, Fading])
def test_a_forward_with_effects_keeps_threads(model, started):
    with mgpu.Replicas(model(), "cpu,cpu") as replicas:
        for _ in range(7):
            replicas.backward(labelled())
    assert not started


def test_chosen_processes_are_not_disturbed_by_what_forward_writes(started):
    with mgpu.Replicas(Logging(), "cpu,cpu", workers="process", check=False) as replicas:
        for _ in range(5):
            replicas.backward(labelled())
    assert len(started) == 1


def scaled(model, gain, x, t):
    return model(x, t) * gain


def remember(model, shard):
    SEEN.extend(shard)


def test_a_later_function_with_effects_brings_threads_back(started, capsys):
    with mgpu.Replicas(model := Net(), "cpu,cpu") as replicas:
        for i in range(20):
            replicas.backward(labelled(), functools.partial(scaled, model, 1 / (i + 1)))
        assert replicas.stepper.supervisor.mode.in_processes
        SEEN.clear()
        replicas.map(remember, range(4))
    assert (sorted(SEEN), len(started)) == ([0, 1, 2, 3], 1)
    advice = 'edits SEEN. Change that or, if it does no harm, pass workers="process"'
    assert advice in capsys.readouterr().err


OPTIONS = types.SimpleNamespace(test=1.0)


def read_option(model, shard):
    return OPTIONS.test


def test_a_later_function_sees_what_has_changed_unwatched(monkeypatch):
    with mgpu.Replicas(model := Net(), "cpu,cpu", workers="process") as replicas:
        replicas.backward(labelled(), functools.partial(scaled, model, 1))
        monkeypatch.setattr(OPTIONS, "test", 2.0)
        assert replicas.map(read_option, range(2)) == [2.0, 2.0]


class Example:
    def __init__(self, x, t):
        self.x, self.t = x, t

    def encode(self):
        return self.x * SETTINGS["gain"], self.t


def encoding(batch, device):
    return chainer.dataset.concat_examples([example.encode() for example in batch], device)


def test_the_methods_of_examples_are_guarded(started):
    with mgpu.Replicas(Net(), "cpu,cpu") as replicas:
        for SETTINGS["gain"] in range(7):
            replicas.backward([Example(*pair) for pair in labelled()], converter=encoding)
    assert not started


class Noisy(chainer.Chain):
    """It has all that a worker carries from step to step, or draws."""

    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.bn = chainer.links.BatchNormalization(2)
            self.lstm = chainer.links.LSTM(None, 3)

    def forward(self, x, t):
        x = x - F.mean(x, axis=(2, 3), keepdims=True)  # rounds by the order in memory
        y = self.lstm(F.dropout(self.bn(x)) * np.random.uniform(0.5, 1))
        loss = F.softmax_cross_entropy(y, t)
        self.lstm.set_state(
            chainer.Variable(self.lstm.c.array), chainer.Variable(self.lstm.h.array)
        )
        return loss


def transposed():
    pictures = np.random.RandomState(0).rand(8, 10, 10, 2).astype(np.float32)
    return [
        (picture[1:, 1:].transpose(2, 0, 1), np.int32(i % 3)) for i, picture in enumerate(pictures)
    ]


@pytest.mark.parametrize("devices", TWO)
def test_a_switch_to_processes_changes_no_bit(devices, started, tmp_path):
    case = Case(Noisy, transposed, batch_size=8, n_steps=7)
    expected, _ = train(case, devices, tmp_path, workers="thread")
    assert_close(train(case, devices, tmp_path)[0], expected, 0)
    assert len(started) == 1


def test_processes_that_fill_a_card_give_way_and_change_no_bit(monkeypatch, tmp_path, capsys):
    case = Case(with_batchnorm, n_steps=12, ours={"micro_batch": "auto"})
    expected, _ = train(case, "cpu,cpu", tmp_path, workers="thread")
    orders, send = [], connections.ProcessConnection.send

    def send_until_full(connection, message):
        orders.append(isinstance(message, connections.Order))
        if sum(orders) == 7:
            raise MemoryError
        send(connection, message)

    monkeypatch.setattr(connections.ProcessConnection, "send", send_until_full)
    assert_close(train(case, "cpu,cpu", tmp_path)[0], expected, 0)
    assert "go back from processes to threads" in capsys.readouterr().err


def test_given_models_stay_in_threads(started):
    model = Net()
    updater = make_updater(model, "cpu,cpu", models={"main": model, "second": model.copy("copy")})
    for _ in range(7):
        updater.update()
    updater.finalize()
    assert not started


@pytest.mark.gpu(2)
@pytest.mark.parametrize(("busy_share", "n_lines"), [(1, 1), (0, 0)])
def test_waiting_cards_get_one_line(busy_share, n_lines, monkeypatch, capsys):
    monkeypatch.setattr(mode_trial, "BUSY_CARD", busy_share)
    with mgpu.Replicas(Logging(), "0,1") as replicas:
        for _ in range(7):
            replicas.backward(labelled())
    lines = [line for line in capsys.readouterr().err.splitlines() if "cards wait" in line]
    number = Logging.predict.__code__.co_firstlineno + 1
    assert [f"test_workers.py:{number} edits SEEN" in line for line in lines] == [True] * n_lines
