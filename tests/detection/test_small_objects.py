"""Windows of large pictures, default boxes that fit the data, and flips and turns."""

import itertools

import chainer
import cv2
import numpy as np
import pytest
from chainercv.utils import bbox_iou
from hypothesis import given
from hypothesis import strategies as st

import chainer_mgpu as mgpu
from chainer_mgpu import detection
from chainer_mgpu.detection import tiles
from chainer_mgpu.detection.ssd.coder import BoxCoder

from .helpers import CPU_AND_GPU, noise_examples, toy_ssd


class Boxes:
    """One picture of 1000 px, whose objects all have this height and width."""

    def __init__(self, height, width):
        self.bbox = np.float32([[500, 500, 500 + height, 500 + width]] * 4)

    def __len__(self):
        return 1

    def annotation(self, i):
        return self.bbox, np.zeros(4, np.int32), np.zeros(4, bool)

    def picture_size(self, i):
        return 1000, 1000


class FindsWhite(chainer.Link):
    """A detector that boxes the white pixels that it is shown, be they only part of an object."""

    insize, mean, nms_thresh, tile = 64, 0, 0.45, 64

    def predict(self, imgs):
        bboxes = []
        for img in imgs:
            y, x = np.nonzero(img[0] == 255)
            bbox = [[y.min(), x.min(), y.max() + 1, x.max() + 1]] if len(y) else []
            bboxes.append(np.float32(bbox).reshape(-1, 4))
        labels = [np.zeros(len(bbox), np.int32) for bbox in bboxes]
        return bboxes, labels, [(bbox[:, 2:] - bbox[:, :2]).prod(axis=1) for bbox in bboxes]


def white_box(pixels):
    y, x = np.nonzero(pixels[:, :, 0] > 127)
    return [y.min(), x.min(), y.max() + 1, x.max() + 1]


@given(st.integers(20, 300), st.integers(20, 300), st.floats(0, 1), st.floats(0, 1))
def test_an_object_anywhere_is_found_once_and_whole(height, width, down, across):
    top, left = int(down * (height - 12)), int(across * (width - 12))
    img = np.zeros((3, height, width), np.uint8)
    img[:, top : top + 12, left : left + 12] = 255
    (found,) = detection.detect(FindsWhite(), [img])
    assert found.bbox.tolist() == [[top, left, top + 12, left + 12]]


class FindsWhiteSpots(FindsWhite):
    """It sees several, and gives small parts a high score too."""

    def predict(self, imgs):
        stats = [cv2.connectedComponentsWithStats(np.uint8(img[0] == 255))[2][1:] for img in imgs]
        bboxes = [np.float32(np.hstack((s[:, 1::-1], s[:, 1::-1] + s[:, [3, 2]]))) for s in stats]
        labels = [np.zeros(len(bbox), np.int32) for bbox in bboxes]
        return bboxes, labels, [np.float32(1 / s[:, 4]) for s in stats]


@pytest.mark.parametrize(("height", "width"), [(25, 25), (10, 40), (45, 45)])
def test_neighbours_where_four_windows_meet_are_found_once_and_whole(height, width):
    for top, left in itertools.product(range(20, 64, 3), repeat=2):
        img = np.zeros((3, 160, 160), np.uint8)
        expected = [[y, left, y + height, left + width] for y in (top, top + height + 2)]
        for y0, x0, y1, x1 in expected:
            img[:, y0:y1, x0:x1] = 255
        (found,) = detection.detect(FindsWhiteSpots(), [img])
        assert sorted(found.bbox.tolist()) == expected


def test_a_training_window_keeps_its_boxes_on_their_pixels():
    pixels, bbox = np.zeros((300, 400, 3), np.uint8), np.float32([[200, 310, 212, 326]])
    pixels[200:212, 310:326] = 255
    np.random.seed(0)
    windows = [tiles.draw_window(pixels, bbox, np.int32([0]), 64, np.zeros(3)) for _ in range(40)]
    assert 20 < sum(len(label) for _, _, label in windows) < 40
    for window, moved, _ in windows:
        assert window.shape == (64, 64, 3)
        assert moved.tolist() in ([], [white_box(window)] if window.any() else [])


def test_objects_too_large_for_the_windows_get_a_warning():
    with pytest.warns(mgpu.MgpuWarning, match="4 of 4 objects are longer than 64 px"):
        detection.use_tiles(toy_ssd(), 160, Boxes(20, 100))


