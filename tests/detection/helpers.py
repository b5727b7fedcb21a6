import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest
from chainercv.links.model.ssd import SSD, Multibox

from chainer_mgpu._cuda.devices import count_gpus

# Not the first card where there are several, so that an array on the wrong one is noticed.
CPU_AND_GPU = ["@numpy", pytest.param(f"@cupy:{int(count_gpus() > 1)}", marks=pytest.mark.gpu)]


def random_boxes(random, count, height, width=None):
    shape = np.array([height, width or height])
    size = random.uniform(0.05, 0.7, (count, 2)) * shape
    top_left = random.uniform(size=(count, 2)) * (shape - size)
    bbox = np.hstack((top_left, top_left + size)).astype(np.float32)
    return bbox, random.randint(3, size=count).astype(np.int32)


class TwoMaps(chainer.Chain):
    insize = 32
    grids = (4, 2)

    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.fine = L.Convolution2D(3, 6, 8, stride=8)
            self.coarse = L.Convolution2D(6, 6, 2, stride=2)

    def forward(self, x):
        fine = F.tanh(self.fine(x / 64))
        return [fine, F.tanh(self.coarse(fine))]


def toy_ssd():
    """A stock SSD of three classes with 80 default boxes, no BatchNorm and the same weights."""
    np.random.seed(0)
    model = SSD(TwoMaps(), Multibox(4, ((2,), (2,))), (8, 16), (8, 16, 28), mean=128)
    model(np.zeros((1, 3, 32, 32), chainer.get_dtype()))
    return model


def noise_examples(counts, seed=0, shape=(40, 56)):
    """One ``(img, bbox, label)`` for each count of objects."""
    random = np.random.RandomState(seed)
    return [
        (random.randint(256, size=(3, *shape)).astype(np.float32), *random_boxes(random, n, *shape))
        for n in counts
    ]
