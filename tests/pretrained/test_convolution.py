"""The CPU's quicker convolution and pooling, against Chainer's own."""

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest

from chainer_mgpu._cpu import convolution
from chainer_mgpu.pretrained import resnet


@pytest.mark.parametrize("values_at_once", [1, 2500, 2**21])
@pytest.mark.parametrize(
    ("ksize", "stride", "pad", "nobias"),
    [
        (3, 1, 1, False),
        (3, 2, 1, True),
        (1, 2, 0, True),
        (7, 2, 3, True),
        ((3, 2), (1, 2), (0, 1), False),
    ],
)
def test_convolution_equals_stock(monkeypatch, values_at_once, ksize, stride, pad, nobias):
    monkeypatch.setattr(convolution, "_VALUES_AT_ONCE", values_at_once)
    random = np.random.RandomState(0)
    pictures = random.randn(5, 3, 11, 8).astype(np.float32)
    stock = L.Convolution2D(3, 4, ksize, stride, pad, nobias, initial_bias=0.5)
    quick = convolution.Convolution2D(3, 4, ksize, stride, pad, nobias)
    quick.copyparams(stock)
    results = []
    for link in (stock, quick):
        x = chainer.Variable(pictures)
        y = link(x)
        results.append([y, *chainer.grad([F.sum(F.sin(y))], [x, *link.params()])])
    for expected, found in zip(*results, strict=True):
        np.testing.assert_allclose(found.array, expected.array, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("shape", [(8, 8), (7, 10), (1, 1)])
def test_pooling_without_a_graph_equals_stock(shape):
    x = chainer.Variable(np.random.RandomState(0).randn(2, 3, *shape).astype(np.float32))
    expected = F.max_pooling_2d(x, 3, stride=2, pad=1, cover_all=False)
    np.testing.assert_array_equal(resnet._max_pool(x).array, expected.array)