@pytest.mark.parametrize("device", CPU_AND_GPU)
def test_an_empty_window_teaches_its_three_hardest_negatives(device):
    device = chainer.get_device(device)
    logits = np.zeros((1, 10, 2), np.float32)
    logits[0, :, 1] = np.arange(10)
    zeros = np.zeros((1, 10, 4), np.float32)
    arrays = device.send([zeros, logits, zeros, np.zeros((1, 10), np.int32)])
    _, loss = detection.multibox_loss(*arrays, count_empty=True)
    assert float(loss.array) == pytest.approx(np.log1p(np.exp([7, 8, 9])).sum())


def test_shards_with_empty_windows_add_up_to_the_batch():
    weights = []
    for devices in ("cpu", "cpu,cpu,cpu"):
        chain = detection.MultiboxTrainChain(toy_ssd(), count_empty=True)
        examples = detection.TrainingSet(noise_examples([0, 0, 3, 0, 1]), chain.model, "none")[:]
        updater = mgpu.ParallelUpdater(
            chainer.iterators.SerialIterator(examples, 5, shuffle=False),
            chainer.optimizers.SGD(0.1).setup(chain),
            devices=devices,
            workers="thread",
            shard_weight=chain.shard_weight,
        )
        updater.update()
        updater.finalize()
        weights.append(np.concatenate([param.array.ravel() for param in chain.params()]))
    np.testing.assert_allclose(*weights, atol=2e-6)


def test_fitted_boxes_match_thin_objects_that_the_standard_ones_miss():
    model = detection.build_model("ssd-tiny", 1)

    def best_iou():  # of a box of the objects' shape, in the middle of a cell
        center, size = np.split(BoxCoder.of(model).default_bbox, 2, axis=1)
        corners = np.hstack((center - size / 2, center + size / 2))
        return bbox_iou(np.float64([[82, 60, 86, 108]]), corners).max()

    assert best_iou() < 0.35
    assert detection.choose_default_boxes(model, Boxes(25, 300)) == "fitted"
    assert best_iou() > 0.9


@pytest.mark.parametrize("choice", ["fitted", "standard"])
@pytest.mark.parametrize("load", [mgpu.load_weights, chainer.serializers.load_npz])
def test_a_model_file_brings_its_own_boxes(tmp_path, choice, load):
    saved, loaded = (detection.build_model("ssd-tiny", 1, 64) for _ in range(2))
    detection.choose_default_boxes(saved, Boxes(25, 300), choice)
    chainer.serializers.save_npz(tmp_path / "model.npz", saved)
    if choice == "standard":
        detection.choose_default_boxes(loaded, Boxes(200, 40))
    load(tmp_path / "model.npz", loaded)
    np.testing.assert_allclose(loaded.coder._default_bbox, saved.coder._default_bbox)


def test_resuming_and_fine_tuning_keep_the_earlier_boxes(tmp_path):
    earlier, path = detection.build_model("ssd-tiny", 1, 64), tmp_path / "model.npz"
    detection.choose_default_boxes(earlier, Boxes(25, 300))
    chainer.serializers.save_npz(path, earlier)

    resumed, tuned = (detection.build_model("ssd-tiny", 1, 64) for _ in range(2))
    detection.choose_default_boxes(resumed, Boxes(200, 40), resume_from=[None, path])
    detection.load_pretrained(tuned, path)
    detection.choose_default_boxes(tuned, Boxes(200, 40), pretrained=path)
    assert resumed.box_shapes == tuned.box_shapes == earlier.box_shapes
    with pytest.raises(mgpu.InputError, match="the run to resume has fitted ones"):
        detection.choose_default_boxes(resumed, Boxes(200, 40), "standard", resume_from=[path])


@pytest.mark.parametrize(
    ("flip", "turns", "n_views"),
    [("none", False, 1), ("vertical", False, 2), ("both", False, 4), ("both", True, 8)],
)
def test_boxes_follow_flips_and_turns(flip, turns, n_views):
    augmentation = detection.choose_augmentation("none", flip, turns)
    pixels, views = np.zeros((32, 32, 3), np.uint8), set()
    pixels[2:6, 4:14] = 255
    np.random.seed(0)
    for _ in range(60):
        example = pixels, np.float32([[2, 4, 6, 14]]), np.int32([0])
        picture, bbox, _ = augmentation(*example, 32, np.zeros(3))
        assert bbox.tolist() == [white_box(picture)]
        views.add(tuple(bbox[0]))
    assert len(views) == n_views
