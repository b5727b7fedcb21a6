"""Two replicas against one, with one CPU core standing for one device.

    python benchmarks/scaling.py [--plot docs/images/scaling.png]

Needs two idle cores, torch==2.13.0, mpi4py and mpiexec. Every replica gets the same batch size, so
a speed-up is images a second over those of one StandardUpdater (for DDP, of one PyTorch process).
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import chainer
import numpy as np
import scaling_workloads as workloads
import threadpoolctl
from chainer import training
from chainercv.links import SSD300

import chainer_mgpu as mgpu
from chainer_mgpu.parallel import buckets, reduction

CEILING = "two unconnected StandardUpdaters"
RANK = [sys.executable, workloads.__file__]


def chainer_speedups(name, n_rounds, titles):
    """Seconds a step and speed-up, by contender."""
    contenders = {
        "ours, one replica": (1, mgpu.ParallelUpdater, {"devices": "cpu"}),
        "Chainer's ParallelUpdater": (
            2,
            training.ParallelUpdater,
            {"devices": {"main": -1, "b": -1}},
        ),
        "ours, threads": (2, mgpu.ParallelUpdater, {"devices": "cpu,cpu"}),
        "ours, processes": (2, mgpu.ParallelUpdater, {"devices": "cpu,cpu", "workers": "process"}),
    }
    standard = workloads.chainer_updater(name, 1, training.StandardUpdater)
    updaters, n_replicas = {"StandardUpdater": standard}, {"StandardUpdater": 1}
    for title in titles:
        if title == CEILING:
            n_replicas[title], updaters[title] = 2, workloads.Unconnected(name, standard)
        else:
            n_replicas[title], kind, options = contenders[title]
            updaters[title] = workloads.chainer_updater(name, n_replicas[title], kind, **options)
    # One step each in turn, compared within the turn, so that a drifting machine cancels out.
    rounds = [
        {title: workloads.laps(updater.update, 1)[0] for title, updater in updaters.items()}
        for _ in range(n_rounds + 2)
    ][2:]
    for updater in updaters.values():
        updater.finalize()
    return {
        title: (
            statistics.median(row[title] for row in rounds),
            statistics.median(n * row["StandardUpdater"] / row[title] for row in rounds),
        )
        for title, n in n_replicas.items()
    }


def output_of(*commands):
    env = (
        os.environ
        | workloads.ONE_THREAD
        | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
    )
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE, env=env) for command in commands]
    return json.loads(b"".join(rank.communicate(timeout=600)[0] for rank in ranks))


def on_gloo(job, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store").as_uri()
        return output_of(*([*RANK, job, str(rank), store, *arguments] for rank in (0, 1)))


class ReadyGradients(chainer.FunctionNode):
    """A backward pass that costs nothing, and notes when it ended."""

    def __init__(self, link):
        self.link = link

    def forward(self, inputs):
        return (np.zeros((), np.float32),)

    def backward(self, indexes, _):
        ENDS.append(time.perf_counter())
        return [chainer.Variable(gradient) for gradient in self.link.gradients]


class Weights(chainer.Link):
    def __init__(self, shapes):
        super().__init__()
        self.gradients = [np.ones(shape, np.float32) for shape in shapes]
        for i, shape in enumerate(shapes):
            self.add_param(f"w{i:03}", shape, initializer=0)

    def forward(self, x):
        return ReadyGradients(self).apply(list(self.params()))[0]


ENDS = []


def host_sum():
    """Seconds for SSD300's gradients: Gloo's all-reduce, our sum, and ours with its packing."""
    net = SSD300(n_fg_class=20)
    with chainer.no_backprop_mode():
        net(np.zeros((1, 3, 300, 300), np.float32))
    shapes = [parameter.shape for parameter in net.params()]
    layout = buckets.Layout(buckets.specs_of(p.array for p in net.params()), len(shapes))
    own, other = (buckets.HostBuckets(layout.result_forms(), False).flats for _ in range(2))
    for flat in own + other:
        flat.fill(1)
    adder = reduction.Adder()

    def add():
        for future in [f for a, b in zip(own, other, strict=True) for f in adder.start(a, [b])]:
            future.result()

    whole = []
    with mgpu.Replicas(Weights(shapes), "cpu,cpu") as replicas:
        for _ in range(22):
            replicas.backward([np.zeros(1)] * 2)
            whole.append(time.perf_counter() - max(ENDS))
    return {
        "Gloo's all-reduce of one flat tensor": on_gloo("gloo_rank", str(net.count_params())),
        "our sum of the buckets": statistics.median(workloads.laps(add, 22)[2:]),
        "ours, from 71 arrays to the model's grad": statistics.median(whole[2:]),
    }


def plot(tables, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 2.9), layout="constrained")
    for axes, (title, table) in zip(figure.subplots(1, 2), tables.items(), strict=True):
        rows = {name: row[1] for name, row in table.items() if "one replica" not in name}
        colours = ["tab:blue" if name.startswith("ours") else "0.65" for name in rows]
        axes.bar_label(
            axes.barh(list(rows), list(rows.values()), color=colours), fmt="%.2fx", padding=3
        )
        axes.set(
            title=title, xlabel="speed-up on two CPU cores", xlim=(0, max(rows.values()) * 1.2)
        )
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--plot", metavar="PNG")
    args = parser.parse_args()
    threadpoolctl.threadpool_limits(1)

    quick = ["ours, one replica", CEILING, "ours, processes"]
    conv = chainer_speedups("conv", 60, [*quick, "ours, threads", "Chainer's ParallelUpdater"])
    one, both = output_of(["mpiexec", "-n", "2", *RANK, "mpi_rank"])
    conv["ours, two MPI ranks"] = both, 2 * one / both
    one, both = on_gloo("ddp_rank")
    conv["PyTorch DDP on Gloo"] = both, 2 * one / both
    tables = {"Conv net": conv, "5,000 tiny links": chainer_speedups("tiny", 11, quick)}
    for title, table in (tables | {"MLP": chainer_speedups("mlp", 300, quick[:1])}).items():
        print(title)
        for name, (seconds, speedup) in table.items():
            print(f"  {name:<42}{seconds * 1e3:8.1f} ms {speedup:6.2f}x")
    print("Summing 105 MB")
    times = host_sum()
    for name, seconds in times.items():
        print(f"  {name:<42}{seconds * 1e3:8.1f} ms {next(iter(times.values())) / seconds:6.2f}x")
    if args.plot:
        plot(tables, args.plot)


if __name__ == "__main__":
    main()
