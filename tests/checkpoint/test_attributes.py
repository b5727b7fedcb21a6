"""Users' objects that have no ``serialize``."""

import collections
import datetime
import enum
import io
import itertools
import pathlib
import queue
import random
import types

import chainer
import numpy as np
import pytest
from chainer.training import extensions
from matplotlib.figure import Figure

from chainer_mgpu.checkpoint.storage.values import freeze, thaw
from chainer_mgpu.errors import InputError, MgpuWarning

from .scripts import Script, assert_same, checkpointer_of, optimizer_of, weights_of


def with_extension(make):
    return Script(extend=lambda trainer: trainer.extend(make(trainer), "mine"))


class Plateau(chainer.training.Extension):
    def __init__(self, factor=0.5):
        self.factor = factor
        self.recent = collections.deque(maxlen=3)
        self.generator = np.random.default_rng(0)
        self.summary = chainer.Summary()

    def initialize(self, trainer):
        self.count = 0
        self.trigger_inside = chainer.training.get_trigger((3, "iteration"))

    def __call__(self, trainer):
        self.count += 1
        self.recent.append(trainer.observation["main/loss"].array)
        self.summary.add(sum(self.recent) + self.generator.random())
        if self.trigger_inside(trainer):
            optimizer_of(trainer).lr *= self.factor
            chainer.report({"mine": self.summary.compute_mean() + self.count})


class Slotted:
    __slots__ = ("count", "name")

    def __init__(self):
        self.count = 0

    def __call__(self, trainer):
        self.count += 1
        optimizer_of(trainer).lr = 0.1 / self.count

    def method(self, trainer):
        self(trainer)
        return False


def function_with_attributes(trainer):
    def slow_down(trainer):
        slow_down.count += 1
        optimizer_of(trainer).lr = 0.1 / slow_down.count

    slow_down.count = 0
    return slow_down


@pytest.mark.parametrize(
    "make", [lambda t: Plateau(), lambda t: Slotted(), function_with_attributes]
)
def test_changed_attributes_resume(tmp_path, make):
    with_extension(make).assert_resumes_exactly(tmp_path, 2, 7)


def test_a_bound_method_as_trigger(tmp_path):
    script = Script(extend=lambda t: t.extend(lambda _: None, "mine", trigger=Slotted().method))
    script.assert_resumes_exactly(tmp_path, 5)


def test_an_unchanged_attribute_is_the_scripts(tmp_path):
    with_extension(lambda t: Plateau(0.5)).run(tmp_path, save_every=4, crash_at=4)
    trainer = with_extension(lambda t: Plateau(0.25)).run(tmp_path)
    assert optimizer_of(trainer).lr == 0.05 * 0.5 * 0.25**3


def test_shared_data_is_filled_in_place_and_rebound_data_is_not(tmp_path):
    class Keeper:
        def __init__(self, history, start):
            self.history = history
            self.latest = start

        def __call__(self, trainer):
            self.history.append(trainer.updater.iteration)
            self.latest = self.latest + 1

    for crash_at in (3, 6, None):
        history, start = [], np.zeros(2)
        script = with_extension(lambda t: Keeper(history, start))  # noqa: B023
        trainer = script.run(tmp_path, save_every=3, crash_at=crash_at)
    assert history == list(range(1, 13))
    assert start.tolist() == [0, 0]
    assert trainer.get_extension("mine").latest.tolist() == [12, 12]


def test_a_model_of_the_extensions_own_is_saved(tmp_path):
    class Average:
        def __init__(self, trainer):
            self.model = optimizer_of(trainer).target
            self.average = self.model.copy("copy")

        def __call__(self, trainer):
            for mean, param in zip(self.average.params(), self.model.params(), strict=True):
                mean.array = (mean.array + param.array) / 2

    script = with_extension(Average).but(model=lambda: chainer.links.Linear(4, 3))
    both = script.assert_resumes_exactly(tmp_path, 5)
    np.testing.assert_equal(*(weights_of(t.get_extension("mine").average) for t in both))


