"""Annealed numbers, counters, generators and averaged weights, wherever a script keeps them."""

import collections
import dataclasses
import functools
import itertools
import random
import sys
import types

import chainer
import numpy as np
import pytest
from chainer.training import extensions

import chainer_mgpu as mgpu
from chainer_mgpu.checkpoint.state import attribute_scan, attributes

from .scripts import Net, Script, assert_same, checkpointer_of, optimizer_of, outcome, weights_of

WHERE = [-1, "cpu,cpu", pytest.param("1,0", marks=pytest.mark.gpu(2))]
GENERATORS = [np.random.RandomState, np.random.default_rng, random.Random]


def set_rate(trainer, count):
    optimizer_of(trainer).lr = 0.1 / count


def counter_in_a_closure():
    count = 0

    def slow_down(trainer):
        nonlocal count
        count += 1
        set_rate(trainer, count)

    return slow_down


def list_in_a_default():
    seen = []
    return lambda trainer, same=seen: same.append(1) or set_rate(trainer, len(seen))


def argument_of_a_partial():
    def slow_down(counts, trainer):
        counts["calls"] += 1
        set_rate(trainer, counts["calls"])

    return functools.partial(slow_down, collections.Counter())


def itertools_counter():
    counter = itertools.count(1)
    return lambda trainer: set_rate(trainer, next(counter))


def nested_objects():
    @dataclasses.dataclass(frozen=True)
    class Best:
        count: int

    box = types.SimpleNamespace(inner={("a", 1): [Best(0)]})

    def slow_down(trainer):
        items = box.inner["a", 1]
        items[0] = Best(items[0].count + 1)
        set_rate(trainer, items[0].count)

    return slow_down


def attribute_of_a_class():
    class Counting:
        count = 0

        def __call__(self, trainer):
            type(self).count += 1
            set_rate(trainer, self.count)

    return Counting()


def beside_objects_that_resist_a_scan():
    class Message:
        count = 0

        def serialize(self):
            return str(self.count)

    chain = functools.reduce(lambda rest, _: types.SimpleNamespace(rest=rest), range(3000), None)
    message = Message()

    def slow_down(trainer):
        message.count += bool(chain)
        set_rate(trainer, message.count)

    return slow_down


def layers_that_take_turns():
    state = types.SimpleNamespace(layer=None)

    def shrink(trainer):
        net = optimizer_of(trainer).target.predictor
        state.layer = net.out if state.layer is net.hidden else net.hidden
        state.layer.b.array *= 0.5

    return shrink


@pytest.mark.parametrize(
    "make",
    [
        counter_in_a_closure, list_in_a_default, argument_of_a_partial, itertools_counter,
        nested_objects, attribute_of_a_class, beside_objects_that_resist_a_scan,
        layers_that_take_turns,
    ],
)  # fmt: skip
def test_state_of_an_extension(tmp_path, make):
    Script(extend=lambda t: t.extend(make(), "mine")).assert_resumes_exactly(tmp_path, 3, 7)


AT_THE_TOP = """
import settings
count = 0

def helper():
    global count
    count += 1
    settings.scale *= 0.9

def slow_down(trainer):
    helper()
    trainer.updater.get_optimizer("main").lr = settings.scale / count
"""


def test_globals_of_the_script_and_of_its_modules(tmp_path, monkeypatch):
    def extend(trainer):
        settings = types.ModuleType("settings")
        settings.scale = 0.1
        monkeypatch.setitem(sys.modules, "settings", settings)
        namespace = {"__name__": "__main__"}
        exec(AT_THE_TOP, namespace)
        trainer.extend(namespace["slow_down"])

    _, resumed = Script(extend=extend).assert_resumes_exactly(tmp_path, 3, 7)
    assert optimizer_of(resumed).lr == pytest.approx(0.1 * 0.9**12 / 12)


class Fading(Net):
    def __init__(self):
        super().__init__()
        self.alpha = 0.1

    def forward(self, x):
        return super().forward(x) * self.alpha


def fade_in(trainer):
    net = optimizer_of(trainer).target.predictor
    net.alpha += 0.1
    net.norm.decay *= 0.9


FADING = Script(model=Fading, extend=lambda trainer: trainer.extend(fade_in))


@pytest.mark.parametrize("where", WHERE)
def test_annealed_numbers_on_the_model(tmp_path, where):
    FADING.but(where=where).assert_resumes_exactly(tmp_path, 3, 7)


@pytest.mark.parametrize(("name", "alpha"), [("alpha", 1.3), ("main/predictor.alpha", 0.9)])
def test_the_script_keeps_an_attribute_only_by_its_full_name(tmp_path, name, alpha):
    FADING.run(tmp_path, save_every=4, crash_at=4)
    trainer = FADING.run(tmp_path, load={"script_wins": [name]})
    assert optimizer_of(trainer).target.predictor.alpha == pytest.approx(alpha)


def test_an_annealed_number_on_the_loss_function(tmp_path):
    class Loss:
        def __init__(self, model):
            self.model, self.weight = model, 1.0

        def __call__(self, x, t):
            return self.model(x, t) * self.weight

    def updater(iterator, optimizer, device):
        return mgpu.ParallelUpdater(
            iterator, optimizer, devices="cpu", loss_func=Loss(optimizer.target)
        )

    def anneal(trainer):
        trainer.updater.loss_func.weight *= 0.8

    Script(updater=updater, extend=lambda t: t.extend(anneal)).assert_resumes_exactly(tmp_path, 5)


