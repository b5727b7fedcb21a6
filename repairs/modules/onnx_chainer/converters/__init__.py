"""Converters that ONNX-Chainer lacks, and those that replace one with wrong or narrow results."""

from onnx_chainer.converters import arrays, layers, maths, sampling  # noqa: F401
from onnx_chainer.converters.conversion import CONVERTERS

__all__ = ["CONVERTERS"]
