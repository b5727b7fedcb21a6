"""What ``sync_batchnorm="auto"`` chooses, says and stores."""

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest

import chainer_mgpu as mgpu

from .harness import TWO, Case, Net, assert_equals_stock, host, labelled, with_batchnorm


class Normalising(Net):
    def __init__(self, use=lambda bn, h: bn(h), kind=L.BatchNormalization):
        super().__init__()
        self.use = use
        with self.init_scope():
            self.bn = kind(5)

    def predict(self, x):
        return self.l3(self.use(self.bn, self.l1(x)))


def with_penalty(bn, h):
    y = bn(h)
    (gradient,) = chainer.grad([F.sum(y**3)], [h], enable_double_backprop=True)
    return y + gradient


def variance_after(model, devices, size, saved=None, **options):
    """Of the two halves of the batch, each is alike within, so only all of it has a variance."""
    data = [(np.full(4, 10 * (i < size // 2), "f"), np.int32(0)) for i in range(size)]
    with mgpu.Replicas(model, devices, **options) as replicas:
        if saved is not None:
            chainer.serializers.NpzDeserializer(saved).load(replicas)
        replicas.backward(data)
        saver = chainer.serializers.DictionarySerializer()
        saver.save(replicas)
    return host(model.bn.avg_var).max(), saver.target


def is_synchronised(*args, **kwargs):
    variance, _ = variance_after(Normalising(), "cpu,cpu", *args, **kwargs)
    return variance > 0.91  # 0.9 is left of the first value


def test_it_is_on_below_sixteen_examples_a_device(capsys):
    assert is_synchronised(31)
    assert "BatchNorm is synchronised" in capsys.readouterr().err
    assert not is_synchronised(32)
    assert "alone, as each has at least 16 examples" in capsys.readouterr().err
    assert is_synchronised(32, sync_batchnorm=True)
    assert not is_synchronised(8, sync_batchnorm=False)
    assert not is_synchronised(8, micro_batch=2)


def test_the_choice_is_stored_and_a_checkpoint_without_it_means_off():
    _, small = variance_after(Normalising(), "cpu,cpu", 8)
    _, large = variance_after(Normalising(), "cpu,cpu", 32)
    assert is_synchronised(32, small)
    assert not is_synchronised(8, large)
    assert not is_synchronised(8, {"seed": small["seed"]})
    assert is_synchronised(8, large, sync_batchnorm=True)


@pytest.mark.parametrize("devices", TWO)
@pytest.mark.parametrize(
    "model",
    [
        lambda: Normalising(with_penalty),
        lambda: Normalising(F.forget),
        lambda: Normalising(kind=L.BatchRenormalization),
    ],
)
def test_what_cannot_be_synchronised_keeps_its_own_statistics(model, devices):
    np.random.seed(0)
    auto, _ = variance_after(model(), devices, 8)
    np.random.seed(0)
    own, _ = variance_after(model(), devices, 8, sync_batchnorm=False)
    assert auto == own


@pytest.mark.parametrize("devices", TWO)
def test_statistics_of_one_value_are_taken_on_the_whole_batch(devices, tmp_path):
    case = Case(lambda: Normalising(F.forget), batch_size=3, way="divided network")
    assert_equals_stock(case, devices, tmp_path)


def test_statistics_of_one_value_in_micro_batches_are_refused():
    with pytest.raises(mgpu.InputError, match=r"from one value.*larger batch or micro_batch"):
        mgpu.Replicas(with_batchnorm(), "cpu", micro_batch=1).backward(labelled(4))


@pytest.mark.parametrize("devices", TWO)
def test_a_layer_that_starts_frozen_is_synchronised_once_it_trains(devices, tmp_path, capsys):
    def use(bn, h):
        with chainer.using_config("train", getattr(bn, "trains", False)):
            return bn(h)

    def thaw(model, optimizer, iteration):
        model.bn.trains = iteration > 1

    assert_equals_stock(Case(lambda: Normalising(use), between=thaw), devices, tmp_path)
    first, second = capsys.readouterr().err.splitlines()
    assert ("BatchNorm" in first, "BatchNorm is synchronised" in second) == (False, True)


def test_a_wrong_value_is_refused():
    with pytest.raises(mgpu.InputError, match='True, False or "auto"'):
        mgpu.Replicas(Net(), "cpu", sync_batchnorm="yes")
