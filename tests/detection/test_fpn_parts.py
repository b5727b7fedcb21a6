"""An FPN's targets, crops, loss, sizes and optimizer, against values worked out on paper."""

import math

import chainer
import numpy as np
import pytest

from chainer_mgpu import InputError, detection, pretrained
from chainer_mgpu.detection.augmentation import choose_augmentation
from chainer_mgpu.detection.fitting import Letterbox
from chainer_mgpu.detection.fpn import coder, sizing
from chainer_mgpu.detection.fpn.crops import draw_crop
from chainer_mgpu.detection.fpn.loss import fpn_loss
from chainer_mgpu.detection.fpn.optimizer import use_muon, whiten

from .helpers import CPU_AND_GPU


def places_of(boxes, labels, shape=(128, 128)):
    """``{(stride, y, x): (label, distances)}`` of the places that are not background."""
    distances, found = coder.encode(np.float32(boxes).reshape(-1, 4), np.int32(labels), shape)
    points, strides = coder.places(shape)
    return {
        (int(strides[k]), *points[k].astype(int).tolist()): (found[k], distances[k].tolist())
        for k in np.flatnonzero(found != coder.BACKGROUND)
    }


def test_a_small_object_takes_the_nine_places_around_its_centre():
    taken = places_of([24.5, 24.5, 56.5, 56.5], [2])
    assert set(taken) == {(8, y, x) for y in (32, 40, 48) for x in (32, 40, 48)}
    assert taken[8, 32, 48] == (2, [1, 3, 3, 1])


def test_a_large_object_goes_to_the_coarsest_map():
    taken = places_of([0.5, 0.5, 128.5, 128.5], [0], (160, 160))
    assert set(taken) == {(32, y, x) for y in (32, 64, 96) for x in (32, 64, 96)}


def test_an_object_between_the_places_gets_the_nearest():
    assert places_of([9.5, 17.5, 11.5, 19.5], [1]) == {
        (8, 8, 16): (1, [-1 / 8, -1 / 8, 3 / 8, 3 / 8])
    }


@pytest.mark.parametrize("order", [1, -1])
def test_a_place_goes_to_the_object_whose_centre_is_nearer(order):
    boxes = [[24.5, 24.5, 56.5, 56.5], [24.5, 32.5, 56.5, 64.5]]
    taken = places_of(boxes[::order], [0, 1][::order])
    assert [taken[8, 40, x][0] for x in (32, 40, 48, 56)] == [0, 0, 1, 1]


def test_a_difficult_object_is_neither_object_nor_background():
    taken = places_of([6, 6, 18, 12], [-1])
    assert {place: label for place, (label, _) in taken.items()} == {
        (8, 8, 8): coder.IGNORED,
        (8, 16, 8): coder.IGNORED,
    }
    assert places_of([], []) == {}


def test_decoding_undoes_encoding():
    model = detection.build_model("fpn-resnet18", 1, "100x70")
    box = np.float32([[10, 20, 60, 90]])
    distances, labels = coder.encode(box, np.int32([0]), model.size)
    bbox, scores = model.coder.decode(np.log(distances), np.full((len(labels), 1), math.log(3)))
    np.testing.assert_allclose(bbox[labels == 0], box.repeat(9, axis=0), atol=1e-4)
    np.testing.assert_allclose(scores, 0.75)
    outputs = model(np.zeros((1, 3, 70, 100), np.uint8))
    assert [y.shape for y in outputs] == [(1, 9 * 13 + 5 * 7 + 3 * 4, n) for n in (4, 1)]


@pytest.mark.parametrize("device", CPU_AND_GPU)
def test_the_loss_of_an_object_a_background_and_an_ignored_place(device):
    # The boxes are 2 x 4 and 4 x 2 and share 4 of 12, within a hull of 16.
    ours = np.log(np.float32([[[1, 2, 1, 2]] * 3]))
    theirs = np.float32([[[2, 1, 2, 1]] * 3])
    labels = np.int32([[1, coder.BACKGROUND, coder.IGNORED]])
    arrays = chainer.get_device(device).send([ours, np.zeros((1, 3, 2), "f"), theirs, labels])
    loc, conf = (float(loss.array) for loss in fpn_loss(*arrays))
    iou, giou = 1 / 3, 1 / 3 - 4 / 16
    assert loc == pytest.approx(2 * iou * (1 - giou) / 9)
    assert conf == pytest.approx(math.log(2) * ((0.5 - iou) ** 2 + 3 * 0.5**2) / 9)


def test_four_objects_in_a_crop_count_twice():
    def loss(n_places):
        boxes = np.ones((1, n_places, 4), np.float32)
        logits, labels = np.zeros((1, n_places, 1), np.float32), np.zeros((1, n_places), np.int32)
        return sum(fpn_loss(boxes, logits, boxes, labels)).item()

    assert loss(36) == pytest.approx(2 * loss(9))


