import copy
import functools
import random
import threading

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest
import threadpoolctl
from chainer.dataset import concat_examples

import chainer_mgpu as mgpu

from .cases import Architecture, Masked
from .harness import (
    TWO,
    Case,
    Mlp,
    Net,
    assert_close,
    host,
    labelled,
    make_updater,
    state_of,
    train,
    with_batchnorm,
)


def examples_of(model, shard):
    return shard


def draws(model, shard):
    noise = F.dropout(model.xp.ones(64, np.float32)).array
    return np.random.rand(), random.random(), host(noise).tobytes()


@pytest.mark.parametrize("devices", TWO)
def test_two_optimizers_over_parts_of_one_model(devices):
    def run(model, backward):
        body, head = (chainer.optimizers.Adam().setup(link) for link in (model.l1, model.l3))
        for start in range(0, 20, 10):
            backward(labelled()[start : start + 5])
            head.update()
            backward(labelled()[start + 5 : start + 10])
            body.update()
        return state_of(model)

    def stock_backward(batch):
        reference.cleargrads()
        reference(*concat_examples(batch)).backward()

    model = Net()
    reference = copy.deepcopy(model)
    with mgpu.Replicas(model, devices) as replicas:
        assert_close(run(model, replicas.backward), run(reference, stock_backward))


@pytest.mark.parametrize("devices", TWO)
def test_gradients_outlive_the_next_call_and_weights_stay_the_users(devices):
    model, data = Architecture(), labelled()
    reference = copy.deepcopy(model)
    expected = reference(*concat_examples(data[:6]))
    expected.backward()
    with mgpu.Replicas(model, devices) as replicas:
        weights = model.l1.W.array
        loss = replicas.backward(data[:6])
        gradient = model.alpha.grad
        replicas.backward(data[6:])
    assert loss == pytest.approx(float(expected.array))
    np.testing.assert_allclose(host(gradient), reference.alpha.grad, 1e-4)
    assert model.l1.W.array is weights


@pytest.mark.parametrize("devices", TWO)
def test_map_keeps_the_order_and_follows_the_shares(devices):
    with mgpu.Replicas(Net(), devices, shares=(2, 1)) as replicas:
        assert replicas.map(examples_of, range(6)) == [[0, 1, 2, 3], [4, 5]]
        assert replicas.map(examples_of, [0]) == [[0]]


@pytest.mark.parametrize("devices", TWO)
def test_replicas_are_made_once_and_run_at_the_same_time_on_their_devices(devices):
    both = threading.Barrier(2, timeout=30)
    seen = set()

    class Spy(Net):
        def predict(self, x):
            both.wait()
            current = -1 if self.xp is np else self.xp.cuda.Device().id
            seen.add((id(self), threading.get_ident(), current))
            return super().predict(x)

    with mgpu.Replicas(Spy(), devices, check=False) as replicas:
        for _ in range(3):
            replicas.backward(labelled(), shard_weight=len)
    expected = [-1, -1] if "cpu" in devices else [0, 1]
    assert sorted(current for *_, current in seen) == expected


@pytest.mark.parametrize("devices", TWO)
def test_every_replica_and_step_draws_its_own_numbers(devices):
    stock_rand, before = np.random.rand, random.getstate()
    with mgpu.Replicas(Net(), devices) as replicas:
        numpy_before = np.random.get_state()[1].tobytes(), np.random.get_state()[2]
        rows = replicas.map(draws, range(2)) + replicas.map(draws, range(2))
    assert [len(set(column)) for column in zip(*rows, strict=True)] == [4, 4, 4]
    assert (np.random.get_state()[1].tobytes(), np.random.get_state()[2]) == numpy_before
    assert (np.random.rand, random.getstate()) == (stock_rand, before)


def test_dry_run_draws_only_the_weights():
    def next_number(lazy):
        np.random.seed(0)
        model = L.Classifier(chainer.Sequential(F.dropout, L.Linear(None if lazy else 4, 3)))
        with mgpu.Replicas(model, "cpu,cpu") as replicas:
            replicas.backward(data)
        return np.random.rand()

    data = labelled()
    assert next_number(lazy=True) == next_number(lazy=False)


