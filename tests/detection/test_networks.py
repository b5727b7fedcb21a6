import chainer
import numpy as np
import pytest
from chainercv.links.model import ssd

from chainer_mgpu import InputError
from chainer_mgpu.detection import build_model
from chainer_mgpu.detection.models import RECIPES
from chainer_mgpu.detection.ssd.networks import _Normalize
from chainer_mgpu.experiment import save_model

from .helpers import toy_ssd


@pytest.mark.parametrize("name", ["ssd-tiny", "ssd-resnet18"])
@pytest.mark.parametrize("size", [64, 75])
def test_there_is_one_output_for_each_default_box(name, size):
    model = build_model(name, 5, size)
    mb_locs, mb_confs = model(np.zeros((2, 3, size, size), np.float32))
    n_box = len(model.coder._default_bbox)
    assert (mb_locs.shape, mb_confs.shape) == ((2, n_box, 4), (2, n_box, 6))


@pytest.mark.parametrize(("name", "size"), [("ssd300", 512), ("ssd-tiny", 32), ("yolo", None)])
def test_impossible_models_are_refused(name, size):
    with pytest.raises(InputError, match=name):
        build_model(name, 3, size)


def test_ssd300_loads_in_stock_chainercv(tmp_path):
    ours = build_model("ssd300", 20)
    save_model(tmp_path / "model.npz", ours)
    stock = ssd.SSD300(20)
    chainer.serializers.load_npz(tmp_path / "model.npz", stock)
    assert stock.count_params() == 26_285_486  # as published for VOC's 20 classes
    np.testing.assert_equal(
        *({name: param.array for name, param in model.namedparams()} for model in (ours, stock))
    )


def test_normalize_equals_stock_and_survives_half_precision():
    array = np.random.RandomState(0).uniform(0, 900, (2, 5, 3, 3)).astype(np.float32)
    array[0, :, 0, 0] = 0
    results = []
    for link in (_Normalize(5, initial=20), ssd.Normalize(5, initial=20)):
        link.cleargrads()
        x = chainer.Variable(array)
        y = link(x)
        y.grad = np.cos(array)
        y.backward()
        results.append((y.array, x.grad, link.scale.grad))
    for ours, stock in zip(*results, strict=True):
        np.testing.assert_allclose(ours, stock, rtol=1e-4, atol=1e-6)

    with chainer.using_config("dtype", chainer.mixed16):
        half = _Normalize(5, initial=20)(array.astype(np.float16))
    np.testing.assert_allclose(half.array, results[1][0], rtol=3e-3)


def test_the_published_recipe_doubles_biases_and_decays_the_rest():
    model, recipe = toy_ssd(), RECIPES["ssd300"]
    optimizer = recipe.make_optimizer().setup(model)
    optimizer.lr = 1
    recipe.add_hooks(model)
    for param in model.params():
        param.array[...] = 10
        param.grad = np.ones_like(param.array)
    optimizer.update()
    np.testing.assert_allclose(model.extractor.fine.b.array, 10 - 2)
    np.testing.assert_allclose(model.extractor.fine.W.array, 10 - 1 - 10 * 5e-4)
    assert [round(share * recipe.iteration) for share in recipe.step] == [80_000, 100_000]
