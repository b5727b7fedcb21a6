"""The efficiency of a divided network on two cards. The host is real, and the cards are SIMULATED.

    python benchmarks/simulated_divided.py [--models triplet dice] [--card gtx1080ti]

Needs ../shared/cuda-on-cpu, CuPy and an idle machine. Neither loss is a sum over the examples. Each
card gets the same batch, so efficiency is StandardUpdater's step on one card over ours on two.
"""

import argparse
import io
import itertools
import os
import statistics
import subprocess
import sys
from contextlib import redirect_stderr
from pathlib import Path

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np

import chainer_mgpu as mgpu
from chainer_mgpu import classification

RIG = Path(__file__).resolve().parents[2] / "shared" / "cuda-on-cpu" / "run"
SECONDS_A_LAUNCH = 200
N_WARM_UP_STEPS = 3


class Triplet(chainer.Chain):
    """ResNet-50 at 224 px, with each picture's hardest positive and negative in the batch."""

    pictures_a_card = 32

    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.embedding = classification.build_model("resnet50", 128)

    @staticmethod
    def example(random, i):
        return random.integers(256, size=(3, 224, 224), dtype=np.uint8), np.int32(i // 2)

    def forward(self, x, t):
        y = F.normalize(self.embedding(x))
        distances = 2 - 2 * F.matmul(y, y, transb=True)
        is_same = (t[:, None] == t).astype(np.float32)
        positive = F.max(distances * is_same, axis=1)
        negative = F.min(distances + 4 * is_same, axis=1)
        return F.mean(F.relu(positive - negative + 0.2))


def block(n_in, n_out):
    layers = []
    for width in (n_in, n_out):
        layers += [L.Convolution2D(width, n_out, 3, pad=1, nobias=True)]
        layers += [L.BatchNormalization(n_out), F.relu]
    return chainer.Sequential(*layers)


class UNet(chainer.Chain):
    def __init__(self, widths=(64, 128, 256, 512, 1024)):
        super().__init__()
        falling = list(itertools.pairwise(reversed(widths)))
        with self.init_scope():
            self.down = chainer.ChainList(*map(block, (3, *widths), widths))
            self.grow = chainer.ChainList(*(L.Deconvolution2D(a, b, 2, 2) for a, b in falling))
            self.up = chainer.ChainList(*(block(a, b) for a, b in falling))
            self.out = L.Convolution2D(widths[0], 1, 1)

    def forward(self, x):
        h, skipped = self.down[0](x), []
        for down in self.down[1:]:
            skipped.append(h)
            h = down(F.max_pooling_2d(h, 2))
        for grow, up in zip(self.grow, self.up, strict=True):
            h = up(F.concat([skipped.pop(), grow(h)]))
        return self.out(h)


class Dice(chainer.Chain):
    """U-Net at 128 px, with one Dice ratio over the batch."""

    pictures_a_card = 16

    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.unet = UNet()

    @staticmethod
    def example(random, i):
        mask = random.random((1, 128, 128)) < random.random()
        return random.random((3, 128, 128), np.float32), mask.astype(np.float32)

    def forward(self, x, t):
        y = F.sigmoid(self.unet(x))
        return 1 - 2 * F.sum(y * t) / (F.sum(y) + F.sum(t))


MODELS = {"triplet": Triplet, "dice": Dice}


def take_way_from_cpus(updater, name, examples):
    """The timed emulator computes no values, so its probe sees no fault in any loss."""
    corners = [tuple(own[:, :32, :32] if own.ndim else own for own in pair) for pair in examples]
    with mgpu.Replicas(MODELS[name](), "cpu,cpu") as replicas, redirect_stderr(io.StringIO()):
        replicas.backward(corners[:6])
        updater.replicas.stepper.ways._choices = replicas.stepper.ways._choices


def seconds_a_step(name, n_cards, n_steps):
    import cupy

    model, random = MODELS[name](), np.random.default_rng(0)
    examples = [model.example(random, i) for i in range(model.pictures_a_card * n_cards)]
    iterator = chainer.iterators.SerialIterator(examples, len(examples), shuffle=False)
    optimizer = chainer.optimizers.MomentumSGD(1e-3).setup(model)
    if n_cards == 1:
        updater = chainer.training.StandardUpdater(iterator, optimizer, device=0)
    else:
        updater = mgpu.ParallelUpdater(iterator, optimizer, devices="0,1")
        take_way_from_cpus(updater, name, examples)
    ends = []  # waiting for the card here would slow the next step
    for _ in range(N_WARM_UP_STEPS + n_steps):
        updater.update()
        with cupy.cuda.Device(0):
            ends.append(cupy.cuda.Stream.null.record())
    ends[-1].synchronize()
    if n_cards > 1 and updater.replicas.stepper.ways.last != "divided network":
        sys.exit(f"{name} did not take the divided network.")
    updater.finalize()
    pairs = itertools.pairwise(ends[N_WARM_UP_STEPS - 1 :])
    return statistics.median(cupy.cuda.get_elapsed_time(*pair) / 1e3 for pair in pairs)


def launch(name, n_cards, args):
    rig = [RIG, "--timed", args.card, "--devices", n_cards, "--cudnn", 9]
    script = [sys.executable, __file__, "--models", name, "--steps", args.steps, "--cards", n_cards]
    printed = subprocess.check_output(
        list(map(str, rig + script)),
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"},
        timeout=SECONDS_A_LAUNCH,
    )
    return float(printed.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--card", default="gtx1080ti", help="the emulator's profile")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--cards", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.cards:
        print(seconds_a_step(args.models[0], args.cards, args.steps))
        return
    print(f"Simulated {args.card}\nmodel    one card ms  two cards ms  efficiency")
    for name in args.models:
        one, two = (launch(name, n_cards, args) for n_cards in (1, 2))
        print(f"{name:8}{one * 1e3:12.1f}{two * 1e3:14.1f}{one / two:12.1%}", flush=True)


if __name__ == "__main__":
    main()
