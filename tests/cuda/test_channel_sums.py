import chainer
import chainer.functions as F
import numpy as np
import pytest
from chainer.backends import cuda

pytestmark = pytest.mark.gpu
SHAPE = (4, 3, 96, 96)


def noise(shape, dtype=np.float32):
    return np.random.RandomState(0).uniform(-1, 2, shape).astype(dtype)


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("axis", [(0, 2, 3), (-1, 0, -2), (0, 1, 3), (0, 1, 2), (1, 2, 3), None])
def test_sums_equal_numpys(axis, dtype, keepdims):
    x = noise(SHAPE, dtype)
    y = F.sum(cuda.to_gpu(x), axis, keepdims)
    expected = x.sum(axis, np.float64, keepdims=keepdims)
    assert (y.shape, y.dtype) == (expected.shape, dtype)
    np.testing.assert_allclose(y.array.get(), expected, rtol=1e-3 if dtype == np.float16 else 1e-5)


def test_an_examples_sum_may_pass_the_range_of_half_precision():
    x = np.zeros(SHAPE, np.float16)
    x[0], x[1], x[2, :, 0, 0] = 100, -100, 7
    assert F.sum(cuda.to_gpu(x), (0, 2, 3)).array.tolist() == [7, 7, 7]


LAYERS = {
    "convolution": lambda x, b: F.convolution_2d(x, cuda.to_gpu(noise((3, 3, 1, 1))), b),
    "deconvolution": lambda x, b: F.deconvolution_2d(x, cuda.to_gpu(noise((3, 3, 1, 1))), b),
    "convolution_nd": lambda x, b: F.convolution_nd(x, cuda.to_gpu(noise((3, 3, 1, 1))), b),
    "bias": F.bias,
}


@pytest.mark.rig
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(("shape", "n_launches"), [(SHAPE, 2), ((4, 3, 8, 8), 1)])
def test_only_a_large_layers_bias_gradient_is_summed_in_two_stages(name, shape, n_launches):
    import cuda_on_cpu

    bias, gradient = chainer.Variable(cuda.cupy.zeros(3, np.float32)), noise(shape)
    y = LAYERS[name](cuda.to_gpu(noise(shape)), bias)
    y.grad = cuda.to_gpu(gradient)
    cuda_on_cpu.reset()
    y.backward()
    counts = cuda_on_cpu.kernel_counts(0)
    assert sum(n for kernel, n in counts.items() if "sum" in kernel) == n_launches
    np.testing.assert_allclose(bias.grad.get(), gradient.sum((0, 2, 3), np.float64), rtol=1e-5)
