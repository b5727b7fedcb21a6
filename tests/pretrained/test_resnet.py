import chainer
import chainer.functions as F
import numpy as np
import pytest

from chainer_mgpu import InputError
from chainer_mgpu.pretrained import ResNet18, ResNet50

X = np.random.RandomState(0).randint(0, 256, (2, 3, 33, 48)).astype(np.uint8)


@pytest.fixture(scope="module")
def pristine():
    return ResNet18(3)


def test_the_parameter_count_is_the_published_one(pristine):
    assert pristine.count_params() - pristine.fc.count_params() == 11_689_512 - 513_000


def test_stage_sizes_round_up_as_in_pytorch(pristine):
    with chainer.using_config("train", False):
        shapes = [stage.shape[1:] for stage in pristine.stages(X)]
    assert shapes == [(64, 9, 12), (128, 5, 6), (256, 3, 3), (512, 2, 2)]


def test_float_input_is_left_unchanged_and_reads_like_uint8(pristine):
    x = X.astype(np.float32)
    with chainer.using_config("train", False):
        np.testing.assert_array_equal(pristine(x).array, pristine(X).array)
    np.testing.assert_array_equal(x, X)


def test_frozen_stages_keep_weights_and_statistics_and_get_no_gradient(pristine):
    net = pristine.copy("copy")
    optimizer = chainer.optimizers.SGD(0.1).setup(net)
    optimizer.add_hook(chainer.optimizer_hooks.WeightDecay(0.1))
    net.freeze(3)
    net.cleargrads()
    F.softmax_cross_entropy(net(X), np.array([0, 1], np.int32)).backward()
    with_gradient = {name.split("/")[1] for name, p in net.namedparams() if p.grad is not None}
    assert with_gradient == {"layer3", "layer4", "fc"}

    optimizer.update()
    before, after = (
        chainer.serializers.DictionarySerializer(),
        chainer.serializers.DictionarySerializer(),
    )
    before.save(pristine)
    after.save(net)
    changed = {k.split("/")[0] for k, v in before.target.items() if (v != after.target[k]).any()}
    assert changed == {"layer3", "layer4", "fc"}


def test_frozen_stages_ask_for_no_gradient(pristine):
    net = pristine.copy("copy")
    chainer.optimizers.SGD().setup(net)
    net.freeze(3)
    assert [h.requires_grad for h in net.stages(X)] == [False, False, True, True]


def test_freezing_before_setup_or_too_much_is_refused(pristine):
    with pytest.raises(InputError, match=r"after optimizer\.setup"):
        pristine.freeze(1)
    with pytest.raises(InputError, match="0 to 5"):
        pristine.freeze(6)


def test_resnet50_has_the_published_size():
    assert ResNet50(n_class=None).count_params() == 25_557_032 - 2_049_000
