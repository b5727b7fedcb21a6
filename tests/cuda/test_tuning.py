"""What the examples ask of cuDNN, with and without --deterministic."""

import chainer
import pytest
from chainer.backends import cuda

from chainer_mgpu import experiment
from tests.classification.pictures import train, write_red_and_blue
from tests.experiment.scripts import call_script, read_json


@pytest.fixture(autouse=True)
def chainers_defaults(gpu_settings, monkeypatch):
    for name in ("autotune", "cudnn_deterministic", "warn_nondeterministic"):
        monkeypatch.setattr(chainer.global_config, name, False)


def choice():
    config = chainer.config
    return config.autotune, config.cudnn_deterministic, config.warn_nondeterministic


FASTEST, REPEATABLE = (True, False, False), (False, True, True)


def test_a_script_is_autotuned_unless_it_asked_for_repeatable_kernels():
    experiment.main(lambda: None)
    assert choice() == FASTEST
    chainer.global_config.cudnn_deterministic = True
    experiment.main(lambda: None)
    assert choice() == (False, True, False)


@pytest.mark.gpu
@pytest.mark.cudnn
def test_a_script_gets_a_generous_workspace():
    cuda.set_max_workspace_size(8 << 20)
    experiment.main(lambda: None)
    assert cuda.get_max_workspace_size() == 1 << 30


def test_the_flag_is_saved_and_only_a_change_that_matters_is_reported(tmp_path, capsys):
    data, out = write_red_and_blue(tmp_path / "data"), tmp_path / "out"
    assert train(data, out, "--iteration", 1, "--no-overlap", "--no-deterministic") == 0
    assert choice() == FASTEST
    assert train(data, out, "--iteration", 2) == 0  # as for a run that 0.2.0 started
    assert choice() == FASTEST
    assert train(data, out, "--iteration", 3, "--deterministic") == 0
    assert choice() == REPEATABLE
    assert read_json(out / "settings.json")["deterministic"] is True
    printed = capsys.readouterr().out
    assert "--deterministic False -> True" in printed
    assert "--overlap" not in printed


def test_a_new_run_repeats_unless_told_otherwise(tmp_path, capsys):
    assert train(write_red_and_blue(tmp_path / "data"), tmp_path / "out", "--iteration", 1) == 0
    assert choice() == REPEATABLE
    assert "deterministic" not in "".join(capsys.readouterr()).replace(str(tmp_path), "")


def test_the_plain_example_has_the_flag_too(tmp_path):
    flags = ["--devices", "cpu", "--iteration", 1, "--out", tmp_path, "--deterministic"]
    assert call_script("mnist/train.py", *flags) == 0
    assert chainer.config.cudnn_deterministic
