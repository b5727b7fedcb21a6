"""The faster layers on random cases, against Chainer's own code in float64."""

import chainer
import chainer.functions as F
import numpy as np
import pytest

from chainer_mgpu._cpu import memory, windows, winograd

pytestmark = pytest.mark.filterwarnings("ignore:A batch with no more than one sample")

TOLERANCES = {np.float16: 6e-3, np.float32: 2e-5, np.float64: 1e-11}  # of the largest value
SEEDS = range(60)


class Case:
    """Draws a test's arguments. Values are exact in float16, so every dtype gets the same ones."""

    def __init__(self, seed):
        self.random = np.random.RandomState(seed)
        self.dtype = self.pick(*TOLERANCES)
        self.weights_dtype = self.pick(self.dtype, self.dtype, np.float32)

    def pick(self, *choices):
        return choices[self.random.randint(len(choices))]

    def pair(self, low, high):
        first, second = map(int, self.random.randint(low, high + 1, 2))
        return self.pick((first, first), (first, second))

    def array(self, *shape, dtype=None):
        values = self.random.randn(*shape).astype(np.float16).astype(dtype or self.dtype)
        if values.ndim != 4:
            return values
        last = values.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)
        every_other_pixel = np.repeat(last, 2, axis=3)[..., ::2]
        some_channels = np.concatenate([last, last], axis=1)[:, : shape[1]]
        mirrored = last[..., ::-1]
        others = values, np.asfortranarray(values), every_other_pixel, some_channels, mirrored
        return self.pick(last, self.pick(*others))

    def maps(self, channels, smallest=(1, 1)):
        height, width = np.add(smallest, self.pair(0, 9))
        return self.array(self.pick(1, 2, 3), channels, height, width)

    def weights(self, *shape):
        return self.array(*shape, dtype=self.weights_dtype)


@pytest.fixture
def case(request, monkeypatch):
    case = Case(request.param)
    # Small arrays then take the paths of large ones.
    monkeypatch.setattr(windows, "_BLOCK_VALUES", case.pick(1, 2000, 10**6))
    monkeypatch.setattr(windows, "_MIN_BLOCK_WINDOWS", 1)
    monkeypatch.setattr(winograd, "_MIN_CHANNELS", 1)
    monkeypatch.setattr(winograd, "_MIN_WINDOWS", 1)
    monkeypatch.setattr(winograd, "_LARGE", case.pick(winograd._SMALL, winograd._LARGE))
    monkeypatch.setattr(memory, "empty", filled_with_rubbish)
    return case


random_cases = pytest.mark.parametrize("case", SEEDS, indirect=True)


def filled_with_rubbish(shape, dtype):
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8).fill(255)  # NaN, for floats
    return array


def derivatives(function, arrays, fixed, dtype, order):
    """The result and its derivatives up to ``order``, by all but the ``fixed`` arguments."""
    inputs = [
        chainer.Variable(
            array.astype(dtype or array.dtype, copy=False), requires_grad=i not in fixed
        )
        for i, array in enumerate(arrays)
    ]
    wanted = [x for x in inputs if x.requires_grad]
    results = outputs = [function(*inputs)]
    for n in range(order):
        seeds = [chainer.Variable(Case(n).array(*y.shape, dtype=y.dtype)) for y in outputs]
        outputs = chainer.grad(outputs, wanted, seeds, enable_double_backprop=n + 1 < order)
        wanted = wanted + seeds
        outputs = [y for y in outputs if y is not None]
        results = results + outputs
    return [y.array for y in results]


