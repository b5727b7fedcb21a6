"""``python -m chainer_mgpu``, the same as the ``chainer-mgpu`` command."""

import sys

from chainer_mgpu.cli import main

if __name__ == "__main__":
    sys.exit(main())
