"""Train Chainer models on several GPUs, with no NCCL and no peer access.

Names resolve on first use, so that the doctor and loaders start without Chainer or CuPy.
"""

from chainer_mgpu._runtime.lazy_names import attach

__version__ = "0.3.0"

__getattr__, __dir__, __all__ = attach(__name__, __file__)
