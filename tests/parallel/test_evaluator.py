import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest
from chainer import training
from chainer.dataset import concat_examples
from chainer.iterators import SerialIterator

import chainer_mgpu as mgpu

from .harness import TWO, Net, host, labelled, make_updater, with_batchnorm


def once(data, batch_size):
    return SerialIterator(data, batch_size, repeat=False, shuffle=False)


def test_four_right_of_five_is_not_a_half():
    data = [(np.float32([1, 0]), np.int32(label)) for label in (0, 0, 0, 0, 1)]
    model = L.Classifier(chainer.Sequential(chainer.functions.identity))
    assert training.extensions.Evaluator(once(data, 4), model)()["main/accuracy"] == 0.5
    result = mgpu.Evaluator(once(data, 4), model, devices="cpu,cpu,cpu")()
    assert result["main/accuracy"] == pytest.approx(0.8)


@pytest.mark.parametrize("devices", TWO)
@pytest.mark.parametrize("shares_the_target", [True, False])
def test_evaluates_the_newest_weights_on_every_device(devices, shares_the_target, tmp_path):
    model, data = with_batchnorm(), labelled(11)
    trainer = training.Trainer(make_updater(model, devices), (2, "iteration"), str(tmp_path))
    target = model if shares_the_target else L.Classifier(model.predictor)
    trainer.extend(mgpu.Evaluator(once(data, 5), target), trigger=(1, "iteration"))
    trainer.run()
    with chainer.using_config("train", False), chainer.using_device(model.device):
        expected = host(model(*concat_examples(data, model.device)))
    assert trainer.observation["validation/main/loss"] == pytest.approx(expected, 1e-5)


class Scoring(Net):
    def forward(self, x, t):
        y, target = self.predict(x), x[:, :3] * 3
        values = {
            "ignoring": F.softmax_cross_entropy(y, t, ignore_label=0) + 1,
            "masked": F.sum(y[:, 0] * (t > 0)) / max(int((t > 0).sum()), 1),
            "rmse": F.sqrt(F.mean_squared_error(y, target)),
            "total": F.sum(abs(y)),
            "width": x.shape[1],
        }
        if self.has_r2:
            values["r2"] = F.r2_score(y, target)
        chainer.report({"mean": F.mean(y), **values}, self)


@pytest.mark.parametrize("devices", ["cpu", *TWO])
@pytest.mark.parametrize("has_r2", [False, True])
def test_scores_that_are_no_mean_are_chainers_own(has_r2, devices, capsys):
    model = Scoring()
    model.has_r2 = has_r2
    data = [(x, t if i > 8 else np.int32(1)) for i, (x, t) in enumerate(labelled())]
    expected = training.extensions.Evaluator(once(data, 9), model)()
    expected["main/mean"] = model.predict(concat_examples(data)[0]).array.mean()
    evaluator = mgpu.Evaluator(once(data, 9), model, devices=devices)
    for _ in range(2):
        assert evaluator() == pytest.approx(expected, 1e-4)
    said = capsys.readouterr().err
    if has_r2 and "," in devices:
        assert said.count('on the first, since the reported value "main/r2" is no sum') == 1
    else:
        assert said == ""


def describe_examples(link, shard):
    return [(example, type(link), link.device.name, chainer.config.train) for example in shard]


@pytest.mark.parametrize("devices", TWO)
def test_map_examples_borrows_the_updaters_replicas(devices, tmp_path):
    class Listing(mgpu.Evaluator):
        def evaluate(self):
            rows.extend(self.map_examples(describe_examples))
            return {}

    rows, model = [], Net()
    updater = make_updater(model, devices)
    trainer = training.Trainer(updater, (1, "iteration"), str(tmp_path))
    trainer.extend(Listing(once(list(range(5)), 4), model.l1), trigger=(1, "iteration"))
    trainer.run()
    names = [updater.replicas.devices[i].name for i in (0, 0, 1, 1, 0)]
    assert rows == [(i, L.Linear, name, False) for i, name in enumerate(names)]


def test_endless_iterator_is_refused():
    with pytest.warns(UserWarning), pytest.raises(mgpu.InputError, match="repeat=False"):
        mgpu.Evaluator(SerialIterator(labelled(), 4), Net())
