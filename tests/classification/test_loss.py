import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest

import chainer_mgpu as mgpu
from chainer_mgpu.classification import WeightedClassifier, balancing_weights

X = np.random.RandomState(0).randn(7, 4).astype(np.float32)
LABELS = np.array([0, 0, 0, 0, 0, 1, 2], np.int32)  # the rare classes fall into one shard
WEIGHTS = np.array([7 / 15, 7 / 3, 7 / 3], np.float32)


def test_balancing_weights_make_classes_count_alike():
    np.testing.assert_allclose(balancing_weights(LABELS, 3), WEIGHTS)
    assert balancing_weights([0, 0, 0, 2], 3)[[0, 2]] == pytest.approx([2 / 3, 2])


@pytest.mark.parametrize(
    "options",
    [
        {"devices": "cpu,cpu"},
        {"devices": "cpu,cpu,cpu", "shares": [3, 1, 2], "micro_batch": 2},
        pytest.param({"devices": "1,0"}, marks=pytest.mark.gpu(2)),
    ],
)
def test_class_weights_on_several_devices_equal_stock_chainer_on_one(options):
    reference = L.Linear(4, 3)
    model = WeightedClassifier(reference.copy("copy"), WEIGHTS)
    reference.cleargrads()
    logits = reference(X)
    loss = F.softmax_cross_entropy(logits, LABELS, class_weight=WEIGHTS)  # these weights sum to 7
    loss.backward()
    accuracy = np.average(logits.array.argmax(axis=1) == LABELS, weights=WEIGHTS[LABELS])

    iterator = chainer.iterators.SerialIterator(list(zip(X, LABELS, strict=True)), 7, shuffle=False)
    optimizer = chainer.optimizers.SGD(1.0).setup(model)
    updater = mgpu.ParallelUpdater(iterator, optimizer, **options)
    reporter, seen = chainer.Reporter(), {}
    reporter.add_observer("main", model)
    with reporter.scope(seen):
        updater.update()
    updater.finalize()

    model.to_device("@numpy")
    expected = reference.W.array - reference.W.grad
    np.testing.assert_allclose(model.predictor.W.array, expected, atol=1e-6)
    assert float(getattr(seen["main/loss"], "array", seen["main/loss"])) == pytest.approx(
        loss.array, rel=1e-5
    )
    assert seen["main/accuracy"].item() == pytest.approx(accuracy, abs=1e-6)


@pytest.mark.parametrize("weights", [[1, 0], [1, -1], [1, np.nan]])
def test_a_weight_that_is_not_positive_is_refused(weights):
    with pytest.raises(mgpu.InputError, match="positive"):
        WeightedClassifier(L.Linear(4, 2), weights)
