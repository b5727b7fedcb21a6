import json

import chainer
import chainer.functions as F
import numpy as np
import pytest
from chainercv.links import SSD300
from chainercv.utils import download_model
from safetensors.numpy import save_file

from chainer_mgpu import InputError, pretrained
from chainer_mgpu.detection import build_model, load_model, load_pretrained
from chainer_mgpu.detection.ssd.vgg import load_vgg16
from chainer_mgpu.experiment import save_model

WIDTHS = [64, 64, 128, 128, 256, 256, 256, 512, 512, 512, 512, 512, 512]
TORCH_INDICES = [0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28]
CLASS_LAYERS = ["multibox/conf/0", "multibox/conf/1", "multibox/conf/2"]


@pytest.fixture(scope="module")
def ssd300():
    return build_model("ssd300", 2)


@pytest.fixture(scope="module")
def torch_vgg():
    """Random convolutions, and fc6 and fc7 whose values tell their places."""
    random, arrays = np.random.default_rng(0), {}
    for index, n_in, n_out in zip(TORCH_INDICES, [3, *WIDTHS], WIDTHS, strict=False):
        weight = random.standard_normal((n_out, n_in, 3, 3), np.float32)
        arrays[f"features.{index}.weight"] = weight * np.float32(np.sqrt(2 / 9 / n_in))
        arrays[f"features.{index}.bias"] = random.standard_normal(n_out, np.float32)
    for name, n_in in (("classifier.0", 25088), ("classifier.3", 4096)):
        arrays[f"{name}.weight"] = np.broadcast_to(np.arange(n_in, dtype="f"), (4096, n_in))
        arrays[f"{name}.bias"] = np.arange(4096, dtype="f")
    return arrays


def test_torchvisions_vgg16_computes_the_same_on_stocks_input(ssd300, torch_vgg):
    load_vgg16(ssd300, torch_vgg, "vgg16.safetensors")
    img = np.random.RandomState(0).uniform(0, 255, (1, 3, 9, 9))
    mean, std = np.reshape([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], (2, 3, 1, 1))
    first = torch_vgg["features.0.weight"], torch_vgg["features.0.bias"]
    expected = F.convolution_2d(((img / 255 - mean) / std).astype("f"), *first).array
    actual = ssd300.extractor.conv1_1((img - ssd300.mean).astype("f")).array
    np.testing.assert_allclose(actual[:, :, 1:-1, 1:-1], expected, atol=1e-4)

    vgg = ssd300.extractor
    np.testing.assert_array_equal(vgg.conv3_3.W.array, torch_vgg["features.14.weight"])
    np.testing.assert_array_equal(vgg.conv5_2.b.array, torch_vgg["features.26.bias"])
    assert (vgg.conv6.W.array[5, 2] - 2 * 49).tolist() == [[0, 3, 6], [21, 24, 27], [42, 45, 48]]
    assert vgg.conv7.W.array[5, :3].ravel().tolist() == vgg.conv6.b.array[:3].tolist() == [0, 4, 8]


@pytest.fixture(scope="module")
def timm_file(torch_vgg, tmp_path_factory):
    arrays = {key: value.astype("e") for key, value in torch_vgg.items() if "features" in key}
    for name, shape in (("fc1", (1024, 512, 3, 3)), ("fc2", (1024, 1024, 1, 1))):
        arrays[f"pre_logits.{name}.weight"] = np.full(shape, 3, "e")
        arrays[f"pre_logits.{name}.bias"] = np.zeros(1024, "e")
    path = tmp_path_factory.mktemp("timm") / "vgg16.safetensors"
    save_file(arrays, path)
    return path


def test_a_safetensors_file_is_read(ssd300, timm_file):
    assert load_pretrained(ssd300, timm_file) == []
    assert (ssd300.extractor.conv7.W.array == 3).all()


@pytest.mark.parametrize("bias", [None, np.zeros(7, "f")])
def test_a_wrong_vgg16_changes_nothing(ssd300, torch_vgg, bias):
    arrays = {**torch_vgg, "features.0.bias": np.ones(64, "f"), "features.28.bias": bias}
    before = ssd300.extractor.conv1_1.b.array.copy()
    with pytest.raises(InputError, match=r"other\.safetensors"):
        load_vgg16(ssd300, {k: v for k, v in arrays.items() if v is not None}, "other.safetensors")
    np.testing.assert_array_equal(ssd300.extractor.conv1_1.b.array, before)


