"""The same as `chainer-mgpu predict`."""

import sys

from chainer_mgpu import cli

if __name__ == "__main__":
    sys.exit(cli.main(["predict", *sys.argv[1:]]))
