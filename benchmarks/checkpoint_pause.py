"""How long training stands still for one save of SSD300 and its optimizer.

Stock ``extensions.snapshot()`` and the checkpointer save the same trainer in one run. The steps
apply random gradients, because a real SSD300 step takes seconds on a CPU and is not what is timed.
"""

import argparse
import statistics
import tempfile
import threading
import time
from pathlib import Path

import chainer
import numpy as np
from chainer import training
from chainercv.links import SSD300

import chainer_mgpu as mgpu


class TimedUpdater(training.StandardUpdater):
    """Notes the time from the end of each step to the start of the next."""

    def __init__(self, model):
        iterator = chainer.iterators.SerialIterator(range(16551), 32)
        super().__init__(iterator, chainer.optimizers.MomentumSGD(1e-3).setup(model))
        self.gaps = []
        self.writes = []
        self._ended = None

    def serialize(self, serializer):
        """Defined so that the timings are not saved as state."""
        super().serialize(serializer)

    def update_core(self):
        began = time.perf_counter()
        if self._ended is not None:
            self.gaps.append(began - self._ended)
        for thread in threading.enumerate():  # real saves are minutes apart
            if thread.name == "checkpoint writer":
                thread.join()
        self.writes.append(time.perf_counter() - began)
        if self.iteration == 0:
            self.get_optimizer("main").update()
        self._ended = time.perf_counter()


def build_model():
    model = SSD300(n_fg_class=20)
    with chainer.no_backprop_mode():
        model(np.zeros((1, 3, 300, 300), np.float32))
    generator = np.random.default_rng(0)
    for param in model.params():
        param.grad = generator.standard_normal(param.shape, np.float32)
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", help="a folder on the disk to measure (default: a temporary one)")
    args = parser.parse_args()

    updater = TimedUpdater(build_model())
    with tempfile.TemporaryDirectory(dir=args.out) as out:
        trainer = training.Trainer(updater, (200, "iteration"), out)
        at = training.triggers.ManualScheduleTrigger
        trainer.extend(training.extensions.snapshot(), trigger=at(1, "iteration"))
        trainer.extend(mgpu.Checkpointer(), trigger=at([2, 3, 4, 5, 6], "iteration"))
        trainer.run()
        size = Path(out, "checkpoint_iter_200.ckpt").stat().st_size
        stock_size = Path(out, "snapshot_iter_1").stat().st_size

    stock, ours, idle = updater.gaps[0], updater.gaps[1:6], updater.gaps[7:]
    print(f"stock snapshot: pause {stock:.2f} s, {stock_size / 1e6:.0f} MB")
    print(
        f"Checkpointer:   pause {statistics.median(ours):.3f} s (longest of 5: {max(ours):.3f} s, "
        f"1/{stock / max(ours):.0f} of stock), {size / 1e6:.0f} MB, "
        f"written in {statistics.median(updater.writes[2:7]):.2f} s in the background"
    )
    print(f"between steps with no save: {statistics.median(idle) * 1e3:.3f} ms")


if __name__ == "__main__":
    main()
