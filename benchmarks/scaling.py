"""Two replicas against one, with one CPU core standing for one device.

    python benchmarks/scaling.py [--net conv] [--launches 12] [--plot docs/images/scaling.png]

Needs two idle cores, torch==2.13.0, mpi4py and mpiexec. Every replica gets the same batch size, so
a speed-up is images a second over those of one StandardUpdater (for DDP, of one PyTorch process).
The same code is faster in one process than in the next, by how its heap happens to lie, so each
figure is a mean over fresh launches, with its standard error.
"""

import argparse
import math
import random
import statistics
from dataclasses import dataclass

from scaling_turns import Contender, one_launch

ALONE = {
    "StandardUpdater": Contender("standard"),
    "ours, one replica": Contender("one_replica"),
}
IN_PROCESSES = {
    "two StandardUpdaters in lockstep": Contender("standard_in_lockstep", 2, "mpi"),
    "ours, processes": Contender("processes", 2),
}
CONTENDERS = {
    **ALONE,
    **IN_PROCESSES,
    "ours, threads": Contender("threads", 2),
    "ours, two MPI ranks": Contender("mpi", 2, "mpi"),
    "Chainer's ParallelUpdater": Contender("stock_parallel", 2),
    "one PyTorch process": Contender("torch", baseline="torch"),
    "PyTorch DDP on Gloo": Contender("ddp", 2, "gloo", baseline="torch"),
}


@dataclass
class Race:
    title: str
    contenders: dict[str, Contender]
    n_turns: int
    n_steps: int


RACES = {
    "conv": Race("Conv net", CONTENDERS, n_turns=12, n_steps=3),
    "tiny": Race("5,000 tiny links", ALONE | IN_PROCESSES, n_turns=1, n_steps=3),
    "mlp": Race("MLP", ALONE, n_turns=30, n_steps=5),
}


def mean_and_error(values):
    return statistics.mean(values), statistics.stdev(values) / math.sqrt(len(values))


def run(net, n_launches):
    """Prints the net's table. Returns each contender's speed-up in every launch."""
    race, order = RACES[net], random.Random(0)
    launches = [
        one_launch(race.contenders.values(), net, race.n_turns, race.n_steps, order)
        for _ in range(n_launches)
    ]
    print(race.title)
    speedups = {}
    for name, who in race.contenders.items():
        speedups[name] = [who.n_replicas * row[who.baseline] / row[who.kind] for row in launches]
        seconds = statistics.mean(row[who.kind] for row in launches)
        mean, error = mean_and_error(speedups[name])
        print(f"  {name:<36}{seconds * 1e3:8.1f} ms {mean:6.2f}x +- {error:.2f}", flush=True)
    return speedups


def print_lead_over_ddp(speedups):
    print("Lead over DDP's speed-up in the same launch")
    for name in ("ours, processes", "ours, threads", "ours, two MPI ranks"):
        leads = [
            a - b for a, b in zip(speedups[name], speedups["PyTorch DDP on Gloo"], strict=True)
        ]
        mean, error = mean_and_error(leads)
        wins = f"ahead in {sum(lead > 0 for lead in leads)} of {len(leads)}"
        print(f"  {name:<36}{mean:+6.2f} +- {error:.2f}, {wins}", flush=True)


def plot(results, path):
    from matplotlib.figure import Figure

    tables = {
        RACES[net].title: {n: mean_and_error(v) for n, v in row.items() if is_parallel(n)}
        for net, row in results.items()
        if any(map(is_parallel, row))
    }
    figure = Figure(figsize=(7, 4), layout="constrained")
    heights = [len(table) for table in tables.values()]
    rows = figure.subplots(len(tables), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, (title, table) in zip(rows, tables.items(), strict=True):
        means, errors = zip(*table.values(), strict=True)
        colours = ["tab:blue" if name.startswith("ours") else "0.65" for name in table]
        bars = axes.barh(list(table), means, xerr=errors, color=colours)
        axes.bar_label(bars, fmt="%.2fx", padding=3)
        axes.set(title=title, xlim=(0, 2.3))
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    rows[-1].set_xlabel("speed-up on two CPU cores, with its standard error")
    figure.savefig(path, dpi=90)


def is_parallel(name):
    return CONTENDERS[name].n_replicas > 1


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--net", choices=RACES, nargs="+", default=list(RACES))
    parser.add_argument("--launches", type=int, default=12)
    parser.add_argument("--plot", metavar="PNG")
    args = parser.parse_args()
    if args.launches < 2:
        parser.error("--launches: an error bar needs 2 or more")
    if args.plot and args.net == ["mlp"]:
        parser.error("--plot shows two replicas: add conv or tiny to --net")

    results = {}
    for net in args.net:
        results[net] = run(net, args.launches)
        if net == "conv":
            print_lead_over_ddp(results[net])
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
