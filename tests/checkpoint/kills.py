"""Kill a run at random moments and restart it until it ends.

``python -m tests.checkpoint.kills 200`` runs the long version.
"""

import contextlib
import io
import multiprocessing
import random
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from chainer.training import extensions

import chainer_mgpu as mgpu

from .scripts import Net, Script, optimizer_of, weights_of

SCRIPT = Script(
    model=lambda: Net(width=2000),
    stop=lambda: (40, "iteration"),
    extend=lambda t: t.extend(extensions.ExponentialShift("lr", 0.9), trigger=(3, "iteration")),
)


def train(out, started):
    started.send(None)
    with contextlib.redirect_stderr(io.StringIO()):
        SCRIPT.run(out, save_every=1, keep=1)


def kill_and_resume(folder, n_kills, seed=0):
    """Return how many runs it took, and how many kills cut a file short."""
    context = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
    # Imported once, so that a restart is quick.
    context.set_forkserver_preload([Script.__module__, "chainer_mgpu.checkpoint"])
    generator = random.Random(seed)
    began = time.monotonic()
    expected = weights_of(optimizer_of(SCRIPT.run(folder / "straight", save_every=1)).target)
    longest_life = (time.monotonic() - began) / 3
    n_runs = n_cut_short = 0
    while n_kills:
        n_runs += 1
        out = folder / str(n_runs)
        while True:
            started, child_end = context.Pipe(duplex=False)
            process = context.Process(target=train, args=(out, child_end))
            process.start()
            child_end.close()
            started.recv()
            process.join(generator.uniform(0, longest_life) if n_kills else 120)
            process.kill()
            process.join()
            assert process.exitcode != 1, "the run failed by itself"
            if process.exitcode == 0:
                break
            assert n_kills, "the run hangs"
            n_kills -= 1
            n_cut_short += any(out.glob("*.partial"))
        model = optimizer_of(SCRIPT.build(out)).target
        mgpu.load_weights(out / "checkpoint_iter_40.ckpt", model)
        np.testing.assert_equal(weights_of(model), expected)
    return n_runs, n_cut_short


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        n_runs, n_cut_short = kill_and_resume(Path(temporary), int(sys.argv[1]))
    print(f"{sys.argv[1]} kills in {n_runs} runs, {n_cut_short} with a file cut short: all exact.")
