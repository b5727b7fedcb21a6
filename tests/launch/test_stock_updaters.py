"""Under ``run``, Chainer's two parallel updaters take the steps that they take in Chainer."""

import json
import sys

import chainer
import chainer.links as L
import numpy as np
import pytest
from chainer import training
from chainer.iterators import SerialIterator

from tests.launch.commands import RUN, run_body, start, write_script

POINTS = [(np.float32([i % 3, i % 5]) / 4, np.int32(i % 2)) for i in range(12)]
SCRIPT = """
    import copy
    import chainer_mgpu as mgpu

    def start(kind="MomentumSGD"):
        model = L.Classifier(L.Linear(2, 2, initialW=np.float32([[1, 2], [3, 5]]) / 4))
        optimizer = getattr(chainer.optimizers, kind)().setup(model)
        optimizer.add_hook(chainer.optimizer_hooks.WeightDecay(0.3))
        return model, optimizer

    def train(name, updater, model, snapshot=None, length=5):
        trainer = training.Trainer(updater, (length, "iteration"), name)
        if snapshot:
            chainer.serializers.load_npz(snapshot, trainer)
        trainer.run()
        np.save(f"{name}.npy", chainer.cuda.to_cpu(model.predictor.W.array))

    def parts(n):
        return [SerialIterator(POINTS[i::n], 2, shuffle=False) for i in range(n)]

    for n, batch in ((2, 5), (3, 6)):
        model, optimizer = start()
        devices = dict(zip(["main", "b", "c"], range(n)))
        batches = SerialIterator(POINTS, batch, shuffle=False)
        train(f"parallel{n}", training.ParallelUpdater(batches, optimizer, devices=devices), model)
        for kind in ("MomentumSGD", "Adam"):
            model, optimizer = start(kind)
            updater = training.updaters.MultiprocessParallelUpdater(
                parts(n), optimizer, devices=list(range(n))
            )
            train(f"{kind}{n}", updater, model)
            print(kind, n, optimizer.eps if kind == "Adam" else optimizer.lr)

    model, optimizer = start()
    models = {"main": model, "b": copy.deepcopy(model)}
    batches = SerialIterator(POINTS, 5, shuffle=False)
    devices = {"main": 0, "b": 1}
    updater = training.ParallelUpdater(batches, optimizer, models=models, devices=devices)
    train("copy", updater, models["b"])

    for name, *options in (("continued", "snapshot.npz"), ("half", None, 2), ("resumed",)):
        if name == "resumed":
            os.rename("half", name)
        model, optimizer = start()
        updater = training.updaters.MultiprocessParallelUpdater(parts(2), optimizer, devices=(0, 1))
        train(name, updater, model, *options)

    model, optimizer = start()
    print("split", list(chainer.datasets.split_dataset_random(range(50), 9)[0]))
    print("own seed", list(chainer.datasets.split_dataset_n_random(range(50), 5, 7)[0]))
    parts = [chainer.iterators.MultiprocessIterator(POINTS, 2, n_processes=1) for _ in "ab"]
    training.updaters.MultiprocessParallelUpdater(parts, optimizer, devices=(0, 1))
    seeds = {int(chainer.serializers.npz.serialize(part)["seed"]) for part in parts}
    print(len(seeds), "seeds")
    training.StandardUpdater(SerialIterator(POINTS, 2), start()[1], device=0, input_device=-1)
    print("loop", list(mgpu.resumable_steps(2, "loop", optimizer)))
"""


def stock_trainer(n_devices, batch, kind="MomentumSGD", length=5, **hyperparameters):
    model = L.Classifier(L.Linear(2, 2, initialW=np.float32([[1, 2], [3, 5]]) / 4))
    optimizer = getattr(chainer.optimizers, kind)(**hyperparameters).setup(model)
    optimizer.add_hook(chainer.optimizer_hooks.WeightDecay(0.3))
    devices = dict.fromkeys(["main", "b", "c"][:n_devices], -1)
    batches = SerialIterator(POINTS, batch, shuffle=False)
    updater = training.ParallelUpdater(batches, optimizer, devices=devices)
    trainer = training.Trainer(updater, (length, "iteration"), ".")
    trainer.run()
    return trainer


