"""What test_mpi.py runs under mpiexec: ``python -m tests.parallel.on_ranks JOB DEVICES OUT``."""

import copy
import functools
import os
import signal
import sys
import time

import chainer
import chainer.functions as F
import numpy as np
import pytest
from chainer import training
from chainer.dataset import concat_examples
from chainer.iterators import SerialIterator

import chainer_mgpu as mgpu
from chainer_mgpu._cuda.devices import parse_devices
from chainer_mgpu.parallel import between_ranks
from chainer_mgpu.parallel.exchange import buckets

from .cases import Branching, one_outlier
from .harness import Net, assert_close, host, labelled, make_updater, state_of, with_batchnorm
from .test_any_loss import Model, examples
from .test_overlap import InBackward
from .test_ways import MeanOfChosen

buckets.BUCKET_BYTES = 64  # so that the exchange overlaps backward
comm = mgpu.mpi.world()
job, devices, out = sys.argv[1:]
devices = devices.split("/")[comm.rank]


class Recording(SerialIterator):
    last = ()

    def __next__(self):
        self.last = ()
        self.last = super().__next__()
        return self.last

    next = __next__


def assert_equals_one_device(
    make_model, data, batch_size, n_steps, repeat=True, make_reference=None, **options
):
    """Returns the epoch after each step."""
    np.random.seed(comm.rank)  # rank 0's weights must win
    model = make_model()
    np.random.seed(0)
    reference = (make_reference or make_model)()
    iterator = Recording(data, batch_size, repeat=repeat, shuffle=False)
    optimizer = chainer.optimizers.MomentumSGD(0.1).setup(model)
    updater = mgpu.ParallelUpdater(iterator, optimizer, devices=devices, comm=comm, **options)
    stock = chainer.optimizers.MomentumSGD(0.1).setup(reference)
    epochs = []
    for _ in range(n_steps):
        reporter, expected, observed = chainer.Reporter(), {}, {}
        reporter.add_observer("main", model)
        reporter.add_observer("main", reference)
        with reporter.scope(observed):
            updater.update()
        union = [example for batch in comm.allgather(list(iterator.last)) for example in batch]
        with reporter.scope(expected):
            stock.update(reference, *concat_examples(union))
        assert_close(*({k: host(v) for k, v in row.items()} for row in (observed, expected)))
        assert_close(state_of(model), state_of(reference))
        epochs.append((updater.epoch, updater.is_new_epoch))
    if not repeat:
        with pytest.raises(StopIteration):
            updater.update()
    updater.finalize()
    return epochs


def equal():
    for shuffle in (False, True):
        parts = comm.allgather(list(mgpu.mpi.split_dataset(range(7), comm, shuffle, comm.rank)))
        assert sorted(parts[0] + parts[1]) == list(range(7))
        assert [len(part) for part in parts] == [4, 3]

    mine = (labelled()[:4], labelled()[4:14])[comm.rank]
    epochs = assert_equals_one_device(Net, mine, 3 + comm.rank, 5, micro_batch=1)
    assert epochs == [(0, False), (0, False), (1, True), (1, False), (2, True)]
    epochs = assert_equals_one_device(with_batchnorm, mine, 4, 3, False, sync_batchnorm=True)
    assert epochs == [(0, False), (0, False), (1, True)]
    assert_equals_one_device(with_batchnorm, mine if comm.rank else [], 4, 2, sync_batchnorm=True)

    with_one_device = {"devices": devices.split(",")[0], "comm": comm}
    with mgpu.Replicas(Net(), **with_one_device) as replicas:  # rank 0 waits for nothing of its own
        losses = {replicas.backward(mine if comm.rank else []) for _ in range(3)}
    assert len(losses) == 1

    # Only rank 1 reaches a lazy link, in its second step; the noise must be drawn alike.
    model = Branching(lazy=True)
    updater = make_updater(model, devices, (labelled(), one_outlier(15))[comm.rank], comm=comm)
    updater.get_optimizer("main").add_hook(chainer.optimizer_hooks.GradientNoise(0.01))
    for _ in range(3):
        updater.update()
    updater.finalize()
    assert "rare/W" in state_of(model)
    assert_close(*comm.allgather(state_of(model)), 0)

    iterator = SerialIterator(mine, 3, repeat=False, shuffle=False)
    result = mgpu.Evaluator(iterator, model, devices=devices, comm=comm)()
    with chainer.using_device(model.device):
        expected = host(model(*concat_examples(labelled()[:14], model.device)))
    assert result["main/loss"] == pytest.approx(expected, 1e-5)
    own_loop()
    retry_on_one_rank()
    missing_comm()
    any_loss()


