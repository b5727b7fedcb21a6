"""What scripts do beside training works under ``run`` as it does alone, or did in its day."""

import importlib.util
import sys

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest

from chainer_mgpu.launch import old_chainer
from tests.launch.commands import RUN, run_body, start, write_script

PREVIEW = """
    out = sys.argv[1]
    os.makedirs(out)
    model = L.Classifier(L.Linear(2, 2, initialW=np.eye(2)))
    iterators = {"test": SerialIterator(POINTS, 5, shuffle=False)}
    iterators["main"] = SerialIterator(POINTS, 4, shuffle=False)
    updater = training.StandardUpdater(iterators, chainer.optimizers.SGD(0.5).setup(model))
    previews = []

    def preview(trainer):
        for name in ("test", "main"):
            x, _ = updater.converter(updater.get_iterator(name).next())
            previews.append(model.predictor(x).array)

    trainer = training.Trainer(updater, (4, "iteration"), out)
    trainer.extend(preview, trigger=(2, "iteration"))
    trainer.run()
    np.save(f"{out}/previews-{os.getpid()}", np.concatenate(previews))
"""


@pytest.mark.parametrize("flags", [[], ["--per-device"]])
def test_a_script_makes_its_folder_and_reads_the_updaters_iterators(flags, tmp_path):
    script = write_script(tmp_path, PREVIEW)
    start([sys.executable, script, "alone"], tmp_path)
    start([*RUN, "--devices", "cpu,cpu", *flags, script, "ours"], tmp_path)
    (expected,), found = tmp_path.glob("alone/previews-*"), list(tmp_path.glob("ours/previews-*"))
    assert found
    for path in found:
        np.testing.assert_allclose(np.load(path), np.load(expected), atol=1e-6)


def test_a_snapshot_of_chainer_5_loads_and_one_of_another_model_does_not(tmp_path):
    body = """
        def make(length):
            model = L.Classifier(L.Linear(2, 2, initialW=np.eye(2)))
            batches = SerialIterator(POINTS, 4, shuffle=False)
            updater = training.StandardUpdater(batches, chainer.optimizers.SGD(0.5).setup(model))
            trainer = training.Trainer(updater, (length, "epoch"), f"result{length}")
            trigger = training.triggers.MinValueTrigger("main/loss")
            trainer.extend(extensions.snapshot_object(model, "best"), "best", trigger)
            return trainer, model.predictor.W

        def without(prefix):
            kept = {key: value for key, value in saved.items() if not key.startswith(prefix)}
            assert len(kept) < len(saved)
            np.savez("old.npz", **kept)
            return "old.npz"

        (first, _), (whole, expected), (resumed, found) = make(1), make(2), make(2)
        first.run()
        saved = chainer.serializers.npz.serialize(first)
        whole.run()
        chainer.serializers.load_npz(without("extension_triggers/best"), resumed)
        assert resumed.updater.iteration == 3
        resumed.run()
        np.testing.assert_allclose(found.array, expected.array, atol=1e-6)
        chainer.serializers.load_npz(without("updater/model:main"), make(3)[0])
    """
    said = run_body(tmp_path, body, exit_code=1).stderr
    assert "old.npz at iteration 3" in said
    assert "KeyError: 'updater/model:main" in said


@pytest.mark.gpu(2)
def test_a_copy_for_evaluation_follows_the_model_that_run_moves(tmp_path):
    body = """
        layers = L.Linear(2, 3, initialW=np.eye(3, 2)), L.BatchNormalization(3), L.Linear(2)
        model = L.Classifier(chainer.Sequential(*layers))
        twin = model.copy()
        optimizer = chainer.optimizers.SGD(0.5).setup(model)
        updater = training.StandardUpdater(SerialIterator(POINTS, 12), optimizer, device=-1)
        trainer = training.Trainer(updater, (3, "iteration"))
        for name, link in (("own", model), ("twin", twin)):
            batches = SerialIterator(POINTS, 12, False, False)
            trainer.extend(type("Mine", (extensions.Evaluator,), {})(batches, link), name)
        trainer.run()
        print(*(float(trainer.observation[f"{name}/main/loss"]) for name in ("own", "twin")))
    """
    own, twin = run_body(tmp_path, body, devices="0,1").stdout.split()
    assert own == twin


