"""The way that a step takes, what it says, and all that a step does besides its loss."""

import copy
import dataclasses
import random

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest
from chainer import training
from chainer.backends import cuda
from chainer.dataset import concat_examples
from chainer.iterators import SerialIterator

import chainer_mgpu as mgpu

from .cases import IgnoresLabels, InOrder
from .harness import (
    TWO,
    UNPROBED,
    Case,
    Net,
    assert_close,
    assert_equals_stock,
    host,
    labelled,
    make_updater,
    state_of,
    train,
    with_batchnorm,
)

OUTSIDE = np.random.RandomState(0)


class Summed(Net):
    def forward(self, x, t):
        y = self.predict(x)
        loss = F.sum(F.softmax_cross_entropy(y, t, reduce="no"))
        chainer.report({"loss": loss, "accuracy": F.accuracy(y, t)}, self)
        return loss


class Coupled(Net):
    def predict(self, x):
        return super().predict(x - F.mean(x, axis=0))


def with_noise(kind, noise):
    class Noisy(kind):
        def predict(self, x):
            return super().predict(noise(self, x))

    model = Noisy()
    model.rng = np.random.default_rng(0)
    return model


NOISES = {
    "dropout": lambda model, x: F.dropout(x, 0.7),
    "gaussian": lambda model, x: F.gaussian(x, x * 0 - 1),
    "the model's": lambda model, x: x + model.xp.asarray(model.rng.normal(size=x.shape), "f"),
    "one number": lambda model, x: chainer.Variable(x) * random.uniform(0.5, 1),
}


def lines(capsys, model, devices, data=None, micro_batch=None, **loss):
    with mgpu.Replicas(model, devices, micro_batch=micro_batch) as replicas:
        for _ in range(3):
            replicas.backward(data or labelled(16), **loss)
    return capsys.readouterr().err.splitlines()


@pytest.mark.parametrize("devices", TWO)
@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize(
    ("kind", "words"),
    [(Net, "the loss is a mean"), (Summed, "the loss is a sum"), (Coupled, "couples examples")],
)
def test_one_line_gives_the_way_whatever_the_noise(kind, words, noise, devices, capsys):
    (line,) = lines(capsys, with_noise(kind, NOISES[noise]), devices)
    assert words in line


@pytest.mark.parametrize(("kind", "words"), [(Net, "is a mean"), (Summed, "is a sum")])
def test_noise_that_cannot_be_held_still_leaves_the_loss_divided(kind, words, capsys):
    model = with_noise(kind, lambda _, x: x + OUTSIDE.randn(*x.shape).astype("f") / 5)
    (line,) = lines(capsys, model, "cpu,cpu")
    assert words in line


class OverTime(Net):
    def forward(self, x, t):
        return super().forward(F.mean(x, axis=1), t)


