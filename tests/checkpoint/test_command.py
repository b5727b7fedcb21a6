import chainer
import numpy as np
import pytest
from chainer.training import extensions

from chainer_mgpu.cli import main

from .scripts import Net, Script, optimizer_of, weights_of
from .test_durable import damage

pytestmark = pytest.mark.windows


def checkpoint(*arguments):
    return main(["checkpoint", *map(str, arguments)])


@pytest.fixture
def out(tmp_path):
    score = extensions.observe_value("score", lambda t: 1 + abs(t.updater.iteration - 4))
    script = Script(extend=lambda trainer: trainer.extend(score, trigger=(2, "iteration")))
    script.run(tmp_path, keep=1, best=("score", "min"))
    return tmp_path


def test_list(out, capsys):
    assert checkpoint("list", out) == 0
    _, best, last = capsys.readouterr().out.splitlines()
    assert best.split()[:3] == ["checkpoint_iter_4.ckpt", "4", "1.09"]
    assert best.endswith("best score 1")
    assert last.endswith("finished")


def test_verify(out, capsys):
    assert checkpoint("verify", out) == 0
    damage(out / "checkpoint_iter_12.ckpt")
    assert checkpoint("verify", out) == 1
    assert "iter_12.ckpt is damaged" in capsys.readouterr().out


@pytest.mark.parametrize(("flags", "iteration"), [([], 12), (["--best"], 4)])
def test_an_export_loads_with_stock_load_npz(out, flags, iteration):
    assert checkpoint("export", out, out / "net.npz", "--link", "predictor", *flags) == 0
    net = Net()
    chainer.serializers.load_npz(out / "net.npz", net)
    expected = Script(stop=lambda: (iteration, "iteration")).run_without_checkpointer(out)
    np.testing.assert_equal(weights_of(net), weights_of(optimizer_of(expected).target.predictor))


def test_refusals(out, capsys):
    (out / "mine.npz").write_bytes(b"mine")
    for arguments, message in (
        (["list", out / "typo"], "does not exist"),
        (["export", out, out / "mine.npz"], "--force"),
        (["export", out, out / "a.npz", "--link", "typo"], "children are predictor"),
        (["export", out, out / "a.npz", "--model", "typo"], "holds the models main"),
        (["export", out, out / "typo" / "a.npz"], "a folder that exists"),
    ):
        assert checkpoint(*arguments) == 2
        assert message in capsys.readouterr().err
    assert (out / "mine.npz").read_bytes() == b"mine"