def any_loss():
    mine = examples(comm.rank, 4, 0.25)
    for names in (["stated count"], ["count with all", "ignored labels"], ["mean", "pairs"]):
        assert_equals_one_device(functools.partial(Model, names), mine, 4 - comm.rank, 4)
    assert_equals_one_device(with_batchnorm, labelled()[9 * comm.rank :], 4, 2)
    chosen = [(x, np.int32(i < 4 or comm.rank == 0)) for i, (x, _) in enumerate(labelled())]
    assert_equals_one_device(MeanOfChosen, chosen, 4, 3)


def own_loop():
    """Each rank does its own forward and backward."""

    class Synchronised(chainer.links.BatchNormalization):
        def forward(self, x):
            return between_ranks.normalise_over_ranks(self, comm, x)

    np.random.seed(comm.rank)
    model = with_batchnorm()
    reference = comm.bcast(copy.deepcopy(model))
    for index in (1, 4):
        model.predictor[index].__class__ = Synchronised
    model.to_device(parse_devices(devices)[0])
    exchange = between_ranks.RankExchange(comm)
    exchange.broadcast_weights(model)
    mine = (labelled()[:4], labelled()[4:8])[comm.rank]
    with chainer.using_device(model.device):
        model.cleargrads()
        model(*concat_examples(mine, model.device)).backward()
        exchange.average_gradients(model)
        chainer.optimizers.SGD(0.1).setup(model).update()
    chainer.optimizers.SGD(0.1).setup(reference).update(reference, *concat_examples(labelled()[:8]))
    assert_close(state_of(model), state_of(reference))


def retry_on_one_rank():
    """Rank 1 runs out of memory late in backward, when the ranks have added some buckets."""

    class Filling(Net):
        def predict(self, x):
            def fill():
                if comm.rank == 1 and len(x) > 1:
                    time.sleep(0.2)
                    raise MemoryError

            return self.l3(F.tanh(self.l2(InBackward(fill).apply((F.tanh(self.l1(x)),))[0])))

    mine = labelled()[8 * comm.rank :]
    assert_equals_one_device(Filling, mine, 4, 2, micro_batch="auto", make_reference=Net)


def missing_comm():
    model = Net()
    trainer = training.Trainer(make_updater(model, devices), (1, "iteration"), out)
    iterator = SerialIterator(labelled(), 3, repeat=False)
    trainer.extend(mgpu.Evaluator(iterator, model, comm=comm))
    with pytest.raises(mgpu.InputError, match="validation has comm= and the updater has not"):
        trainer.run()


def mismatch():
    make_updater(chainer.links.Linear(4, 3 + comm.rank), devices, comm=comm)


def fail():
    class Failing(Net):
        def predict(self, x):
            if comm.rank == 1:
                raise ValueError("boom")
            return super().predict(x)

    training.Trainer(make_updater(Failing(), devices, comm=comm), (3, "iteration"), out).run()


def resumable():
    np.random.seed(comm.rank)
    model = with_batchnorm()
    model.predictor.insert(1, F.dropout)
    iterator = SerialIterator(mgpu.mpi.split_dataset(labelled(), comm), 5)
    optimizer = chainer.optimizers.MomentumSGD(0.1).setup(model)
    updater = mgpu.ParallelUpdater(iterator, optimizer, devices=devices, comm=comm)
    trainer = training.Trainer(updater, (5, "epoch"), out)
    checkpointer = mgpu.Checkpointer(comm=comm)
    checkpointer.maybe_load(trainer)
    trainer.extend(checkpointer, trigger=(2, "iteration"))
    trainer.extend(training.extensions.ExponentialShift("lr", 0.5), trigger=(1, "epoch"))

    def die(trainer):
        if comm.rank == 1 and str(updater.iteration) == os.environ.get("DIE_AT"):
            os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))

    trainer.extend(die)
    trainer.run()
    first_step = (checkpointer.resumed_from or 0) + 1
    np.savez(os.path.join(out, f"final{comm.rank}.npz"), first_step=first_step, **state_of(model))


globals()[job]()
