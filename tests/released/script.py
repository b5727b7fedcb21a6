"""A user's script, in three kinds. Frozen folders hold its runs, so its maths must not change."""

import os
import signal
import sys

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
from chainer import training
from chainer.iterators import SerialIterator
from chainer.training import extensions

rng = np.random.RandomState(0)
POINTS = [(rng.randn(4).astype("f"), np.int32(i % 3)) for i in range(20)]


def sgd(model):
    return chainer.optimizers.MomentumSGD(0.1).setup(model)


def stock():
    layers = L.Linear(4, 5), L.BatchNormalization(5), F.tanh, F.dropout, L.Linear(5, 3)
    return training.StandardUpdater(
        SerialIterator(POINTS, 8), sgd(L.Classifier(chainer.Sequential(*layers)))
    )


class GanUpdater(training.StandardUpdater):
    def update_core(self):
        of_generator, of_critic = self.get_optimizer("main"), self.get_optimizer("critic")
        generator, critic = of_generator.target, of_critic.target
        real, _ = self.converter(self.get_iterator("main").next(), self.device)
        fake = generator(real * real)
        of_critic.update(lambda: F.mean(F.softplus(-critic(real)) + F.softplus(critic(fake.array))))
        of_generator.update(lambda: F.mean(F.softplus(-critic(fake))))


def own_step():
    optimizers = {"main": sgd(L.Linear(4, 4)), "critic": sgd(L.Linear(4, 1))}
    return GanUpdater(SerialIterator(POINTS, 8), optimizers)


def multi_node():
    import chainermn

    comm = chainermn.create_communicator("naive")
    norm = chainermn.links.MultiNodeBatchNormalization(5, comm)
    model = L.Classifier(chainer.Sequential(L.Linear(4, 5), norm, F.tanh, L.Linear(5, 3)))
    optimizer = chainermn.create_multi_node_optimizer(sgd(model), comm)
    batches = SerialIterator(chainermn.scatter_dataset(POINTS, comm, shuffle=True), 4)
    updater = training.StandardUpdater(batches, optimizer)
    updater.is_silent = comm.rank > 0
    return updater


def press_ctrl_c(trainer):
    if str(trainer.updater.iteration) == os.environ.get("STOP_AT"):
        signal.raise_signal(signal.SIGINT)


if __name__ == "__main__":
    kind = sys.argv[1]
    updater = globals()[kind]()
    trainer = training.Trainer(updater, (9, "iteration"), kind)
    trainer.extend(extensions.ExponentialShift("lr", 0.5), trigger=(3, "iteration"))
    trainer.extend(press_ctrl_c)
    trainer.run()
    if not getattr(updater, "is_silent", False):
        models = [optimizer.target for optimizer in updater.get_all_optimizers().values()]
        chainer.serializers.save_npz(f"{kind}.npz", chainer.ChainList(*models))