@pytest.mark.gpu(2)
def test_a_data_set_that_lies_on_the_first_card(tmp_path):
    body = """
        model = L.Classifier(L.Linear(2, 2, initialW=np.eye(2))).to_device(0)
        data = [chainer.cuda.to_gpu((x, np.array(t)), 0) for x, t in POINTS]
        optimizer = chainer.optimizers.SGD(0.5).setup(model)
        updater = training.StandardUpdater(SerialIterator(data, 12), optimizer)
        training.Trainer(updater, (3, "iteration"), sys.argv[1]).run()
        np.save(sys.argv[1], model.predictor.W.array.get())
    """
    script = write_script(tmp_path, body)
    start([sys.executable, script, "alone"], tmp_path)
    start([*RUN, "--devices", "0,1", script, "ours"], tmp_path)
    found, expected = np.load(tmp_path / "ours.npy"), np.load(tmp_path / "alone.npy")
    np.testing.assert_allclose(found, expected, atol=1e-6)


OLD_NAMES = """
import collections, time
import chainer.functions as F, numpy as np, yaml
from PIL import Image
assert issubclass(list, collections.Iterable) and time.clock() > 0 and Image.ANTIALIAS == 1
assert yaml.load("a: 1") == {"a": 1}
assert F.AveragePooling2D(2).apply((np.ones((1, 1, 2, 2), "f"),))[0].size == 1
assert not hasattr(F, "BatchNormalization")

def load(example):
    return example[0] * np.float(2), example[1]
"""
OLD_CUPY = """
import cupy, cupy.core.internal
from cupy import manipulation, sparse
from cupy.core.core import ndarray
from cupy.cuda import compile_with_cache
from cupy.util import memoize

@memoize(for_each_device=True)
def kernel():
    source = 'extern "C" __global__ void triple(float* x) { x[threadIdx.x] *= 3; }'
    return compile_with_cache(source).get_function("triple")

def check():
    x = cupy.ones(2, "f")
    kernel()(grid=(1,), block=(2,), args=(x,))
    cupy.scatter_add(x, cupy.array([0, 0], cupy.int), 1)
    assert isinstance(x, ndarray) and cupy.core.internal.prod((2, 3)) == 6
    assert manipulation.join.concatenate([x, x]).tolist() == [5, 3, 5, 3]
"""


@pytest.mark.parametrize("devices", ["cpu,cpu", pytest.param("0,1", marks=pytest.mark.gpu(2))])
def test_old_names_reach_the_script_and_its_child_processes(devices, tmp_path):
    of_cupy = OLD_CUPY if devices == "0,1" else "def check(): pass"
    if importlib.util.find_spec("cupy"):  # which children that need no GPU usually lack
        of_cupy += "\nfrom cupy.core import ndarray"
    (tmp_path / "old.py").write_text(OLD_NAMES + of_cupy)
    body = """
        import old
        old.check()

        def loss(y, t):
            return F.softmax_cross_entropy(y * np.int(1), t)

        data = chainer.datasets.TransformDataset(POINTS, old.load)
        batches = chainer.iterators.MultiprocessIterator(data, 4, n_processes=1)
        optimizer = chainer.optimizers.SGD().setup(L.Classifier(L.Linear(2, 2), loss))
        updater = training.StandardUpdater(batches, optimizer, workers="process")
        assert batches.dataset is data
        training.Trainer(updater, (2, "iteration")).run()
    """
    body = body.replace("\n        ", "\n            ")
    said = run_body(tmp_path, f"\n        if __name__ == '__main__':{body}", devices=devices).stderr
    assert "replaced by PrefetchIterator" in said


