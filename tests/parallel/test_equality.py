import copy

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest
from chainer import optimizer_hooks as hooks
from chainer import training
from chainercv.links.model.ssd import GradientScaling
from hypothesis import given, settings
from hypothesis import strategies as st

import chainer_mgpu as mgpu

from .cases import CASES, with_hooks
from .harness import (
    TWO,
    Case,
    Net,
    assert_close,
    assert_equals_stock,
    gpus,
    host,
    labelled,
    make_updater,
    state_of,
    train,
)

OPTIMIZERS = [
    name
    for name, kind in vars(chainer.optimizers).items()
    if isinstance(kind, type) and issubclass(kind, chainer.Optimizer)
]
HOOKS = {
    "WeightDecay": hooks.WeightDecay(0.1),
    "Lasso": hooks.Lasso(0.01),
    "GradientClipping": hooks.GradientClipping(0.1),
    "GradientHardClipping": hooks.GradientHardClipping(-0.02, 0.03),
    "GradientLARS": hooks.GradientLARS(),
    "GradientNoise": hooks.GradientNoise(0.01),
}
CPUS = ["cpu", "cpu,cpu", "cpu,cpu,cpu", "cpu,cpu,cpu,cpu"]


@pytest.mark.parametrize("devices", [*CPUS, gpus("1"), gpus("0,1"), gpus("2,0,3,1")])
@pytest.mark.parametrize("name", CASES)
def test_equals_standard_updater(name, devices, tmp_path, request):
    if devices.count(",") in (1, 2):  # one and four devices have the model in one bucket
        request.getfixturevalue("small_buckets")
    assert_equals_stock(CASES[name], devices, tmp_path)


@pytest.mark.parametrize("devices", TWO)
@pytest.mark.parametrize(
    "name",
    [
        pytest.param("edited attributes", marks=pytest.mark.windows),
        "batchnorm at weight 0",
        "lambda over self",
        "loss made by a method",
        "ragged examples",
        "stock extensions",
        "unregistered variables",
    ],
)
def test_processes_equal_standard_updater(name, devices, tmp_path, small_buckets):
    assert_equals_stock(CASES[name], devices, tmp_path, workers="process")


@pytest.mark.gpu(1)
@pytest.mark.parametrize("devices", ["cpu,0", "0,cpu"])
def test_cpu_and_gpu_together(devices, tmp_path, small_buckets):
    assert_equals_stock(CASES["batchnorm"], devices, tmp_path)


@pytest.mark.gpu(1)
@pytest.mark.parametrize("workers", ["thread", "process"])
def test_two_replicas_on_one_card(workers, tmp_path, small_buckets):
    with pytest.warns(mgpu.MgpuWarning, match="2 replicas share GPU 0"):
        assert_equals_stock(CASES["batchnorm"], "0,0", tmp_path, workers=workers, overlap=True)


@pytest.mark.parametrize("devices", TWO)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer(name, devices, tmp_path):
    case = Case(optimizer=getattr(chainer.optimizers, name), tolerance=1e-4)
    assert_equals_stock(case, devices, tmp_path)


@pytest.mark.parametrize("devices", TWO)
@pytest.mark.parametrize("name", HOOKS)
def test_every_hook(name, devices, tmp_path):
    assert_equals_stock(Case(prepare=with_hooks(HOOKS[name])), devices, tmp_path)


@pytest.mark.parametrize("devices", TWO)
def test_settings_of_single_rules(devices, tmp_path):
    def deep():
        return L.Classifier(chainer.Sequential(*(L.Linear(4, 4) for _ in range(9))))

    def prepare(model, optimizer):
        for parameter in model.params():
            hook = GradientScaling(2) if parameter.name == "b" else hooks.WeightDecay(0.1)
            parameter.update_rule.add_hook(hook)

    def between(model, optimizer, iteration):
        model.predictor[iteration].W.update_rule.hyperparam.lr = 0.001
        model.predictor[iteration].b.update_rule.state["v"] *= 2
        rule = model.predictor[0].W.update_rule
        rule.state["v"] = rule.state["v"] * 0

    case = Case(deep, optimizer=chainer.optimizers.MomentumSGD, prepare=prepare, between=between)
    assert_equals_stock(case, devices, tmp_path)