def stock_weights(*args, **kwargs):
    return stock_trainer(*args, **kwargs).updater.get_optimizer("main").target.predictor.W.array


@pytest.mark.parametrize("devices", ["cpu,cpu", pytest.param("0,1", marks=pytest.mark.gpu(2))])
def test_each_keeps_its_own_maths(devices, tmp_path):
    # After a whole epoch, so that the iterator which Chainer does not save is at its start.
    stopped = stock_trainer(2, 4, length=3, lr=0.005)
    stopped.updater._iterators["main"] = SerialIterator(POINTS[::2], 2, shuffle=False)
    chainer.serializers.save_npz(tmp_path / "snapshot.npz", stopped)

    result = run_body(tmp_path, SCRIPT, "--resume", devices=devices)

    # MultiprocessParallelUpdater needs NCCL. It is ParallelUpdater with a changed lr or eps.
    expected = {
        "parallel2": stock_weights(2, 5),
        "parallel3": stock_weights(3, 6),
        "copy": stock_weights(2, 5),
        "MomentumSGD2": stock_weights(2, 4, lr=0.01 / 2),
        "MomentumSGD3": stock_weights(3, 6, lr=0.01 / 3),
        "Adam2": stock_weights(2, 4, "Adam", eps=2e-8),
        "Adam3": stock_weights(3, 6, "Adam", eps=3e-8),
        "resumed": stock_weights(2, 4, lr=0.01 / 2),
        "continued": stock_weights(2, 4, lr=0.01 / 2),
    }
    for name, weights in expected.items():
        found = np.load(tmp_path / f"{name}.npy")
        np.testing.assert_allclose(found, weights, atol=1e-6, err_msg=name)
    assert "Adam 2 2e-08" in result.stdout
    assert "snapshot.npz at iteration 3" in result.stderr
    assert ".ckpt at iteration 2" in result.stderr
    assert "input_device is left out" in result.stderr
    assert "loop [0, 1]" in result.stdout
    assert f"split {np.random.RandomState(0).permutation(50)[:9].tolist()}" in result.stdout
    assert f"own seed {np.random.RandomState(7).permutation(50)[:10].tolist()}" in result.stdout
    assert "2 seeds" in result.stdout


ON_ONE_DEVICE = """
    initial = np.float32([[1, 2], [3, 5]]) / 4
    network = chainer.Sequential(L.Linear(2, 2, initialW=initial), L.BatchNormalization(2))
    model = L.Classifier(
        network, lambda y, t: F.sum(F.softmax_cross_entropy(y, t, reduce="no"))
    )
    optimizer = chainer.optimizers.MomentumSGD(0.1).setup(model)
    batches = SerialIterator(POINTS, 6, shuffle=False)
    if sys.argv[2] == "multiprocess":
        updater = training.updaters.MultiprocessParallelUpdater([batches], optimizer, devices=[0])
    else:
        updater = training.ParallelUpdater(batches, optimizer, devices={"main": -1})
    training.Trainer(updater, (4, "iteration"), sys.argv[1]).run()
    np.save(sys.argv[1], [*network[0].W.array, network[1].avg_var])
"""


@pytest.mark.parametrize("kind", ["parallel", "multiprocess"])
def test_a_script_for_one_device_keeps_its_summed_loss_and_batchnorm(kind, tmp_path):
    script = write_script(tmp_path, ON_ONE_DEVICE)
    start([sys.executable, script, "alone", "parallel"], tmp_path)
    result = start([*RUN, "--devices", "cpu,cpu", script, "ours", kind], tmp_path)
    assert "divided between 2 devices" in result.stderr
    expected, found = np.load(tmp_path / "alone.npy"), np.load(tmp_path / "ours.npy")
    np.testing.assert_allclose(found, expected, atol=1e-5)


