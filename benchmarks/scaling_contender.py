"""One process of a contender: it builds a step, and times it whenever scaling_turns.py asks."""

import functools
import os
import sys
import time
from multiprocessing.connection import Client

import scaling_workloads as workloads


def standard(net):
    from chainer.training import StandardUpdater

    return workloads.chainer_updater(net, 1, StandardUpdater).update


def stock_parallel(net):
    from chainer.training import ParallelUpdater

    return workloads.chainer_updater(net, 2, ParallelUpdater, devices={"main": -1, "b": -1}).update


def standard_in_lockstep(net):
    from mpi4py import MPI

    update = standard(net)

    def step():
        update()
        MPI.COMM_WORLD.Barrier()

    return step


def ours(net, n_replicas=1, **options):
    import chainer_mgpu as mgpu

    options["devices"] = ["cpu"] * n_replicas
    return workloads.chainer_updater(net, n_replicas, mgpu.ParallelUpdater, **options).update


def ours_over_mpi(net):
    import chainer_mgpu as mgpu

    return ours(net, comm=mgpu.mpi.world())


def join_gloo():
    import torch.distributed as dist

    store, rank = os.environ["GLOO_STORE"], int(os.environ["RANK"])
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    return dist


def ddp(net):
    join_gloo()
    return workloads.torch_step(distributed=True)


def gloo_sum(n_elements):
    import torch

    return functools.partial(join_gloo().all_reduce, torch.zeros(int(n_elements)))


STEPS = {
    "standard": standard,
    "stock_parallel": stock_parallel,
    "standard_in_lockstep": standard_in_lockstep,
    "one_replica": ours,
    "threads": functools.partial(ours, n_replicas=2),
    "processes": functools.partial(ours, n_replicas=2, workers="process"),
    "mpi": ours_over_mpi,
    "torch": lambda net: workloads.torch_step(distributed=False),
    "ddp": ddp,
    "gloo_sum": gloo_sum,
}


def serve(address, kind, workload):
    with Client(address) as connection:  # first, so that a failure below is seen as a hang-up
        step = STEPS[kind](workload)
        while n_steps := connection.recv():
            step()  # wakes the core, refills its caches and lines up the ranks
            start = time.perf_counter()
            for _ in range(n_steps):
                step()
            connection.send((time.perf_counter() - start) / n_steps)


if __name__ == "__main__":
    serve(*sys.argv[1:])
