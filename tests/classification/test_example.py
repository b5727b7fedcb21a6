import shutil

import numpy as np
import pytest

from chainer_mgpu import InputError, classification
from chainer_mgpu.classification.models import SmallCNN
from tests.classification.pictures import train, write_pictures, write_red_and_blue
from tests.experiment.scripts import call_script, read_json

pytestmark = pytest.mark.filterwarnings("ignore::chainer_mgpu.MgpuWarning")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    data = write_red_and_blue(folder / "写真 1")
    assert train(data, folder / "out", "--iteration", 30, "--balance", "weights") == 0
    return data, folder / "out"


def test_eval_needs_only_the_folder_and_agrees_with_the_log(trained, tmp_path):
    result = shutil.copytree(trained[1], tmp_path / "moved")
    assert call_script("classifier/eval.py", result, "--devices", "cpu,cpu", "--workers", 0) == 0
    metrics, last = read_json(result / "eval-val/metrics.json"), read_json(result / "log")[-1]
    assert metrics["confusion"] == [[6, 0], [0, 6]]
    assert metrics["auc"] == 1
    assert metrics["loss"] == pytest.approx(last["validation/main/loss"], rel=1e-3)
    plots = {path.stem for path in result.glob("eval-val/*.png")}
    assert plots == {"confusion", "roc", "thresholds"}
    assert (metrics["model"], metrics["iteration"]) == ("moved/model.npz", 30)


def test_predict_keeps_the_good_results_when_a_picture_is_broken(trained, tmp_path, capsys):
    data, result = trained
    (tmp_path / "broken.jpg").write_bytes(b"not a picture")
    pictures = [data / "val/青/0.png", tmp_path / "broken.jpg", data / "val/red $_$"]
    flags = ["--out", tmp_path, "--devices", "cpu,cpu", "--batchsize", 3, "--workers", 0]
    assert call_script("classifier/predict.py", result, *pictures, *flags) == 2
    rows = read_json(tmp_path / "predictions.json")
    assert [row.get("class") for row in rows] == ["青", None] + ["red $_$"] * 6
    assert sum(rows[0]["top"].values()) == pytest.approx(1, abs=1e-5)
    assert "broken.jpg" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("names", "reset"), [(["red $_$", "青"], []), (["a", "b"], ["fc"]), (["a", "b", "c"], ["fc"])]
)
def test_fine_tuning_resets_the_class_layer_only_for_other_classes(trained, names, reset):
    source, _ = classification.load_model(trained[1])
    net = classification.build_model("cnn", len(names))
    fresh = net.fc.W.array.copy()
    assert classification.load_pretrained(net, str(trained[1]), names) == reset
    np.testing.assert_array_equal(net.fc.W.array, fresh if reset else source.fc.W.array)
    np.testing.assert_array_equal(net.conv5.W.array, source.conv5.W.array)
    np.testing.assert_array_equal(net.bn5.avg_var, source.bn5.avg_var)


def test_the_weights_of_another_network_are_refused(trained, tmp_path, capsys):
    data, result = trained
    assert train(data, tmp_path / "out", "--model", "resnet18", "--pretrained", result) == 2
    assert str(result) in capsys.readouterr().err


def test_one_class_is_refused(tmp_path, capsys):
    assert train(write_pictures(tmp_path / "data", {"only": (0, 0, 0)}), tmp_path / "out") == 2
    assert "class" in capsys.readouterr().err


def test_it_runs_on_generated_shapes_with_no_data(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    flags = ["--gpu", -1, "--size", 16, "--iteration", 2, "--workers", 0]
    assert call_script("classifier/train.py", *flags) == 0
    assert "No --data" in capsys.readouterr().out
    assert read_json("result/shapes-cnn/log")[-1]["iteration"] == 2
    assert call_script("classifier/eval.py", "result/shapes-cnn", "--gpu", -1, "--workers", 0) == 0
    classes = read_json("result/shapes-cnn/eval-val/metrics.json")["classes"]
    assert list(classes) == ["circle", "square", "triangle"]


@pytest.mark.gpu(2)
@pytest.mark.parametrize("flags", [["--balance", "sampling"], ["--fp16", "--sync-batchnorm"]])
def test_train_resume_eval_and_predict_on_two_gpus(tmp_path, flags):
    data, out = write_red_and_blue(tmp_path / "data"), tmp_path / "out"
    for length in (2, 3):
        assert train(data, out, "--iteration", length, *flags, devices="1,0") == 0
    log = read_json(out / "log")
    assert [row["iteration"] for row in log] == [2, 3]
    on_gpus = ["--devices", "1,0", "--workers", 0]
    assert call_script("classifier/eval.py", out, *on_gpus) == 0
    metrics = read_json(out / "eval-val/metrics.json")
    assert metrics["loss"] == pytest.approx(log[-1]["validation/main/loss"], rel=0.02)
    assert call_script("classifier/predict.py", out, data / "val", *on_gpus) == 0
    rows = read_json(out / "predictions/predictions.json")
    wrong = {row["path"] for row in rows if not row["path"].startswith(row["class"])}
    assert wrong == {mistake["path"].removeprefix("val/") for mistake in metrics["mistakes"]}


def test_imagenet_weights_for_an_own_network_are_refused_with_advice_that_works():
    net = classification.build_model("resnet18", 2, 16, network=lambda n, _: SmallCNN(n))
    with pytest.raises(InputError, match=r"not for your --network\. Use --pretrained none"):
        classification.load_pretrained(net, "imagenet", ["a", "b"])
