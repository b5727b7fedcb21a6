"""The divided network: a script's own steps give stock Chainer's weights, on all devices."""

import contextlib
import threading

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest

import chainer_mgpu as mgpu
from chainer_mgpu._cuda.devices import parse_devices
from chainer_mgpu.parallel.divided.divider import Divider
from chainer_mgpu.parallel.options import Options

from .harness import TWO, Case, Mlp, assert_close, assert_equals_stock, gpus, host, state_of

DATA = np.random.RandomState(0).randn(4, 7, 4).astype("f")


def divider_on(devices, **options):
    defaults = {"shares": None, "sync_batchnorm": "auto", "overlap": True, "check": True}
    options = defaults | options
    return Divider(Options(parse_devices(devices), "thread", micro_batch=None, **options))


def train(make_model, step, devices, is_divided, data=DATA, **options):
    """Returns the model's arrays, and what each step has shared or else why not."""
    divider, first, said = divider_on(devices, **options), parse_devices(devices)[0], []
    np.random.seed(0)
    model = make_model().to_device(first)
    optimizers = [chainer.optimizers.MomentumSGD(0.1).setup(own) for own in model.children()]
    with chainer.using_device(first), contextlib.closing(divider):
        if first.xp is not np:
            first.xp.random.seed(0)
        for i, x in enumerate(data):
            divider.begin_step(i)
            with divider.dividing() if is_divided else contextlib.nullcontext():
                step(model, optimizers, first.send(x.copy()), i)
            is_shared = divider.has_divided
            said.append(divider.describe_division() if is_shared else divider.describe_obstacles())
    return state_of(model), said


def check(make_model, step, devices, tolerance=2e-5, **options):
    expected, _ = train(make_model, step, devices, False)
    found, said = train(make_model, step, devices, True, **options)
    assert_close(found, expected, tolerance)
    return said


def pairs(y):
    return F.mean(F.tanh(F.matmul(y, y, transb=True)))


def descend(loss, model, optimizers):
    model.cleargrads()
    loss.backward()
    for optimizer in optimizers:
        optimizer.update()


def plain_step(model, optimizers, x, i):
    descend(pairs(model.net(x)), model, optimizers)


def holding(make_net):
    return lambda: chainer.Chain(net=make_net())


def normalised():
    layers = L.Linear(4, 5, nobias=True), L.BatchNormalization(5), F.tanh, L.Linear(5, 3)
    return chainer.Sequential(*layers)


class OldStyle(Mlp):
    def __call__(self, x):
        return Mlp.forward(self, x)


class Forgetful(Mlp):
    def forward(self, x):
        return self.l3(F.forget(lambda h: F.tanh(self.l2(h)), self.l1(x)))


class Counting(Mlp):
    n_calls = 0

    def forward(self, x):
        self.n_calls += 1
        return super().forward(x) / self.n_calls


def spectral():
    net = Mlp()
    net.l2.add_hook(chainer.link_hooks.SpectralNormalization())
    net(DATA[0])
    return net


def frozen():
    net = Mlp()
    net.l1.W._requires_grad = net.l1.W.node._requires_grad = False
    return net


SHARED = {
    "plain": Mlp,
    "lazy": lambda: Mlp(lazy=True),
    "batchnorm": normalised,
    "own __call__": OldStyle,
    "forget": Forgetful,
    "counter": Counting,
    "spectral norm": spectral,
    "frozen": frozen,
}


@pytest.mark.parametrize("devices", TWO)
@pytest.mark.parametrize("name", SHARED)
def test_the_outermost_link_is_shared(name, devices, small_buckets):
    assert check(holding(SHARED[name]), plain_step, devices)[-1].startswith("runs net (")


@pytest.mark.parametrize("devices", ["cpu,cpu,cpu", gpus("2,0,1"), gpus("0,0,1")])
@pytest.mark.parametrize("shares", [(1, 3, 2), (1, 0.01, 1)])
def test_uneven_and_idle_devices(devices, shares):
    assert "on 3 devices" in check(holding(normalised), plain_step, devices, shares=shares)[-1]