class Holder:
    def __init__(self, thing, change):
        self.thing, self.change = thing, change

    def __call__(self, trainer):
        self.change(self.thing)


class Replacing:
    def __init__(self, first, later):
        self.thing, self._make = first, later

    def __call__(self, trainer):
        self.thing = self._make()


Best = collections.namedtuple("Best", "iteration")
Phase = enum.Enum("Phase", "early late")


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda t: Replacing(datetime.date.min, lambda: datetime.date.max), "mine.thing"),
        (lambda t: Replacing(Best(0), lambda: Best(1)), "mine.thing.0"),
        (lambda t: Replacing(Phase.early, lambda: Phase.late), "mine.thing"),
        (lambda t: Replacing(None, types.SimpleNamespace), "mine.thing"),
        (lambda t: Replacing(None, lambda: chainer.links.Linear(9, 9)), "mine.thing"),
        (lambda t: Replacing(np.sum, lambda: weights_of), "mine.thing"),
        (lambda t: Replacing({}, lambda: {id(optimizer_of(t).target): 1.0}), "mine.thing"),
        (lambda t: Holder((i for i in range(99)), next), "mine.thing"),
        (lambda t: Holder(itertools.cycle(range(99)), next), "mine.thing"),
        (lambda t: Holder([np], lambda items: items.append(np)), "mine.thing"),
        (lambda t: Holder({"a": np, "b": np}, lambda items: items.pop("a", 0)), "mine.thing.a"),
    ],
)
def test_state_that_cannot_be_saved_refuses_the_resume_by_name(tmp_path, monkeypatch, make, name):
    script = with_extension(make)
    with pytest.warns(MgpuWarning, match=f"hold {name}, so a resume will be refused") as caught:
        script.run(tmp_path, save_every=2, crash_at=4)
    assert len(caught) == 1
    with pytest.raises(
        InputError, match=rf"changed {name}, .*script_wins=\['{name}'\].*WINS={name}"
    ):
        script.run(tmp_path)
    script.run(tmp_path, save_every=2, crash_at=6, load={"script_wins": [name]})
    monkeypatch.setenv("CHAINER_MGPU_SCRIPT_WINS", f"lr,{name}")
    assert checkpointer_of(script.run(tmp_path)).resumed_from == 6


def test_things_that_are_not_state_get_no_warning(tmp_path):
    def use(held):
        held[0].write("x")
        held[4].put(object())
        held[5].text(0, 0, "x")

    with (tmp_path / "notes").open("w", encoding="utf-8") as file:
        things = [file, types.SimpleNamespace(rate=1), np, tmp_path, queue.Queue(), Figure()]
        script = with_extension(lambda t: Holder([*things, t], use))
        assert_same(script.resumed(tmp_path, 5), Script().run_without_checkpointer(tmp_path))


def test_print_report_does_not_repeat_old_rows(tmp_path):
    for crash_at in (7, None):
        file = io.StringIO()
        report = extensions.PrintReport(["iteration"], out=file)
        with_extension(lambda t, report=report: report).run(tmp_path, 7, crash_at)
    assert file.getvalue().replace("\x1b[J", "").split() == ["iteration", "9", "12"]


@pytest.mark.parametrize(
    "value",
    [
        2**80, float("-inf"), "学習", b"\x00\xff", np.float16(0.1), np.bool_(True),
        (1, [2.0, None]), pathlib.Path("a/b"), itertools.count(3), itertools.count(-1.5, 2),
        datetime.datetime(2020, 1, 2, 3), datetime.timedelta(-1, 2, 3),
        {1: {"a"}, ("b",): frozenset([2])}, collections.Counter("aab"), np.array(["x", "yz"]),
        collections.defaultdict(list, a=[1]), collections.OrderedDict(b=1, a=2),
    ],
)  # fmt: skip
def test_plain_data_keeps_its_types(value):
    assert repr(thaw(freeze(value))) == repr(value)


def test_a_generator_continues():
    generator = random.Random(1)
    assert thaw(freeze(generator)).random() == generator.random()
