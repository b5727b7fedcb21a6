"""Loops and updaters of a script's own take one device's steps under ``run``, on all devices."""

import sys

import numpy as np
import pytest

from tests.launch.commands import RUN, start, write_script

MODEL = """
    seen = []
    note = seen.append  # a forward that is seen to edit a list stays whole

    class Net(chainer.Chain):
        def __call__(self, x):
            note(len(x))
            return self.last(F.tanh(self.norm(self.first(x))))

    np.random.seed(0)
    model = Net(first=L.Linear(3, nobias=True), norm=L.BatchNormalization(3), last=L.Linear(3, 2))
    model(np.ones((2, 2), "f"))
    device = chainer.get_device(int(sys.argv[2]))
    device.use()
    model.to_device(device)
    optimizer = chainer.optimizers.MomentumSGD(0.5).setup(model)
    batches = SerialIterator(POINTS, 5, shuffle=False)
    losses = [np.inf]

    def step():
        '''It sums, clips by hand, skips a batch, and lowers the rate when the loss rises.'''
        x, t = chainer.dataset.concat_examples(batches.next(), device)
        loss = F.sum(F.softmax_cross_entropy(model(x), t, reduce="no"))
        model.cleargrads()
        loss.backward()
        for parameter in model.params():
            parameter.grad = parameter.grad.clip(-0.1, 0.1)
        if len(losses) != 3:
            optimizer.update()
        if loss.item() > losses[-1]:
            optimizer.lr /= 2
        losses.append(loss.item())
"""
KINDS = {
    "loop": """
    for _ in range(6):
        step()
""",
    "update_core": """
    class Mine(training.StandardUpdater):
        def update_core(self):
            step()

    training.Trainer(Mine(batches, optimizer), (6, "iteration"), sys.argv[1]).run()
""",
    "own attributes": """
    class Mine(training.StandardUpdater):
        def __init__(self):
            self._iterators, self._optimizers = {"main": batches}, {"main": optimizer}
            self.iteration = 0
            if sys.argv[1] == "ours":  # as before Chainer 7
                self.device = int(sys.argv[2])

        def update_core(self):
            assert sys.argv[1] == "alone" or self.device >= -1
            step()

    training.Trainer(Mine(), (6, "iteration"), sys.argv[1]).run()
""",
    "ParallelUpdater on one device": """
    class Mine(training.ParallelUpdater):
        def update_core(self):
            assert self._models == {"main": model}
            step()

    updater = Mine(batches, optimizer, devices={"main": device})
    training.Trainer(updater, (6, "iteration"), sys.argv[1]).run()
""",
    "updater": """
    class Mine(training.Updater):
        iteration = epoch = epoch_detail = 0
        def get_all_optimizers(self): return {"main": optimizer}
        def finalize(self): pass
        def serialize(self, serializer): pass
        def update(self):
            step()
            self.iteration += 1

    training.Trainer(Mine(), (6, "iteration"), sys.argv[1]).run()
""",
}
END = """
    chainer.serializers.save_npz(sys.argv[1] + ".npz", model)
    print(sorted(seen[-2:]))
"""


def compare(kind, devices, gpu, folder, *flags):
    script = write_script(folder, MODEL + KINDS[kind] + END)
    start([sys.executable, script, "alone", -1], folder)
    result = start([*RUN, "--devices", devices, *flags, script, "ours", gpu], folder)
    with np.load(folder / "alone.npz") as expected, np.load(folder / "ours.npz") as found:
        for key in expected:
            np.testing.assert_allclose(found[key], expected[key], atol=2e-5, err_msg=key)
    return result


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("devices", "gpu"),
    [
        pytest.param("cpu,cpu", -1, marks=pytest.mark.windows),
        pytest.param("0,1", 1, marks=pytest.mark.gpu(2)),
    ],
)
def test_two_devices_take_the_steps_of_one(kind, devices, gpu, tmp_path):
    result = compare(kind, devices, gpu, tmp_path)
    assert result.stdout == "[2, 3]\n"
    assert [line for line in result.stderr.splitlines() if "step" in line.lower()] == [
        "Each step runs Net on 2 devices, and the rest on the first, since the script takes its "
        "own steps. BatchNorm is synchronised."
    ]


def test_per_device_means_the_same_without_chainermn(tmp_path):
    result = compare("update_core", "cpu,cpu", -1, tmp_path, "--per-device")
    assert result.stdout == "[2, 3]\n"
    assert "--per-device is only for ChainerMN" in result.stderr


@pytest.mark.gpu(2)
def test_a_loop_that_keeps_its_model_on_the_cpu_is_told(tmp_path):
    result = compare("loop", "0,1", -1, tmp_path)
    assert "runs on one device, since the script has put" in result.stderr
