"""Train one case with Chainer's StandardUpdater and with ours, and compare the two."""

import dataclasses
from collections.abc import Callable

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest
from chainer import training
from chainer.backend import CpuDevice

import chainer_mgpu as mgpu
from chainer_mgpu._cuda.devices import is_gpu, parse_devices

N_FEATURES, N_CLASSES = 4, 3


def gpus(spec):
    return pytest.param(spec, marks=pytest.mark.gpu(max(map(int, spec.split(","))) + 1))


UNPROBED = {"shard_weight": len, "check": False}  # forward is called by the steps alone
TWO = ["cpu,cpu", gpus("1,0")]


def labelled(n=23):
    random = np.random.RandomState(7)
    features = random.randn(n, N_FEATURES).astype(np.float32)
    return list(zip(features, random.randint(N_CLASSES, size=n).astype(np.int32), strict=True))


class Mlp(chainer.Chain):
    def __init__(self, lazy=False):
        super().__init__()
        with self.init_scope():
            self.l1 = L.Linear(None if lazy else N_FEATURES, 5)
            self.l2 = L.Linear(None if lazy else 5, 5)
            self.l3 = L.Linear(None if lazy else 5, N_CLASSES)

    def forward(self, x):
        return self.l3(F.tanh(self.l2(F.tanh(self.l1(x)))))


class Net(Mlp):
    """A model that returns its loss. Cases override ``predict``."""

    def predict(self, x):
        return super().forward(x)

    def forward(self, x, t):
        y = self.predict(x)
        loss = F.softmax_cross_entropy(y, t)
        chainer.report({"loss": loss, "accuracy": F.accuracy(y, t)}, self)
        return loss


def with_batchnorm(size=5, **options):
    return L.Classifier(
        chainer.Sequential(
            L.Linear(N_FEATURES, 5, nobias=True),
            L.BatchNormalization(size, **options),
            F.tanh,
            L.Linear(5, 5, nobias=True),
            L.BatchNormalization(5),
            L.Linear(5, N_CLASSES),
        )
    )


def nothing(*_):
    return {}


@dataclasses.dataclass
class Case:
    model: Callable = Net
    data: Callable = labelled
    batch_size: int = 7
    repeat: bool = True
    n_steps: int = 4
    optimizer: Callable = lambda: chainer.optimizers.MomentumSGD(0.1)
    prepare: Callable = nothing  # (model, optimizer), after setup
    between: Callable = nothing  # (model, optimizer, iteration), after each step
    extend: Callable = nothing  # (trainer, model)
    shared: Callable = nothing  # model -> arguments of both updaters
    ours: dict = dataclasses.field(default_factory=dict)
    tolerance: float = 2e-5
    way: str | None = "divided loss"  # of the last step; None: any


def host(value):
    value = value[0] if isinstance(value, tuple) else value
    array = chainer.as_array(value)
    return np.array(CpuDevice().send(array) if hasattr(array, "shape") else array)


def state_of(model):
    serializer = chainer.serializers.DictionarySerializer()
    serializer.save(model)
    return {key: np.array(value) for key, value in serializer.target.items() if value.dtype != "O"}


def train(case, devices, out, stock=False, **options):
    """Returns the model's arrays and what each iteration reported."""
    first = parse_devices(devices)[0]
    with chainer.using_device(first):
        np.random.seed(0)
        if is_gpu(first):
            first.xp.random.seed(0)
        model = case.model()
        if stock:
            model.to_device(first)
            for variable in getattr(model, "unregistered", list)():
                variable.to_device(first)
    optimizer = case.optimizer().setup(model)
    case.prepare(model, optimizer)
    iterator = chainer.iterators.SerialIterator(case.data(), case.batch_size, repeat=case.repeat)
    arguments = case.shared(model)
    if stock:
        updater = training.StandardUpdater(iterator, optimizer, device=first, **arguments)
    else:
        arguments |= case.ours | options
        updater = mgpu.ParallelUpdater(iterator, optimizer, devices=devices, **arguments)
    trainer = training.Trainer(updater, (case.n_steps, "iteration"), out=str(out))
    case.extend(trainer, model)
    log = []

    @training.make_extension(priority=0)
    def record(trainer):
        log.append({key: host(value) for key, value in trainer.observation.items()})
        case.between(model, optimizer, updater.iteration)

    trainer.extend(record)
    with chainer.using_device(first if stock else CpuDevice()):
        trainer.run(show_loop_exception_msg=False)
    if not stock and case.way and (len(updater.replicas.devices) > 1 or case.way != "one device"):
        assert updater.replicas.stepper.ways.last == case.way
    return state_of(model), log


def assert_close(actual, expected, tolerance=2e-5):
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        np.testing.assert_allclose(actual[key], value, tolerance * 10, tolerance, err_msg=key)


def assert_equals_stock(case, devices, out, **options):
    expected_state, expected_log = train(case, devices, out, stock=True)
    state, log = train(case, devices, out, **options)
    assert all(np.isfinite(value).all() for value in expected_state.values())
    assert_close(state, expected_state, case.tolerance)
    assert len(log) == len(expected_log) == case.n_steps
    for row, expected_row in zip(log, expected_log, strict=True):
        assert_close(row, expected_row, case.tolerance)


def make_updater(model, devices, data=None, batch_size=8, optimizer=None, **options):
    optimizer = (optimizer or chainer.optimizers.SGD(0.1)).setup(model)
    iterator = chainer.iterators.SerialIterator(data or labelled(), batch_size, shuffle=False)
    return mgpu.ParallelUpdater(iterator, optimizer, devices=devices, **options)