@pytest.mark.parametrize("devices", TWO)
@pytest.mark.parametrize("by_micro_batch", [False, True])
def test_running_statistics_come_from_all_shards(devices, by_micro_batch):
    devices, size = (devices.split(",")[0], 3) if by_micro_batch else (devices, None)
    model = L.Classifier(L.BatchNormalization(2, decay=0.5))
    rows = [0, 2, 4, 10, 20]  # shards of three and two, with unbiased variances 4 and 50
    with mgpu.Replicas(model, devices, micro_batch=size, sync_batchnorm=False) as replicas:
        replicas.backward([(np.full(2, x, np.float32), np.int32(0)) for x in rows])
    np.testing.assert_allclose(host(model.predictor.avg_mean), 0.5 * 7.2, 1e-5)
    np.testing.assert_allclose(host(model.predictor.avg_var), 0.5 + 0.5 * (2.4 + 20), 1e-5)


class BranchWithBatchNorm(Net):
    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.bn = L.BatchNormalization(4)

    def predict(self, x):
        return super().predict(self.bn(x) if len(x) == 3 else x)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (BranchWithBatchNorm, "/bn in forward while another is at the end of forward"),
        (lambda: L.Classifier(L.BatchRenormalization(4)), "cannot synchronise"),
    ],
)
@pytest.mark.parametrize("devices", TWO)
def test_what_cannot_be_synchronised_is_refused(model, message, devices):
    replicas = mgpu.Replicas(model(), devices, sync_batchnorm=True, check=False)
    with pytest.raises(mgpu.InputError, match=message):
        replicas.backward(labelled(5), shard_weight=len)


class Recurrent(chainer.Chain):
    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.lstm = L.LSTM(4, 3)

    def forward(self, x, t):
        loss = F.softmax_cross_entropy(self.lstm(x), t)
        self.lstm.set_state(*(chainer.Variable(v.array) for v in (self.lstm.c, self.lstm.h)))
        return loss


@pytest.mark.parametrize("devices", TWO)
def test_recurrent_state_stays_with_its_rows_through_a_save_and_a_reset(devices):
    model, data = Recurrent(), labelled(5)
    reference = copy.deepcopy(model)
    with mgpu.Replicas(model, devices) as replicas:
        losses = [replicas.backward(data)]
        saved = chainer.serializers.DictionarySerializer()
        saved.save(replicas)
    with mgpu.Replicas(model, devices) as replicas:
        chainer.serializers.NpzDeserializer(saved.target).load(replicas)
        losses.append(replicas.backward(data))
        model.lstm.reset_state()
        losses.append(replicas.backward(data))
    first, second = (float(reference(*concat_examples(data)).array) for _ in range(2))
    assert losses == pytest.approx([first, second, first], 1e-5)


def test_recurrent_state_is_refused_between_micro_batches():
    with pytest.raises(mgpu.InputError, match="reset_state"):
        mgpu.Replicas(Recurrent(), "cpu,cpu", micro_batch=1).backward(labelled(4))


@pytest.mark.parametrize("devices", ["cpu", *TWO])
def test_recurrent_state_survives_the_retry_for_a_late_lazy_link(devices):
    class Late(Recurrent):
        def forward(self, x, t):
            loss = super().forward(x, t)
            return loss + F.mean(self.late(x)) if self.uses_late else loss

    model, data = Late(), labelled(5)
    with model.init_scope():
        model.late = L.Linear(1, initialW=1)
    reference, losses, expected = copy.deepcopy(model), [], []
    with mgpu.Replicas(model, devices) as replicas:
        for model.uses_late in (False, True, True):
            reference.uses_late = model.uses_late
            losses.append(replicas.backward(data))
            expected.append(float(reference(*concat_examples(data)).array))
    assert losses == pytest.approx(expected, 1e-5)


def test_a_gradient_through_a_result_of_an_earlier_graph_is_refused():
    model = Masked()
    model.mask = F.sigmoid(model.l1.W[0])
    with pytest.raises(mgpu.InputError, match="Compute it inside forward"):
        mgpu.Replicas(model, "cpu,cpu").backward(labelled())


def as_it_is(batch, device):
    return tuple(map(device.send, batch))


@pytest.mark.parametrize("devices", TWO)
@pytest.mark.parametrize("converter", [concat_examples, chainer.dataset.converter()(as_it_is)])
def test_a_tuple_of_arrays_is_a_batch_of_their_rows(devices, converter):
    model, columns = Net(), concat_examples(labelled())
    expected = model(*columns).item()
    with mgpu.Replicas(model, devices) as replicas:
        assert replicas.backward(columns, converter=converter) == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize("batch", [{"x": np.ones(2)}, (np.ones(2), np.ones(3)), iter([])])
