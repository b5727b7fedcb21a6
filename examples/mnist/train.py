"""An ordinary Chainer script, made to run on several devices and to resume exactly.

    python examples/mnist/train.py --data /usr/share/datasets/fashion-mnist --devices 0,1

The lines that differ from a one-device script end in "# mgpu", and those that only several
machines need end in "# mpi".
"""

import functools
import math
from pathlib import Path

import chainer
import chainer.functions as F
import chainer.links as L
import digits
import numpy as np
from chainer import training
from chainer.training import extensions

import chainer_mgpu as mgpu  # mgpu
from chainer_mgpu import experiment  # checked flags and one-line errors; plain argparse does too


def mlp():
    return chainer.Sequential(
        L.Linear(784, 256), F.relu, L.Linear(256, 256), F.relu, L.Linear(256, 10)
    )


def cnn():
    pool = functools.partial(F.max_pooling_2d, ksize=2)
    first = chainer.Sequential(L.Convolution2D(1, 16, 5), F.relu, pool)
    second = chainer.Sequential(L.Convolution2D(16, 32, 5), F.relu, pool)
    return first + second + chainer.Sequential(L.Linear(512, 10))


class PlateauTrigger:
    """Fires when the validation loss has not been its lowest for `patience` epochs.

    It has no serialize method. The checkpointer saves `lowest` and `waited` all the same.
    """

    def __init__(self, patience):
        self.patience = patience
        self.lowest = math.inf
        self.waited = 0

    def __call__(self, trainer):
        if not trainer.updater.is_new_epoch:
            return False
        loss = float(trainer.observation["validation/main/loss"])
        self.waited = 0 if loss < self.lowest else self.waited + 1
        self.lowest = min(self.lowest, loss)
        return self.waited > 0 and self.waited % self.patience == 0


def parse_args():
    parser = experiment.ArgumentParser(__doc__)
    add, count = parser.add_argument, experiment.whole_number()
    add(
        "--data",
        type=experiment.path,
        help="a folder of IDX files, mnist or fashion-mnist (default: generated digits)",
    )
    add("--model", choices=["mlp", "cnn"], default="mlp")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--epoch", "-e", type=count, help="(default: 15)")
    length.add_argument("--iteration", type=count)
    add("--batchsize", "-b", type=count, default=128, help="over all devices (default: 128)")
    add("--lr", type=experiment.real_number(), default=1e-3, help="Adam's first (default: 0.001)")
    add("--patience", type=count, default=2, help="epochs without progress that halve lr (2)")
    add("--seed", type=experiment.whole_number(0), default=0)
    add("--out", "-o", type=experiment.path, help="(default: result/<data>-<model>)")
    add(
        "--resume",
        "-r",
        type=experiment.path,
        help="a checkpoint or a stock snapshot to go on from",
    )
    add("--workers", choices=["auto", "thread", "process"], default="auto")
    add("--deterministic", action="store_true", help="GPU kernels that repeat bit for bit")
    add("--mpi", action="store_true", help="one job over the ranks that mpiexec started")
    experiment.add_device_flags(parser)
    args = parser.parse_args()
    name = Path(args.data or "digits").resolve().name
    experiment.fill_defaults(args, epoch=15, out=str(Path("result", f"{name}-{args.model}")))
    return args


def main():
    args = parse_args()
    devices = experiment.find_devices(args)
    comm = experiment.join_ranks(args)  # mpi
    batchsize = experiment.share_of_batch(args.batchsize, comm)  # mpi
    np.random.seed(args.seed)
    if args.deterministic:
        chainer.global_config.cudnn_deterministic = True
        chainer.global_config.warn_nondeterministic = True

    train, test = digits.load(args.data)
    if comm is not None:  # mpi
        train = mgpu.mpi.split_dataset(train, comm, shuffle=True)  # mpi
        test = mgpu.mpi.split_dataset(test, comm)  # mpi
    train_iter = chainer.iterators.SerialIterator(train, batchsize)
    test_iter = chainer.iterators.SerialIterator(test, batchsize, repeat=False, shuffle=False)

    model = L.Classifier(mlp() if args.model == "mlp" else cnn())
    optimizer = chainer.optimizers.Adam(args.lr).setup(model)
    updater = mgpu.ParallelUpdater(  # mgpu: was training.StandardUpdater
        train_iter, optimizer, devices=devices, workers=args.workers, comm=comm
    )
    length = (args.epoch, "epoch") if args.iteration is None else (args.iteration, "iteration")
    trainer = training.Trainer(updater, length, out=experiment.make_folder(args.out))

    checkpointer = mgpu.Checkpointer(comm=comm)  # mgpu
    checkpointer.maybe_load(trainer, source=args.resume, data_may_change=True)  # mgpu: was load_npz
    trainer.extend(checkpointer, trigger=(1, "epoch"))  # mgpu: was extensions.snapshot

    def each_epoch(trainer):
        return updater.is_new_epoch or updater.iteration == args.iteration

    evaluator = mgpu.Evaluator(test_iter, model, comm=comm)  # mgpu: was extensions.Evaluator
    trainer.extend(evaluator, trigger=each_epoch)
    trainer.extend(extensions.ExponentialShift("alpha", 0.5), trigger=PlateauTrigger(args.patience))

    is_main = comm is None or comm.rank == 0  # mpi
    if is_main:  # mpi
        trainer.extend(
            extensions.observe_value("lr", lambda _: optimizer.alpha), trigger=each_epoch
        )
        trainer.extend(extensions.LogReport(trigger=each_epoch))
        columns = ["main/loss", "validation/main/loss", "validation/main/accuracy", "elapsed_time"]
        trainer.extend(extensions.PrintReport(["epoch", "iteration", "lr", *columns]))

    trainer.run(show_loop_exception_msg=False)
    if is_main:  # mpi
        chainer.serializers.save_npz(Path(args.out, "model.npz"), model.predictor)


if __name__ == "__main__":
    experiment.main(main)
