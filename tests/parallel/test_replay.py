"""A replayed run is the eager run, bit for bit, and what cannot be replayed stays eager."""

import contextlib
import dataclasses
import functools
import gc
import itertools
import re

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest
from chainer import training
from chainer.backends import cuda

import chainer_mgpu as mgpu
from chainer_mgpu._cuda import graphs
from chainer_mgpu.parallel.divisors import divide
from chainer_mgpu.parallel.replica import recordings
from chainer_mgpu.parallel.workers import replay_choice
from chainer_mgpu.parallel.workers.replay_choice import ReplayChoice

from .cases import CASES
from .harness import Case, Net, gpus, host, labelled, make_updater, nothing, state_of, train

pytestmark = pytest.mark.gpu
ONE_AND_TWO = ["0", gpus("1,0")]
BETA = 1.0


@pytest.fixture
def steps(monkeypatch):
    """For each attempt at a step, whether every replica has replayed it."""
    seen, after_passes = [], ReplayChoice.after_passes

    def spy(self, outcomes):
        seen.append(all(outcome.is_replayed for outcome in outcomes))
        after_passes(self, outcomes)

    monkeypatch.setattr(ReplayChoice, "after_passes", spy)
    return seen


@pytest.fixture(params=[np.float32, chainer.mixed16], ids=["float32", "mixed"])
def any_precision(request):
    with chainer.using_config("dtype", request.param):
        yield


@pytest.fixture(
    params=[
        ("0", "thread"),
        pytest.param(("1,0", "thread"), marks=pytest.mark.gpu(2)),
        pytest.param(("0,1", "process"), marks=pytest.mark.gpu(2)),
    ],
    ids="-".join,
)
def anywhere(request, any_precision, small_buckets):
    """The devices and the workers."""
    return request.param


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        np.testing.assert_array_equal(found[key], value, err_msg=key)


def assert_equals_eager(case, devices, out, steps, **options):
    """Returns what the run has to say about replay. ``steps`` are then its own."""
    eagerly = {"replay": False, "workers": "thread", "overlap": False}
    expected_state, expected_log = train(case, devices, out, **options | eagerly)
    assert not any(steps)
    steps.clear()
    trainers = []

    def extend(trainer, model):
        trainers.append(trainer)
        case.extend(trainer, model)

    state, log = train(dataclasses.replace(case, extend=extend), devices, out, **options)
    assert all(np.isfinite(value).all() for value in state.values())
    assert_same(state, expected_state)
    for row, expected_row in zip(log, expected_log, strict=True):
        assert_same(row, expected_row)
    return trainers[0].updater.replicas.stepper.supervisor.replay.sentence


class ConvNet(chainer.Chain):
    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.conv = L.Convolution2D(2, 4, 3, pad=1)
            self.bn = L.BatchNormalization(4)
            self.l1 = L.Linear(16, 8)
            self.l2 = L.Linear(8, 3)

    def forward(self, x):
        h = F.max_pooling_2d(F.relu(self.bn(self.conv(x))), 2)
        return self.l2(F.dropout(F.tanh(self.l1(F.dropout(h, 0.2))), 0.3))


def pictures(n=44):
    random = np.random.RandomState(3)
    values = random.randn(n, 2, 4, 4).astype(chainer.get_dtype())
    return list(zip(values, random.randint(3, size=n).astype(np.int32), strict=True))


def in_two_epochs():
    """Seven full batches, a short one, and so again."""
    data = pictures()
    batches = [data[i : i + 6] for i in range(0, len(data), 6)] * 2

    class Batches(chainer.iterators.SerialIterator):
        def __next__(self):
            return batches.pop(0)

        next = __next__

    return Batches(data, 6)


def busy_trainer(trainer, model):
    """A changing rate, validation between the steps, and a short last batch."""
    trainer.updater._iterators["main"] = in_two_epochs()
    trainer.extend(training.extensions.ExponentialShift("lr", 0.9))
    once = chainer.iterators.SerialIterator(pictures(10), 4, repeat=False, shuffle=False)
    trainer.extend(mgpu.Evaluator(once, model), trigger=(5, "iteration"))


