import contextlib
import functools
import json
import struct

import chainer
import numpy as np
import pytest
from safetensors.numpy import save_file

from chainer_mgpu import InputError
from chainer_mgpu.pretrained import ResNet18, ResNet50, load_imagenet, read_safetensors
from chainer_mgpu.pretrained.weights import download
from tests.experiment.scripts import run_script

ROWS, COLUMNS = np.mgrid[:65, :70]
PATTERN = np.stack([COLUMNS * 7 + ROWS * 3, COLUMNS * ROWS, COLUMNS * 5 + ROWS * 11])[None] % 256
# Every 200th logit that PyTorch 2.13 gives for PATTERN with the same files.
PYTORCH = {
    ResNet18: [-3.3518, -6.4169, -6.1189, -5.7173, -5.3717],
    ResNet50: [-13.1408, -11.0857, -9.7539, -10.0060, -4.8752],
}


@functools.cache
def try_download(network):
    with contextlib.suppress(InputError):
        return download(network.repository)


def downloaded(network):
    return try_download(network) or pytest.skip("needs huggingface.co")


def logits(net):
    with chainer.using_config("train", False), chainer.using_device(net.device):
        output = net(net.device.send(PATTERN.astype(np.uint8))).array
    return chainer.backend.CpuDevice().send(output)[0]


@pytest.mark.parametrize("network", PYTORCH)
def test_outputs_equal_pytorchs(network):
    path, net = downloaded(network), network()
    assert load_imagenet(net, path) == []
    np.testing.assert_allclose(logits(net)[::200], PYTORCH[network], atol=1e-3)


@pytest.mark.gpu(2)
def test_weights_load_into_a_network_on_the_second_gpu():
    path, net = downloaded(ResNet18), ResNet18()
    net.to_device("@cupy:1")
    load_imagenet(net, path)
    np.testing.assert_allclose(logits(net)[::200], PYTORCH[ResNet18], atol=1e-3)


def test_other_classes_reset_only_fc_and_a_misfit_loads_nothing(tmp_path):
    path, net = downloaded(ResNet18), ResNet18(3)
    tensors = read_safetensors(path)
    conv1, fc = net.conv1.W.array.copy(), net.fc.W.array.copy()

    save_file({"conv1.weight": tensors["conv1.weight"]}, tmp_path / "part.safetensors")
    with pytest.raises(InputError, match=r"bn1\.bias is absent in the file"):
        load_imagenet(net, tmp_path / "part.safetensors")
    np.testing.assert_array_equal(net.conv1.W.array, conv1)

    assert load_imagenet(net, path) == ["fc"]
    np.testing.assert_array_equal(net.conv1.W.array, tensors["conv1.weight"])
    np.testing.assert_array_equal(net.fc.W.array, fc)


def test_half_and_brain_floats_are_widened(tmp_path):
    header = json.dumps(
        {
            "half": {"dtype": "F16", "shape": [1], "data_offsets": [0, 2]},
            "brain": {"dtype": "BF16", "shape": [1, 1], "data_offsets": [2, 4]},
        }
    ).encode()
    path = tmp_path / "重み.safetensors"
    path.write_bytes(struct.pack("<Q", len(header)) + header + b"\x00\x3e" + b"\x20\xc0")
    tensors = read_safetensors(path)
    assert (tensors["half"].tolist(), tensors["brain"].tolist()) == ([1.5], [[-2.5]])


@pytest.mark.parametrize("content", [b"", b"<html>Sign in</html>", b"PK\x03\x04" + bytes(99)])
def test_another_kind_of_file_is_refused_by_name(tmp_path, content):
    (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(InputError, match=r"model\.safetensors is not a whole safetensors file"):
        read_safetensors(tmp_path / "model.safetensors")


def test_a_failed_download_says_how_to_fetch_by_hand_and_trains_nothing(tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    done = run_script("classifier/train.py", "--model", "resnet18", cwd=tmp_path, env=offline)
    assert done.returncode == 2
    assert "huggingface.co/timm/resnet18.a1_in1k/resolve/main/model.safetensors" in done.stderr
    assert not list(tmp_path.rglob("*.npz"))
