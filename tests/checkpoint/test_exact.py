"""Every stock optimizer, extension, trigger and iterator, straight and resumed."""

import io

import chainer
import chainer.links as L
import numpy as np
import pytest
from chainer import iterators, optimizer_hooks, optimizers
from chainer.training import extensions, triggers
from hypothesis import given
from hypothesis import strategies as st

import chainer_mgpu as mgpu

from .scripts import Net, Script, assert_same, examples, jitter, optimizer_of, outcome

EACH = (1, "iteration")


def every(n):
    return (n, "iteration")


def extending(*makers):
    """Each maker takes the trainer and returns an extension and its trigger."""

    def extend(trainer):
        for make in makers:
            extension, trigger = make(trainer)
            trainer.extend(extension, trigger=trigger)

    return Script(extend=extend)


def halving(make_trigger):
    return extending(lambda t: (extensions.ExponentialShift("lr", 0.5), make_trigger()))


def model_of(trainer):
    return optimizer_of(trainer).target


def hooked(hook):
    def extend(trainer):
        optimizer_of(trainer).add_hook(hook())

    return Script(extend=extend)


class EveryFifthCall:
    def __init__(self):
        self.calls = 0

    def __call__(self, trainer):
        self.calls += 1
        return self.calls % 5 == 0


class EitherOf:
    def __init__(self, *inner):
        self.inner = list(inner)

    def __call__(self, trainer):
        return sum(trigger(trainer) for trigger in self.inner) > 0


class FadingDecay:
    """An optimizer hook with state."""

    name = "FadingDecay"
    call_for_each_param = True

    def __init__(self):
        self.rate = 0.5

    def __call__(self, rule, param):
        self.rate *= 0.95
        with chainer.using_device(param.device):
            param.grad += self.rate * param.array


class Recurrent(chainer.Chain):
    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.lstm = L.LSTM(4, 3)

    def forward(self, x):
        for state in (self.lstm.h, self.lstm.c):
            if state is not None:
                state.unchain()
        return self.lstm(x)


def spectral():
    net = Net()
    net.out.add_hook(chainer.link_hooks.SpectralNormalization())
    return net


def mixed_precision(trainer):
    optimizer = optimizer_of(trainer)
    optimizer.use_fp32_update()
    optimizer.loss_scaling(interval=2)


def edit_by_hand(trainer):
    """Hyperparameters and flags that no stock object knows of."""
    net = model_of(trainer).predictor
    net.hidden.disable_update()

    def edit(trainer):
        iteration = trainer.updater.iteration
        if iteration == 2:
            optimizer_of(trainer).momentum = 0.5
            net.out.b.update_rule.hyperparam.lr = 0.3
            net.norm.disable_update()
        if iteration == 6:
            net.hidden.enable_update()

    trainer.extend(edit)


def evaluator(trainer):
    sampler = iterators.ShuffleOrderSampler(np.random.RandomState(3))
    iterator = iterators.SerialIterator(examples(7), 3, repeat=False, order_sampler=sampler)
    model = model_of(trainer)
    return extensions.Evaluator(iterator, model, device=model.device), every(3)


def our_evaluator(devices):
    def make(trainer):
        iterator = iterators.SerialIterator(examples(7), 3, repeat=False, shuffle=False)
        return mgpu.Evaluator(iterator, model_of(trainer), devices=devices), every(3)

    return make


def micro_average(trainer):
    def report(trainer):
        chainer.report({"n": trainer.updater.iteration**2, "d": 3})

    trainer.extend(report, priority=300)
    return extensions.MicroAverage("n", "d", "ratio", every(3)), None


def observed_plot(trainer):
    plot = extensions.PlotReport(["main/loss"], trigger=every(12))

    def observe(trainer):
        chainer.report({"plotted": sum(y for _, y in plot._data["main/loss"])})

    trainer.extend(plot, priority=300)
    trainer.extend(observe, priority=200)
    return extensions.FailOnNonNumber(), None


def observed_statistics_plot(trainer):
    plot = extensions.VariableStatisticsPlot(
        model_of(trainer), 3, percentile_sigmas=(), trigger=every(100)
    )
    trainer.extend(plot, priority=300)
    return extensions.observe_value("samples", lambda t: plot._samples.data.sum()), EACH


def prefetching(kind, random_state=None, transform=False, **options):
    def make(data):
        if random_state is not None:
            options["order_sampler"] = iterators.ShuffleOrderSampler(np.random.RandomState(5))
        data = chainer.datasets.TransformDataset(data, jitter) if transform else data
        return kind(data, 6, **options)

    return make


def draws_nothing():
    """A model that cannot race with a prefetching thread for NumPy's generator."""
    return L.Linear(4, 3)


