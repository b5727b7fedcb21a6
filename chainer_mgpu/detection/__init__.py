"""SSD detectors: their data, loss, evaluation and models."""

from chainer_mgpu.detection.positives import count_positives

__all__ = ["count_positives"]
