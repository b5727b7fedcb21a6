"""Each added or replaced converter, in ONNX Runtime against Chainer, without export's own check."""

import chainer
import chainer.functions as F
import chainer.links as L
import cv2
import numpy as np
import onnx_chainer
import pytest
from chainercv.links import SEBlock
from chainercv.links.model.ssd import Normalize
from hypothesis import assume, given
from hypothesis import strategies as st

from .helpers import Model, assert_agrees, noise, run_file

pytestmark = pytest.mark.filterwarnings("ignore:batch_matmul is", "ignore:SciPy is not")

MAP, VOLUME, ROWS = (2, 4, 7, 6), (2, 2, 5, 4, 6), (3, 8)
W = noise(4, 2, 3, 3, seed=5)
FOUR = [np.abs(noise(4, seed=seed)) + 0.1 for seed in range(4)]


def pool_and_put_back(x, *window, cover_all):
    pooled, indices = F.max_pooling_2d(F.relu(x), *window, cover_all, return_indices=True)
    return F.upsampling_2d(pooled + 1, indices, *window, x.shape[2:], cover_all)


# These also take any batch.
BY_EXAMPLE = {
    "erf": (F.erf, MAP),
    "GELU": (lambda x: x * F.ndtr(x), MAP),
    "rounding": (lambda x: F.floor(x) + 3 * F.ceil(x), MAP),
    "logarithms": (lambda x: [f(abs(x) + 1) for f in (F.log1p, F.log2, F.log10, F.expm1)], MAP),
    "exp, max and min": (lambda x: F.minimum(F.exp(x), F.maximum(x, x * x)), MAP),
    "reductions": (lambda x: [F.max(x, (2, 3)), F.min(x, -1), F.mean(x, 1), F.sum(x, 2)], MAP),
    "softplus": (lambda x: F.softplus(x, 3.0), MAP),
    "softmax": (lambda x: [F.softmax(x), F.log_softmax(x, -1)], MAP),
    "prelu": (lambda x: F.prelu(x, FOUR[0]), (2, 4, 4, 4)),
    "swish": (lambda x: F.swish(x, FOUR[0]), MAP),
    "crelu": (lambda x: F.crelu(x, -1), MAP),
    "add": (lambda x: F.add(x, x * x, -x * 3), MAP),
    "squares": (lambda x: F.batch_l2_norm_squared(F.squared_difference(x, F.tanh(x))), MAP),
    "cumsum": (lambda x: F.cumsum(x, -2), MAP),
    "batch_matmul": (
        lambda x: [F.batch_matmul(x, x, transb=True), F.batch_matmul(x, x, True)],
        ROWS,
    ),
    "bias and scale": (lambda x: F.bias(F.scale(x, FOUR[0]), FOUR[1]), MAP),
    "broadcast": (lambda x: F.broadcast(x[:, :1], x[:, :, :1]), MAP),
    "a token for each example": (
        lambda x: F.concat([F.broadcast_to(FOUR[0], (len(x), 4)), x]),
        ROWS,
    ),
    "reshape": (lambda x: [x.reshape(len(x), -1, 4), x.reshape(len(x) * 4, -1)], MAP),
    "squeeze": (lambda x: [F.squeeze(x[:, :1, :, None], (-2, 1)), F.squeeze(x)], MAP),
    "transpose": (lambda x: [F.transpose(x, (0, -1, 1, 2)), x.T, F.rollaxis(x, 1, 3)], MAP),
    "flip": (lambda x: [F.flip(x, -1), F.fliplr(x), F.flipud(x)], MAP),
    "tile": (lambda x: [F.tile(x, 2), F.tile(x, (2, 1, 3))], ROWS),
    "repeat": (lambda x: [F.repeat(x, 3, -2), F.repeat(x, (1, 0, 2, 3), 1), F.repeat(x, 2)], MAP),
    "pad": (lambda x: F.pad(x, ((0, 1), (2, 1)), "constant", constant_values=0.5), ROWS),
    "reflect": (lambda x: F.pad(x, ((0, 0), (0, 0), (1, 2), (3, 0)), "reflect"), MAP),
    "NumPy's integers": (lambda x: x[:, np.int64(-1), np.int32(2)], MAP),
    "permutate": (lambda x: F.permutate(x, np.int32([2, 0, 3, 1]), 1, inv=True), MAP),
    "where": (lambda x: F.where(np.tile(np.arange(8) % 3 == 0, (len(x), 1)), x, -x), ROWS),
    "cover_all": (lambda x: F.convolution_2d(x, W, None, 2, cover_all=True, groups=2), MAP),
    "dilated volume": (lambda x: F.convolution_3d(x, noise(3, 2, 2, 2, 2), dilate=2), VOLUME),
    "deconvolution": (lambda x: F.deconvolution_2d(x, W, FOUR[0], 2, 1, groups=2, dilate=2), MAP),
    "outsize": (lambda x: F.deconvolution_2d(x, W, FOUR[0][:2], 3, 1, outsize=(21, 17)), MAP),
    "volume up": (lambda x: F.deconvolution_3d(x, noise(2, 3, 2, 2, 2), stride=2), VOLUME),
    "volume down": (lambda x: F.max_pooling_3d(x, 2), VOLUME),
    "volume unpooled": (lambda x: [F.unpooling_3d(x, 2), F.unpooling_3d(x, 3, 2)], VOLUME),
    "average": (lambda x: [F.average_pooling_nd(x, 3, 2, 1, v) for v in (0, None)], VOLUME),
    "padded average": (lambda x: F.average_pooling_2d(x, 3, 2, 1), MAP),
    "SegNet": (lambda x: pool_and_put_back(x, 2, 2, 0, cover_all=True), MAP),
    "overlapping indices": (lambda x: pool_and_put_back(x, 3, 2, 1, cover_all=False), MAP),
    "fixed BatchNorm": (lambda x: F.fixed_batch_normalization(x, *FOUR), MAP),
    "on the last axis": (lambda x: F.fixed_batch_normalization(x, *FOUR, axis=(0, 1)), (2, 3, 4)),
    "the batch's statistics": (lambda x: F.batch_normalization(x, *FOUR[:2]), MAP),
    "GroupNorm": (lambda x: F.group_normalization(x, 2, *FOUR[:2]), MAP),
    "GroupNorm of rows": (lambda x: F.group_normalization(x, 1, *FOUR[:2]), (3, 4)),
    "LayerNorm": (lambda x: F.layer_normalization(x, *FOUR[:2], eps=0.1), (3, 4)),
    "normalize": (lambda x: F.normalize(x, 0.5, (1, -1)), MAP),
    "lstm": (lambda x: F.lstm(x[:, :2], x), ROWS),
}
BY_BATCH = {
    "lstm on fewer rows": (lambda x: F.lstm(x[:, :2], x[:2]), ROWS),
    "pad_sequence": (lambda x: F.pad_sequence([x, x[:1]], 4, -1), ROWS),
    "transpose_sequence": (lambda x: F.transpose_sequence([x, x[1:] * 2, x[2:] * 3]), ROWS),
    "flat cumsum": (F.cumsum, ROWS),
}


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("name", BY_EXAMPLE | BY_BATCH)
def test_a_function_agrees(name, opset):
    compute, shape = (BY_EXAMPLE | BY_BATCH)[name]
    exported = onnx_chainer.export(Model(compute), noise(*shape), opset_version=opset, check=False)
    assert exported.opset_import[0].version == opset
    assert_agrees(exported, Model(compute), noise(*shape, seed=1))


