"""The faster layers together and at their real thresholds: memory, threads, updates, the switch."""

import os
import pickle
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest

from chainer_mgpu._cpu import memory

pytestmark = pytest.mark.windows


class Net(chainer.Chain):
    def __init__(self):
        super().__init__()
        np.random.seed(0)
        with self.init_scope():
            self.conv1, self.bn = L.Convolution2D(3, 32, 3, pad=1), L.BatchNormalization(32)
            self.conv2, self.gn = L.Convolution2D(32, 32, 3, pad=1), L.GroupNormalization(8, 32)
            self.depthwise = L.DepthwiseConvolution2D(32, 1, 3, stride=2, pad=1)
            self.up = L.Deconvolution2D(32, 32, 4, 2, 1)

    def forward(self, x):
        h = F.max_pooling_2d(F.relu(self.bn(self.conv1(x))), 2)
        h = F.leaky_relu(self.gn(self.conv2(h)))
        h = self.up(self.depthwise(h)) + F.unpooling_2d(
            F.average_pooling_2d(h, 2), 2, 2, 0, (24, 24)
        )
        return h


def pictures(seed, dtype=np.float32):
    return np.random.RandomState(seed).randn(4, 3, 48, 48).astype(dtype)


def gradients(net, x, after=F.sin):
    net.cleargrads()
    y = after(net(x))
    F.sum(y * np.cos(np.arange(y.size, dtype=y.dtype)).reshape(y.shape)).backward()
    return [y.array, *(parameter.grad for parameter in net.params())]


def assert_same_bits(found, expected):
    assert [array.tobytes() for array in found] == [array.tobytes() for array in expected]


class Doubled(chainer.Function):
    """A user's function, which goes by the arrays' shapes and writes into one of its own."""

    def forward(self, inputs):
        y = np.empty(inputs[0].shape)
        y.ravel()[:] = 2 * inputs[0].ravel()
        return (y,)

    def backward(self, inputs, grad_outputs):
        return self.forward(grad_outputs)


AFTERWARDS = {
    "a user's function": lambda h: Doubled()(h),
    "flatten": lambda h: F.linear(h, np.sin(np.arange(h[0].size))[None]),
    "as_strided": lambda h: F.as_strided(F.flatten(h), (5, 7), (11, 3)),
    "split and concat": lambda h: F.relu(F.concat(F.split_axis(h, 2, 1)[::-1])),
    "pad": lambda h: F.max_pooling_2d(F.pad(h[:, :3], 1, "constant"), 2),
    "softmax": F.softmax,
    "depth2space": lambda h: F.depth2space(h, 2),
    "upsampling": lambda h: F.upsampling_2d(*F.max_pooling_2d(h, 2, return_indices=True), 2),
    "forget": lambda h: F.forget(lambda h: F.max_pooling_2d(h, 2), h),
}


@pytest.mark.parametrize("name", AFTERWARDS)
def test_other_functions_get_what_chainers_layers_give_them(name):
    with chainer.using_config("dtype", np.float64):
        found = gradients(Net(), pictures(0, np.float64), AFTERWARDS[name])
        with chainer.using_config("fast_cpu", False):
            expected = gradients(Net(), pictures(0, np.float64), AFTERWARDS[name])
    for array, truth in zip(found, expected, strict=True):
        np.testing.assert_allclose(array, truth, rtol=1e-8, atol=1e-8)


def test_threads_repeat_one_thread_bit_for_bit():
    nets = [Net() for _ in range(4)]
    expected = [gradients(net, pictures(i)) for i, net in enumerate(nets)]

    def repeat(i):
        for _ in range(3):
            assert_same_bits(gradients(nets[i], pictures(i)), expected[i])

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(repeat, range(4)))


def test_results_do_not_depend_on_where_arrays_lie_or_what_lay_there(monkeypatch):
    expected = gradients(Net(), pictures(0))

    def shifted(shape, dtype):
        n_bytes = np.prod(shape, dtype=int) * np.dtype(dtype).itemsize
        return np.full(n_bytes + 8, 255, np.uint8)[8:].view(dtype).reshape(shape)

    monkeypatch.setattr(memory, "empty", shifted)
    assert_same_bits(gradients(Net(), pictures(0)), expected)