def edit_weights(model, optimizer, iteration):
    if iteration in (6, 9):
        with chainer.using_device(model.device):
            model.predictor.l1.W.array[0] *= 0.5
            model.predictor.bn.avg_mean += 1


def mixed_precision(model, optimizer):
    if chainer.get_dtype() == np.float16:
        optimizer.use_fp32_update()
        optimizer.loss_scaling(interval=2)  # so that the scale changes


BUSY = Case(
    lambda: L.Classifier(ConvNet()),
    pictures,
    n_steps=12,
    prepare=mixed_precision,
    between=edit_weights,
    extend=busy_trainer,
    ours={"sync_batchnorm": False},
)
PLAIN = Case(n_steps=8)


def test_a_busy_run_equals_the_eager_one(anywhere, steps, tmp_path):
    devices, workers = anywhere
    said = assert_equals_eager(BUSY, devices, tmp_path, steps, workers=workers)
    assert steps == [False] * 3 + [True] * 4 + [False] + [True] * 4
    assert said == "67% of the steps were replayed as graphs."


@pytest.fixture(autouse=True)
def without_cupys_cudnn():
    """CuPy 13's binding refuses a capture."""
    with chainer.using_config("use_cudnn", "never" if cuda.has_cupy_cudnn else "auto"):
        yield


SCRIPTS = [name for name, case in CASES.items() if case.between is not nothing]
SCRIPTS += ["dict examples", "loss is a partial", "spectral normalisation", "stock extensions"]


@pytest.mark.gpu(2)
@pytest.mark.parametrize("name", SCRIPTS)
def test_what_scripts_do_after_a_recording_gives_the_eager_run(name, steps, tmp_path):
    def between(model, optimizer, iteration):
        if iteration > 4:
            CASES[name].between(model, optimizer, iteration - 4)

    case = dataclasses.replace(CASES[name], n_steps=8, between=between)
    assert_equals_eager(case, "1,0", tmp_path, steps)


class Counted(chainer.Chain):
    def __init__(self, *terms):
        super().__init__()
        self.terms = terms
        with self.init_scope():
            self.net = L.Linear(4, 3)

    def forward(self, x, t, mask):
        y = self.net(x)
        loss = sum(term(self, y, t, mask) for term in self.terms)
        chainer.report({"loss": loss}, self)
        return loss


def ignoring(model, y, t, mask):
    return F.softmax_cross_entropy(y, t)


def summing(model, y, t, mask):
    return F.sum(y * mask) / 50


def by_overlap(model, y, t, mask):
    overlap = F.sigmoid(y).array * mask
    return divide(F.sum(F.softplus(y) - y * overlap**2), overlap.sum())


def masked(n=40):
    random = np.random.RandomState(5)
    masks = (random.rand(n, 3) < 0.5).astype("f")
    labels = random.randint(-1, 3, n).astype("i")
    return list(zip(random.randn(n, 4).astype("f"), labels, masks, strict=True))


@pytest.mark.gpu(2)
@pytest.mark.parametrize("terms", [[ignoring], [summing], [by_overlap], [ignoring, by_overlap]])
def test_divisors_are_each_steps_own(terms, steps, tmp_path):
    case = Case(functools.partial(Counted, *terms), masked, batch_size=9, n_steps=10)
    assert_equals_eager(case, "0,1", tmp_path, steps)
    assert all(steps[-2:])


@pytest.mark.gpu(2)
def test_shard_weights_are_each_steps_own(steps, tmp_path):
    weight = {"shard_weight": lambda shard: sum(t >= 0 for _, t, _ in shard)}
    case = Case(functools.partial(Counted, ignoring), masked, 9, n_steps=8, ours=weight)
    assert_equals_eager(case, "0,1", tmp_path, steps)
    assert all(steps[3:])