def assert_equals_stock(function, *arrays, fixed=(), orders=(0, 1, 2), looser=1):
    tolerance = looser * max(TOLERANCES[array.dtype.type] for array in arrays)
    before = [array.copy() for array in arrays]
    for order in orders:
        with chainer.using_config("enable_backprop", order > 0), np.errstate(invalid="ignore"):
            results = derivatives(function, arrays, fixed, None, order)
            with chainer.using_config("fast_cpu", False):
                truths = derivatives(function, arrays, fixed, np.float64, order)
        assert results[0].dtype == arrays[0].dtype
        for found, truth in zip(results, truths, strict=True):
            assert (type(found), found.shape) == (np.ndarray, truth.shape)
            largest = abs(truth[np.isfinite(truth)]).max(initial=1)
            np.testing.assert_allclose(found, truth, rtol=0, atol=tolerance * largest)
    for array, copy in zip(arrays, before, strict=True):
        np.testing.assert_array_equal(array, copy)


def draw_convolution(case):
    """Its options, the weights' shape, and the smallest maps."""
    kernel, stride, dilate = case.pair(1, 4), case.pair(1, 3), case.pick((1, 1), case.pair(1, 3))
    groups, n_in, n_out = case.pick(
        (1, 1, 4), (1, 3, 17), (1, 16, 2), (1, 17, 16), (2, 3, 2), (3, 1, 2), (2, 1, 1), (16, 1, 1)
    )
    if case.pick(True, False, False):
        kernel, stride, dilate = case.pick((3, 3), (3, 3), (1, 1)), (1, 1), (1, 1)
    pad = case.pair(0, 3)
    options = {"stride": stride, "pad": pad, "dilate": dilate, "groups": groups}
    smallest = np.maximum(np.subtract(kernel, 1) * dilate + 1 - 2 * np.array(pad), 1)
    return options, (groups * n_out, n_in, *kernel), smallest


@pytest.mark.parametrize("case", range(150), indirect=True)
def test_convolution(case):
    options, shape, smallest = draw_convolution(case)
    options["cover_all"] = case.pick(True, False)
    x, bias = case.maps(shape[1] * options["groups"], smallest), case.array(shape[0])
    arrays = (x, case.weights(*shape), bias)[: case.pick(2, 3)]
    assert_equals_stock(lambda *inputs: F.convolution_2d(*inputs, **options), *arrays)


@random_cases
def test_3x3_convolution_in_tiles(case):
    x, pad = case.maps(case.pick(1, 5), (6, 6)), case.pair(0, 2)
    W = case.weights(case.pick(1, 3), x.shape[1], 3, 3)
    assert_equals_stock(lambda x, W: F.convolution_2d(x, W, pad=pad), x, W)


@random_cases
def test_deconvolution(case):
    options, shape, smallest = draw_convolution(case)
    y, W = case.maps(shape[1] * options["groups"], smallest), case.weights(*shape)
    x = case.array(*F.convolution_2d(y, W, cover_all=case.pick(True, False), **options).shape)
    options["outsize"] = y.shape[2:]
    arrays, fixed = (x, W, case.array(y.shape[1])), case.pick((), (), (0,), (1,))
    assert_equals_stock(
        lambda *inputs: F.deconvolution_2d(*inputs, **options), *arrays, fixed=fixed
    )


@pytest.mark.parametrize("case", range(12), indirect=True)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_reaches_only_its_own_windows(case, value):
    x, W = case.array(2, 3, 12, 12), case.weights(3, 3, 3, 3)
    x[1, 2, case.pick(*range(12)), case.pick(*range(12))] = value
    for function in (F.convolution_2d, F.deconvolution_2d):
        assert_equals_stock(lambda x, W, f=function: f(x, W, pad=1), x, W, orders=[1])


@pytest.mark.parametrize(("n", "channels"), [(4, 64), (4, 256), (2, 256)])
def test_winograd_is_taken_and_errs_by_a_few_roundings(n, channels):
    random = np.random.RandomState(0)
    x = np.maximum(random.randn(n, channels, 12, 12), 0).astype(np.float32)
    W = random.randn(channels, channels, 3, 3).astype(np.float32)
    axis = windows.Axis(12, 3, 1, 1)
    assert winograd.choose(windows.Windows(axis, axis), len(x), W.shape)

    def convolve(x, W):
        return F.convolution_2d(x, W, pad=1)

    with chainer.using_config("fast_cpu", False):
        truths = derivatives(convolve, (x, W), (), np.float64, 1)
    for found, truth in zip(derivatives(convolve, (x, W), (), None, 1), truths, strict=True):
        assert (found - truth).std() < 1.5e-6 * truth.std()