OWN_CORE = """
    import signal

    class Mine(training.ParallelUpdater):
        def update_core(self):
            if self.iteration == 2 and os.path.exists("stop"):
                os.remove("stop")
                signal.raise_signal(signal.SIGINT)
            super().update_core()
            for copy in self._models.values():
                with chainer.using_device(copy.device):
                    copy.predictor.W.array *= 0.9

    def between_waits(copy):  # Chainer's copies between cards wait for neither
        def method(link, other):
            cards = [own.device.device for own in (link, other) if own.xp is not np]
            for card in cards:
                card.synchronize()
            copy(link, other)
            for card in cards:
                card.synchronize()
        return method

    class Model(L.Classifier):
        addgrads = between_waits(L.Classifier.addgrads)
        copyparams = between_waits(L.Classifier.copyparams)

    model = Model(L.Linear(2, 2, initialW=np.float32([[1, 2], [3, 5]]) / 4))
    optimizer = chainer.optimizers.MomentumSGD(0.5).setup(model)
    devices = {"main": int(sys.argv[2]), "second": int(sys.argv[3])}
    updater = Mine(SerialIterator(POINTS, 5, shuffle=False), optimizer, devices=devices)
    trainer = training.Trainer(updater, (6, "iteration"), sys.argv[1])
    trainer.run()
    assert "second/loss" in trainer.observation
    print(*(own.device for own in updater._models.values()))
    np.save(sys.argv[1], chainer.cuda.to_cpu(model.predictor.W.array))
"""


@pytest.mark.parametrize("devices", ["cpu,cpu", pytest.param("0,1", marks=pytest.mark.gpu(2))])
def test_a_parallel_updater_with_its_own_core_keeps_its_step_and_resumes(devices, tmp_path):
    script = write_script(tmp_path, OWN_CORE)
    start([sys.executable, script, "alone", -1, -1], tmp_path)
    command = [*RUN, "--devices", devices, script, "ours", 0, 1]
    (tmp_path / "stop").touch()
    start(command, tmp_path, exit_code=130)
    result = start(command, tmp_path)
    assert "at iteration 3" in result.stderr
    assert "Mine stays, as its update_core divides the step itself." in result.stderr
    assert result.stdout == ("@cupy:0 @cupy:1\n" if devices == "0,1" else "@numpy @numpy\n")
    expected, found = np.load(tmp_path / "alone.npy"), np.load(tmp_path / "ours.npy")
    np.testing.assert_allclose(found, expected, atol=1e-6)


OTHER_LOSSES = """
    class Model(L.Linear):
        def forward(self, x, t):
            errors = F.square(super().forward(x)[:, 0] - t)
            return F.sum(errors) / len(x) ** float(sys.argv[1])

    model = Model(2, 1, initialW=np.float32([[1, 2]]))
    optimizer = chainer.optimizers.MomentumSGD().setup(model)
    batches = SerialIterator(POINTS, 6, shuffle=False)
    updater = training.ParallelUpdater(batches, optimizer, devices={"main": -1, "b": -1, "c": -1})
    training.Trainer(updater, (int(sys.argv[2]), "iteration"), "out").run()
    print(model.W.array.tolist())
"""


@pytest.mark.parametrize(
    ("power", "first", "then"),
    [
        (0, "cpu", "cpu,cpu"),
        (1, "cpu,cpu,cpu", "cpu"),
        pytest.param(0, "0,1", "0,1", marks=pytest.mark.gpu(2)),
    ],
)
def test_a_sum_or_a_mean_keeps_its_step_on_another_number_of_devices(power, first, then, tmp_path):
    script = write_script(tmp_path, OTHER_LOSSES)
    stock = start([sys.executable, script, power, 4], tmp_path)
    start([*RUN, "--devices", first, script, power, 2], tmp_path)
    ours = start([*RUN, "--resume", "--devices", then, script, power, 4], tmp_path)
    assert "at iteration 2" in ours.stderr
    np.testing.assert_allclose(json.loads(ours.stdout), json.loads(stock.stdout), 1e-5)


def test_a_loss_that_is_neither_a_mean_nor_a_sum_needs_the_scripts_number(tmp_path):
    script = write_script(tmp_path, OTHER_LOSSES)
    result = start([*RUN, "--devices", "cpu,cpu", script, 0.5, 1], tmp_path, exit_code=2)
    assert "neither a mean nor a sum" in result.stderr