OPTIMIZERS = [
    "AdaBound", "AdaDelta", "AdaGrad", "Adam", "AdamW", "AMSBound", "AMSGrad",
    "CorrectedMomentumSGD", "MomentumSGD", "MSVAG", "NesterovAG", "RMSprop", "RMSpropGraves", "SGD",
    "SMORMS3",
]  # fmt: skip
SHIFTS = {
    "ExponentialShift": lambda t: (extensions.ExponentialShift("lr", 0.5), every(2)),
    "InverseShift": lambda t: (extensions.InverseShift("lr", 0.5, 1), every(2)),
    "LinearShift": lambda t: (extensions.LinearShift("lr", (0.1, 0.01), (2, 9)), None),
    "MultistepShift": lambda t: (extensions.MultistepShift("lr", 0.5, [2, 9], 0.1), None),
    "PolynomialShift": lambda t: (extensions.PolynomialShift("lr", 2, 20), None),
    "StepShift": lambda t: (extensions.StepShift("lr", 0.5, 3), None),
    "WarmupShift": lambda t: (extensions.WarmupShift("lr", 0.001, 3, 0.1), None),
}
CASES = {
    **{name: Script(optimizer=getattr(optimizers, name)) for name in OPTIMIZERS},
    **{name: extending(make) for name, make in SHIFTS.items()},
    "two shifts of lr": extending(SHIFTS["ExponentialShift"], SHIFTS["WarmupShift"]),
    "GradientClipping": hooked(lambda: optimizer_hooks.GradientClipping(0.1)),
    "GradientNoise": hooked(lambda: optimizer_hooks.GradientNoise(0.01)),
    "WeightDecay": hooked(lambda: optimizer_hooks.WeightDecay(0.01)),
    "a hook with state": hooked(FadingDecay),
    "edits by hand": Script(extend=edit_by_hand),
    "mixed16": Script(dtype=chainer.mixed16, extend=mixed_precision),
    "LSTM": Script(model=Recurrent),
    "SpectralNormalization": Script(model=spectral),
    "Evaluator": extending(evaluator),
    "our Evaluator": extending(our_evaluator(None), our_evaluator("cpu,cpu")),
    "MicroAverage": extending(micro_average),
    "PlotReport": extending(observed_plot),
    "VariableStatisticsPlot": extending(observed_statistics_plot),
    "ParameterStatistics": extending(
        lambda t: (
            extensions.ParameterStatistics(
                model_of(t), {"sum": lambda x: x.sum()}, trigger=every(3)
            ),
            None,
        )
    ),
    "the other extensions": extending(
        lambda t: (extensions.observe_lr(), every(2)),
        lambda t: (extensions.PrintReport(["main/loss"], out=io.StringIO()), None),
        lambda t: (extensions.ProgressBar(update_interval=6), None),
        lambda t: (extensions.DumpGraph("main/loss"), None),
        lambda t: (extensions.unchain_variables(), None),
        lambda t: (extensions.snapshot(), every(11)),
        lambda t: (extensions.snapshot_object(model_of(t), "model.npz"), every(11)),
    ),
    "IntervalTrigger": halving(lambda: (0.7, "epoch")),
    "ManualScheduleTrigger": halving(lambda: triggers.ManualScheduleTrigger([2, 3], "iteration")),
    "MaxValueTrigger": halving(lambda: triggers.MaxValueTrigger("main/loss", every(3))),
    "MinValueTrigger": halving(lambda: triggers.MinValueTrigger("main/loss", EveryFifthCall())),
    "BestValueTrigger": halving(
        lambda: triggers.BestValueTrigger(
            "main/loss", lambda a, b: b < a, lambda t: t.updater.iteration % 3 == 0
        )
    ),
    "OnceTrigger": halving(triggers.OnceTrigger),
    "TimeTrigger": halving(lambda: triggers.TimeTrigger(1e6)),
    "EarlyStoppingTrigger": Script(
        stop=lambda: triggers.EarlyStoppingTrigger(
            every(3), "falling", patience=2, mode="max", max_trigger=every(30)
        ),
        extend=lambda trainer: trainer.extend(
            extensions.observe_value("falling", lambda t: -t.updater.iteration), trigger=EACH
        ),
    ),
    "a user's trigger": halving(EveryFifthCall),
    "nested triggers": halving(
        lambda: EitherOf(EveryFifthCall(), triggers.IntervalTrigger(3, "iteration"))
    ),
    "a sampler's own generator": Script(iterator=prefetching(iterators.SerialIterator, True)),
    "MultithreadIterator": Script(iterator=prefetching(iterators.MultithreadIterator)),
    "MultithreadIterator, random transform": Script(
        model=draws_nothing, iterator=prefetching(iterators.MultithreadIterator, transform=True)
    ),
    "MultiprocessIterator": Script(
        iterator=prefetching(iterators.MultiprocessIterator, True, n_processes=1, n_prefetch=4)
    ),
    "MultiprocessIterator, in order": Script(
        iterator=prefetching(iterators.MultiprocessIterator, shuffle=False, n_processes=1)
    ),
    "PrefetchIterator": Script(
        iterator=lambda data: mgpu.PrefetchIterator(
            chainer.datasets.TransformDataset(data, jitter), 6, n_workers=0
        )
    ),
}
GPUS = pytest.param("1,0", marks=pytest.mark.gpu(2))