def draw_pooling(case):
    kernel = case.pair(1, 4)
    options = {"ksize": kernel, "stride": case.pick(kernel, case.pair(1, 3))}
    options["pad"] = case.pick((0, 0), tuple(k // 2 for k in kernel), case.pair(0, 2))
    return options, case.maps(case.pick(1, 3, 8), kernel)


@pytest.mark.parametrize("case", range(120), indirect=True)
def test_max_pooling_with_ties(case):
    options, x = draw_pooling(case)
    options["cover_all"] = case.pick(True, False)
    x.round(out=x)
    x[0, 0, 0] = case.pick(0, 0, 0, np.nan, np.inf, -np.inf)
    assert_equals_stock(lambda x: F.max_pooling_2d(x, **options), x)

    with chainer.no_backprop_mode():
        places = F.max_pooling_2d(x, return_indices=True, **options)[1]
        with chainer.using_config("fast_cpu", False):
            truth = F.max_pooling_2d(x, return_indices=True, **options)[1]
    np.testing.assert_array_equal(places, truth, strict=True)


def test_max_pooling_over_more_places_than_a_byte_counts():
    x = Case(0).array(2, 5, 20, 20, dtype=np.float32)
    assert_equals_stock(lambda x: F.max_pooling_2d(x, 20), x)


@random_cases
def test_average_pooling(case):
    options, x = draw_pooling(case)
    assert_equals_stock(lambda x: F.average_pooling_2d(x, **options), x)


@random_cases
def test_unpooling(case):
    options, y = draw_pooling(case)
    options |= {"cover_all": case.pick(True, False), "pad": case.pick(0, 0, 1)}
    x = case.array(*F.max_pooling_2d(y, **options).shape)
    options["outsize"] = y.shape[2:]
    if 1 in x.shape[2:]:  # Chainer divides by the size less the padding
        options["pad"], options["outsize"], options["cover_all"] = 0, None, False
    assert_equals_stock(lambda x: F.unpooling_2d(x, **options), x)


def draw_normalization(case, channels):
    x = case.maps(channels, (2, 3))
    x += case.pick(0, 8)
    dtype = np.promote_types(case.dtype, case.weights_dtype)
    if not memory.has_channels_last(x):  # Chainer's own code takes it, and would add in float16
        dtype = np.promote_types(dtype, np.float32)
    return x, *(case.array(channels, dtype=dtype) for _ in range(2))


@random_cases
def test_batch_normalization(case):
    x, gamma, beta = draw_normalization(case, case.pick(2, 5))
    x[0, 0, 0, 0] = case.pick(1, 1, 1, np.nan)
    orders = (0, 1) if case.dtype is np.float16 else (0, 1, 2)  # the second is Chainer's float16
    assert_equals_stock(F.batch_normalization, x, gamma, beta, orders=orders)

    mean, var = np.ones_like(gamma), np.ones_like(gamma)
    F.batch_normalization(x, gamma, beta, running_mean=mean, running_var=var, decay=0.75)
    exact, tolerance = x.astype(np.float64), TOLERANCES[case.dtype]
    np.testing.assert_allclose(mean, 0.75 + exact.mean((0, 2, 3)) / 4, tolerance)
    np.testing.assert_allclose(var, 0.75 + exact.var((0, 2, 3), ddof=1) / 4, tolerance)


@random_cases
def test_fixed_batch_normalization(case):
    x, gamma, beta = draw_normalization(case, 4)
    arrays = x, gamma, beta, beta + 1, abs(gamma) + 0.5
    fixed = case.pick((), (3, 4), (1, 2, 3, 4))
    looser = 3 if case.dtype is np.float16 else 1  # the weights' gradients are Chainer's float16
    assert_equals_stock(F.fixed_batch_normalization, *arrays, fixed=fixed, looser=looser)


@random_cases
def test_group_normalization(case):
    groups = case.pick(1, 2, 6)
    x, gamma, beta = draw_normalization(case, 6)
    x[0, 0, 0, 0] = case.pick(1, 1, 1, np.nan)
    orders = (0, 1) if case.dtype is np.float16 else (0, 1, 2)
    assert_equals_stock(
        lambda x, *others: F.group_normalization(x, groups, *others), x, gamma, beta, orders=orders
    )


def test_batch_normalization_keeps_a_small_variance_beside_a_large_mean():
    x = (1000 + np.random.RandomState(0).randn(8, 32, 32, 4)).astype(np.float32)
    ones = np.ones(4, np.float32)
    y = F.batch_normalization(x.transpose(0, 3, 1, 2), ones, 0 * ones).array
    np.testing.assert_allclose(y.std((0, 2, 3), np.float64), 1, 1e-4)


@random_cases
def test_activations_and_sums(case):
    x = case.maps(case.pick(1, 4))
    x[0, 0, 0] = case.pick(0, np.inf, -np.inf, np.nan)
    slope = case.pick(0, 0.2, 1, -0.5, 2)
    axis, keepdims = case.pick((0, 2, 3), (2, 3), (1, 2)), case.pick(True, False)
    assert_equals_stock(F.relu, x)
    assert_equals_stock(lambda x: F.leaky_relu(x, slope), x)
    assert_equals_stock(lambda x: F.sum(x, axis, keepdims), x)
    n, channels = x.shape[:2]
    shape = case.pick(x.shape, x.shape[1:], (channels, 1, 1), (n, channels, 1, 1))
    assert_equals_stock(lambda a, b: a + b, x, case.array(*shape))


def test_float16_sums_over_many_pixels_do_not_stall():
    x = np.ones((2, 64, 64, 3), np.float16).transpose(0, 3, 1, 2)
    assert F.sum(x, (0, 2, 3)).array.tolist() == [8192] * 3
    assert F.sum_to(x, (2, 3, 1, 1)).array.ravel().tolist() == [4096] * 6


@pytest.mark.parametrize("case", range(10), indirect=True)
def test_linear(case):
    assert_equals_stock(F.linear, case.maps(2)[:, :, :1, :1], case.weights(3, 2), case.array(3))


W = np.ones((4, 4, 3, 3), np.float32)
ONES = np.ones(4, np.float32)
LAYERS = {
    "convolution": lambda x: F.convolution_2d(x, W),
    "negative padding": lambda x: F.convolution_2d(x, W, pad=-1),
    "deconvolution": lambda x: F.deconvolution_2d(x, W),
    "wrong bias": lambda x: F.deconvolution_2d(x, W, np.ones(8, np.float32)),
    "max pooling": lambda x: F.max_pooling_2d(x, 3, cover_all=False),
    "average pooling": lambda x: F.average_pooling_2d(x, 3),
    "unpooling": lambda x: F.unpooling_2d(x, 2),
    "fixed BatchNorm": lambda x: F.fixed_batch_normalization(x, ONES, ONES, ONES, ONES),
    "BatchNorm": lambda x: F.batch_normalization(x, ONES, ONES),
    "GroupNorm": lambda x: F.group_normalization(x, 2, ONES, ONES),
    "ReLU": F.relu,
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("shape", [(0, 4, 6, 6), (2, 4, 2, 2), (2, 4, 6, 6), (2, 3, 6, 6)])
@pytest.mark.parametrize("name", LAYERS)
def test_empty_batches_and_wrong_calls_end_as_in_chainer(name, shape):
    def outcome():
        x = chainer.Variable(np.ones(np.take(shape, [0, 2, 3, 1]), np.float32))
        try:
            y = LAYERS[name](x.transpose(0, 3, 1, 2))
            return y.shape, chainer.grad([F.sum(y)], [x])[0].shape
        except Exception as error:
            return type(error), str(error)

    found = outcome()
    with chainer.using_config("fast_cpu", False):
        assert found == outcome()