X = np.zeros((2, 2), "f")
CHAINER_1 = {
    "chainer.Variable(X, volatile='on')": "no_backprop_mode",
    "chainer.Variable(X).volatile": "no_backprop_mode",
    "chainer.flag.ON": "Delete flag",
    "F.dropout(X, train=False)": "Delete train=",
    "L.BatchNormalization(2)(X, test=True)": "Delete test=",
    "F.relu(X, use_cudnn=False)": "Delete use_cudnn=",
    "L.Convolution2D(1, 1, 1, use_cudnn=False)": "Delete use_cudnn=",
    "L.Linear(2, 2, wscale=2)": "LeCunNormal",
    "L.Convolution2D(1, 1, 1, wscale=2)": "LeCunNormal",
    "chainer.initializers._get_initializer(None, scale=2)": "Delete scale=",
    "L.Linear(2, 2, bias=1)": "initial_bias",
    "L.Convolution2D(1, 1, 1, bias=1)": "initial_bias",
    "chainer.training.make_extension(invoke_before_training=True)": "call_before_training",
    "from chainer import FunctionSet": "chainer.Chain for",
    "F.EmbedID(2, 2)": "Take EmbedID from chainer.links",
    "chainer.cuda.init()": "Delete the call",
    "chainer.cuda.zeros_like(X)": "cuda.cupy.zeros_like",
    "chainer.optimizers.SGD().zero_grads()": "zerograds",
    "chainer.optimizers.SGD().clip_grads(5)": "GradientClipping",
    "chainer.get_device(-1) >= 0": "device.xp is not numpy",
    "0 <= chainer.get_device(-1)": "device.xp is not numpy",
    "None >= 0": None,
    "np.array([[1], [1, 2]])": "dtype=object",
    "np.Linear": None,
    "from os import Flag": None,
    "F.missing": None,
}


@pytest.mark.parametrize("line", CHAINER_1)
def test_what_chainer_has_removed_gets_its_edit(line, tmp_path):
    path = tmp_path / "net.py"
    path.write_text(f"\n{line}\n")
    with pytest.raises((AttributeError, ImportError, TypeError, ValueError)) as caught:
        exec(
            compile(path.read_text(), path, "exec"),
            {**globals(), "F": F, "L": L, "chainer": chainer},
        )
    said = old_chainer.explain(caught.value)
    if CHAINER_1[line] is None:
        assert said is None
    else:
        assert said.startswith(f"{path}, line 2,")
        assert line in said
        assert CHAINER_1[line] in said.splitlines()[-1]


def test_a_chainer_1_model_stops_in_its_first_step_with_its_line(tmp_path):
    body = """
        model = L.Classifier(chainer.Sequential(L.Linear(2), lambda h: F.dropout(h, train=True)))
        optimizer = chainer.optimizers.SGD().setup(model)
        training.Trainer(training.StandardUpdater(SerialIterator(POINTS, 4), optimizer)).run()
    """
    said = run_body(tmp_path, body, exit_code=2).stderr
    assert "script.py, line 8, is written for Chainer 1" in said
    assert "Delete train=" in said
    assert "Traceback" not in said


@pytest.mark.parametrize(("flags", "n_children"), [([], 1), (["--workers", "thread"], 0)])
def test_processes_are_tried_and_change_no_weight(flags, n_children, tmp_path):
    body = """
        import psutil
        SCALE = 1

        def loss(y, t):
            return F.softmax_cross_entropy(y * np.float(SCALE), t)

        def look(trainer):
            global SCALE
            if trainer.updater.iteration == 32:
                SCALE = 2
            counts.append(len(psutil.Process().children()))

        vars(np).setdefault("float", float)
        model, counts = L.Classifier(L.Linear(2, 2, initialW=np.eye(2)), loss), []
        batches = SerialIterator(POINTS, 4, shuffle=False)
        updater = training.StandardUpdater(batches, chainer.optimizers.SGD(0.5).setup(model))
        trainer = training.Trainer(updater, (34, "iteration"), sys.argv[1])
        trainer.extend(look)
        trainer.run()
        np.savez(sys.argv[1], W=model.predictor.W.array, counts=counts)
    """
    script = write_script(tmp_path, body)
    start([sys.executable, script, "alone"], tmp_path)
    start([*RUN, "--devices", "cpu,cpu", *flags, script, "ours"], tmp_path)
    with np.load(tmp_path / "alone.npz") as alone, np.load(tmp_path / "ours.npz") as ours:
        np.testing.assert_allclose(ours["W"], alone["W"], atol=1e-5)
        assert ours["counts"][-1] == n_children
