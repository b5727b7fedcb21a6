"""The subcommands of ``python -m chainer_mgpu``.

Each is a module here with ``add_arguments(parser)`` and ``run(args) -> exit code``.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence

from chainer_mgpu import __version__
from chainer_mgpu._runtime.entry import OneLineParser, run_command

_COMMANDS = {
    "run": "train with an existing Chainer script on several devices, with no edit",
    "doctor": "check this machine, say how to fix it, and prove that training is right on it",
    "check-data": "check a data folder before training on it",
    "export": "write a trained model as one ONNX file",
    "checkpoint": "look into checkpoints",
    "compare": "compare runs by their scores and the flags that differ",
    "bench": "measure training speed on this machine's devices",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand. Returns 0, 1 for a failure or 2 for bad input."""
    argv = sys.argv[1:] if argv is None else list(argv)
    return run_command(lambda: _dispatch(argv))


def _dispatch(argv: Sequence[str]) -> int:
    parser = OneLineParser(
        prog="chainer-mgpu", description="Tools for training Chainer models on several GPUs."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        # Only the chosen module is imported, so the doctor starts whatever else is broken.
        if argv[:1] == [name]:
            command = importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
            command.add_arguments(subparser)
    args = parser.parse_args(argv)
    return command.run(args)
