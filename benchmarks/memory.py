"""Whether memory stays flat over 5,000 steps: python benchmarks/memory.py --devices 0,1"""

import argparse
import threading

import chainer
import numpy as np
import psutil

import chainer_mgpu as mgpu


def held(devices):
    row = [f"host {psutil.Process().memory_info().rss / 1e6:.1f} MB"]
    for device in devices:
        if device.xp is not np:
            with chainer.using_device(device):
                row.append(f"{device} {device.xp.get_default_memory_pool().total_bytes():,} bytes")
    return ", ".join([*row, f"{threading.active_count()} threads"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", default="auto")
    args = parser.parse_args()
    layers = [chainer.links.Linear(32, 32), chainer.links.BatchNormalization(32)]
    net = chainer.Sequential(*layers, chainer.functions.dropout, chainer.links.Linear(32, 4))
    data = [(np.random.randn(32).astype(np.float32), np.int32(i % 4)) for i in range(100)]
    optimizer = chainer.optimizers.Adam().setup(chainer.links.Classifier(net))
    iterator = chainer.iterators.SerialIterator(data, 9)
    updater = mgpu.ParallelUpdater(iterator, optimizer, devices=args.devices)
    for step in range(1, 5001):
        updater.update()
        if step in (100, 1000, 2500, 5000):
            print(f"step {step:>5}: {held(updater.replicas.devices)}")
    updater.finalize()


if __name__ == "__main__":
    main()
