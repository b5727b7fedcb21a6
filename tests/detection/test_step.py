"""A training step of an SSD: the same on any devices, and never waiting for one."""

import chainer
import numpy as np
import pytest
from chainercv.links.model import ssd

import chainer_mgpu as mgpu
from chainer_mgpu import detection
from chainer_mgpu.detection.ssd.networks import _Normalize

from .helpers import noise_examples, toy_ssd

# Objects in each image. The second batch leaves shards with no positive, the third has none at all.
OBJECTS = [1, 6, 2, 9, 1, 0, 0, 0, 0, 4, 0, 0, 0, 0, 0, 3, 1, 0, 5, 2]


class StockChain(chainer.Chain):
    def __init__(self, model):
        super().__init__()
        with self.init_scope():
            self.model = model

    def forward(self, imgs, gt_mb_locs, gt_mb_labels):
        loc_loss, conf_loss = ssd.multibox_loss(*self.model(imgs), gt_mb_locs, gt_mb_labels, 3)
        loss = loc_loss + conf_loss
        chainer.report({"loss": loss, "loss/loc": loc_loss, "loss/conf": conf_loss}, self)
        return loss


def train(chain_type, updater_type, **options):
    """Returns the weights and the reported losses of four steps."""
    chain = chain_type(toy_ssd())
    examples = detection.TrainingSet(noise_examples(OBJECTS), chain.model, "none")[:]
    iterator = chainer.iterators.SerialIterator(examples, 5, shuffle=False)
    updater = updater_type(iterator, chainer.optimizers.MomentumSGD(0.05).setup(chain), **options)
    reporter, losses = chainer.Reporter(), []
    reporter.add_observer("main", chain)
    try:
        for _ in range(4):
            with reporter.scope({}):
                updater.update()
                seen = [reporter.observation[f"main/loss{end}"] for end in ("", "/loc", "/conf")]
            losses += [float(getattr(value, "array", value)) for value in seen]
    finally:
        updater.finalize()
    weights = [chainer.backends.cuda.to_cpu(param.array).ravel() for param in chain.params()]
    return np.concatenate(weights), losses


@pytest.mark.parametrize("chain_type", [StockChain, detection.MultiboxTrainChain])
@pytest.mark.parametrize(
    "options",
    [
        {"devices": "cpu,cpu"},
        {"devices": "cpu,cpu,cpu", "shares": (3, 1, 1), "micro_batch": 2},
        pytest.param({"devices": "0"}, marks=pytest.mark.gpu),
        pytest.param({"devices": "0,0"}, marks=pytest.mark.gpu),
        pytest.param({"devices": "1,0"}, marks=pytest.mark.gpu(2)),
        pytest.param({"devices": "0,1,2", "micro_batch": 1}, marks=pytest.mark.gpu(3)),
    ],
    ids=lambda options: options["devices"],
)
def test_steps_equal_standard_updaters(chain_type, options):
    expected = train(StockChain, chainer.training.StandardUpdater)
    actual = train(
        chain_type, mgpu.ParallelUpdater, shard_weight=detection.count_positives, **options
    )
    # Even without TF32, cuDNN's Winograd and FFT convolutions are good to about five digits.
    atol, rtol = (2e-6, 1e-5) if "cpu" in options["devices"] else (2e-4, 2e-4)
    np.testing.assert_allclose(actual[0], expected[0], atol=atol)
    np.testing.assert_allclose(actual[1], expected[1], rtol=rtol)


def test_weighting_by_images_would_not():
    expected = train(StockChain, chainer.training.StandardUpdater)
    actual = train(StockChain, mgpu.ParallelUpdater, devices="cpu,cpu", shard_weight=len)
    assert np.abs(actual[0] - expected[0]).max() > 1e-3


def blocking_syncs(chain):
    """Counts the waits and sorts of a warm forward and backward pass on GPU 0."""
    import cuda_on_cpu

    examples = detection.TrainingSet(noise_examples([3, 0]), chain.model)[:]
    chain.to_device("@cupy:0")
    batch = chainer.dataset.concat_examples(examples, 0)
    for _ in range(2):
        cuda_on_cpu.reset()
        chain.cleargrads()
        chain(*batch).backward()
    assert cuda_on_cpu.counters()[0]["kernel_launches"] > 0
    sorts = sum(count for name, count in cuda_on_cpu.kernel_counts(0).items() if "sort" in name)
    return cuda_on_cpu.counters()[0]["blocking_syncs"], sorts


def toy_ssd_with(normalize):
    model = toy_ssd()
    fine = model.extractor.fine
    del model.extractor.fine
    with model.extractor.init_scope():
        model.extractor.fine = chainer.Sequential(fine, normalize(6, initial=2))
    return model


@pytest.mark.gpu
@pytest.mark.rig
@pytest.mark.parametrize("name", ["ssd-tiny", "ssd-resnet18", "normalize"])
def test_forward_and_backward_never_wait(name):
    model = toy_ssd_with(_Normalize) if name == "normalize" else detection.build_model(name, 3, 64)
    assert blocking_syncs(detection.MultiboxTrainChain(model)) == (0, 0)


@pytest.mark.gpu
@pytest.mark.rig
def test_the_counters_see_stocks_waits():
    waits, sorts = blocking_syncs(StockChain(toy_ssd_with(ssd.Normalize)))
    assert waits > 0
    assert sorts == 2