@pytest.mark.parametrize("devices", [*TWO, gpus("0")])
def test_gradients_after_a_step_are_as_the_hooks_left_them(devices, tmp_path):
    models = []

    def deep():
        models.append(L.Classifier(chainer.Sequential(*(L.Linear(4, 4) for _ in range(9)))))
        return models[-1]

    assert_equals_stock(Case(deep, prepare=with_hooks(HOOKS["WeightDecay"])), devices, tmp_path)
    for expected, found in zip(*(model.params() for model in models), strict=True):
        np.testing.assert_allclose(host(found.grad), host(expected.grad), atol=1e-5)


@st.composite
def splits(draw):
    shares = draw(st.lists(st.integers(1, 9), min_size=1, max_size=4))
    return draw(st.integers(1, 23)), shares, draw(st.none() | st.integers(1, 5))


@pytest.mark.parametrize("pool", ["cpu,cpu,cpu,cpu", gpus("3,1,0,2")])
@settings(max_examples=15)
@given(split=splits())
def test_any_split(pool, split, tmp_path, small_buckets):
    batch_size, shares, micro_batch = split
    devices = pool.split(",")[: len(shares)]
    case = Case(batch_size=batch_size, n_steps=2)
    assert_equals_stock(case, devices, tmp_path, shares=shares, micro_batch=micro_batch)


@pytest.mark.parametrize("devices", TWO)
def test_sum_is_the_step_of_chainers_parallel_updater(devices):
    model = Net()
    reference = copy.deepcopy(model)
    stock = training.ParallelUpdater(
        chainer.iterators.SerialIterator(labelled(), 7, shuffle=False),
        chainer.optimizers.SGD(0.1).setup(reference),
        devices={"main": -1, "second": -1},
    )
    ours = make_updater(model, devices, batch_size=7, reduction="sum")
    for _ in range(3):
        stock.update()
        ours.update()
    ours.finalize()
    assert_close(state_of(model), state_of(reference))


@pytest.mark.parametrize("devices", TWO)
def test_given_models_are_the_replicas(devices, tmp_path):
    copies = {}

    def models(model):
        copies.update(main=model, second=copy.deepcopy(model))
        return {"models": copies}

    expected, _ = train(Case(), devices, tmp_path, stock=True)
    state, _ = train(Case(shared=models), devices, tmp_path)
    assert_close(state, expected)
    assert_close(state_of(copies["second"]), expected)


@pytest.mark.parametrize("devices", TWO)
def test_optimizer_of_a_part_of_the_loss(devices):
    model = Net()
    reference = copy.deepcopy(model)
    updater = make_updater(model.l3, devices, data=labelled(8), loss_func=model)
    updater.update()
    updater.finalize()
    optimizer = chainer.optimizers.SGD(0.1).setup(reference.l3)
    optimizer.update(reference, *chainer.dataset.concat_examples(labelled(8)))
    assert_close(state_of(model), state_of(reference))


@pytest.mark.gpu(2)
def test_async_converter_serves_each_device(tmp_path):
    case = Case(shared=lambda _: {"converter": chainer.dataset.ConcatWithAsyncTransfer()})
    assert_equals_stock(case, "1,0", tmp_path)


class Noisy(Net):
    def predict(self, x):
        x = F.dropout(x + self.xp.random.rand(*x.shape).astype(np.float32), 0.3)
        return super().predict(x * np.random.uniform(0.5, 1))


@pytest.mark.parametrize("devices", TWO)
def test_one_seed_gives_the_same_bits_in_threads_and_processes(devices, tmp_path):
    runs = [train(Case(Noisy), devices, tmp_path, workers=w)[0] for w in ("thread", "process")]
    runs.append(train(Case(Noisy), devices, tmp_path)[0])
    assert_close(runs[1], runs[0], 0)
    assert_close(runs[2], runs[0], 0)


def test_automatic_workers_try_processes_and_change_nothing(tmp_path):
    modes = []

    def watch(trainer, model):
        trainer.extend(
            lambda t: modes.append(t.updater.replicas.stepper.supervisor.mode.in_processes)
        )

    expected, _ = train(Case(Noisy, n_steps=42), "cpu,cpu", tmp_path)
    state, _ = train(Case(Noisy, n_steps=42, extend=watch), "cpu,cpu", tmp_path, workers="auto")
    assert set(modes) == {False, True}
    assert_close(state, expected, 0)
