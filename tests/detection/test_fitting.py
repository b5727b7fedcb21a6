import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chainer_mgpu import detection
from chainer_mgpu.detection.fitting import Letterbox, Stretch

from .helpers import noise_examples, toy_ssd

sides = st.integers(1, 5000)


@pytest.mark.parametrize(
    ("fitting", "shape", "extent", "at_the_input"),
    [
        (Stretch((50, 50), 0), (100, 400), (50, 50), [10, 5, 30, 25]),
        (Letterbox((64, 200), 0), (100, 400), (50, 200), [10, 20, 30, 100]),
        (Letterbox((200, 1000), 0), (100, 400), (200, 800), [40, 80, 120, 400]),
    ],
)
def test_boxes_go_to_the_input_and_back(fitting, shape, extent, at_the_input):
    bbox = np.float32([[20, 40, 60, 200]])
    assert fitting.extent(shape) == extent
    assert fitting.to_input(bbox, shape).tolist() == [at_the_input]
    assert fitting.to_picture(np.float32([at_the_input]), shape).tolist() == bbox.tolist()


@given(sides, sides, sides, sides)
def test_any_picture_fits_a_letterbox_and_reaches_one_edge(height, width, rows, columns):
    spare = np.subtract((rows, columns), Letterbox((rows, columns), 0).extent((height, width)))
    assert spare.min() == 0
    assert (spare < (rows, columns)).all()


def test_a_letterbox_averages_fine_stripes_and_fills_the_rest():
    img = np.zeros((3, 30, 120), np.float32)
    img[:, :, ::3] = 240
    fitted = Letterbox((16, 40), (1, 2, 3)).prepare(img)
    assert (fitted.shape, fitted.dtype) == ((3, 16, 40), np.uint8)
    assert (fitted[:, :10, 1:-1] == 80).all()
    assert (fitted[:, 10:].T == (1, 2, 3)).all()


def test_stretching_is_chainercvs():
    model, ((img, _, _),) = toy_ssd(), noise_examples([0])
    np.testing.assert_array_equal(Stretch((32, 32), 128).prepare(img), model._prepare(img))


def test_an_ssd_that_prepares_pictures_in_its_own_way_is_followed():
    model, ((img, _, _),) = toy_ssd(), noise_examples([0])
    model.use_preset("evaluate")
    (expected,) = detection.detect(model, [255 - img])

    class Negative(type(model)):
        def _prepare(self, img):
            return super()._prepare(255 - img)

    model.__class__ = Negative
    (found,) = detection.detect(model, [img])
    np.testing.assert_allclose(found.bbox, expected.bbox, atol=1e-4)
