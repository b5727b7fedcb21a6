"""A training step's time on one core: our layers, Chainer's own, and PyTorch.

    python benchmarks/cpu_step.py [--torch PYTHON] [--other PYTHON]

Each contender has a process of its own. They take single steps in turns, so that all meet the same
machine, and the medians are printed.
"""

import argparse
import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time

import cpu_step_workloads as workloads

ONE_CORE = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"), "1")


def serve(library, work, clock):
    step, now = getattr(workloads, f"{library}_step")(work), getattr(time, clock)
    seconds = 0
    for _ in sys.stdin:
        if seconds < 0.5:
            step()  # refills the caches, which only a short step notices
        start = now()
        step()
        seconds = now() - start
        print(seconds, flush=True)


def measure(contenders, work, seconds, clock):
    """Each contender's median step, in seconds."""
    processes = {
        name: subprocess.Popen(
            [python, os.path.abspath(__file__), "--serve", library, work, clock],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=tempfile.gettempdir(),
            env={**os.environ, **ONE_CORE, "CHAINER_FAST_CPU": str(int(name == "ours"))},
        )
        for name, (python, library) in contenders.items()
    }

    def take_turns():
        for process in processes.values():
            print(file=process.stdin, flush=True)
            yield float(process.stdout.readline())

    try:
        list(take_turns())  # waits until all have started
        end = time.monotonic() + seconds
        rounds = [list(take_turns())]
        while time.monotonic() < end:
            rounds.append(list(take_turns()))
    finally:
        for process in processes.values():
            process.kill()
            process.wait()
    return dict(zip(contenders, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    has_torch = importlib.util.find_spec("torch")
    parser.add_argument("--torch", default=has_torch and sys.executable, help="a Python with it")
    parser.add_argument("--other", help="a Python with another release of this package")
    parser.add_argument("--work", nargs="+", choices=workloads.WORK, default=list(workloads.WORK))
    parser.add_argument("--seconds", type=float, default=20, help="for each kind of work")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    parser.add_argument("--serve", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve(*args.serve)

    contenders = dict.fromkeys(("ours", "Chainer's own"), (sys.executable, "chainer"))
    if args.other:
        contenders["other release"] = args.other, "chainer"
    if args.torch:
        contenders["PyTorch"] = args.torch, "torch"
    clock = "process_time" if args.cpu_time else "perf_counter"
    for work in args.work:
        times = measure(contenders, work, args.seconds, clock)
        cells = (f"{name} {t * 1e3:.1f} ms ({t / times['ours']:.2f})" for name, t in times.items())
        print(f"{work}: {', '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
