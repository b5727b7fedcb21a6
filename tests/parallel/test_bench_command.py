import pytest

from chainer_mgpu import cli


@pytest.mark.gpu(2)
def test_measures_the_bus_and_every_mode_and_says_what_to_pass(capsys):
    flags = ["--devices", "0,1", "--model", "ssd-tiny", "--batchsize", "1", "--seconds", "0"]
    assert cli.main(["bench", *flags]) == 0
    printed = capsys.readouterr().out
    assert printed.count("GB/s up") == printed.count("StandardUpdater on GPU") == 2
    assert printed.count("ours, workers=") == 4
    assert "Chainer's ParallelUpdater" in printed
    assert "Pass workers=" in printed


@pytest.mark.parametrize("flags", [["--batchsize", "0"], ["--seconds", "nan"], ["--devices", "x"]])
def test_bad_flags_are_named(flags, capsys):
    assert cli.main(["bench", *flags]) == 2
    assert flags[0] in capsys.readouterr().err
