"""PrefetchIterator beside Chainer's iterators, on the same data sets.

    python benchmarks/data_iterator.py ../shared/data/bccd [--workers 2]

The argument is a detection set, here the public BCCD set.
"CPU" is the training process's own time for a batch, which its GPU threads must share.
"""

from __future__ import annotations

import argparse
import statistics
import time
from typing import Any

import chainer
import cv2
import numpy as np
from chainercv import transforms

import chainer_mgpu as mgpu


def resize_and_flip(example: tuple[np.ndarray, ...]) -> tuple[np.ndarray, np.ndarray]:
    img = transforms.random_flip(transforms.resize(example[0], (300, 300)), x_random=True)
    return np.ascontiguousarray(img), np.zeros((8732, 4), np.float32)  # SSD300's targets


def measure(iterator: Any, seconds: float) -> tuple[float, float]:
    """Return examples a second, and this process's CPU milliseconds for a batch."""
    with iterator:
        for _ in range(8):  # start the workers and touch the shared memory
            iterator.next()
        start, cpu, n_batches = time.perf_counter(), time.process_time(), 0
        while (elapsed := time.perf_counter() - start) < seconds:
            iterator.next()
            n_batches += 1
        cpu = time.process_time() - cpu
    return n_batches * iterator.batch_size / elapsed, 1000 * cpu / n_batches


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", help="a detection data set")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=1.5, help="length of each of three runs")
    args = parser.parse_args()
    cv2.setNumThreads(1)
    photos = mgpu.datasets.DetectionDataset(args.data, "val")
    rows = chainer.datasets.TupleDataset(np.zeros((10_000, 784), np.float32), np.arange(10_000))
    workloads = {
        "photos to 300 px, batch 32": (
            chainer.datasets.TransformDataset(photos, resize_and_flip),
            32,
        ),
        "784 floats in memory, batch 128": (rows, 128),
    }
    iterators = {
        "SerialIterator": (chainer.iterators.SerialIterator, {}),
        "MultiprocessIterator": (
            chainer.iterators.MultiprocessIterator,
            {"n_processes": args.workers, "n_prefetch": 3},
        ),
        "PrefetchIterator": (mgpu.PrefetchIterator, {"n_workers": args.workers}),
    }
    for title, (dataset, batch_size) in workloads.items():
        print(f"{title}, {args.workers} workers")
        for name, (make, options) in iterators.items():
            runs = [measure(make(dataset, batch_size, **options), args.seconds) for _ in range(3)]
            rate, cpu = map(statistics.median, zip(*runs, strict=True))
            print(f"  {name:22}{rate:10,.0f} examples/s{cpu:8.2f} ms CPU")


if __name__ == "__main__":
    main()
