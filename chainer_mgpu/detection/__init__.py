"""SSD detectors: their training examples, loss, evaluation and networks.

Names resolve on first use, so that data workers augment and encode without importing Chainer.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from chainer_mgpu._runtime.lazy_names import resolver

if TYPE_CHECKING:
    from chainer_mgpu.detection.augmentation import Augmentation
    from chainer_mgpu.detection.evaluator import DetectionEvaluator
    from chainer_mgpu.detection.inference import detect
    from chainer_mgpu.detection.loss import MultiboxTrainChain, multibox_loss
    from chainer_mgpu.detection.networks import build_model
    from chainer_mgpu.detection.positives import count_positives
    from chainer_mgpu.detection.transform import TrainingSet, ValidationSet
    from chainer_mgpu.detection.weights import load_model, load_pretrained

__all__ = [
    "Augmentation",
    "DetectionEvaluator",
    "MultiboxTrainChain",
    "TrainingSet",
    "ValidationSet",
    "build_model",
    "count_positives",
    "detect",
    "load_model",
    "load_pretrained",
    "multibox_loss",
]

_HOMES = {
    "Augmentation": "augmentation",
    "DetectionEvaluator": "evaluator",
    "MultiboxTrainChain": "loss",
    "TrainingSet": "transform",
    "ValidationSet": "transform",
    "build_model": "networks",
    "count_positives": "positives",
    "detect": "inference",
    "load_model": "weights",
    "load_pretrained": "weights",
    "multibox_loss": "loss",
}
__getattr__ = resolver(__name__, _HOMES)
