"""A part of simulated.py: one updater's steps on the timed emulator, as JSON.

Its arguments are the network, a card's batch, the number of cards, the updater and the steps to
time.
"""

import itertools
import json
import statistics
import sys
import time
import warnings

import chainer
import cuda_on_cpu
import cupy
import numpy as np

import chainer_mgpu as mgpu
from chainer_mgpu.bench.trials import build_updater

OPTIONS = {
    "stock": None,
    "default": {},
    "eager": {"replay": False},
    "thread": {"workers": "thread"},
    "process": {"workers": "process"},
}
N_STEPS_AN_EPOCH = 100
N_WARM_UP_STEPS = 6
N_TRIAL_STEPS = 50  # workers="auto" has chosen by then


def busy_share(works, edges):
    """The median share of a step in which any engine of one card works."""
    starts, ends = np.sort([work.start for work in works]), np.sort([work.end for work in works])
    shares = []
    for first, last in itertools.pairwise(edges):
        gaps = np.append(starts, last).clip(first, last) - np.append(first, ends).clip(first, last)
        shares.append(1 - np.maximum(gaps, 0).sum() / (last - first))
    return statistics.median(shares)


def take_steps(updater, n_steps):
    """Returns an event after each step. Waiting for the card here would slow the next step."""
    reporter = chainer.Reporter()
    models = getattr(updater, "_models", {"main": updater.get_optimizer("main").target})
    for name, model in models.items():
        reporter.add_observer(name, model)
    events = []
    for _ in range(n_steps):
        with reporter.scope({}):
            updater.update()
        with cupy.cuda.Device(0):
            events.append(cupy.cuda.get_current_stream().record())
    return events


def make_updater(network, batch, n_cards, name):
    devices = [chainer.get_device(card) for card in range(n_cards)]

    def iterator(examples, size):
        epoch = examples * N_STEPS_AN_EPOCH
        if name == "stock":
            return chainer.iterators.SerialIterator(epoch, size, shuffle=False)
        return mgpu.PrefetchIterator(epoch, size, shuffle=False, n_workers=1)

    return build_updater(network, devices, batch * n_cards, OPTIONS[name], iterator)


def main():
    warnings.simplefilter("ignore")
    network, batch, n_cards, name, n_steps = sys.argv[1:]
    n_cards, n_steps = int(n_cards), int(n_steps)
    updater = make_updater(network, int(batch), n_cards, name)

    has_trial = n_cards > 1 and name in ("default", "eager")
    events = take_steps(updater, N_TRIAL_STEPS if has_trial else N_WARM_UP_STEPS)[-1:]
    events += take_steps(updater, n_steps)
    events[-1].synchronize()
    end = time.monotonic()

    laps = [cupy.cuda.get_elapsed_time(*pair) / 1e3 for pair in itertools.pairwise(events)]
    edges = list(itertools.accumulate(laps, initial=end - sum(laps)))
    timeline = cuda_on_cpu.timeline(edges[0], end)
    cards = [[work for work in timeline if work.device == card] for card in range(n_cards)]
    how = ""
    if name != "stock":
        supervisor = updater.replicas.stepper.supervisor
        how = "replayed" if supervisor.replay.is_replaying else "eager"
        how += " in processes" * supervisor.mode.in_processes
    updater.finalize()
    busy = min(busy_share(works, edges) for works in cards)
    print(json.dumps({"step": statistics.median(laps), "busy": busy, "how": how}))


if __name__ == "__main__":
    main()
