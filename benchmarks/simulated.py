"""The manual's table of cards. The host is real, and the cards' times are SIMULATED.

    python benchmarks/simulated.py [--work fpn ssd300] [--cards 1 2] [--launches 3]

Needs ../shared/cuda-on-cpu, CuPy and an idle machine. Every card gets the same batch. "busy" is the
share of the time in which the least busy card computes or copies.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
EMULATOR = HERE.parents[1] / "shared" / "cuda-on-cpu" / "run"
SECONDS_A_LAUNCH = 600
UPDATERS = ["stock", "default", "eager", "thread", "process"]


class Work(NamedTuple):
    network: str
    batch: int  # of each card
    precision: str
    card: str


WORK = {
    "fpn": Work("fpn-resnet18", 32, "float32", "rtx4090"),
    "resnet18": Work("resnet18", 32, "float32", "rtx4090"),
    "resnet50": Work("resnet50", 32, "float32", "rtx4090"),
    "resnet50-mixed": Work("resnet50", 32, "mixed16", "rtx4090"),
    "ssd300": Work("ssd300", 16, "float32", "gtx1080ti"),
}


def launch(work, n_cards, updater, n_steps, trace):
    emulator = [EMULATOR, "--timed", work.card, "--devices", n_cards, "--cudnn", 9]
    script = [sys.executable, HERE / "simulated_launch.py", work.network, work.batch]
    command = [*emulator, "--trace", trace, *script, n_cards, updater, n_steps]
    settings = {
        "OPENBLAS_NUM_THREADS": "1",
        "OMP_NUM_THREADS": "1",
        "CHAINER_DTYPE": work.precision,
    }
    printed = subprocess.check_output(
        list(map(str, command)), env=os.environ | settings, timeout=SECONDS_A_LAUNCH
    )
    return json.loads(printed.splitlines()[-1])


def print_table(name, args, folder):
    work = WORK[name]
    results = {row: [] for row in itertools.product(args.cards, args.updaters)}
    for _ in range(args.launches):  # in turns, so that a slow minute hits all rows alike
        for (n_cards, updater), found in results.items():
            trace = Path(folder, f"{name}-{n_cards}-{updater}.json")
            found.append(launch(work, n_cards, updater, args.steps, trace))

    print(f"{work.network} in {work.precision}, {work.batch} a card, on a simulated {work.card}")
    print("  cards updater  step ms  busy   each launch")
    for (n_cards, updater), found in results.items():
        step, busy = (statistics.median(own[key] for own in found) for key in ("step", "busy"))
        each = ", ".join(f"{own['step'] * 1e3:.1f} {own['how']}".strip() for own in found)
        print(f"  {n_cards:5} {updater:8}{step * 1e3:8.1f}{busy:6.0%}   {each}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--cards", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--updaters", nargs="+", choices=UPDATERS, default=UPDATERS[:2])
    parser.add_argument("--launches", type=int, default=3)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--traces", metavar="FOLDER", help="keep them, for ui.perfetto.dev")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.work:
            print_table(name, args, args.traces or scratch)


if __name__ == "__main__":
    main()