@pytest.mark.parametrize("name", BY_EXAMPLE)
def test_a_function_takes_any_batch(name):
    compute, (batch, *rest) = BY_EXAMPLE[name]
    exported = onnx_chainer.export(Model(compute), noise(batch, *rest), input_shapes=("N", *rest))
    assert_agrees(exported, Model(compute), noise(5, *rest, seed=1))


@pytest.mark.parametrize("name", ["add", "squares", "tile", "padded average"])
def test_what_opencv_4_would_compute_wrongly_is_written_another_way(name):
    compute, (batch, *rest) = BY_EXAMPLE[name]
    exported = onnx_chainer.export(Model(compute), noise(batch, *rest), input_shapes=("N", *rest))
    net = cv2.dnn.readNetFromONNX(np.frombuffer(exported.SerializeToString(), np.uint8))
    x = noise(5, *rest, seed=1)
    net.setInput(x)
    found = net.forward([output.name for output in exported.graph.output])
    for ours, theirs in zip(found, run_file(exported, [x]), strict=True):
        np.testing.assert_allclose(ours.reshape(theirs.shape), theirs, rtol=1e-4, atol=2e-5)


def test_a_broadcast_that_a_batch_of_one_skips():
    model = Model(lambda x: F.concat([F.broadcast_to(FOUR[0][None], (len(x), 4)), x]))
    exported = onnx_chainer.export(model, noise(1, 8), input_shapes=("N", 8))
    for batch in (1, 3):
        assert_agrees(exported, model, noise(batch, 8, seed=1))