@pytest.mark.parametrize("devices", TWO)
def test_each_device_gets_its_rows_once_the_probe_has_passed(devices):
    seen = []
    note = seen.append  # a forward that is seen to edit a list stays whole

    class Spy(Mlp):
        def forward(self, x):
            note((len(x), self.device.name, threading.get_ident()))
            return super().forward(x)

    train(holding(Spy), plain_step, devices, True)
    names = [device.name for device in parse_devices(devices)]
    assert max(seen)[0] == 4
    assert {own[:2] for own in seen[-6:]} == {(4, names[0]), (3, names[1])}
    assert len({own[2] for own in seen[-6:]}) == 2


class Varied(Mlp):
    """``change`` takes the link and its hidden layer."""

    def __init__(self, change):
        super().__init__()
        self.change, self.i = change, 0
        self.add_persistent("mean", np.zeros(5, "f"))

    def forward(self, x):
        return self.l3(self.change(self, F.tanh(self.l1(x))))


class CentredGradient(chainer.FunctionNode):
    def forward(self, inputs):
        return inputs

    def backward(self, indexes, gradients):
        return [gradients[0] - F.mean(gradients[0], axis=0)]


def keep(link, h):
    link.hidden = h
    return h


def average(link, h):
    link.mean += h.array.mean(axis=0)
    return h


def report(link, h):
    chainer.report({"size": len(h)})
    return h


UNSHARED = {
    "mean": lambda link, h: h - F.mean(h, axis=0),
    "faint deviation": lambda link, h: h + 1e-3 * h.array.std(axis=0),
    "neighbours": lambda link, h: h + F.concat([h[1:], h[:1]], 0),
    "size": lambda link, h: h / len(h),
    "position": lambda link, h: h * link.xp.arange(len(h), dtype="f")[:, None],
    "gradient": lambda link, h: CentredGradient().apply([h])[0],
    "fixed size": lambda link, h: F.reshape(h, (7, 5)),
    "mean, later": lambda link, h: h - F.mean(h, axis=0) if link.i > 1 else h,
    "kept result": keep,
    "kept result, later": lambda link, h: keep(link, h) if link.i > 1 else h,
    "persistent": average,
    "persistent, later": lambda link, h: average(link, h) if link.i > 1 else h,
    "report": report,
}


@pytest.mark.parametrize("devices", TWO)
@pytest.mark.parametrize("name", UNSHARED)
def test_a_link_that_does_more_than_map_rows_leaves_it_to_its_children(name, devices):
    def step(model, optimizers, x, i):
        model.net.i, reporter = i, chainer.Reporter()
        with reporter:
            loss = pairs(model.net(x))
        assert reporter.observation == ({"size": 7} if name == "report" else {})
        if hasattr(model.net, "hidden"):
            loss += F.mean(model.net.hidden)
        descend(loss, model, optimizers)

    said = check(holding(lambda: Varied(UNSHARED[name])), step, devices)
    assert said[-1].startswith("runs l1 (Linear), l3 (Linear) on 2 devices")
    assert said[0].startswith("runs net (Varied)") == name.endswith("later")


@pytest.mark.parametrize("devices", TWO)
def test_an_argument_that_forward_edits_is_edited_whole(devices):
    class Editing(Mlp):
        def forward(self, x):
            x /= 2
            return super().forward(x)

    def step(model, optimizers, x, i):
        descend(pairs(model.net(x)) * x.std(), model, optimizers)

    assert check(holding(Editing), step, devices)[-1].startswith("runs l1 (Linear), l2")


@pytest.mark.parametrize("devices", TWO)
def test_a_variable_from_outside_gets_its_gradient(devices):
    outside = {}

    class Scaled(Mlp):
        def forward(self, x):
            return super().forward(x) * outside["scale"]

    def step(model, optimizers, x, i):
        outside["scale"] = model.scale.b
        descend(pairs(model.net(x)), model, optimizers)

    def make():
        return chainer.Chain(net=Scaled(), scale=L.Linear(1, 3, initial_bias=1))

    assert check(make, step, devices)[-1].startswith("runs l1 (Linear), l2")


