"""What a run changes on its updater, iterator, links and update rules."""

import chainer
import numpy as np
import pytest
from chainer import iterators
from chainer.training import triggers

import chainer_mgpu as mgpu
from chainer_mgpu.checkpoint.state.scope import unsaved_attributes
from chainer_mgpu.errors import MgpuWarning

from .scripts import Net, Script, optimizer_of


def at_step_2(change):
    return lambda t: t.extend(change, trigger=triggers.ManualScheduleTrigger(2, "iteration"))


def test_a_counter_on_a_subclass_of_parallel_updater(tmp_path):
    class Decaying(mgpu.ParallelUpdater):
        steps = 0

        def update_core(self):
            self.steps += 1
            self.get_optimizer("main").lr = 0.1 / self.steps
            super().update_core()

    _, resumed = Script(updater=Decaying).assert_resumes_exactly(tmp_path, 5)
    assert resumed.updater.steps == 12


@pytest.mark.parametrize(
    ("base", "options"),
    [
        (iterators.SerialIterator, {}),
        (iterators.MultithreadIterator, {}),
        (mgpu.PrefetchIterator, {"n_workers": 0}),
    ],
)
def test_a_counter_on_a_subclass_of_an_iterator(tmp_path, base, options):
    class Growing(base):
        batches = 0

        def __next__(self):
            self.batches += 1
            return [(x * self.batches, label) for x, label in super().__next__()]

        next = __next__

    script = Script(iterator=lambda data: Growing(data, 6, **options))
    _, resumed = script.assert_resumes_exactly(tmp_path, 5)
    assert resumed.updater.get_iterator("main").batches == 12


@pytest.mark.parametrize("stop", [2, 5])
@pytest.mark.parametrize("kind", [iterators.SerialIterator, iterators.MultithreadIterator])
def test_a_batch_size_that_the_run_raised(tmp_path, kind, stop):
    script = Script(
        iterator=lambda data: kind(data, 4),
        extend=at_step_2(lambda t: setattr(t.updater.get_iterator("main"), "batch_size", 7)),
    )
    _, resumed = script.assert_resumes_exactly(tmp_path, stop)
    assert resumed.updater.get_iterator("main").batch_size == 7


class Centered(Net):
    def __init__(self, mean):
        super().__init__()
        self.mean = mean
        self.constant = np.full(4, np.nan)

    def forward(self, x):
        self.made_anew = self.xp.ones(4, x.dtype)
        if self.mean is None:
            self.mean = self.xp.zeros(4, x.dtype)
        self.mean += x.mean(axis=0) / 10
        return super().forward(x - self.mean)


@pytest.mark.parametrize("where", [-1, pytest.param(0, marks=pytest.mark.gpu(1))])
@pytest.mark.parametrize("start", ["array", 0.0, None])
def test_an_array_that_changes_on_a_link(tmp_path, start, where):
    def model():
        return Centered(
            chainer.get_device(where).send(np.zeros(4, "f")) if start == "array" else start
        )

    Script(where, model).assert_resumes_exactly(tmp_path, 3, 7)


def test_a_replaced_update_rule_refuses_the_resume(tmp_path):
    def replace(trainer):
        rule = chainer.optimizers.SGD(0.5).create_update_rule()
        optimizer_of(trainer).target.predictor.out.W.update_rule = rule

    script, name = Script(extend=at_step_2(replace)), r"main/predictor/out/W\.update_rule"
    with pytest.warns(MgpuWarning, match=name):
        script.run(tmp_path, save_every=2, crash_at=4)
    with pytest.raises(mgpu.InputError, match=name):
        script.run(tmp_path)


def test_our_updater_and_iterator_declare_every_attribute_that_they_set(tmp_path):
    script = Script(where="cpu,cpu", iterator=lambda d: mgpu.PrefetchIterator(d, 6, n_workers=0))
    updater = script.run(tmp_path).updater
    assert vars(updater).keys() - unsaved_attributes(type(updater)) == {"converter", "loss_func"}
    iterator = updater.get_iterator("main")
    assert vars(iterator).keys() - unsaved_attributes(type(iterator)) == set()
