"""Image classifiers: their examples, loss, evaluation and networks.

Names resolve on first use, so that loaders prepare pictures without importing Chainer.
"""

from chainer_mgpu._runtime.lazy_names import attach

__getattr__, __dir__, __all__ = attach(__name__, __file__)
