from types import SimpleNamespace

import numpy as np
import pytest
from chainercv.links.model.ssd import MultiboxCoder
from chainercv.utils import non_maximum_suppression
from hypothesis import given
from hypothesis import strategies as st

from chainer_mgpu.detection.boxes import choose_boxes, suppress
from chainer_mgpu.detection.ssd.coder import BoxCoder

from .helpers import random_boxes

SSD300_BOXES = MultiboxCoder(
    (38, 19, 10, 5, 3, 1),
    ((2,), (2, 3), (2, 3), (2, 3), (2,), (2,)),
    (8, 16, 32, 64, 100, 300),
    (30, 60, 111, 162, 213, 264, 315),
    (0.1, 0.2),
)
FEW_BOXES = MultiboxCoder((6, 2), ((2,), (2,)), (50, 150), (60, 150, 280), (0.1, 0.2))
seeds = st.integers(0, 2**31)


def ours(stock):
    return BoxCoder.of(SimpleNamespace(coder=stock, insize=300, mean=0))


def decode(mb_loc, mb_conf, *thresholds):
    return choose_boxes(*ours(FEW_BOXES).decode(mb_loc, mb_conf), *thresholds)


@pytest.mark.parametrize("stock", [SSD300_BOXES, FEW_BOXES], ids=["ssd300", "few"])
@given(seed=seeds, count=st.integers(0, 24), kind=st.sampled_from(["any", "grid", "tiny", "twins"]))
def test_encoding_equals_chainercv(stock, seed, count, kind):
    bbox, label = random_boxes(np.random.RandomState(seed), count, 300)
    if kind == "grid":  # these three are full of exact ties
        bbox = np.round(bbox / 4) * 4
    elif kind == "tiny":
        bbox[:, 2:] = bbox[:, :2] + 3
    elif kind == "twins":
        bbox[1::2] = bbox[:1]
    mb_loc, mb_label = ours(stock).encode(bbox, label)
    true_loc, true_label = stock.encode(bbox, label)
    np.testing.assert_array_equal(mb_label, true_label)
    np.testing.assert_array_equal(mb_loc[mb_label > 0], true_loc[true_label > 0])
    assert (mb_loc.dtype, mb_label.dtype) == (np.float32, np.int32)


def test_a_last_box_with_no_area_is_ignored():
    bbox = np.array([[10, 10, 80, 80], [5, 5, 5, 5]], np.float32)
    label = np.array([0, 1], np.int32)
    with_point = ours(FEW_BOXES).encode(bbox, label)
    np.testing.assert_equal(with_point, ours(FEW_BOXES).encode(bbox[:1], label[:1]))


@given(seed=seeds, count=st.integers(0, 400), thresh=st.sampled_from([0.1, 0.45, 0.9]))
def test_suppression_equals_chainercv(seed, count, thresh):
    random = np.random.RandomState(seed)
    bbox, score = random_boxes(random, count, 100)[0], random.rand(count)
    expected = non_maximum_suppression(bbox, thresh, score)
    np.testing.assert_array_equal(suppress(bbox, score, thresh), expected)


def outputs(seed):
    return np.random.RandomState(seed).normal(size=(2, 160, 4)).astype(np.float32)


@given(seeds, st.sampled_from([None, 0.45]), st.sampled_from([0.01, 0.6, 1.1]))
def test_decoding_equals_chainercv(seed, nms_thresh, score_thresh):
    bbox, label, score = decode(*outputs(seed), nms_thresh, score_thresh)
    expected = FEW_BOXES.decode(*outputs(seed), nms_thresh, score_thresh)
    np.testing.assert_allclose(bbox, expected[0], atol=1e-4)
    np.testing.assert_equal((label, score), expected[1:])


@pytest.mark.parametrize("logits", [(0, 100), (5000, 5100), (-300, -200), (0, np.inf)])
def test_a_confident_detection_survives_overflow(logits):
    mb_loc, mb_conf = np.zeros((160, 4), np.float32), np.zeros((160, 2), np.float32)
    mb_conf[0] = logits
    bbox, label, score = decode(mb_loc, mb_conf)
    assert (bbox.tolist(), label.tolist(), score.tolist()) == ([[-5, -5, 55, 55]], [0], [1])


def test_wild_offsets_give_finite_boxes():
    mb_loc, mb_conf = np.zeros((160, 4), np.float32), np.zeros((160, 2), np.float32)
    mb_conf[:2, 1] = 9
    mb_loc[0, 2:], mb_loc[1] = 1e4, np.nan
    bbox = decode(mb_loc, mb_conf)[0]
    assert len(bbox) == 1
    assert np.isfinite(bbox).all()


@pytest.mark.parametrize("limit", [3, 200])
def test_the_candidate_limit_drops_only_the_weakest(limit):
    everything = decode(*outputs(0), None, 0.01)[2]
    limited = decode(*outputs(0), None, 0.01, limit)[2]
    n_kept = max(limit, (everything > 0.5).sum())
    np.testing.assert_array_equal(np.sort(limited), np.sort(everything)[-n_kept:])