def test_a_resumed_run_is_the_unbroken_eager_one(anywhere, steps, tmp_path):
    devices, workers = anywhere

    def run(out, length, **options):
        np.random.seed(0)
        model = L.Classifier(ConvNet())
        updater = make_updater(model, devices, pictures(), sync_batchnorm=False, **options)
        mixed_precision(model, updater.get_optimizer("main"))
        trainer = training.Trainer(updater, (length, "iteration"), str(tmp_path / out))
        checkpointer = mgpu.Checkpointer()
        checkpointer.maybe_load(trainer)
        trainer.extend(checkpointer, trigger=(5, "iteration"))
        trainer.run()
        return state_of(model)

    run("broken", 5)
    resumed = run("broken", 10, workers=workers)
    assert steps == ([False] * 3 + [True] * 2) * 2
    assert_same(resumed, run("whole", 10, replay=False))


class Counting(Net):
    n = 0

    def predict(self, x):
        self.n += 1
        return super().predict(x) * self.n


class Printing(Net):
    def predict(self, x):
        print("a pass")
        return super().predict(x)


class Noisy(Net):
    def predict(self, x):
        return super().predict(x) * np.random.rand()


class Branching(Net):
    def predict(self, x):
        return super().predict(x if x[0, 0] > 0 else -x)


class Annealed(Net):
    beta = 1.0

    def predict(self, x):
        return super().predict(x) * self.beta * BETA


class Remembering(Net):
    last = None

    def predict(self, x):
        y = super().predict(x)
        result = y if self.last is None else y + self.last
        self.last = y.array
        return result


@functools.lru_cache(1)
def ramp(xp, device, n):
    return xp.arange(n, dtype="f")


class Caching(Net):
    def predict(self, x):
        return super().predict(x) + ramp(self.xp, x.device.id, 3)


def anneal(model, optimizer, iteration):
    model.beta = 0.9**iteration


def anneal_global(model, optimizer, iteration):
    globals()["BETA"] = 0.9 ** (iteration % PLAIN.n_steps)


@pytest.mark.parametrize("replay", ["auto", True])
@pytest.mark.parametrize(
    ("model", "between", "cause"),
    [
        (Counting, None, r"\.n\b"),
        (Noisy, None, "draws random numbers"),
        (Branching, None, "branch on the value|D2H"),
        (Remembering, None, "keeps self.last|differ|keeps changing"),
        (Annealed, anneal, "beta, which keeps changing"),
        (Annealed, anneal_global, "BETA, which keeps changing"),
    ],
)
def test_what_differs_between_steps_stays_eager(model, between, cause, replay, steps, tmp_path):
    case = dataclasses.replace(PLAIN, model=model, between=between or PLAIN.between)
    said = assert_equals_eager(case, "0", tmp_path, steps, replay=replay)
    assert not any(steps)
    assert re.search(f"not replayed.*({cause})", said)


def test_a_cache_is_not_trusted_with_an_array(steps, tmp_path):
    said = assert_equals_eager(dataclasses.replace(PLAIN, model=Caching), "0", tmp_path, steps)
    assert "ramp, a cache" in said


@pytest.mark.parametrize(("replay", "n_lines"), [("auto", 8), (True, 5)])
def test_only_the_users_word_skips_a_print(replay, n_lines, tmp_path, capsys):
    train(dataclasses.replace(PLAIN, model=Printing), "0", tmp_path, replay=replay)
    assert capsys.readouterr().out.count("a pass") == n_lines


class Drifting(Net):
    ticks = itertools.count()

    def predict(self, x):
        return super().predict(x) * (1 + 1e-6 * next(self.ticks))


def test_a_drift_within_the_tolerance_is_not_replayed_on_the_users_word(steps, tmp_path):
    with chainer.using_config("cudnn_deterministic", False):
        train(dataclasses.replace(PLAIN, model=Drifting), "0", tmp_path, replay=True)
    assert not any(steps)


class Shrinking(Net):
    """Its forward writes into a weight and into an attribute."""

    def __init__(self):
        super().__init__()
        self.offset = cuda.cupy.zeros(3, "f")

    def predict(self, x):
        self.xp.copyto(self.l1.W.array, self.l1.W.array * 0.9)
        self.xp.copyto(self.offset, self.offset + self.l3.b.array)
        return super().predict(x) + self.offset