def with_hidden(link, x):
    h = F.tanh(link.l1(x))
    return h, link.l3(h)


def gradient_of_a_result(net, x, i):
    h, y = net(x)
    (slope,) = chainer.grad([pairs(y)], [h])
    return pairs(y) + pairs(net.l3(h + slope.array))


def cut_behind_a_result(net, x, i):
    h, y = net(x)
    h.unchain_backward()
    return pairs(y)


def fills(link, x, terms):
    h, y = with_hidden(link, x)
    terms.append(h)
    return y


def with_own_terms(net, x, i):
    terms = []
    return pairs(net(x, terms)) + sum(map(pairs, terms))


TERMS = []


def fills_a_global(link, x):
    h, y = with_hidden(link, x)
    TERMS.append(F.mean(h**2))
    return y


def with_global_terms(net, x, i):
    TERMS.clear()
    return pairs(net(x)) + sum(TERMS)


def divided_by_a_result(net, x, i):
    y, n = net(x)
    return pairs(y) / n


def trims(link, x, lengths):
    return link.l3(F.tanh(link.l1(x))) * F.mean(x[:, : int(lengths.max())], axis=1, keepdims=True)


def sorted_by_length(net, x, i):
    return pairs(net(x, np.array([4] * 7 if i < 2 else [4, 4, 4, 4, 2, 2, 2])))


def mixes_by_label(link, x, t):
    h = F.tanh(link.l1(x))
    return link.l3(h + F.matmul((t[:, None] == t).astype("f"), h))


def centres(link, x, factor):
    h = F.tanh(link.l1(x))
    return link.l3(h - factor * F.mean(h, axis=0))


def remembers(link, x):
    h, y = with_hidden(link, x)
    if link.collects:
        link.memory.append(h.array)
    return y


def with_memory(net, x, i):
    net.collects, net.memory = i > 1, []
    return pairs(net(x)) + sum(pairs(net.l3(h)) for h in net.memory)


# Each forward maps rows to rows in the probe, but the loss beside it needs more of it.
BESIDE_THE_ROWS = {
    "gradient of a result": (with_hidden, gradient_of_a_result),
    "cut behind a result": (with_hidden, cut_behind_a_result),
    "list argument": (fills, with_own_terms),
    "global list": (fills_a_global, with_global_terms),
    "count": (lambda link, x: (link.l1(x), len(x)), divided_by_a_result),
    "trimmed padding": (trims, sorted_by_length),
    "rows of one label": (mixes_by_label, lambda net, x, i: pairs(net(x, net.xp.arange(7) % 4))),
    "warmed up": (centres, lambda net, x, i: pairs(net(x, max(i - 1, 0) / 4))),
    "switched on": (remembers, with_memory),
}


@pytest.mark.parametrize("devices", TWO)
@pytest.mark.parametrize("name", BESIDE_THE_ROWS)
def test_what_a_script_needs_beside_the_rows_is_one_devices(name, devices):
    forward, loss = BESIDE_THE_ROWS[name]

    def step(model, optimizers, x, i):
        descend(loss(model.net, x, i), model, optimizers)

    said = check(holding(type("Net", (Mlp,), {"forward": forward})), step, devices)
    assert said[-1].startswith("runs l1 (Linear)")


@pytest.mark.parametrize("devices", TWO)
def test_batchnorm_counts_each_batch_once_in_fine_tuning(devices):
    class Net(chainer.Chain):
        def forward(self, x, finetune):
            return self.norm(self.first(x), finetune=finetune)

    def make():
        return Net(first=L.Linear(4, 5), norm=L.BatchNormalization(5))

    def step(model, optimizers, x, i):
        model.net(x, finetune=True)

    assert check(holding(make), step, devices)[-1].startswith("runs net")