@pytest.mark.parametrize("where", [-1, "cpu,cpu", GPUS])
@pytest.mark.parametrize("case", CASES)
def test_a_resumed_run_is_the_straight_run(case, where, tmp_path):
    stops = (4, 7) if where == -1 else (7,)  # an epoch ends in steps 4 and 8
    CASES[case].but(where=where).assert_resumes_exactly(tmp_path, *stops)


@pytest.mark.gpu(1)
@pytest.mark.parametrize(
    "case", ["Adam", "GradientNoise", "mixed16", "LSTM", "MaxValueTrigger", "Evaluator"]
)
def test_standard_updater_on_a_gpu(case, tmp_path):
    CASES[case].but(where=0).assert_resumes_exactly(tmp_path, 4, 7)


def test_the_table_has_every_stock_optimizer_shift_and_trigger():
    def names(module, suffix=""):
        return {n for n, v in vars(module).items() if isinstance(v, type) and n.endswith(suffix)}

    assert names(optimizers) | names(extensions, "Shift") | names(triggers) <= CASES.keys()


@pytest.mark.parametrize("where", [-1, "cpu,cpu"])
@pytest.mark.parametrize("case", ["Evaluator", *(c for c in CASES if "Iterator" in c)])
def test_saving_does_not_change_the_run(case, where, tmp_path):
    script = CASES[case].but(where=where)
    assert_same(script.run(tmp_path, save_every=1), script.run_without_checkpointer(tmp_path))


def test_a_custom_updater_keeps_the_seed_of_its_replicas(tmp_path):
    class Custom(chainer.training.StandardUpdater):
        def __init__(self, iterator, optimizer, device):
            super().__init__(iterator, optimizer)
            self.replicas = mgpu.Replicas(optimizer.target, "cpu,cpu")

        def update_core(self):
            self.replicas.backward(self.get_iterator("main").next())
            self.get_optimizer("main").update()

        def finalize(self):
            self.replicas.close()

    Script(updater=Custom).assert_resumes_exactly(tmp_path, 5)


def test_prefetch_workers(tmp_path):
    def iterator(data):
        return mgpu.PrefetchIterator(
            chainer.datasets.TransformDataset(data, jitter), 6, n_workers=1
        )

    resumed = Script("cpu,cpu", iterator=iterator).resumed(tmp_path, 5)
    in_process = CASES["PrefetchIterator"].but(where="cpu,cpu")
    assert_same(resumed, in_process.run_without_checkpointer(tmp_path))


def test_a_finished_schedule_keeps_its_last_rate(tmp_path):
    trainer = CASES["ManualScheduleTrigger"].resumed(tmp_path, 5)
    assert [values["lr"] for values, _ in outcome(trainer)["rates"]] == (
        [0.05, 0.05, 0.025] + [0.0125] * 9
    )


@given(stop=st.integers(1, 11), order=st.permutations(range(6)), priority=st.integers(-5, 500))
def test_any_stop_point_and_registration_order(tmp_path_factory, stop, order, priority):
    def run(out, seed, crash_at):
        script = Script(log=False)
        trainer = script.build(out, seed)
        checkpointer = mgpu.Checkpointer()
        steps = [
            lambda: checkpointer.maybe_load(trainer),
            lambda: trainer.extend(checkpointer, trigger=every(stop), priority=priority),
            lambda: trainer.extend(extensions.WarmupShift("lr", 0.001, 5, 0.1)),
            lambda: trainer.extend(extensions.ExponentialShift("lr", 0.5), trigger=every(4)),
            lambda: trainer.extend(
                extensions.ExponentialShift("momentum", 0.9), trigger=EveryFifthCall()
            ),
            lambda: trainer.extend(extensions.LogReport(trigger=(1, "epoch"), log_name=None)),
        ]
        for index in order:
            if out.name != "plain" or index > 1:
                steps[index]()
        return script.finish(trainer, crash_at)

    folder = tmp_path_factory.mktemp("order")
    run(folder, 0, stop)
    assert_same(run(folder, 1, None), run(folder / "plain", 0, None))
