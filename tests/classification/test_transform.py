import subprocess
import sys

import numpy as np
import pytest

from chainer_mgpu import InputError
from chainer_mgpu.classification import ResizedDataset


class Halves:
    """Pictures that are black on the left and light on the right."""

    label_names = ("cat", "dog")
    labels = (1, 0)

    def __init__(self, shape=(30, 50)):
        self.shape = shape

    def read_pixels(self, i):
        pixels = np.zeros((*self.shape, 3), np.uint8)
        pixels[:, self.shape[1] // 2 :] = 200
        return pixels

    def path(self, i):
        return f"{i}.jpg"


@pytest.mark.parametrize(("augment", "sides"), [("full", {True, False}), ("no-flip", {True})])
def test_only_full_augmentation_flips(augment, sides):
    np.random.seed(0)
    imgs = [ResizedDataset(Halves(), 16, augment)[0][0] for _ in range(20)]
    assert {img[0, 8, 0] < img[0, 8, -1] for img in imgs} == sides
    assert len({img.tobytes() for img in imgs}) == 20


@pytest.mark.parametrize("shape", [(1, 1), (1, 300), (300, 2)])
@pytest.mark.parametrize("augment", ["full", "none"])
def test_any_shape_gives_a_square(shape, augment):
    img, _ = ResizedDataset(Halves(shape), 16, augment)[0]
    assert (img.shape, img.dtype) == ((3, 16, 16), np.uint8)


def test_labels_are_matched_to_the_models_by_name():
    assert ResizedDataset(Halves(), 16, label_names=["dog", "ant", "cat"]).labels.tolist() == [0, 2]
    with pytest.raises(InputError, match=r'1\.jpg is of the class "cat"'):
        ResizedDataset(Halves(), 16, label_names=["dog", "ant"])


def test_data_workers_need_no_chainer():
    code = "import sys, chainer_mgpu.classification.transform; sys.exit('chainer' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
