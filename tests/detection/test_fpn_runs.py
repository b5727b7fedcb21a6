"""Training an FPN: on any devices, resumed, fine-tuned, on windows, and exported."""

import json
import shutil
from pathlib import Path

import chainer
import numpy as np
import pytest
from PIL import Image

import chainer_mgpu as mgpu
from chainer_mgpu import Detector, InputError, detection, pretrained
from chainer_mgpu.detection.fpn.loss import FPNTrainChain
from chainer_mgpu.detection.fpn.optimizer import use_muon
from chainer_mgpu.tasks import detector as task
from chainer_mgpu.tasks import detector_defaults

from ..experiment.scripts import assert_same_model, read_json
from .helpers import noise_examples
from .test_step import blocking_syncs

QUICK = {"devices": "cpu", "workers": "thread,0", "batchsize": 2, "size": "96x64"}


@pytest.fixture(autouse=True)
def with_no_download(tmp_path, monkeypatch):
    monkeypatch.setattr(pretrained, "load_imagenet", lambda net, path: None)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data") / "parts"
    detection.write_shapes(str(root), 8, 2)
    return root


def take_steps(updater_type, **options):
    """How far three steps move the weights. Some shards have no object."""
    np.random.seed(0)
    chain = FPNTrainChain(detection.build_model("fpn-resnet18", 3, 64))
    examples = detection.TrainingSet(noise_examples([4, 1, 0, 0, 0, 2]), chain.model, "none")[:]
    optimizer = chainer.optimizers.Adam(1e-3, eps=1e-3).setup(chain)  # eps damps rounding noise
    use_muon(optimizer, chain.model)
    chain.model.extractor.resnet.freeze(3)
    before = weights_of(chain)
    iterator = chainer.iterators.SerialIterator(examples, 4, shuffle=False)
    updater = updater_type(iterator, optimizer, **options)
    try:
        for _ in range(3):
            updater.update()
    finally:
        updater.finalize()
    return weights_of(chain) - before


def weights_of(link):
    return np.concatenate([chainer.backends.cuda.to_cpu(p.array).ravel() for p in link.params()])


@pytest.mark.parametrize(
    "options",
    [
        {"devices": "cpu,cpu"},
        {"devices": "cpu,cpu", "shares": (3, 1), "micro_batch": 2},
        pytest.param({"devices": "0"}, marks=pytest.mark.gpu),
        pytest.param({"devices": "1,0"}, marks=pytest.mark.gpu(2)),
    ],
    ids=str,
)
def test_steps_equal_the_standard_updaters(options):
    expected = take_steps(chainer.training.StandardUpdater)
    found = take_steps(mgpu.ParallelUpdater, workers="thread", **options)
    assert np.linalg.norm(found - expected) < 0.01 * np.linalg.norm(expected)


@pytest.mark.gpu
@pytest.mark.rig
def test_forward_and_backward_never_wait():
    assert blocking_syncs(FPNTrainChain(detection.build_model("fpn-resnet18", 3, 64))) == (0, 0)


@pytest.mark.parametrize(
    "options",
    [
        {"devices": "cpu,cpu"},
        pytest.param({"devices": "0,1", "mixed_precision": True}, marks=pytest.mark.gpu(2)),
    ],
    ids=str,
)
def test_a_resumed_run_is_the_run_that_never_stopped(data, options):
    options = {**QUICK, "step": [], "warmup": 0, **options}
    Detector.train(data, out="whole", iteration=4, **options)
    Detector.train(data, out="parts", iteration=2, **options)
    halfway = weights_of(Detector.load("parts").model)
    Detector.train(data, out="parts", iteration=4, **options)
    assert_same_model("whole", "parts")
    assert (weights_of(Detector.load("parts").model) != halfway).any()


def test_it_learns_and_onnx_runtime_finds_the_same_boxes(data):
    onnxruntime = pytest.importorskip("onnxruntime")
    options = {**QUICK, "batchsize": 4, "size": "128x96", "augment": "none", "lr": 0.004}
    detector = Detector.train(data, iteration=80, freeze=4, val_split="train", **options)
    assert read_json("result/parts-fpn-resnet18/log")[-1]["validation/main/map"] > 0.5

    detector.export_onnx("a.onnx")
    session = onnxruntime.InferenceSession("a.onnx")
    photo = Image.open(data / "JPEGImages/train_000.jpg")
    for picture in (photo, photo.crop((0, 0, 256, 150)), photo.resize((90, 71))):
        feed = {"image": np.asarray(picture), "score_thresh": np.float32([0.2])}
        boxes, scores, labels = session.run(None, feed)
        expected = detector.predict(picture, 0.2)
        assert len(expected) > 0
        ours, theirs = np.argsort(expected.score), np.argsort(scores)
        np.testing.assert_array_equal(labels[theirs], expected.label[ours])
        np.testing.assert_allclose(boxes[theirs], expected.xyxy[ours], atol=0.2)


