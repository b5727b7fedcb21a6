"""The networks of scaling.py, in Chainer and in PyTorch, and the ranks that it starts."""

import json
import statistics
import sys
import time

import numpy as np

ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
N_TINY_LINKS = 5000
BATCH = {"conv": 32, "tiny": 8, "mlp": 100}
SHAPE = {"conv": (3, 32, 32), "tiny": (4,), "mlp": (784,)}


def examples(name, n):
    random = np.random.RandomState(0)
    return [(random.randn(*SHAPE[name]).astype(np.float32), np.int32(i % 4)) for i in range(n)]


def chainer_model(name):
    import chainer
    import chainer.functions as F
    import chainer.links as L

    class Net(chainer.ChainList):
        def forward(self, x):
            for link in self[:-1]:
                x = link(x) if name == "tiny" else F.relu(link(x))
            return self[-1](x)

    if name == "conv":
        sizes = [(3, 32, 1), (32, 64, 2), (64, 64, 2)]
        links = [
            *(L.Convolution2D(a, b, 3, stride, 1) for a, b, stride in sizes),
            L.Linear(4096, 10),
        ]
    elif name == "mlp":
        links = [L.Linear(784, 1000), L.Linear(1000, 1000), L.Linear(1000, 10)]
    else:
        links = [L.Linear(4, 4, initialW=np.eye(4)) for _ in range(N_TINY_LINKS)]
    return L.Classifier(Net(*links))


def chainer_updater(name, n_replicas, kind, **options):
    import chainer

    batch = BATCH[name] * n_replicas
    iterator = chainer.iterators.SerialIterator(examples(name, batch), batch, shuffle=False)
    optimizer = chainer.optimizers.MomentumSGD(1e-7).setup(chainer_model(name))
    return kind(iterator, optimizer, **options)


def torch_step(distributed):
    import torch
    from torch import nn

    torch.set_num_threads(1)
    model = nn.Sequential(
        *(nn.Conv2d(3, 32, 3, 1, 1), nn.ReLU()),
        *(nn.Conv2d(32, 64, 3, 2, 1), nn.ReLU()),
        *(nn.Conv2d(64, 64, 3, 2, 1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(4096, 10)),
    )
    if distributed:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 1e-7, momentum=0.9)
    imgs, labels = zip(*examples("conv", BATCH["conv"]), strict=True)

    def step():
        optimizer.zero_grad()
        x, t = torch.from_numpy(np.stack(imgs)), torch.tensor(np.int64(labels))
        nn.functional.cross_entropy(model(x), t).backward()
        optimizer.step()

    return step


def laps(step, n):
    times = []
    for _ in range(n):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return times


def alternate(alone, together, is_first, barrier, n_rounds=12, n_steps=5):
    """Median seconds of a step on one process and on all. Turns even out a drifting machine."""
    one, both = [], []
    for _ in range(n_rounds):
        if is_first:
            one += laps(alone, n_steps)[1:]
        barrier()
        both += laps(together, n_steps)[1:]
    if is_first:
        print(json.dumps([statistics.median(one), statistics.median(both)]))


def step_on_request(connection, name):
    import chainer

    updater = chainer_updater(name, 1, chainer.training.StandardUpdater)
    while True:
        connection.recv()
        connection.send(updater.update())


class Unconnected:
    """Two StandardUpdaters in two processes that exchange nothing: all these cores can give."""

    def __init__(self, name, own):
        from chainer_mgpu._runtime.spawn import Worker

        self._own = own
        self._worker = Worker(step_on_request, name, name="the second updater", env=ONE_THREAD)

    def update(self):
        self._worker.send(None)
        self._own.update()
        self._worker.recv()

    def finalize(self):
        self._worker.close()


def ddp_rank(rank, store):
    import torch.distributed as dist

    dist.init_process_group("gloo", init_method=store, rank=int(rank), world_size=2)
    alternate(torch_step(False), torch_step(True), rank == "0", dist.barrier)
    dist.destroy_process_group()


def mpi_rank():
    import chainer

    import chainer_mgpu as mgpu

    def sleeping_barrier():  # MPI's own spins, which would slow the rank that is being timed
        request = comm.Ibarrier()
        while not request.Test():
            time.sleep(0.002)

    comm = mgpu.mpi.world()
    alone = chainer_updater("conv", 1, chainer.training.StandardUpdater)
    together = chainer_updater("conv", 1, mgpu.ParallelUpdater, comm=comm)
    alternate(alone.update, together.update, comm.rank == 0, sleeping_barrier)


def gloo_rank(rank, store, n_elements):
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", init_method=store, rank=int(rank), world_size=2)
    flat = torch.zeros(int(n_elements))
    times = laps(lambda: dist.all_reduce(flat), 22)[2:]
    if rank == "0":
        print(json.dumps(statistics.median(times)))
    dist.destroy_process_group()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