sizes = st.tuples(st.integers(1, 12), st.integers(1, 12))
windows = st.tuples(st.integers(1, 4), st.integers(1, 3), st.integers(0, 2), st.booleans())


def assert_exports(compute, size):
    exported = onnx_chainer.export(Model(compute), noise(1, 2, *size), check=False)
    assert_agrees(exported, Model(compute), noise(1, 2, *size, seed=1))


@pytest.mark.parametrize("align_corners", [True, False])
@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@given(sizes, st.tuples(st.integers(1, 40), st.integers(1, 40)))
def test_resizing(mode, align_corners, size, new):
    assert_exports(lambda x: F.resize_images(x, new, mode=mode, align_corners=align_corners), size)


@given(sizes, windows)
def test_max_pooling(size, window):
    ksize, stride, pad, _ = window
    assume(pad + stride <= ksize <= min(size))
    assert_exports(lambda x: F.max_pooling_2d(x, *window), size)


@given(sizes, windows)
def test_unpooling_to_the_size_before_a_pooling(size, window):
    ksize, stride, pad, cover_all = window
    assume(pad < ksize <= min(size))
    pooled = [chainer.utils.get_conv_outsize(n, *window) for n in size]
    assume(min(pooled) > pad)  # or Chainer itself divides by zero
    assert_exports(lambda x: F.unpooling_2d(x, ksize, stride, pad, size, cover_all), pooled)


@pytest.mark.parametrize("make", [lambda: SEBlock(4, 2), lambda: Normalize(4, initial=3)])
def test_chainercvs_blocks_take_any_batch_and_size(make):
    link = make()
    exported = onnx_chainer.export(link, noise(1, 4, 5, 5), input_shapes=("N", 4, "H", "W"))
    assert_agrees(exported, link, noise(3, 4, 7, 2))


def test_a_size_is_not_taken_for_another_that_happens_to_equal_it():
    def compute(x):
        low = F.max_pooling_2d(x, 2)
        return F.broadcast_to(FOUR[0][:, None, None], low.shape), low.T.reshape(
            low.shape[3], low.shape[2], -1
        )

    exported = onnx_chainer.export(
        Model(compute), noise(2, 4, 4, 4), input_shapes=("N", 4, "H", None)
    )
    assert_agrees(exported, Model(compute), noise(3, 4, 10, 14))


def test_a_u_net_takes_any_size_that_its_strides_divide():
    def compute(down, norm, up, x):
        low = F.relu(norm(down(F.max_pooling_2d(x, 2))))
        return F.concat([x, up(low), F.unpooling_2d(low, 2, cover_all=False)])

    links = L.Convolution2D(4, 3, pad=1), L.GroupNormalization(2), L.Deconvolution2D(4, 2, 4, 2, 1)
    model = Model(compute, *links)
    exported = onnx_chainer.export(model, noise(1, 3, 8, 8), input_shapes=("N", 3, "H", "W"))
    dims = exported.graph.output[0].type.tensor_type.shape.dim
    assert [dim.dim_param or dim.dim_value for dim in dims] == ["N", 9, "H", "W"]
    assert_agrees(exported, model, noise(3, 3, 6, 10))


def test_a_text_model_with_padding_and_a_state_takes_any_batch():
    def compute(embed, lstm, words):
        lstm.reset_state()
        return [lstm(embed(column)) for column in F.separate(words, 1)][-1]

    model = Model(compute, L.EmbedID(9, 4, ignore_label=-1), L.LSTM(4, 3))
    exported = onnx_chainer.export(model, np.int32([[1, 8, 2]]), input_shapes=("N", 3))
    assert_agrees(exported, model, np.int32([[3, 0, -1], [8, -1, -1], [5, 6, 7]]))


@pytest.mark.parametrize("kind", [L.NStepBiLSTM, L.NStepGRU, L.NStepBiGRU, L.NStepRNNTanh])
def test_recurrent_links_take_sequences_of_different_lengths(kind):
    def compute(rnn, *sequences):
        *states, outputs = rnn(*[None] * rnn.n_cells, sequences)
        return *states, *outputs

    model = Model(compute, kind(2, 3, 4, 0.5))
    exported = onnx_chainer.export(model, [noise(n, 3) for n in (2, 4, 1)])
    assert_agrees(exported, model, *(noise(n, 3, seed=n) for n in (2, 4, 1)))