@pytest.mark.parametrize("where", [-1, pytest.param(0, marks=pytest.mark.gpu(1))])
def test_a_generator_on_the_model(tmp_path, where):
    class Noisy(Net):
        def __init__(self):
            super().__init__()
            self.generator = chainer.get_device(where).xp.random.RandomState(3)

        def forward(self, x):
            return super().forward(x + self.generator.rand(*x.shape).astype("f"))

    Script(where, Noisy).assert_resumes_exactly(tmp_path, 5)


@pytest.mark.parametrize("where", WHERE)
@pytest.mark.parametrize("is_lazy", [False, True])
def test_averaged_weights_in_a_closure(tmp_path, where, is_lazy):
    def extend(trainer):
        model = optimizer_of(trainer).target
        average = None if is_lazy else model.copy("copy")

        def blend(trainer):
            nonlocal average
            average = average or model.copy("copy")
            for mean, param in zip(average.params(), model.params(), strict=True):
                mean.array += 0.1 * (param.array - mean.array)

        trainer.extend(blend)
        trainer.average = lambda: weights_of(average)

    script = Script(where, lambda: chainer.links.Linear(4, 3), extend=extend)
    straight, resumed = script.assert_resumes_exactly(tmp_path, 3, 7)
    np.testing.assert_equal(resumed.average(), straight.average())


class Augmented(chainer.dataset.DatasetMixin):
    def __init__(self, data, generator):
        self.data, self.generator = data, generator
        self.strength, self.weights = 1.0, np.ones(len(data), "f")
        self._cache = {}

    def __len__(self):
        return len(self.data)

    def get_example(self, i):
        x, label = self._cache.setdefault(i, types.SimpleNamespace(example=self.data[i])).example
        return x * self.weights[i] + np.float32(self.strength * self.generator.random()), label


def edit_the_data(trainer):
    data = trainer.updater.get_iterator("main").dataset
    if trainer.updater.iteration == 2:
        data.strength = 0.5
    if trainer.updater.iteration in (3, 9):
        data.weights[::2] *= 2


def augmented(generator, kind, **options):
    return Script(
        iterator=lambda data: kind(Augmented(data, generator(5)), 6, **options),
        extend=lambda trainer: trainer.extend(edit_the_data),
    )


@pytest.mark.parametrize("generator", GENERATORS)
def test_a_generator_and_edits_in_the_data_set(tmp_path, generator):
    augmented(generator, chainer.iterators.SerialIterator).assert_resumes_exactly(tmp_path, 3, 7)
    here = augmented(generator, mgpu.PrefetchIterator, n_workers=0)
    here.assert_resumes_exactly(tmp_path / "ours", 7)


@pytest.mark.windows
def test_loaders_follow_the_data_sets_generator_and_edits(tmp_path):
    here, loaders = (
        augmented(np.random.RandomState, mgpu.PrefetchIterator, n_workers=n) for n in (0, 1)
    )
    assert_same(loaders.resumed(tmp_path, 7), here.run_without_checkpointer(tmp_path))


@pytest.mark.parametrize("generator", GENERATORS)
def test_each_example_gets_other_noise_from_the_data_sets_generator(generator):
    data = Augmented([(np.float32(0), 0)] * 8, generator(5))
    iterator = mgpu.PrefetchIterator(data, 16, n_workers=0)
    assert len({noise for noise, _ in iterator.next()}) == 16


def test_a_large_change_of_a_data_set_is_named_and_not_copied(tmp_path, monkeypatch):
    monkeypatch.setattr(attribute_scan, "_MOST_BYTES_OF_DATA", 50)
    with pytest.warns(mgpu.MgpuWarning, match=r"hold main\.dataset\.weights,"):
        augmented(random.Random, mgpu.PrefetchIterator, n_workers=0).run(tmp_path)


def test_a_save_freezes_only_the_newest_rows_of_a_long_log(tmp_path, monkeypatch):
    def extend(trainer):
        report = extensions.LogReport(trigger=(1, "iteration"), log_name=None)
        report.log.extend({"iteration": -i, "loss": 1 / i} for i in range(1, 1998))
        trainer.extend(report)

    def freeze(value, *args, **options):
        n_rows.append(len(value) if isinstance(value, list) else 0)
        return real(value, *args, **options)

    n_rows, real = [], attributes.freeze
    script = Script(extend=extend, log=False)
    script.run(tmp_path, save_every=7, crash_at=7)
    monkeypatch.setattr(attributes, "freeze", freeze)
    start = Script(
        extend=lambda t: (extend(t), t.extend(Calling(n_rows.clear), "clear")), log=False
    )
    resumed = start.run(tmp_path, seed=1)
    assert checkpointer_of(resumed).resumed_from == 7
    assert 0 < sum(n_rows) < 300
    assert outcome(resumed)["log"] == outcome(script.run_without_checkpointer(tmp_path))["log"]


class Calling:
    def __init__(self, action):
        self._action = action

    def __call__(self, trainer):
        self._action()

    def serialize(self, serializer):
        pass