def test_imagenet_is_timms_unless_chainercv_has_its_own(ssd300, timm_file, tmp_path, monkeypatch):
    monkeypatch.setattr(chainer.dataset.download, "_dataset_root", str(tmp_path / "cache"))
    hub = {("timm/vgg16.tv_in1k", "model.safetensors"): timm_file}
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *name, **_: hub[name])
    ssd300.extractor.conv7.W.array[...] = 0
    load_pretrained(ssd300, "imagenet")
    assert (ssd300.extractor.conv7.W.array == 3).all()

    backbone = {
        name[1:]: np.full(param.shape, 0.5, "e")
        for name, param in ssd300.namedparams()
        if name.startswith(tuple(f"/extractor/conv{i}{end}" for i in range(8) for end in "_/"))
    }
    published = tmp_path / "vgg16.npz"
    np.savez(published, **backbone)
    monkeypatch.setitem(SSD300._models, "imagenet", {"url": published.as_uri()})
    download_model(published.as_uri())
    load_pretrained(ssd300, "imagenet")
    assert (ssd300.extractor.conv1_1.W.array == 0.5).all()
    assert (ssd300.extractor.conv7.b.array == 0.5).all()


def test_a_failed_download_of_a_whole_ssd_says_what_to_fetch(ssd300, tmp_path, monkeypatch):
    monkeypatch.setattr(chainer.dataset.download, "_dataset_root", str(tmp_path / "cache"))
    monkeypatch.setitem(SSD300._models, "voc0712", {"url": (tmp_path / "ssd.npz").as_uri()})
    with pytest.raises(InputError, match=r"ssd\.npz by hand .* --pretrained FILE"):
        load_pretrained(ssd300, "voc0712")


def test_resnet18_takes_its_first_three_layers_from_imagenet(monkeypatch):
    def load_imagenet(net, path):
        net.layer3[1].conv2.W.array[...] = 2
        net.layer3[1].bn2.avg_var[...] = 3

    monkeypatch.setattr(pretrained, "load_imagenet", load_imagenet)
    model = build_model("ssd-resnet18", 2, 64)
    load_pretrained(model, "imagenet")
    assert (model.extractor.resnet.layer3[1].conv2.W.array == 2).all()
    assert (model.extractor.resnet.layer3[1].bn2.avg_var == 3).all()


@pytest.fixture
def earlier_run(tmp_path):
    model = build_model("ssd-tiny", 2, 64)
    for param in model.params():
        param.array[...] = 7
    model.extractor[0].bn.avg_mean[...] = 7
    save_model(tmp_path / "model.npz", model)
    (tmp_path / "settings.json").write_text(json.dumps({"label_names": ["a", "b"]}), "utf-8")
    return tmp_path


@pytest.mark.parametrize(
    ("names", "reset"), [("ab", []), ("ba", CLASS_LAYERS), ("abc", CLASS_LAYERS)]
)
def test_fine_tuning_resets_only_the_class_layers(earlier_run, names, reset):
    model = build_model("ssd-tiny", len(names), 96)
    assert load_pretrained(model, earlier_run, list(names)) == reset
    fresh = {name[1:-2] for name, param in model.namedparams() if (param.array != 7).any()}
    assert sorted(fresh) == reset
    assert (model.extractor[0].bn.avg_mean == 7).all()


def test_weights_that_cannot_be_used_are_refused(earlier_run):
    with pytest.raises(InputError, match=r"model\.npz"):
        load_pretrained(build_model("ssd-resnet18", 2, 64), earlier_run)
    for source in ("imagenet", "voc0712", "absent.npz"):
        with pytest.raises(InputError, match=f"--pretrained {source}"):
            load_pretrained(build_model("ssd-tiny", 2, 64), source)


@pytest.mark.parametrize("edit", [{"size": "64"}, {"size": 10**9}, {"label_names": "ab"}])
def test_damaged_settings_are_refused(earlier_run, edit):
    settings = {"model": "ssd-tiny", "size": 64, "label_names": ["a", "b"], **edit}
    (earlier_run / "settings.json").write_text(json.dumps(settings), "utf-8")
    with pytest.raises(InputError, match=next(iter(edit))):
        load_model(earlier_run)
