"""ResNets and their ImageNet weights, with no PyTorch."""

from chainer_mgpu.pretrained.resnet import ResNet, ResNet18, ResNet50
from chainer_mgpu.pretrained.weights import load_imagenet, read_safetensors

__all__ = ["ResNet", "ResNet18", "ResNet50", "load_imagenet", "read_safetensors"]