@pytest.mark.parametrize("replay", ["auto", True])
def test_a_forward_that_writes_into_the_model_does_so_once_a_step(replay, steps, tmp_path):
    case = dataclasses.replace(PLAIN, model=Shrinking)
    assert_equals_eager(case, "0", tmp_path, steps, replay=replay)


class WithSpareHead(Net):
    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.spare = L.Linear(8, 8)


@pytest.mark.gpu(2)
def test_weights_that_forward_never_reads_do_not_spoil_a_recording(steps, tmp_path, small_buckets):
    assert_equals_eager(dataclasses.replace(PLAIN, model=WithSpareHead), "0,1", tmp_path, steps)
    assert steps[-1]


class Masked(Net):
    def __init__(self):
        super().__init__()
        self.mask = cuda.cupy.ones(3, "f")

    def predict(self, x):
        return super().predict(x) * self.mask


def freeze(model):
    model.l1.W._requires_grad = model.l1.W.node._requires_grad = False


EDITS = {
    "attribute": (Annealed, lambda model: setattr(model, "beta", 0.5)),
    "array in place": (Masked, lambda model: model.mask.fill(0.5)),
    "array replaced": (Masked, lambda model: setattr(model, "mask", model.mask * 0.5)),
    "weights replaced": (Net, lambda model: setattr(model.l2.W, "array", model.l2.W.array * 0.5)),
    "frozen": (Net, freeze),
    "link hook": (Net, lambda model: model.l2.add_hook(chainer.link_hooks.WeightStandardization())),
}


@pytest.mark.parametrize("devices", ONE_AND_TWO)
@pytest.mark.parametrize("name", EDITS)
def test_an_edit_is_followed_by_a_new_recording(name, devices, steps, tmp_path):
    model, edit = EDITS[name]

    def between(model, optimizer, iteration):
        if iteration == 5:
            edit(model)

    assert_equals_eager(Case(model, n_steps=11, between=between), devices, tmp_path, steps)
    assert steps[4]
    assert steps[-1]


@pytest.mark.parametrize("devices", ONE_AND_TWO)
def test_results_and_gradients_that_the_user_keeps_stay_as_they_were(devices, steps):
    def run(replay):
        np.random.seed(0)
        model, kept = L.Classifier(L.Linear(4, 3)), []
        updater = make_updater(model, devices, replay=replay)
        for _ in range(7):
            updater.update()
            kept += [model.loss, model.y, model.accuracy, model.predictor.W.grad]
        updater.finalize()
        return dict(enumerate(map(host, kept))), model

    (expected, _), (found, model) = run(False), run("auto")
    assert_same(found, expected)
    assert steps[-1]
    with pytest.raises(mgpu.InputError, match="replay=False"):
        model.loss.backward()


class Unrecordable(ConvNet):
    """Fails in the middle of a capture, and only there."""

    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def forward(self, x):
        y, stream = super().forward(x), cuda.cupy.cuda.get_current_stream()
        if stream.is_capturing() and self.fault == "has failed":
            stream.synchronize()
        elif stream.is_capturing():
            cuda.cupy.empty(1 << 40, np.uint8)
        return y


@pytest.mark.parametrize("fault", ["has failed", "no room"])
def test_a_failed_capture_leaves_the_step_to_the_eager_path(fault, anywhere, steps, tmp_path):
    devices, workers = anywhere
    case = dataclasses.replace(BUSY, model=lambda: L.Classifier(Unrecordable(fault)), n_steps=6)
    said = assert_equals_eager(case, devices, tmp_path, steps, workers=workers, replay=True)
    assert fault in said
    assert not any(steps)
    assert gc.isenabled()


@pytest.mark.gpu(2)
def test_a_divided_network_stays_eager(steps, tmp_path):
    def over_pairs(model, y, t, mask):
        return F.mean((F.expand_dims(y, 0) - F.expand_dims(y, 1)) ** 2)

    model = functools.partial(Counted, over_pairs)
    case = Case(model, masked, batch_size=9, n_steps=7, way="divided network")
    assert "divided" in assert_equals_eager(case, "0,1", tmp_path, steps, replay=True)
    assert not any(steps)


