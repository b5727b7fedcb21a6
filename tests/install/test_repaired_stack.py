"""What each repair was for, tried on the installed Chainer and ChainerCV."""

import concurrent.futures
import importlib.util
import pkgutil
import subprocess
import sys
import tarfile
import warnings
from importlib import metadata
from pathlib import Path

import chainer
import chainer.functions as F
import chainercv
import numpy as np
import pytest
from chainer.backends import cuda
from chainer.testing import doctest_helper
from chainercv.utils import generate_random_bbox, non_maximum_suppression

from repairs.table import IMPORTED_FROM_THE_PACKAGE
from tests.test_imports import imports_in


def import_strictly(module):
    result = subprocess.run(
        [sys.executable, "-W", "error", "-c", f"import {module}"], capture_output=True
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")


@pytest.mark.windows
def test_imports_are_silent():
    import_strictly("chainer, chainercv, chainer_mgpu")


@pytest.mark.gpu
def test_imports_are_silent_with_cupy():
    import_strictly("chainer, chainercv, chainer_mgpu; assert chainer.backends.cuda.available")


def imports_of_the_package():
    for path in Path(chainer.__file__).parents[1].rglob("*.py"):
        source = path.read_text(encoding="utf-8")
        if "chainer_mgpu" in source:
            yield from (n for n in imports_in(source, "") if n.startswith("chainer_mgpu."))


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_what_the_repairs_import_is_listed_and_imports(device):
    modules = set()
    for name in imports_of_the_package():
        module = name if name in IMPORTED_FROM_THE_PACKAGE else name.rpartition(".")[0]
        modules.add(module)
        assert importlib.util.find_spec(module)
        if device == "gpu" or not module.startswith("chainer_mgpu._cuda."):  # those may need CuPy
            pkgutil.resolve_name(name)
    assert modules == set(IMPORTED_FROM_THE_PACKAGE)


def test_chainercv_compiles_without_a_warning():
    paths = list(Path(chainercv.__file__).parent.rglob("*.py"))
    assert len(paths) > 200
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for path in paths:
            compile(path.read_bytes(), path, "exec")


@pytest.mark.parametrize(
    ("name", "version", "holder"),
    [("chainer", "7.8.1", "Preferred Networks"), ("chainercv", "0.13.1", "Yusuke Niitani")],
)
def test_pip_sees_it_with_its_licence(name, version, holder):
    distribution = metadata.distribution(name)
    assert distribution.version == f"{version}+mgpu1"
    assert holder in distribution.read_text("LICENSE")
    assert "Permission is hereby granted" in distribution.read_text("LICENSE")


def test_functions_that_used_dropped_numpy_names():
    x = chainer.Variable(np.array([0, 3, 6], np.float32))
    windows = F.as_strided(x, (2, 2), (1, 1), 0)
    F.sum(windows).backward()
    assert (windows.array.tolist(), x.grad.tolist()) == ([[0, 3], [3, 6]], [1, 2, 1])
    resized = F.resize_images(x.reshape(1, 1, 1, 3), (1, 5))
    assert resized.array.ravel().tolist() == [0, 1.5, 3, 4.5, 6]


def test_requirements_are_judged_without_pkg_resources():
    assert doctest_helper.skipif_requires_satisfied("numpy>=1.10")
    assert not doctest_helper.skipif_requires_satisfied("numpy<1.10")
    assert not doctest_helper.skipif_requires_satisfied("no-such-package")


def test_a_caffe_model_loads(tmp_path):
    from chainer.links.caffe import CaffeFunction
    from chainer.links.caffe.protobuf3 import caffe_pb2

    network = caffe_pb2.NetParameter()
    network.layer.add(name="relu", type="ReLU", bottom=["x"], top=["y"])
    (tmp_path / "model").write_bytes(network.SerializeToString())
    (y,) = CaffeFunction(str(tmp_path / "model"))({"x": np.array([[-1.0, 2.0]])}, ["y"])
    assert y.array.tolist() == [[0, 2]]


def test_download_and_extract(tmp_path, monkeypatch, capsys):
    (tmp_path / "a.txt").write_bytes(b"text")
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.add(tmp_path / "a.txt", "a.txt")
    monkeypatch.setattr(chainer.dataset.download, "_dataset_root", str(tmp_path / "cache"))
    monkeypatch.setenv("CHAINERCV_DOWNLOAD_REPORT", "OFF")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        path = chainercv.utils.cached_download((tmp_path / "a.tar").as_uri())
        chainercv.utils.extractall(path, tmp_path / "out", ".tar")
    assert (tmp_path / "out/a.txt").read_bytes() == b"text"
    assert capsys.readouterr().out == ""


@pytest.mark.gpu
@pytest.mark.parametrize("n_bbox", [1, 64, 150])
def test_suppression_on_the_gpu_equals_the_cpus(n_bbox):
    np.random.seed(n_bbox)
    bbox = generate_random_bbox(n_bbox, (100, 100), 10, 50)
    kept = non_maximum_suppression(cuda.to_gpu(bbox), 0.3)
    assert kept.get().tolist() == non_maximum_suppression(bbox, 0.3).tolist()


@pytest.mark.gpu(2)
def test_default_boxes_follow_an_ssd_between_gpus_in_any_thread():
    extractor, multibox = chainer.Link(), chainer.Link()
    extractor.grids, extractor.insize, multibox.aspect_ratios = (2,), 8, ((2,),)
    model = chainercv.links.model.ssd.SSD(extractor, multibox, steps=(4,), sizes=(2, 4))
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        for device in (0, 1):
            pool.submit(model.to_device, device).result()
            cuda.Device(device).synchronize()
    assert model.coder._default_bbox.device.id == 1
    assert model.to_device("@numpy").coder.xp is np


@pytest.mark.gpu
@pytest.mark.filterwarnings("error")
def test_scattered_gradients_are_right_and_silent_on_a_gpu():
    x = chainer.Variable(cuda.to_gpu(np.array([0, 3, 6], np.float32)))
    parts = x[[0, 0, 2]], F.as_strided(x, (2, 2), (1, 1), 0), F.scatter_add(x, [1, 1], x[:2])
    sum(map(F.sum, parts)).backward()
    assert x.grad.tolist() == [2 + 1 + 2, 0 + 2 + 2, 1 + 1 + 1]


WITH_A_CONSTANT = {
    "clip": lambda x, c: F.clip(x, c, 2 * c),
    "huber_loss": lambda x, c: F.huber_loss(x, 3 * x, c),
    "fixed_batch_normalization": lambda x, c: F.fixed_batch_normalization(x, *[x[0]] * 4, eps=c),
    "layer_normalization": lambda x, c: F.layer_normalization(x, x[0], x[1], eps=c),
    "local_response_normalization": lambda x, c: F.local_response_normalization(x, 3, c, c, c),
}


@pytest.mark.parametrize("device", ["@numpy", pytest.param("@cupy:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", WITH_A_CONSTANT)
def test_a_numpy_constant_acts_as_a_python_one(name, device):
    results = []
    for constant in (0.3, np.float64(0.3)):
        x = chainer.Variable(np.linspace(0.1, 1, 6, dtype=np.float32).reshape(2, 3))
        x.to_device(device)
        with chainer.using_config("use_cudnn", "never"):
            y = WITH_A_CONSTANT[name](x, constant)
            F.sum(y).backward()
        results.append((y.dtype, y.array.tolist(), x.grad.tolist()))
    assert results[0] == results[1]
