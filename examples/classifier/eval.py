"""The same as `chainer-mgpu eval`."""

import sys

from chainer_mgpu import cli

if __name__ == "__main__":
    sys.exit(cli.main(["eval", *sys.argv[1:]]))
