import chainer
import numpy as np
import pytest
from chainercv.links.model import ssd

from chainer_mgpu.detection import multibox_loss
from chainer_mgpu.detection.ssd.mining import mine_hard_negatives

from .helpers import CPU_AND_GPU

to_host = chainer.get_device("@numpy").send


def batch(positives, n_box=300):
    random = np.random.RandomState(0)
    mb_locs, mb_confs, gt_locs = random.normal(0, 2, (3, len(positives), n_box, 4)).astype("f")
    gt_labels = np.zeros((len(positives), n_box), np.int32)
    for row, count in zip(gt_labels, positives, strict=True):
        row[random.permutation(n_box)[:count]] = random.randint(1, 4, count)
    return mb_locs, mb_confs, gt_locs, gt_labels


def losses_and_gradients(function, arrays, k, device="@numpy"):
    device = chainer.get_device(device)
    mb_locs, mb_confs, *truth = device.send(arrays)
    outputs = chainer.Variable(mb_locs), chainer.Variable(mb_confs)
    loc_loss, conf_loss = function(*outputs, *truth, k)
    with chainer.using_device(device):
        (loc_loss + 2 * conf_loss).backward()
    return [to_host(a) for a in (loc_loss.array, conf_loss.array, *(y.grad for y in outputs))]


@pytest.mark.parametrize("device", CPU_AND_GPU)
@pytest.mark.parametrize("k", [3, 0, 1.5, 1e12])
@pytest.mark.parametrize("positives", [(5, 0, 17), (1,), (100, 300)], ids=str)
def test_loss_and_gradients_equal_chainercv(device, k, positives):
    ours = losses_and_gradients(multibox_loss, batch(positives), k, device)
    theirs = losses_and_gradients(ssd.multibox_loss, batch(positives), k)
    # A gradient is a probability less 1, and cuDNN's softmax rounds that probability otherwise.
    atol = 1e-7 if device == "@numpy" else 1e-6
    for actual, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=atol)
        assert actual.dtype == np.float32


@pytest.mark.parametrize("device", CPU_AND_GPU)
def test_no_positives_give_zeros(device):
    for array in losses_and_gradients(multibox_loss, batch((0, 0)), 3, device):
        np.testing.assert_array_equal(array, 0)


@pytest.mark.parametrize("device", CPU_AND_GPU)
def test_half_precision_outputs_are_summed_in_single(device):
    mb_locs, mb_confs, *truth = batch((250, 250))
    half = (mb_locs * 100).astype(np.float16), (mb_confs * 100).astype(np.float16)
    ours = losses_and_gradients(multibox_loss, (*half, *truth), 3, device)
    theirs = losses_and_gradients(ssd.multibox_loss, (*(a.astype("f") for a in half), *truth), 3)
    assert theirs[0] * 500 > np.finfo(np.float16).max
    np.testing.assert_allclose(ours[:2], theirs[:2], rtol=1e-5)


@pytest.mark.parametrize("device", CPU_AND_GPU)
def test_a_nan_output_gives_a_nan_loss(device):
    arrays = batch((4,))
    arrays[1][0, ::2] = np.nan
    with np.errstate(invalid="ignore"):
        assert np.isnan(losses_and_gradients(multibox_loss, arrays, 3, device)[1])


@pytest.mark.parametrize("device", CPU_AND_GPU)
def test_of_equal_losses_the_first_are_mined(device):
    random = np.random.RandomState(0)
    loss = random.choice(np.array([-0.0, 0.0, 1e-30, 0.5, np.inf], "f"), (4, 700))
    positive = random.rand(4, 700) < np.array([[0.01], [0.1], [0.2], [0.3]])
    expected = np.zeros_like(positive)
    for row in range(4):
        order = [i for i in np.argsort(-loss[row], kind="stable") if not positive[row, i]]
        expected[row, order[: 3 * positive[row].sum()]] = True
    device = chainer.get_device(device)
    with chainer.using_device(device):
        mined = mine_hard_negatives(*device.send((loss, positive)), 3)
    np.testing.assert_array_equal(to_host(mined), expected)
