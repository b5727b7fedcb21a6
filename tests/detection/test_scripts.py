"""The three scripts of examples/ssd, run as a user would but in this process."""

import shutil

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from chainer_mgpu.detection.shapes import write_shapes

from ..experiment.scripts import assert_same_model, call_script, read_json, run_script

QUICK = ["--size", 64, "--batchsize", 4, "--workers", "thread,0"]


def run(script, *flags, exit_code=0):
    assert call_script(f"ssd/{script}", *flags) == exit_code


def train(data, out, *flags):
    run("train.py", "--data", data, "--out", out, "--model", "ssd-tiny", *QUICK, *flags)
    return read_json(out / "log")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data") / "図形 data"
    write_shapes(root, 24, 5)
    for path in root.glob("Annotations/*.xml"):
        path.write_text(path.read_text("utf-8").replace("circle", "丸 $x^$"), "utf-8")
    return root


@pytest.fixture(scope="module")
def result(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("result")
    train(
        data, out, "--devices", "cpu,cpu", "--iteration", 80, "--lr", 0.01, "--val-split", "train"
    )
    return out


def test_training_learns_and_fills_its_folder(result):
    log = read_json(result / "log")
    assert log[-1]["iteration"] == 80
    assert log[-1]["main/loss"] < log[0]["main/loss"] * 0.8
    assert log[-1]["validation/main/map"] > 0.2
    assert {"model.npz", "loss.png", "map.png"} <= {path.name for path in result.iterdir()}


def test_eval_repeats_the_logs_map(result, capsys):
    run("eval.py", result, "--devices", "cpu")
    metrics = read_json(result / "eval-train" / "metrics.json")
    logged = read_json(result / "log")[-1]["validation/main/map"]
    assert metrics["map_voc07"] == pytest.approx(logged, abs=1e-3)
    assert metrics["coco"]["map50"] == pytest.approx(metrics["map_all_points"], abs=0.05)
    assert "丸 $x^$" in capsys.readouterr().out
    assert (result / "eval-train" / "precision_recall.png").is_file()


def test_predict_keeps_pictures_apart_and_names_the_unreadable(data, result, tmp_path, capsys):
    photos, out = tmp_path / "写真", tmp_path / "out"
    (photos / "sub").mkdir(parents=True)
    for name in ("a.jpg", "a.png", "sub/a.jpg"):
        shutil.copy(data / "JPEGImages" / "train_000.jpg", photos / name)
    (photos / "broken.jpg").write_bytes(b"no picture")
    run("predict.py", result, photos, "-o", out, "-d", "cpu,cpu", "--threshold", 0.2, exit_code=2)
    assert "broken.jpg" in capsys.readouterr().err

    drawn = {path.relative_to(out).as_posix() for path in out.rglob("*.jpg")}
    assert drawn == {"a.jpg", "a-2.jpg", "sub/a.jpg"}
    with Image.open(out / "a.jpg") as picture:
        assert picture.size == (256, 192)
    coco = COCO()
    coco.dataset = read_json(out / "predictions.json")
    coco.createIndex()
    assert [len(coco.imgToAnns[i]) > 0 for i in coco.imgs] == [True] * 3
    for found in coco.anns.values():
        left, top, width, height = found["bbox"]
        assert 0 <= left < left + width <= 256.01
        assert 0 <= top < top + height <= 192.01


def test_predict_never_draws_over_its_input(data, result, capsys):
    run("predict.py", result, data / "JPEGImages", "--out", data / "JPEGImages", exit_code=2)
    assert "inside the output folder" in capsys.readouterr().err


def test_fine_tuning_lists_the_reset_layers(result, tmp_path, capsys):
    write_shapes(tmp_path / "data", 25, 1)  # the first 24 were trained on, so cannot validate
    train(
        tmp_path / "data", tmp_path / "out", "--pretrained", result, "--iteration", 1, "-d", "cpu"
    )
    assert "reset: multibox/conf/0, multibox/conf/1, multibox/conf/2" in capsys.readouterr().out


def test_with_no_data_it_says_so_and_a_finished_run_stops(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        run("train.py", "--iteration", 1, "--gpu", -1, *QUICK)
    output = "".join(capsys.readouterr())
    assert "No --data" in output
    assert "already finished" in output
    assert (tmp_path / "result" / "shapes-ssd-tiny" / "model.npz").is_file()


@pytest.mark.parametrize("devices", ["cpu,cpu", pytest.param("1,0", marks=pytest.mark.gpu(2))])
def test_a_resumed_run_is_the_straight_one(data, tmp_path, devices):
    flags = "--devices", devices, "--step", 3, "--warmup", 2
    straight = train(data, tmp_path / "straight", "--iteration", 4, *flags)
    train(data, tmp_path / "resumed", "--iteration", 2, *flags)
    resumed = train(data, tmp_path / "resumed", "--iteration", 4, *flags)
    assert resumed[-1]["lr"] == straight[-1]["lr"] == pytest.approx(3e-4)
    assert_same_model(tmp_path / "straight", tmp_path / "resumed")


@pytest.mark.gpu(2)
@pytest.mark.rig
def test_every_script_runs_on_two_gpus_with_no_peer_copy(data, tmp_path):
    import cuda_on_cpu

    flags = "--mixed-precision", "--sync-batchnorm", "--gpu0", 0, "--gpu1", 1
    log = train(data, tmp_path, "--iteration", 2, *flags)
    assert np.isfinite(log[-1]["main/loss"])
    run("eval.py", tmp_path, "--devices", "0,1", "--workers", 0)
    assert read_json(tmp_path / "eval-val" / "metrics.json")["images"] == 5
    run("predict.py", tmp_path, *data.glob("JPEGImages/val*"), "-d", "1,0", "--workers", 0)
    assert len(read_json(tmp_path / "predictions" / "predictions.json")["images"]) == 5
    for device in (0, 1):
        counters = cuda_on_cpu.counters()[device]
        assert counters["kernel_launches"] > 0
        assert counters["peer_bytes"] == 0


def test_two_ranks_train_and_validate_as_one_job(data, tmp_path):
    flags = ["--data", data, "--model", "ssd-tiny", *QUICK, "--iteration", 2, "--devices", "cpu"]
    done = run_script("ssd/train.py", *flags, "--out", tmp_path, "--mpi", cwd=tmp_path, ranks=2)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Finished at iteration 2") == 1
    assert "validation/main/map" in read_json(tmp_path / "log")[-1]