def test_a_batch_that_cannot_be_split_is_refused(batch):
    with pytest.raises(mgpu.InputError, match="list of examples"):
        mgpu.Replicas(Net(), "cpu,cpu").backward(batch)


def test_a_static_graph_runs_as_an_ordinary_one():
    class Static(Mlp):
        @chainer.static_graph
        def __call__(self, x):
            return self.forward(x)

    model = L.Classifier(Static())
    x, t = concat_examples(labelled())
    expected = F.softmax_cross_entropy(model.predictor.forward(x), t)
    with mgpu.Replicas(model, "cpu,cpu") as replicas:
        assert [replicas.backward(labelled()) for _ in range(3)] == pytest.approx(
            [expected.item()] * 3
        )


def scaled_loss(model, gains, x, t):
    return model(x, t) * gains["loss"]


def test_an_edit_inside_the_loss_function_reaches_the_replicas():
    model, gains = Net(), {"loss": 1}
    loss_func = functools.partial(scaled_loss, model, gains)
    with mgpu.Replicas(model, "cpu,cpu") as replicas:
        first = replicas.backward(labelled(), loss_func)
        gains["loss"] = 3
        assert replicas.backward(labelled(), loss_func) == pytest.approx(3 * first)


def test_dump_graph_draws_the_graph_that_it_draws_for_chainer(tmp_path):
    def extend(trainer, model):
        trainer.extend(chainer.training.extensions.DumpGraph("main/loss"))

    for name in ("stock", "ours"):
        train(Case(extend=extend, n_steps=1), "cpu,cpu", tmp_path / name, stock=name == "stock")
    stock, ours = ((tmp_path / name / "cg.dot").read_text("utf-8") for name in ("stock", "ours"))
    assert ours.count("->") == stock.count("->") > 0


def test_stock_snapshot_loads_without_our_keys(tmp_path):
    model = with_batchnorm()
    iterator = chainer.iterators.SerialIterator(labelled(), 8, shuffle=False)
    stock = chainer.training.StandardUpdater(iterator, chainer.optimizers.SGD().setup(model))
    stock.update()
    chainer.serializers.save_npz(tmp_path / "stock.npz", stock)
    ours = make_updater(with_batchnorm(), "cpu,cpu")
    chainer.serializers.load_npz(tmp_path / "stock.npz", ours)
    assert_close(state_of(ours.replicas.model), state_of(model), 0)
    assert ours.iteration == 1


def blas_threads(model, shard):
    libraries = threadpoolctl.threadpool_info()
    return max(row["num_threads"] for row in libraries if row["user_api"] == "blas")


def test_cpu_replicas_divide_the_blas_threads():
    with threadpoolctl.threadpool_limits(4), mgpu.Replicas(Net(), "cpu,cpu") as replicas:
        available = blas_threads(None, None)
        assert replicas.map(blas_threads, range(2)) == [max(available // 2, 1)] * 2
        assert blas_threads(None, None) == available


@pytest.mark.gpu(2)
def test_lazy_parameters_on_a_gpu_follow_numpys_seed():
    from chainer.backends import cuda

    def first_weights(seed):
        np.random.seed(seed)
        model = Net(lazy=True)
        with mgpu.Replicas(model, "1,0") as replicas:
            replicas.backward(labelled())
        return host(model.l1.W).tolist()

    cuda.cupy.random.reset_states()  # as in a script that seeds only NumPy
    assert first_weights(0) == first_weights(0) != first_weights(1)


@pytest.mark.gpu(2)
def test_a_switch_to_processes_gives_back_the_threads_memory(monkeypatch):
    from chainer.backends import cuda

    from chainer_mgpu.parallel.workers import mode_trial

    monkeypatch.setattr(mode_trial, "_FIRST_TIMED_STEP", 1)
    monkeypatch.setattr(mode_trial, "_TIMED_STEPS", 1)
    model = L.Classifier(chainer.Sequential(L.Linear(4, 1 << 18), L.Linear(1 << 18, 3)))
    held = []
    with mgpu.Replicas(model, "0,1", workers="auto") as replicas:
        for _ in range(3):
            replicas.backward(labelled(4))
            with cuda.Device(1):
                held.append(cuda.cupy.get_default_memory_pool().total_bytes())
    assert held[1] - held[2] > 2 * 8 << 20  # at least the weights and their gradients