class ManyValues(Mlp):
    def encode(self, x, *, bias, order, twice):
        h = F.tanh(self.l1(x)) + bias * (2 if twice else 1)
        return {"y": self.l3(h), "rest": (h + 0, F.argmax(h, axis=1), order * 2, h.array, None)}


@pytest.mark.parametrize("devices", TWO)
def test_a_method_with_many_arguments_and_results(devices):
    def step(model, optimizers, x, i):
        x = chainer.Variable(x)
        found = model.net.encode(x, bias=model.other.b, order=np.arange(7), twice=True)
        h, best, doubled, array, nothing = found["rest"]
        np.testing.assert_equal(doubled, np.arange(7) * 2)
        np.testing.assert_equal(host(best), host(array).argmax(axis=1))
        assert nothing is None
        descend(pairs(found["y"]) + pairs(h), model, optimizers)
        model.net.l2.b.array += x.grad.sum(axis=1)[2:]

    said = check(lambda: chainer.Chain(net=ManyValues(), other=L.Linear(1, 5)), step, devices)
    assert said[-1].startswith("runs net (ManyValues.encode)")


def test_a_method_that_returns_no_rows_is_never_probed():
    n_calls = []

    class Learner(Mlp):
        def learn(self, x):
            n_calls.append(1)
            return pairs(self(x))

    def step(model, optimizers, x, i):
        descend(model.net.learn(x), model, optimizers)

    assert train(holding(Learner), step, "cpu,cpu", True)[1][-1].startswith("runs net (Learner)")
    assert len(n_calls) == len(DATA)


def two_players(make_critic=normalised):
    maker = chainer.Sequential(L.Linear(4, 6), F.tanh, L.Linear(6, 4))
    return lambda: chainer.Chain(critic=make_critic(), maker=maker.copy("copy"))


@pytest.mark.parametrize("devices", TWO)
def test_a_gan_differentiates_through_weights_that_were_updated_since_forward(devices):
    def step(model, optimizers, x, i):
        of_critic, of_maker = optimizers
        real, fake = model.critic(x), model.critic(model.maker(x * x))
        of_critic.update(lambda: F.mean(F.softplus(-real)) + F.mean(F.softplus(fake)))
        of_maker.update(lambda: F.mean(F.softplus(-fake)))

    said = check(two_players(), step, devices)
    assert said[-1].startswith("runs critic (Sequential), maker (Sequential)")


@pytest.mark.parametrize("devices", TWO)
@pytest.mark.parametrize("critic", [Mlp, normalised])
@pytest.mark.parametrize("first_step", [0, 2])
def test_a_gradient_penalty(critic, first_step, devices):
    def step(model, optimizers, x, i):
        mixed = (model.maker(x) + x) / 2
        score = model.critic(mixed)
        loss = pairs(score) + F.mean(model.critic(x))
        if i >= first_step:
            (slope,) = chainer.grad([F.sum(F.tanh(score))], [mixed], enable_double_backprop=True)
            loss += F.mean(slope**2)
        descend(loss, model, optimizers)

    assert "critic" in check(two_players(critic), step, devices, 1e-4)[-1]


@pytest.mark.parametrize("devices", TWO)
def test_a_second_derivative_has_the_noise_of_its_forward_pass(devices):
    first = parse_devices(devices)[0]
    net = chainer.Sequential(F.dropout, L.Scale(W_shape=(4,))).to_device(first)
    divider = divider_on(devices)
    with chainer.using_device(first), contextlib.closing(divider), divider.dividing():
        x = chainer.Variable(first.send(np.ones((16, 4), "f")))
        y = net(x)
        (slope,) = chainer.grad([F.sum(y)], [x], enable_double_backprop=True)
    assert divider.has_divided
    np.testing.assert_equal(host(slope), host(y))
    assert (host(y)[:8] != host(y)[8:]).any()


