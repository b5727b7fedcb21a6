import pytest

from chainer_mgpu import InputError, experiment
from tests.classification.pictures import write_red_and_blue
from tests.experiment.scripts import call_script


def parse(flags):
    parser = experiment.ArgumentParser()
    experiment.add_training_flags(parser, ["any"])
    return parser.parse_args(flags.split())


@pytest.mark.parametrize(
    ("flags", "devices"),
    [
        ("--gpu -1", ["@numpy"]),
        ("--gpu0 -1 --gpu1 -1", ["@numpy", "@numpy"]),
        ("--devices cpu,cpu", ["@numpy", "@numpy"]),
        pytest.param("--gpu 1", ["@cupy:1"], marks=pytest.mark.gpu(2)),
        pytest.param("--gpu0 1 --gpu1 0", ["@cupy:1", "@cupy:0"], marks=pytest.mark.gpu(2)),
    ],
)
def test_the_spellings_of_devices(flags, devices):
    assert [device.name for device in experiment.find_devices(parse(flags))] == devices


@pytest.mark.parametrize(
    ("text", "workers"),
    [("process", ("process", None)), ("0", ("auto", 0)), ("process,4", ("process", 4))],
)
def test_workers_names_the_replicas_the_loaders_or_both(text, workers):
    assert parse(f"--workers {text}").workers == workers


def test_a_given_epoch_overrules_a_default_iteration():
    args = parse("--epoch 3 --lr 0")
    experiment.fill_defaults(args, iteration=1000, lr=0.1, batchsize=8)
    assert (args.epoch, args.iteration, args.lr, args.batchsize) == (3, None, 0, 8)


def test_ranks_started_without_mpi_are_refused(monkeypatch):
    monkeypatch.setenv("PMI_SIZE", "2")
    with pytest.raises(InputError, match="Add --mpi"):
        experiment.join_ranks(parse(""))


@pytest.mark.parametrize(
    "flags",
    [
        "--batchsize 0",
        "--lr nan",
        "--iteration 1.5",
        "--epoch 1 --iteration 1",
        "--seed -1",
        "--size 1",
        "--step 1,x",
        "--model vgg",
        "--workers threads",
        "--workers 1,2",
        "--micro-batch 0",
        "--shares 1,2 --devices cpu",
        "--shares 1,0 --devices cpu,cpu",
        "--devices 99",
        "--gpu -1 --devices cpu",
        "--gpu1 1",
        "--freeze 1",
        "--pretrained imagenet",
        "--pretrained nowhere",
        "--out taken",
        "--data=",
        "--out taken/below",
        "--batchsise 4",
    ],
)
def test_bad_input_exits_2_with_one_line_that_names_the_flag(flags, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "taken").touch()
    data = write_red_and_blue(tmp_path / "data")
    assert call_script("classifier/train.py", "--model", "cnn", "--data", data, *flags.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert flags.split()[0].rstrip("=") in line
    assert not (tmp_path / "result").exists()