def sequences():
    """The first batch has one length, and so no padding."""
    rows = enumerate(labelled())
    return InOrder((np.tile(x, (1 + i // 7 * (i % 7), 1)), t) for i, (x, t) in rows)


@chainer.dataset.converter()
def padded(batch, device):
    return concat_examples(batch, device, padding=0)


class FixedBatch(Net):
    def predict(self, x):
        return super().predict(F.reshape(x, (7, 4)))


class MeanOfChosen(Net):
    """A shard of the second batch has nothing to take the mean of."""

    def forward(self, x, t):
        return F.mean(self.predict(x)[t > 0] ** 2)


def chosen_in_front():
    return InOrder((x, np.int32(i < 9 or i > 13)) for i, (x, _) in enumerate(labelled()))


class LearnedWeight(IgnoresLabels):
    """The count lies below a product with a trained value."""

    def forward(self, x, t):
        return F.exp(F.sum(self.l3.b)) * F.softmax_cross_entropy(self.predict(x), t, ignore_label=0)


class Centred(Net):
    def __init__(self, lazy):
        super().__init__(lazy)
        self.add_persistent("is_set", False)

    def predict(self, x):
        if not self.is_set:
            mean = (self.l1(x) - self.l1.b).array.mean(axis=0)
            self.l1.b.array[...], self.is_set = -mean, True
        return super().predict(x)


class Remembering(Net):
    def __init__(self, first_step=0):
        super().__init__()
        self.first_step, self.n_steps = first_step, 0
        self.add_persistent("bank", np.zeros((23, 3), "f"))

    def forward(self, x, t, row):
        y = self.predict(x)
        loss = F.softmax_cross_entropy(y, t) + F.mean_squared_error(y, self.bank[row])
        if self.n_steps >= self.first_step:
            self.bank[row] = y.array
        return loss


def count_steps(model, optimizer, iteration):
    model.n_steps = iteration


def numbered():
    return [(x, t, np.int32(i)) for i, (x, t) in enumerate(labelled())]


class RunningMean(Net):
    def __init__(self):
        super().__init__()
        self.add_persistent("mean", np.zeros(4, "f"))

    def predict(self, x):
        y = super().predict(x - self.mean)
        self.mean += 0.1 * (x.mean(axis=0) - self.mean)
        return y


class CountsCalls(IgnoresLabels):
    """Every step takes two attempts."""

    def forward(self, x, t):
        self.n_calls = getattr(self, "n_calls", 0) + 1
        return super().forward(x, t) / (self.n_calls + 1) + F.mean(self.predict(x))


class CarriesState(chainer.Chain):
    def __init__(self):
        super().__init__(lstm=L.LSTM(4, 3))

    def forward(self, x, t):
        y = self.lstm(x)
        self.lstm.set_state(*(chainer.Variable(v.array) for v in (self.lstm.c, self.lstm.h)))
        return F.softmax_cross_entropy(y, t, ignore_label=0) + F.mean(y)


class Reporting(Net):
    def __init__(self, values):
        super().__init__()
        self.values = values

    def forward(self, x, t):
        y = self.predict(x)
        chainer.report(self.values(y, t, self.xp), self)
        return F.softmax_cross_entropy(y, t, ignore_label=0)


def of_many_kinds(y, t, xp):
    errors = F.mean(y**2)
    hits = (y.array.argmax(axis=1) == t) & (t != 0)
    return {
        "width": y.shape[1],
        "size": len(t),
        "total": F.sum(y**2),
        "hits": float(hits.sum()),
        "by hand": hits.sum() / xp.maximum((t != 0).sum(), 1),
        "accuracy": F.accuracy(y, t, ignore_label=0),
        "rmse": F.sqrt(errors),
        "norm": xp.sqrt((y.array**2).sum()),
        "perplexity": xp.exp(errors.array),
        "psnr": -10 * xp.log10(errors.array),
        "largest": y.array.max(),
        "overlap": F.sum(F.sigmoid(y[:, 0]) * t.astype("f")) / (F.sum(F.sigmoid(y)) + 1e-7),
    }


def spread(y, t, xp):
    return {"spread": y.array.std()}


class Fresh(list):
    def __getitem__(self, i):
        return copy.deepcopy(super().__getitem__(i))


@chainer.dataset.converter()
def halving_in_place(batch, device):
    for x, _ in batch:
        x /= 2
    return concat_examples(batch, device)


def with_loss(loss, **attributes):
    """``loss`` takes the model, its logits and the labels."""

    class Own(Net):
        def forward(self, x, t):
            return loss(self, self.predict(x), t)

    def make():
        model = Own()
        vars(model).update(copy.deepcopy(attributes))
        return model

    return make


def free_bits(self, y, t):
    """Its parts add up for as long as all of them lie above the floor."""
    sizes = F.mean(y**2, axis=0)
    return F.sum(F.maximum(sizes, self.xp.full(3, 1e-3, "f")))


def against_a_baseline(self, y, t):
    losses = F.softmax_cross_entropy(y, t, reduce="no")
    loss = F.mean(losses * (losses.array - self.baseline))
    self.baseline = float(losses.array.mean())
    return loss


def by_examples_seen(self, y, t):
    self.n_seen += len(t)
    return F.softmax_cross_entropy(y, t) * self.n_seen / 40


TERMS = []


def through_a_global(self, y, t):
    TERMS.clear()
    TERMS.append(F.mean(y**2))
    return F.softmax_cross_entropy(y, t) + sum(TERMS)


def warmed_up(self, y, t):
    return F.softmax_cross_entropy(y - self.n_steps / 4 * F.mean(y, axis=0), t)


def hardest_later(self, y, t):
    losses = F.softmax_cross_entropy(y, t, reduce="no")
    n_kept = len(t) if self.n_steps < 1 else (len(t) + 1) // 2
    return F.mean(losses[self.xp.argsort(-losses.array)[:n_kept]])


def balanced(self, y, t):
    """Each class of the batch weighs the same."""
    if t.ndim == 2:
        t = t.argmax(axis=1)
    counts = (t[:, None] == self.xp.arange(3)).sum(axis=0)
    weights = len(t) / (counts > 0).sum() / self.xp.maximum(counts, 1)
    return F.softmax_cross_entropy(y, t, class_weight=weights.astype("f"))


def balancing(labels, batch_size, encode=np.int32):
    """``labels`` are those of the first batch."""

    def data():
        rows = labelled(4 * batch_size)
        rows[:batch_size] = [(x, int(t)) for (x, _), t in zip(rows, labels, strict=False)]
        return InOrder((x, encode(t)) for x, t in rows)

    return Case(with_loss(balanced), data, batch_size, way=WHOLE)


def over_a_bare_count(self, y, t):
    """It is 0 / 0 for the first example alone, but for no shard."""
    mask = (t > 0).astype("f")
    return F.sum(F.sum(y**2, axis=1) * mask) / mask.sum()


def all_but_the_first():
    return InOrder((x, np.int32(i > 0)) for i, (x, _) in enumerate(labelled(64)))


WHOLE = "divided network"
CASES = {
    "coupled": Case(Coupled, way=WHOLE),
    "coupled, a shard of one": Case(Coupled, batch_size=2, way=WHOLE),
    "coupled, check=False": Case(Coupled, ours={"check": False}, way=WHOLE),
    "summed, check=False": Case(Summed, ours={"check": False}),
    "padding comes later": Case(
        OverTime, sequences, shared=lambda _: {"converter": padded}, way=WHOLE
    ),
    "fixed batch size": Case(FixedBatch, way=WHOLE),
    "mean of nothing": Case(MeanOfChosen, chosen_in_front, way=WHOLE),
    "count below a product": Case(LearnedWeight, chosen_in_front, way=WHOLE),
    "bias set once": Case(lambda: Centred(lazy=False)),
    "lazy bias set once": Case(lambda: Centred(lazy=True)),
    "memory bank": Case(Remembering, numbered, way=WHOLE),
    "memory bank, later": Case(lambda: Remembering(2), numbered, between=count_steps, way=WHOLE),
    "kink after a mean": Case(with_loss(free_bits), way=WHOLE),
    "baseline": Case(with_loss(against_a_baseline, baseline=0.0), way=WHOLE),
    "examples seen": Case(with_loss(by_examples_seen, n_seen=0), way=WHOLE),
    "terms in a global": Case(with_loss(through_a_global), way=WHOLE),
    "coupling from 0": Case(with_loss(warmed_up, n_steps=0), between=count_steps, way=WHOLE),
    "hardest, later": Case(with_loss(hardest_later, n_steps=0), between=count_steps, way=WHOLE),
    "balanced, one class first": balancing("0" * 8, 8),
    "balanced, one-hot": balancing("0" * 8, 8, lambda t: np.eye(3, dtype="f")[t]),
    "balanced, classes in turn": balancing("01" * 8, 16),
    "balanced, one rare example": balancing("0" * 39 + "1", 40),
    "balanced, shards of two": balancing("0101", 4),
    "bare count": Case(with_loss(over_a_bare_count), all_but_the_first, batch_size=16),
    "running mean": Case(RunningMean),
    "counter": Case(CountsCalls),
    "examples edited in place": Case(
        CountsCalls, lambda: Fresh(labelled()), shared=lambda _: {"converter": halving_in_place}
    ),
    "recurrent state": Case(CarriesState),
    "loss scale": Case(IgnoresLabels, shared=lambda _: {"loss_scale": 64}),
    "reports": Case(lambda: Reporting(of_many_kinds), batch_size=11),
    "reports in micro-batches": Case(
        lambda: Reporting(of_many_kinds), batch_size=11, ours={"micro_batch": 3}
    ),
    "report that is no mean": Case(lambda: Reporting(spread), way=WHOLE),
    "batchnorm": Case(with_batchnorm),
    "batchnorm, a shard of one": Case(with_batchnorm, batch_size=3, tolerance=1e-3),
}


@pytest.mark.parametrize("devices", TWO)
@pytest.mark.parametrize("name", CASES)
def test_equals_standard_updater(name, devices, tmp_path):
    assert_equals_stock(CASES[name], devices, tmp_path)


@pytest.mark.parametrize("devices", TWO)
def test_worker_processes_take_a_step_back(devices, tmp_path):
    assert_equals_stock(CASES["recurrent state"], devices, tmp_path, workers="process")


def test_an_idle_device_is_said_once(capsys):
    (line,) = lines(capsys, Net(), "cpu,cpu,cpu", labelled(2))
    assert line.endswith("2 leaves 1 of the 3 devices idle. Use a larger batch, or fewer devices.")
    (line,) = lines(capsys, Net(), "cpu,cpu", labelled(1))
    assert line.startswith("A batch of 1 leaves 1 of the 2 devices idle.")
    assert lines(capsys, Net(), "cpu") == []


def test_examples_that_one_device_cannot_stack_are_averaged(capsys):
    model, data = OverTime(), [(np.tile(x, (i + 1, 1)), t) for i, (x, t) in enumerate(labelled(2))]
    expected = np.mean([model(*concat_examples([own])).item() for own in data])
    with mgpu.Replicas(model, "cpu,cpu") as replicas:
        assert [replicas.backward(data) for _ in range(2)] == pytest.approx([expected] * 2)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("Each step averages over 2 devices, and differs from one device's")


def test_micro_batches_of_a_coupled_loss_keep_their_size_and_say_so(capsys):
    (line,) = lines(capsys, Coupled(), "cpu", micro_batch=4)
    assert "differs from one device's" in line
    assert "micro_batch forbids it" in line


def test_a_report_that_cannot_be_merged_leaves_micro_batches_their_exact_loss(tmp_path, capsys):
    case = Case(lambda: Reporting(spread), ours={"micro_batch": 2})
    assert_close(train(case, "cpu,cpu", tmp_path)[0], train(case, "cpu", tmp_path, stock=True)[0])
    assert 'the reported value "main/spread" is no sum' in capsys.readouterr().err


def test_an_error_that_every_way_has_is_raised_with_no_line(capsys):
    with pytest.raises(mgpu.RunError, match="ZeroDivisionError"):
        lines(capsys, with_noise(Net, lambda *_: 1 / 0), "cpu,cpu")
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("devices", TWO)
def test_the_probe_runs_once_and_takes_no_more_than_a_shard_on_a_card(devices):
    passes = []

    class Spy(Summed):
        def predict(self, x):
            passes.append((len(x), self.xp is np))
            return super().predict(x)

    with mgpu.Replicas(Spy(), devices) as replicas:
        replicas.backward(labelled(12))
        assert max(passes)[0] == 6
        passes.clear()
        replicas.backward(labelled()[3:15])
        assert len(passes) == 2
    passes.clear()
    with mgpu.Replicas(Spy(), devices) as replicas:
        replicas.backward(labelled(2))
    assert {is_on_cpu for size, is_on_cpu in passes if size > 1} == {True}


@pytest.mark.parametrize("devices", TWO)
def test_the_probe_leaves_no_trace(devices):
    def train(**options):
        np.random.seed(0)
        random.seed(0)
        model = with_batchnorm()
        model.predictor.insert(1, lambda x: F.dropout(x) * (1 + random.random() + np.random.rand()))
        updater = make_updater(model, devices, **options)
        for _ in range(2):
            updater.update()
        updater.finalize()
        return state_of(model) | {"next": np.array([np.random.rand(), random.random()])}

    assert_close(train(), train(**UNPROBED), 0)


def draw(model, shard):
    return float(model.noise["of"].uniform(0, 1))


def cupy_generator(seed):
    import cupy

    return cupy.random.RandomState(seed)


@pytest.mark.parametrize(
    ("kind", "devices", "workers"),
    [
        (np.random.RandomState, "cpu,cpu", "thread"),
        (np.random.default_rng, "cpu,cpu", "process"),
        (random.Random, "cpu,cpu", "thread"),
        pytest.param(cupy_generator, "0,1", "thread", marks=pytest.mark.gpu(2)),
    ],
)
def test_a_generator_on_the_model_gives_each_device_and_call_its_own_noise(kind, devices, workers):
    def draws(workers):
        model = Net()
        np.random.seed(0 if kind is cupy_generator else None)  # else its own seed is enough
        model.noise = {"of": kind(1)}
        with mgpu.Replicas(model, devices, workers=workers) as replicas:
            return replicas.map(draw, range(2)) + replicas.map(draw, range(2))

    found = draws(workers)
    assert len(set(found)) == 4
    assert found == draws("thread")


def test_a_generator_that_the_model_shares_with_the_script_keeps_its_state():
    model = Net()
    model.noise = {"of": np.random.RandomState(1)}
    with mgpu.Replicas(model, "cpu,cpu") as replicas:
        replicas.map(draw, range(2))
    assert draw(model, None) == np.random.RandomState(1).uniform(0, 1)


def bad_batch():
    data = labelled()
    data[8][0][0] = np.nan
    return InOrder(data)


@pytest.mark.filterwarnings("ignore:Non finite", "ignore:invalid value")
@pytest.mark.parametrize("devices", TWO)
def test_a_dynamic_loss_scale_skips_a_bad_batch_as_in_chainer(devices, tmp_path):
    case = Case(data=bad_batch, n_steps=3, prepare=lambda _, optimizer: optimizer.loss_scaling())
    assert_equals_stock(case, devices, tmp_path)


@pytest.mark.filterwarnings("ignore:The gradients overflowed")
def test_a_dynamic_loss_scale_does_not_skip_for_ever(tmp_path):
    data = [(x * np.nan, t) for x, t in labelled()]
    case = Case(data=lambda: data, n_steps=11, prepare=lambda _, own: own.loss_scaling())
    with pytest.raises(mgpu.RunError, match="the loss is nan"):
        train(case, "cpu,cpu", tmp_path)


@pytest.mark.parametrize("devices", TWO)
def test_a_large_count_does_not_overflow_in_half_precision(devices, capsys):
    random = np.random.RandomState(0)
    labels = random.randint(-1, 2, (4, 200, 200)).astype("i")
    labels[:2, 40:] = -1
    data = list(zip(random.randn(4, 1, 200, 200).astype("e"), labels, strict=True))
    with chainer.using_config("dtype", chainer.mixed16):
        model = L.Classifier(
            L.Convolution2D(1, 2, 1, initialW=np.float16([1, -1]).reshape(2, 1, 1, 1))
        )
    x, t = concat_examples(data)
    reference = L.Classifier(L.Convolution2D(1, 2, 1, initialW=model.predictor.W.array.astype("f")))
    reference.cleargrads()
    reference(x.astype("f"), t).backward()
    with mgpu.Replicas(model, devices) as replicas:
        for _ in range(2):
            replicas.backward(data, loss_scale=1024)
    assert "a count that adds up" in capsys.readouterr().err
    np.testing.assert_allclose(host(model.predictor.W.grad), reference.predictor.W.grad, 0.02)


@pytest.mark.gpu(2)
@pytest.mark.rig
def test_a_count_on_the_device_costs_no_wait():
    import cuda_on_cpu

    def waits(model):
        updater = make_updater(model, "0,1")
        for _ in range(3):
            updater.update()
        cuda_on_cpu.reset()
        updater.update()
        counters = cuda_on_cpu.counters()
        updater.finalize()
        return [counters[gpu]["sync_calls"] + counters[gpu]["d2h_pageable_bytes"] for gpu in (0, 1)]

    assert waits(IgnoresLabels()) == waits(Net())


@pytest.mark.parametrize("devices", TWO)
@pytest.mark.parametrize("micro_batch", [None, 2])
def test_a_summed_loss_and_its_log_equal_one_device(devices, micro_batch, tmp_path):
    def extend(trainer, model):
        iterator = SerialIterator(labelled(10), 5, repeat=False, shuffle=False)
        if isinstance(trainer.updater, mgpu.ParallelUpdater):
            evaluator = mgpu.Evaluator(iterator, model)
        else:
            evaluator = training.extensions.Evaluator(iterator, model, device=model.device)
        trainer.extend(evaluator, trigger=(1, "iteration"))

    case = Case(Summed, extend=extend, optimizer=lambda: chainer.optimizers.SGD(0.02))
    assert_equals_stock(case, devices, tmp_path, reduction="summed_loss", micro_batch=micro_batch)


@pytest.mark.parametrize("devices", TWO)
def test_the_models_own_loss_and_accuracy_are_the_whole_batchs(devices):
    model = L.Classifier(L.Linear(4, 3))
    reference = copy.deepcopy(model)
    reference(*concat_examples(labelled()))
    with mgpu.Replicas(model, devices) as replicas:
        replicas.backward(labelled())
    for name in ("loss", "accuracy"):
        assert getattr(model, name).device == model.device
        assert host(getattr(model, name)) == pytest.approx(getattr(reference, name).item(), 1e-5)


def test_an_update_core_that_bypasses_the_replicas_is_told():
    class Mine(mgpu.ParallelUpdater):
        def update_core(self):
            optimizer = self.get_optimizer("main")
            optimizer.update(optimizer.target, *concat_examples(self.get_iterator("main").next()))

    optimizer = chainer.optimizers.SGD().setup(Net())
    updater = Mine(SerialIterator(labelled(), 8), optimizer, devices="cpu,cpu")
    with pytest.warns(mgpu.MgpuWarning, match="Mine.update_core does not use the replicas"):
        updater.update()
    updater.finalize()


@pytest.mark.parametrize("devices", TWO)
def test_the_lazy_pass_takes_no_more_at_once_than_a_shard(devices):
    sizes = []

    class Spy(Net):
        def predict(self, x):
            sizes.append(len(x))
            return super().predict(x)

    with mgpu.Replicas(Spy(lazy=True), devices) as replicas:
        replicas.backward(labelled(6))
    assert max(sizes) == 3


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_list_of_iterators_gives_one_step_on_all_their_batches(reduction):
    model, data = Net(), labelled(12)
    reference = copy.deepcopy(model)
    iterators = [SerialIterator(part, 3, shuffle=False) for part in (data[:6], data[6:])]
    optimizer = chainer.optimizers.SGD(0.1).setup(model)
    updater = mgpu.ParallelUpdater(iterators, optimizer, devices="cpu,cpu", reduction=reduction)
    stock = chainer.optimizers.SGD(0.1 if reduction == "mean" else 0.2).setup(reference)
    for start in (0, 3):
        updater.update()
        stock.update(reference, *concat_examples(data[start:][:3] + data[6 + start :][:3]))
    updater.finalize()
    assert updater.epoch == 1
    assert_close(state_of(model), state_of(reference))


@pytest.mark.gpu(2)
def test_labels_that_are_on_a_gpu_are_probed_too(tmp_path):
    case = balancing("0" * 8, 8)
    on_host = case.data()

    def on_gpu():
        return InOrder(tuple(cuda.to_gpu(np.asarray(a), 0) for a in row) for row in on_host)

    assert_equals_stock(dataclasses.replace(case, data=on_gpu), "0,1", tmp_path)
