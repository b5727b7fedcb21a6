import dataclasses
import random

import numpy as np
import pytest
from chainercv import transforms
from chainercv.links.model import ssd
from hypothesis import given
from hypothesis import strategies as st

from chainer_mgpu.detection.augmentation import AUGMENTATIONS, Augmentation

SIZE = 40
FILL = np.array([123, 117, 104])
BBOX = np.array([[8, 10, 44, 56], [16, 30, 56, 72]], np.float32)
LABEL = np.array([0, 1], np.int32)
N_DRAWS = 500


def picture():
    pixels = np.full((60, 80, 3), (40, 90, 200), np.uint8)
    pixels[8:44, 10:56] = 220, 60, 30
    return pixels


def chainercv_recipe(pixels):
    img, bbox = ssd.random_distort(pixels.transpose(2, 0, 1).astype(np.float32)), BBOX
    if random.randrange(2):
        img, drawn = transforms.random_expand(img, fill=FILL, return_param=True)
        bbox = transforms.translate_bbox(bbox, drawn["y_offset"], drawn["x_offset"])
    img, drawn = ssd.random_crop_with_bbox_constraints(img, bbox, return_param=True)
    bbox = transforms.crop_bbox(bbox, drawn["y_slice"], drawn["x_slice"], False)
    bbox = transforms.resize_bbox(bbox, img.shape[1:], (SIZE, SIZE))
    img = ssd.resize_with_random_interpolation(img, (SIZE, SIZE))
    img, drawn = transforms.random_flip(img, x_random=True, return_param=True)
    bbox = transforms.flip_bbox(bbox, (SIZE, SIZE), x_flip=drawn["x_flip"])
    return img.transpose(1, 2, 0), bbox


def geometry(pixels, bbox):
    """The count of boxes, the share of canvas and the first box's edges and area, in pixels."""
    top, left, bottom, right = bbox[0] if len(bbox) else np.zeros(4)
    canvas = (np.abs(pixels - FILL).max(axis=2) < 1).mean()
    side = np.sqrt((bottom - top) * (right - left))
    return np.round([len(bbox), canvas * 10, top, left, bottom, right, side])


def largest_gap(ours, theirs):
    """The Kolmogorov-Smirnov statistic of the worst column, over its 0.1% critical value."""
    gaps = [
        np.abs((a[:, None] <= a).mean(0) - (b[:, None] <= a).mean(0)).max()
        for a, b in zip(np.transpose(ours), np.transpose(theirs), strict=True)
    ]
    return max(gaps) / (1.95 * np.sqrt(1 / len(ours) + 1 / len(theirs)))


@pytest.fixture(scope="module")
def chainercv_geometry():
    random.seed(0)
    return [geometry(*chainercv_recipe(picture())) for _ in range(N_DRAWS)]


@pytest.mark.parametrize(
    ("changes", "same"),
    [({}, True), ({"max_expand": 2}, False), ({"min_crop": 1}, False), ({"flip": False}, False)],
)
def test_geometry_is_distributed_as_chainercvs(chainercv_geometry, changes, same):
    np.random.seed(0)
    augment = Augmentation(**changes)
    ours = [geometry(*augment(picture(), BBOX, LABEL, SIZE, FILL)[:2]) for _ in range(N_DRAWS)]
    assert (largest_gap(ours, chainercv_geometry) < 1) == same


@pytest.mark.parametrize("without", [None, "brightness", "contrast", "saturation", "hue"])
def test_colours_are_distributed_as_chainercvs(without):
    pixels = np.array([[[220, 60, 30], [40, 90, 200], [128, 128, 128], [9, 9, 9]]], np.uint8)
    random.seed(0)
    np.random.seed(0)
    augment = Augmentation(**({without: 0} if without else {}))
    ours = [augment.distort(pixels).ravel() for _ in range(1000)]
    img = pixels.transpose(2, 0, 1)
    theirs = [ssd.random_distort(img).transpose(1, 2, 0).ravel() for _ in range(1000)]
    assert (largest_gap(ours, theirs) < 1) == (without is None)


@given(st.integers(0, 2**31))
def test_the_box_stays_on_its_object(seed):
    np.random.seed(seed)
    augment = dataclasses.replace(Augmentation(), brightness=0, contrast=0, saturation=0, hue=0)
    pixels, bbox, _ = augment(picture(), BBOX[:1], LABEL[:1], 120, np.zeros(3))
    for box in bbox:
        ys, xs = np.nonzero(pixels[:, :, 0] > 130)
        np.testing.assert_allclose(box, (ys.min(), xs.min(), ys.max() + 1, xs.max() + 1), atol=1.5)


@pytest.mark.parametrize("shape", [(1, 1), (2, 900), (900, 3)])
@pytest.mark.parametrize("n_box", [0, 1])
def test_extreme_pictures_give_sound_examples(shape, n_box):
    np.random.seed(0)
    bbox = np.array([[0, 0, *shape]], np.float32)[:n_box]
    for _ in range(30):
        pixels, boxes, label = Augmentation()(
            np.zeros((*shape, 3), np.uint8), bbox, LABEL[:n_box], SIZE, FILL
        )
        assert pixels.shape == (SIZE, SIZE, 3)
        assert boxes.shape == (len(label), 4)
        assert (boxes[:, :2] < boxes[:, 2:]).all()
        assert ((boxes >= 0) & (boxes <= SIZE)).all()


def test_none_only_resizes():
    pixels, bbox, _ = AUGMENTATIONS["none"](picture(), BBOX, LABEL, 120, FILL)
    np.testing.assert_array_equal(bbox, BBOX * [2, 1.5, 2, 1.5])
    assert pixels[50, 50].tolist() == [220, 60, 30]
