"""Losses built at random, on uneven batches, take the steps of stock Chainer on one device."""

import functools

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest
from chainer import training
from hypothesis import example, given, settings
from hypothesis import strategies as st

import chainer_mgpu as mgpu
from chainer_mgpu.parallel.divisors import divide

from .cases import InOrder
from .harness import TWO, Case, assert_close, assert_equals_stock, gpus, state_of


def squares(y):
    return (y - 1) ** 2


def if_any(model, y, t, mask):
    if not bool(mask.any()):
        return 0
    return F.sum(squares(y) * mask) / len(y)


def for_each_example(model, y, t, mask):
    rows = zip(F.separate(squares(y)), mask, strict=True)
    return sum(F.sum(row) / (float(own.sum()) + 2) for row, own in rows) / len(y)


def by_overlap(model, y, t, mask):
    """As a detector's: the divisor is a float that forward computes on the device."""
    overlap = F.sigmoid(y).array * mask
    return divide(F.sum(F.softplus(y) - y * overlap**2), overlap.sum())


def pairs(model, y, t, mask):
    apart = F.sum((F.expand_dims(y, 1) - F.expand_dims(y, 0)) ** 2, axis=2)
    return F.mean(apart * (t[:, None] == t[None]))


# Each takes the model, its outputs (n, 3), labels (n,) with -1 for none, and a mask (n, 3).
DIVISIBLE = {
    "sum": lambda model, y, t, mask: F.sum(squares(y)) / 50,
    "mean": lambda model, y, t, mask: F.mean(F.tanh(y)),
    "mean by hand": lambda model, y, t, mask: F.sum(abs(y)) / len(y),
    "mean of means": lambda model, y, t, mask: F.sum(F.mean(squares(y), axis=0)),
    "mean times size": lambda model, y, t, mask: F.mean_squared_error(y, mask) * len(y) / 9,
    "masked mean": lambda model, y, t, mask: F.mean(squares(y) * mask),
    "ignored labels": lambda model, y, t, mask: F.softmax_cross_entropy(y, t),
    "ignored bits": lambda model, y, t, mask: F.sigmoid_cross_entropy(
        y, (2 * mask - 1).astype("i")
    ),
    "count": lambda model, y, t, mask: F.sum(squares(y) * mask) / max(float(mask.sum()), 1),
    "count with all": lambda model, y, t, mask: F.sum(F.softplus(y)) / max(int(mask.sum()), 1) / 9,
    "count on the device": lambda model, y, t, mask: (
        F.sum(squares(y) * mask) / y.xp.asarray(mask.sum() + 1e-7)
    ),
    "stated count": by_overlap,
    "penalty": lambda model, y, t, mask: F.sum(model.last.W**2),
    "if any": if_any,
    "for each example": for_each_example,
}
COUPLING = {
    "ratio": lambda model, y, t, mask: 1 - F.sum(F.sigmoid(y) * mask) / F.sum(F.sigmoid(y) + mask),
    "root": lambda model, y, t, mask: F.sqrt(F.mean(squares(y))),
    "pairs": pairs,
    "centred": lambda model, y, t, mask: F.mean((y - F.mean(y, axis=0)) ** 2),
}
TERMS = DIVISIBLE | COUPLING


class Model(chainer.Chain):
    def __init__(self, names):
        super().__init__(first=L.Linear(4, 5), last=L.Linear(5, 3))
        self.names = names

    def forward(self, x, t, mask):
        y = self.last(F.tanh(self.first(x)))
        loss = chainer.Variable(self.xp.zeros((), np.float32))
        for k, name in enumerate(self.names):
            loss += TERMS[name](self, y, t, mask) * 0.5**k
        chainer.report({"loss": loss, "accuracy": F.accuracy(y, t, ignore_label=-1)}, self)
        return loss


def examples(seed, n_plain, density, n=70):
    """The first ``n_plain`` have every label and a full mask, and so hide what is counted."""
    random = np.random.RandomState(seed)
    rows = []
    for i in range(n):
        share = 1 if i < n_plain else density
        label = random.randint(3) if random.rand() < share else -1
        mask = (random.rand(3) < share).astype("f")
        rows.append((random.randn(4).astype("f"), np.int32(label), mask))
    return rows


