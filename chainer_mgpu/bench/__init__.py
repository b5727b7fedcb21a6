"""The measurements behind ``python -m chainer_mgpu bench``."""