def test_a_view_that_the_user_keeps_is_never_overwritten():
    net = Net()
    view = net(pictures(0)).array[1:, ::2].T
    held_by_buffer = np.asarray(net(pictures(1)).array.data)
    expected = [view.copy(), held_by_buffer.copy()]
    gradients(net, pictures(2))
    assert_same_bits([view, held_by_buffer], expected)
    view += 1
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(view)), expected[0] + 1)


def test_weight_gradients_and_results_of_plain_arrays_are_contiguous():
    x = pictures(0)
    results = [F.relu(x), F.max_pooling_2d(x, 2), F.average_pooling_2d(x, 2), F.unpooling_2d(x, 2)]
    arrays = [y.array for y in results] + gradients(Net(), x)[1:]
    assert all(array.flags.c_contiguous and array.flags.writeable for array in arrays)


def test_memory_serves_again_and_little_of_it_is_kept(monkeypatch):
    monkeypatch.setattr(memory, "_idle", {})
    monkeypatch.setattr(memory, "_MAX_IDLE_BYTES", 8 << 20)
    first = memory.empty((1 << 20,), np.uint8)
    first[:] = 7
    del first
    assert (memory.empty((1 << 20,), np.uint8) == 7).all()
    arrays = [memory.empty((n << 16,), np.uint8) for n in range(4, 64)]
    del arrays
    assert 4 << 20 <= sum(map(len, memory._idle.values())) <= 8 << 20


def test_changing_sizes_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(memory, "_idle", {})
    monkeypatch.setattr(memory, "_SPARE_BYTES", 2 << 20)
    for n in range(4, 65):
        memory.empty((n << 16,), np.uint8)
    assert sum(map(len, memory._idle.values())) <= (4 + 2) << 20


@pytest.mark.parametrize(("channels", "ksize", "stride"), [(32, 3, 1), (16, 5, 1), (3, 7, 2)])
def test_a_large_picture_needs_little_more_than_its_maps(monkeypatch, channels, ksize, stride):
    monkeypatch.setattr(memory, "_MAX_IDLE_BYTES", 0)
    x = chainer.Variable(np.ones((1, channels, 512, 640), np.float32))
    link = L.Convolution2D(channels, 32, ksize, stride, ksize // 2)
    tracemalloc.start()
    try:
        y = link(x)
        y.grad = y.array
        y.backward()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < x.array.nbytes + y.array.nbytes + (16 << 20)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("name", ["Adam", "AdamW", "AMSGrad", "AdaBound"])
def test_adam_in_pieces_has_the_same_bits(name, dtype):
    def updated():
        random = np.random.RandomState(0)
        link = chainer.Link()
        with link.init_scope():
            link.plain = chainer.Parameter(random.randn(300, 301).astype(dtype))
            link.transposed = chainer.Parameter(random.randn(300, 301).astype(dtype).T)
        optimizer = getattr(chainer.optimizers, name)(eta=0.7).setup(link)
        optimizer.weight_decay_rate = 0.1 * (name == "AdamW")
        optimizer.hyperparam.eps = 1e-3
        for _ in range(2):
            for parameter in link.params():
                parameter.grad = random.randn(*parameter.shape).astype(dtype)
            optimizer.update()
        return [a for p in link.params() for a in (p.array, *p.update_rule.state.values())]

    found = updated()
    with chainer.using_config("fast_cpu", False):
        assert_same_bits(found, updated())


def test_a_static_graph_follows_its_inputs():
    class Static(chainer.Chain):
        def __init__(self):
            super().__init__()
            with self.init_scope():
                self.conv = L.Convolution2D(
                    3, 32, 3, initialW=np.sin(np.arange(864)).reshape(32, 3, 3, 3)
                )

        def plain(self, x):
            return F.max_pooling_2d(F.relu(self.conv(x)), 2)

        forward = chainer.static_graph(plain)

    net = Static()
    for seed in range(3):
        with chainer.using_config("train", False):
            np.testing.assert_array_equal(
                net(pictures(seed)).array, net.plain(pictures(seed)).array
            )


@pytest.mark.parametrize(("value", "expected"), [("0", "True"), ("1", "False")])
def test_the_environment_can_keep_chainers_code(value, expected):
    code = (
        "import chainer_mgpu._cpu.winograd, chainer, numpy\n"
        "x = numpy.ones((2, 4, 4, 3), 'f').transpose(0, 3, 1, 2)\n"
        "print(chainer.functions.max_pooling_2d(x, 2).array.flags.c_contiguous)"
    )
    environment = {**os.environ, "CHAINER_FAST_CPU": value}
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).strip()
        == expected
    )