@st.composite
def runs(draw):
    names = draw(st.lists(st.sampled_from(list(DIVISIBLE)), min_size=1, max_size=3))
    if draw(st.integers(0, 3)) == 3:
        names.append(draw(st.sampled_from(list(COUPLING))))
    size = draw(st.integers(2, 13))
    data = draw(st.integers(0, 999)), draw(st.sampled_from([0, size])), draw(st.floats(0.1, 0.9))
    shares = draw(st.lists(st.integers(1, 3), min_size=2, max_size=3))
    micro_batch = None if names[-1] in COUPLING else draw(st.none() | st.integers(1, 4))
    return names, size, data, shares, micro_batch


def check(run, pool, out, way=None, **options):
    names, size, data, shares, micro_batch = run
    case = Case(
        functools.partial(Model, names),
        lambda: InOrder(examples(*data)),
        size,
        n_steps=5,
        optimizer=lambda: chainer.optimizers.MomentumSGD(0.05),
        way=way or (None if COUPLING.keys() & names else "divided loss"),
    )
    devices = pool.split(",")[: len(shares)]
    assert_equals_stock(case, devices, out, shares=shares, micro_batch=micro_batch, **options)


@pytest.mark.parametrize("pool", ["cpu,cpu,cpu", gpus("1,2,0")])
@settings(max_examples=40)
@given(run=runs())
def test_in_threads(pool, run, tmp_path, small_buckets):
    check(run, pool, tmp_path, workers="thread")


@pytest.mark.parametrize("pool", ["cpu,cpu,cpu", gpus("1,2,0")])
@settings(max_examples=2)
@given(run=runs())
@example(run=(["ignored labels", "count with all", "if any"], 7, (1, 7, 0.2), [1, 1], None))
@example(run=(["stated count", "pairs"], 7, (1, 0, 0.5), [2, 1], None))
def test_in_processes(pool, run, tmp_path):
    check(run, pool, tmp_path, workers="process")


@pytest.mark.parametrize("devices", TWO)
@pytest.mark.parametrize("size", [2, 9])
@pytest.mark.parametrize("name", TERMS)
def test_each_term_has_its_way(name, size, devices, tmp_path):
    way = "divided network" if name in COUPLING else "divided loss"
    check(([name], size, (3, size, 0.3), [1, 1], None), devices, tmp_path, way)


class Turning(Model):
    """From the third step on its labels are sparse, and from the sixth it has pairs."""

    def __init__(self):
        super().__init__(["ignored labels", "count"])

    def forward(self, x, t, mask, step):
        loss = super().forward(F.dropout(x, 0.1), t, mask)
        return loss + pairs(self, self.last(self.first(x)), t, mask) if step[0] > 5 else loss


@pytest.mark.parametrize("devices", TWO)
def test_a_run_that_changes_its_way_resumes_exactly(devices, tmp_path, capsys):
    def train(out, n_steps):
        np.random.seed(0)
        model = Turning()
        data = [(*row, np.int32(i // 7 + 1)) for i, row in enumerate(examples(0, 14, 0.5))]
        iterator = chainer.iterators.SerialIterator(data, 7, shuffle=False)
        optimizer = chainer.optimizers.MomentumSGD(0.05).setup(model)
        updater = mgpu.ParallelUpdater(iterator, optimizer, devices=devices)
        trainer = training.Trainer(updater, (n_steps, "iteration"), str(tmp_path / out))
        trainer.extend(checkpointer := mgpu.Checkpointer())
        checkpointer.maybe_load(trainer)
        trainer.run()
        return state_of(model)

    expected = train("whole", 8)
    first, *later, last = (line for line in capsys.readouterr().err.splitlines() if "step" in line)
    assert first.startswith("Each step is divided between 2 devices, since the loss is a mean")
    assert later[-1].startswith("From now on, each step is divided between 2 devices")
    assert last.startswith("From now on, each step runs first (Linear), last (Linear) on 2 devices")
    for n_steps in (1, 4, 7):
        train("parts", n_steps)
    assert_close(train("parts", 8), expected, 0)
