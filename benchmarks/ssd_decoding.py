"""Time the decoding of one image for an untrained SSD300 of 20 classes, beside ChainerCV's.

python benchmarks/ssd_decoding.py
"""

import time

import numpy as np
from chainercv.links import SSD300

from chainer_mgpu.detection.coder import BoxCoder
from chainer_mgpu.detection.inference import MAX_CANDIDATES


def main():
    model = SSD300(20)
    coder = BoxCoder.of(model)
    # Outputs near zero put every class of every box above the score of 0.01.
    outputs = np.random.RandomState(0).normal(0, 0.3, (len(coder.default_bbox), 25))
    arguments = (*np.hsplit(outputs.astype(np.float32), [4]), 0.45, 0.01)
    contenders = {
        "ChainerCV": lambda: model.coder.decode(*arguments),
        "chainer_mgpu, every candidate": lambda: coder.decode(*arguments),
        f"chainer_mgpu, best {MAX_CANDIDATES}": lambda: coder.decode(*arguments, MAX_CANDIDATES),
    }
    for name, decode in contenders.items():
        start = time.process_time()
        n_box = len(decode()[0])
        print(f"{name:<32}{time.process_time() - start:6.2f} s of CPU, {n_box} boxes")


if __name__ == "__main__":
    main()