def test_fine_tuning_for_other_classes_resets_only_the_class_layer(data):
    first = Detector.train(data, out="first", iteration=1, **QUICK).model
    model = detection.build_model("fpn-resnet18", 2, 128)
    assert detection.load_pretrained(model, "first", ["a", "b"]) == ["head/classes"]
    np.testing.assert_array_equal(weights_of(model.extractor), weights_of(first.extractor))
    np.testing.assert_array_equal(model.head.distances.W.array, first.head.distances.W.array)


def test_windows_keep_their_pixels_and_the_larger_model_trains(data):
    options = {**QUICK, "size": None, "model": "fpn-resnet50", "freeze": 4}
    detector = Detector.train(data, tile=224, iteration=1, **options)
    assert (detector.settings["size"], detector.settings["crop"]) == ("224x224", "192x192")
    assert np.isfinite(read_json("result/parts-fpn-resnet50/log")[-1]["main/loss"])


def prepared(data, *flags):
    args = task.make_parser().parse_args(["--data", str(data), "--devices", "cpu,cpu", *flags])
    training = task.prepare(args)
    training.trainer.updater.finalize()
    return args, training


def default_model(data, out):
    args = task.make_parser().parse_args(["--data", str(data), *(["--out", out] if out else [])])
    detector_defaults.choose_model(args)
    return args.model


def test_gpus_get_a_longer_run_and_a_run_keeps_its_choices_on_another_machine(data, monkeypatch):
    on_cpus, _ = prepared(data)
    assert (on_cpus.batchsize, on_cpus.iteration, on_cpus.freeze) == (8, 3100, 3)
    started = Detector.train(data, out="out", devices="cpu", workers="thread,0", iteration=1)

    monkeypatch.setattr(detector_defaults, "is_gpu", lambda device: True)
    on_gpus, _ = prepared(data)
    assert (on_gpus.batchsize, on_gpus.iteration, on_gpus.freeze) == (64, 6000, 2)
    resumed, training = prepared(data, "--out", "out")
    assert (resumed.batchsize, resumed.freeze, training.model.crop) == (8, 3, (192, 192))
    assert resumed.size == started.settings["size"]


@pytest.mark.parametrize(("batchsize", "validated"), [("64", 16), ("4", 2)])
def test_a_batch_of_whole_pictures_is_no_larger_than_one_of_crops(data, batchsize, validated):
    _, training = prepared(data, "--size", "384", "--batchsize", batchsize)
    assert training.model.crop == (192, 192)
    evaluator = training.trainer.get_extension("validation")
    assert evaluator.get_iterator("main").batch_size == validated


@pytest.mark.parametrize("out", [None, "mine"])
def test_a_command_that_began_with_the_earlier_default_goes_on(data, out):
    options = {**QUICK, "size": 64, "out": out}
    folder = Detector.train(data, model="ssd-resnet18", iteration=1, **options).path.parent
    settings = read_json(folder / "settings.json")
    assert default_model(data, out) == "fpn-resnet18"  # that run named its model

    del settings["default_model"], settings["task"]  # as 0.2.0 wrote it
    (folder / "settings.json").write_text(json.dumps(settings), encoding="utf-8")
    for iteration in (2, 3):
        resumed = Detector.train(data, iteration=iteration, **options)
        assert (resumed.path.parent, resumed.settings["model"]) == (folder, "ssd-resnet18")
    assert [row["iteration"] for row in read_json(folder / "log")] == [1, 2, 3]


def test_flags_of_an_ssd_are_refused(data):
    with pytest.raises(InputError, match="has no default boxes"):
        Detector.train(data, model="fpn-resnet18", default_boxes="fitted", **QUICK)
    with pytest.raises(InputError, match="builds an SSD"):
        Detector.train(data, model="fpn-resnet18", network=print, **QUICK)


def test_a_picture_that_is_replaced_during_a_run_is_read_again(data):
    shutil.copytree(data, "copy")
    model = detection.build_model("fpn-resnet18", 3, "256x192")
    examples = detection.TrainingSet(detection.open_split("copy", "train"), model, "none")
    assert examples[0][0][:, 8:-8, 8:-8].max() > 0
    Image.new("RGB", (256, 192)).save(Path("copy/JPEGImages/train_000.jpg"))
    assert examples[0][0][:, 8:-8, 8:-8].max() == 0