@pytest.mark.parametrize("is_deterministic", [True, False])
def test_a_replay_that_differs_is_never_used(
    is_deterministic, steps, tmp_path, monkeypatch, capsys
):
    def skip_a_product(program):
        product = [call for call in program.calls if "multiply" in repr(call)][-1]
        for call in program.calls:
            if call is not product:
                call()

    monkeypatch.setattr(graphs.Program, "run", skip_a_product)
    with chainer.using_config("cudnn_deterministic", is_deterministic):
        assert recordings.DIFFERS in assert_equals_eager(PLAIN, "0", tmp_path, steps)
    assert not any(steps)
    assert capsys.readouterr().err.count(recordings.DIFFERS) == 1


def test_kernels_that_are_not_deterministic_are_replayed_too(steps, tmp_path):
    with chainer.using_config("cudnn_deterministic", False):
        train(dataclasses.replace(BUSY, n_steps=5), "0", tmp_path)
    assert steps[-1]


class Wide(Net):
    def predict(self, x):
        wide = F.tanh(F.broadcast_to(super().predict(x)[..., None], (len(x), 3, 20_000)))
        return F.mean(wide, axis=2)


@contextlib.contextmanager
def room_for(n_bytes):
    pool = cuda.cupy.get_default_memory_pool()
    gc.collect()
    pool.free_all_blocks()
    pool.set_limit(size=pool.total_bytes() + n_bytes)
    try:
        yield pool
    finally:
        pool.set_limit(size=0)


def test_a_card_with_room_for_one_step_stays_eager(steps, tmp_path):
    with room_for(6_000_000):
        said = assert_equals_eager(dataclasses.replace(PLAIN, model=Wide), "0", tmp_path, steps)
    assert "no room" in said
    assert not any(steps)


def test_a_recording_gives_way_to_a_larger_batch(steps):
    def run(replay):
        np.random.seed(0)
        with room_for(13_000_000), mgpu.Replicas(model := Wide(), "0", replay=replay) as replicas:
            for size in (7, 7, 7, 7, 7, 23):
                replicas.backward(labelled(size))
        return host(model.l1.W.grad), replicas.stepper.supervisor.replay.sentence

    (found, said), (expected, _) = run("auto"), run(False)
    np.testing.assert_array_equal(found, expected)
    assert "no room" in said
    assert steps[:6] == [False] * 3 + [True] * 2 + [False]


@pytest.mark.parametrize("devices", ONE_AND_TWO)
def test_a_recordings_memory_goes_back_with_the_workers(devices, steps, tmp_path):
    with room_for(100_000_000) as pool:
        before = pool.used_bytes()
        train(dataclasses.replace(PLAIN, model=Wide), devices, tmp_path)
        gc.collect()
        assert pool.used_bytes() - before < 100_000
    assert steps[-1]


@pytest.mark.rig
@pytest.mark.gpu(2)
def test_buckets_leave_between_the_graphs_of_backward(steps, small_buckets, monkeypatch):
    import cuda_on_cpu

    from chainer_mgpu.parallel.exchange.reducer import Reducer

    updater, send_own, launched = make_updater(Net(), "0,1"), Reducer.send_own, []

    def spy(reducer, k, flat):
        launched.append(cuda_on_cpu.kernel_counts(0)["cublas_gemm"])
        send_own(reducer, k, flat)

    for _ in range(4):
        updater.update()
    monkeypatch.setattr(Reducer, "send_own", spy)
    updater.update()
    updater.finalize()
    assert steps[-1]
    assert len(set(launched)) >= 3


def test_cards_that_wait_for_python_get_one_line(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(replay_choice, "_TIMED_STEPS", range(3, 6))
    monkeypatch.setattr(replay_choice, "BUSY_CARD", 10)
    train(dataclasses.replace(PLAIN, model=Printing), "0", tmp_path)
    (line,) = capsys.readouterr().err.splitlines()
    assert "uses print" in line
    assert "replay=True" in line