@pytest.mark.parametrize("strength", ["none", "light"])
def test_a_crops_boxes_lie_on_their_pixels_at_the_scale_of_prediction(strength):
    pixels = np.zeros((400, 800, 3), np.uint8)
    pixels[100:160, 500:600] = 255
    box, fitting = np.float32([[100, 500, 160, 600]]), Letterbox((320, 400), 0)
    augmentation = choose_augmentation(strength, "both", quarter_turns=True)
    np.random.seed(0)
    areas = []
    for _ in range(40):
        crop, bbox, _ = draw_crop(pixels, box, np.int32([0]), fitting, (96, 128), augmentation)
        assert crop.shape == (96, 128, 3)
        for top, left, bottom, right in bbox:
            ys, xs = np.nonzero(crop[..., 0] > crop.max() / 2)
            seen = ys.min(), xs.min(), ys.max() + 1, xs.max() + 1
            np.testing.assert_allclose(seen, (top, left, bottom, right), atol=1)
            areas.append((bottom - top) * (right - left))
    assert len(areas) > 30
    assert np.median(areas) == pytest.approx(30 * 50, rel=1e-4 if strength == "none" else 0.2)


class Squares:
    def __init__(self, shape, side):
        self._shape, self._side = shape, side

    def __len__(self):
        return 2

    def picture_size(self, i):
        return self._shape

    def annotation(self, i):
        return np.float32([[0, 0, self._side, self._side]]), np.int32([0]), np.array([False])


@pytest.mark.parametrize(
    ("shape", "side", "size"),
    [
        ((1080, 1920), 432, (352, 640)),  # a third, at which objects take 3/4 of a crop
        ((1000, 1000), 900, (160, 160)),  # close-ups
        ((1000, 4000), 20, (320, 1280)),  # as many pixels as are allowed
        ((256, 128), 20, (320, 160)),  # enlarged by no more than a quarter
    ],
)
def test_the_size_follows_the_pictures_and_their_boxes(shape, side, size):
    assert sizing.choose_size(Squares(shape, side), 192, 640**2) == size


def test_a_crop_grows_to_hold_the_objects_at_a_size_that_was_given():
    assert sizing.choose_crop(Squares((1000, 1000), 500), (480, 480), None, 192) == (320, 320)
    assert sizing.choose_crop(Squares((500, 1000), 50), (128, 256), None, 192) == (128, 192)


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        ("ssd-tiny", "128x64", "takes a square"),
        ("fpn-resnet18", "128x32", "Use 64 to 4096"),
        ("fpn-resnet18", "wide", "640x384"),
    ],
)
def test_a_size_that_does_not_suit_is_refused(name, size, message):
    with pytest.raises(InputError, match=message):
        detection.build_model(name, 1, size)


@pytest.mark.parametrize("name", ["fpn-resnet18", "fpn-resnet50"])
def test_the_backbone_gives_the_features_of_imagenets_network(name, monkeypatch):
    model = detection.build_model(name, 1, 64)
    original = type(model.extractor.resnet)(None)
    random = np.random.RandomState(0)
    for link in original.links():
        if isinstance(link, chainer.links.BatchNormalization):
            for array in (link.gamma.array, link.beta.array, link.avg_mean, link.avg_var):
                array[...] = random.uniform(0.3, 0.8, array.shape)
    monkeypatch.setattr(pretrained, "load_imagenet", lambda net, _: net.copyparams(original))
    detection.load_pretrained(model, "imagenet")
    x = random.randint(256, size=(1, 3, 32, 32))
    with chainer.using_config("train", False):
        expected = original.stages(x)[2].array
    found = model.extractor.resnet.stages(x)[2].array
    np.testing.assert_allclose(found, expected, atol=1e-4 * expected.max())
    assert not any(isinstance(link, chainer.links.BatchNormalization) for link in model.links())


@pytest.mark.parametrize("scale", [1e-8, 1, 1e4])
def test_whitening_keeps_the_singular_vectors_and_evens_out_the_values(scale):
    u, _, v = np.linalg.svd(np.random.RandomState(0).randn(64, 200), full_matrices=False)
    x = np.float32(scale * u * np.geomspace(1, 0.02, 64) @ v)
    whitened = u.T @ whiten((x @ x.T)[None])[0] @ x @ v.T
    values = whitened.diagonal()
    assert 0.6 < values.min() < values.max() < 1.25
    np.testing.assert_allclose(whitened, np.diag(values), atol=0.01)


def test_a_muon_step_goes_against_the_gradient_and_a_gradient_of_zero_moves_nothing():
    model = detection.build_model("fpn-resnet18", 1, 64)
    optimizer = chainer.optimizers.Adam(0.01).setup(model)
    use_muon(optimizer, model)
    moved, still = model.head.first.conv.W, model.head.second.conv.W
    before = moved.array.copy(), still.array.copy()
    model.cleargrads()
    moved.grad = np.eye(64, 576, dtype=np.float32).reshape(moved.shape)
    optimizer.update()
    step = (moved.array - before[0]).reshape(64, 576)
    np.testing.assert_allclose(step, -0.01 * 0.2 * 24 * np.eye(64, 576), rtol=0.35, atol=1e-7)
    np.testing.assert_array_equal(still.array, before[1])
