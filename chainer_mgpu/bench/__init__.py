"""The measurements behind ``chainer-mgpu bench``."""