@pytest.mark.parametrize("devices", TWO)
def test_gradients_add_up_over_calls_and_backward_passes(devices):
    def step(model, optimizers, x, i):
        model.cleargrads()
        for rows in (x[:4], x[2:], x[:1]):
            loss = pairs(model.net(rows)) + F.sum(model.net[0].W ** 2)
            loss.backward(loss_scale=8)
            loss.backward(loss_scale=8)
        with chainer.using_config("train", False), chainer.no_backprop_mode():
            model.net[-1].b.array += model.net(x).array[-1] / 9
        optimizers[0].update()

    assert check(holding(lambda: chainer.Sequential(L.Linear(4, 3))), step, devices)[-1]


@pytest.mark.parametrize("devices", TWO)
def test_a_recurrent_link_keeps_the_whole_batchs_state(devices):
    def step(model, optimizers, x, i):
        loss = sum(pairs(model.net(x * k)) for k in range(5))
        descend(loss, model, optimizers)
        loss.unchain_backward()

    def make():
        return chainer.Sequential(L.LSTM(4, 5), L.Linear(5, 3))

    assert check(holding(make), step, devices)[-1].startswith("runs ")


def test_a_link_whose_data_outweigh_its_work_stays_on_one_device():
    data = np.ones((1, 4, 1, 200, 200), "f")

    def step(model, optimizers, x, i):
        descend(F.mean(model.net(x)), model, optimizers)

    _, said = train(holding(lambda: L.Convolution2D(1, 1, 1)), step, "cpu,cpu", True, data)
    assert said == ["net (Convolution2D) computes too little for the data that would cross the bus"]


def test_the_classes_are_as_before_afterwards():
    before = dict(vars(OldStyle)), dict(vars(chainer.Link))
    train(holding(OldStyle), plain_step, "cpu,cpu", True)
    assert (dict(vars(OldStyle)), dict(vars(chainer.Link))) == before


def test_an_error_of_the_users_is_raised_as_it_is():
    with pytest.raises(ZeroDivisionError):
        train(holding(lambda: Varied(lambda *_: 1 / 0)), plain_step, "cpu,cpu", True)


def half():
    with chainer.using_config("dtype", chainer.mixed16):
        return Contrastive(normalised())


class Contrastive(chainer.Chain):
    def __init__(self, net):
        super().__init__(net=net)

    def forward(self, x, t):
        loss = pairs(self.net(x.astype(self.net[0].W.dtype)))
        chainer.report({"loss": loss}, self)
        return loss


@pytest.mark.parametrize("devices", TWO)
@pytest.mark.parametrize("workers", ["auto", "process"])
def test_the_updater_divides_the_network_of_a_loss_over_pairs(devices, workers, tmp_path, capsys):
    case = Case(lambda: Contrastive(normalised()), way="divided network")
    assert_equals_stock(case, devices, tmp_path, workers=workers)
    assert capsys.readouterr().err == (
        "Each step runs net (Sequential) on 2 devices, and the rest on the first, since the loss "
        "couples examples, as pairs, ratios and statistics of the batch do. BatchNorm is "
        "synchronised.\n"
    )


@pytest.mark.parametrize("devices", TWO)
def test_mixed_precision(devices, tmp_path):
    def shared(model):
        return {"loss_scale": 64}

    case = Case(half, shared=shared, way="divided network", tolerance=5e-3)
    assert_equals_stock(case, devices, tmp_path)


@pytest.mark.gpu(2)
@pytest.mark.rig
def test_weights_cross_the_bus_once_in_a_step_and_memory_stays_flat():
    import cuda_on_cpu
    import cupy

    model = Contrastive(chainer.Sequential(L.Linear(4, 300), F.tanh, L.Linear(300, 300)))
    n_bytes, used = 4 * model.count_params(), []
    with mgpu.Replicas(model, "0,1") as replicas:
        for _ in range(6):
            cuda_on_cpu.reset()
            replicas.backward([(x, np.int32(0)) for x in DATA[0]])
            with cupy.cuda.Device(1):
                used.append(cupy.get_default_memory_pool().used_bytes())
        counters = cuda_on_cpu.counters()[1]
    assert n_bytes < counters["h2d_pinned_bytes"] + counters["h2d_pageable_bytes"] < 1.1 * n_bytes
    assert used[-1] == used[2]
