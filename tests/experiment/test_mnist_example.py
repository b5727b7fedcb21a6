import gzip

import numpy as np
import pytest

from tests.experiment.scripts import assert_same_model, call_script, read_json, run_script


def write_idx(path, array):
    content = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
    content += array.astype(np.uint8).tobytes()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


@pytest.fixture
def noise(tmp_path):
    """Nothing to learn, so the validation loss soon stops falling."""
    random = np.random.RandomState(0)
    (tmp_path / "noise").mkdir()
    for name in ("train-{}-idx{}-ubyte.gz", "t10k-{}.idx{}-ubyte"):
        write_idx(
            tmp_path / "noise" / name.format("images", 3), random.randint(256, size=(20, 28, 28))
        )
        write_idx(tmp_path / "noise" / name.format("labels", 1), random.randint(10, size=20))
    return tmp_path / "noise"


def train(out, *flags, devices="cpu,cpu"):
    where = ["--out", out, "--devices", devices, "--workers", "thread"]
    return call_script("mnist/train.py", *where, *flags)


def test_the_plateau_trigger_survives_a_resume_at_every_epoch(noise, tmp_path):
    flags = ["--data", noise, "--batchsize", 10]
    assert train(tmp_path / "straight", *flags, "--epoch", 6) == 0
    for epoch in range(1, 7):
        assert train(tmp_path / "resumed", *flags, "--epoch", epoch) == 0
    straight, resumed = (
        [row["lr"] for row in read_json(tmp_path / name / "log")]
        for name in ("straight", "resumed")
    )
    assert straight == resumed
    assert straight[-1] < straight[0]
    assert_same_model(tmp_path / "straight", tmp_path / "resumed")


@pytest.mark.parametrize("devices", ["cpu,cpu", pytest.param("1,0", marks=pytest.mark.gpu(2))])
def test_with_no_data_two_devices_train_like_one(tmp_path, devices):
    flags = ["--iteration", 3, "--batchsize", 33]
    assert train(tmp_path / "one", *flags, devices="cpu") == 0
    assert train(tmp_path / "two", *flags, devices=devices) == 0
    (one,), (two,) = (read_json(tmp_path / name / "log") for name in ("one", "two"))
    assert two["iteration"] == 3
    assert two["validation/main/loss"] == pytest.approx(one["validation/main/loss"], rel=1e-4)


@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b"", lambda b: b"<html>" * 9])
def test_a_damaged_file_is_refused_by_name(noise, tmp_path, capsys, damage):
    path = noise / "train-images-idx3-ubyte.gz"
    path.write_bytes(damage(path.read_bytes()))
    assert train(tmp_path / "out", "--data", noise) == 2
    assert path.name in capsys.readouterr().err


def test_two_ranks_with_uneven_batches_print_once(noise, tmp_path):
    flags = [
        "--data",
        noise,
        "--gpu",
        -1,
        "--mpi",
        "--batchsize",
        7,
        "--epoch",
        3,
        "--model",
        "cnn",
    ]
    done = run_script("mnist/train.py", *flags, cwd=tmp_path, ranks=2)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("validation/main/accuracy") == 1
    assert [row["epoch"] for row in read_json(tmp_path / "result/noise-cnn/log")] == [1, 2, 3]
