import chainer
import chainer.links as L
import numpy as np
import pytest

import chainer_mgpu as mgpu
from chainer_mgpu.errors import InputError

from .scripts import Net, Script, optimizer_of, weights_of


@pytest.fixture
def trained(tmp_path):
    return weights_of(optimizer_of(Script().run(tmp_path)).target.predictor)


def save(path, weights, prefix=""):
    np.savez(path, **{prefix + key: value for key, value in weights.items()})
    return path


@pytest.mark.parametrize("wrap", [lambda net: net, L.Classifier])
@pytest.mark.parametrize("prefix", ["", "predictor/", "module.", "updater/model:main/predictor/"])
def test_any_prefix_into_a_bare_or_wrapped_model(tmp_path, trained, prefix, wrap):
    net = Net()
    assert mgpu.load_weights(save(tmp_path / "w.npz", trained, prefix), wrap(net)) == []
    np.testing.assert_equal(weights_of(net), trained)


@pytest.mark.parametrize("device", [-1, pytest.param(1, marks=pytest.mark.gpu(2))])
def test_from_a_folder_of_checkpoints_without_drawing_random_numbers(tmp_path, trained, device):
    net = Net().to_device(device)
    before = np.random.get_state()
    mgpu.load_weights(str(tmp_path), net)
    np.testing.assert_equal(np.random.get_state(), before)
    np.testing.assert_equal(weights_of(net), trained)
    for array in (net.norm.avg_mean, net.out.W.array):
        assert chainer.backend.get_device_from_array(array) == net.device


def test_dotted_keys_and_another_dtype(tmp_path, trained):
    dotted = {key.replace("/", "."): value for key, value in trained.items()}
    with chainer.using_config("dtype", np.float16):
        net = Net()
        mgpu.load_weights(save(tmp_path / "w.npz", dotted, "module."), net)
    np.testing.assert_array_equal(net.out.W.array, trained["out/W"].astype(np.float16), strict=True)


def test_a_mismatch_lists_the_keys_and_loads_nothing(tmp_path, trained):
    del trained["norm/beta"]
    net = Net(n_classes=7)
    with pytest.raises(InputError) as refusal:
        mgpu.load_weights(save(tmp_path / "w.npz", {**trained, "spare/W": np.ones(1)}), net)
    for part in ("out/b has shape (3,) in the file and (7,)", "model has norm/beta", "spare/W"):
        assert part in str(refusal.value)
    assert net.hidden.W.array is None


def test_fine_tuning_skips_whole_layers(tmp_path, trained):
    net = Net(n_classes=7)
    assert mgpu.load_weights(tmp_path, net, skip_mismatched=True) == ["out"]
    np.testing.assert_array_equal(net.hidden.W.array, trained["hidden/W"])
    assert net(np.ones((2, 4), np.float32)).shape == (2, 7)
    with pytest.raises(InputError, match="No layer"):
        mgpu.load_weights(
            save(tmp_path / "w.npz", {"W": np.ones((2, 2))}), L.Linear(3, 3), skip_mismatched=True
        )


def test_two_models_that_fit_need_a_prefix(tmp_path):
    path = save(tmp_path / "w.npz", {"a/W": np.zeros((1, 1)), "b/W": np.ones((1, 1))})
    link = L.Linear(1, 1, nobias=True)
    with pytest.raises(InputError, match="several models that fit: a/, b/"):
        mgpu.load_weights(path, link)
    mgpu.load_weights(path, link, prefix="b")
    assert link.W.array.item() == 1


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a pickle was run",)


def test_pickles_are_never_run(tmp_path):
    path = save(tmp_path / "w.npz", {"W": np.array(Trap())})
    with pytest.raises(InputError, match="W is not an array of numbers"):
        mgpu.load_weights(path, L.Linear(1, 1, nobias=True))


def test_a_stock_file_with_a_lazy_layer(tmp_path):
    chainer.serializers.save_npz(str(tmp_path / "w.npz"), L.Linear(None, 2, initial_bias=3))
    link = L.Linear(None, 2)
    mgpu.load_weights(tmp_path / "w.npz", link)
    assert link.W.array is None
    assert link.b.array.tolist() == [3, 3]


def test_fortran_order_and_big_endian(tmp_path):
    expected = np.arange(6).reshape(2, 3)
    link = L.Linear(3, 2, nobias=True)
    mgpu.load_weights(save(tmp_path / "w.npz", {"W": np.asfortranarray(expected, ">f4")}), link)
    np.testing.assert_array_equal(link.W.array, expected)
