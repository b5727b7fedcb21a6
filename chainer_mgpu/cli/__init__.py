"""The commands of ``chainer-mgpu``.

Each is a module here with ``run(args)``, which returns the exit code, and ``add_arguments(parser)``
or a whole ``parse_args(parser, words)``.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence

from chainer_mgpu import __version__
from chainer_mgpu._runtime.entry import OneLineParser, run_command
from chainer_mgpu._runtime.installation import require_chainer
from chainer_mgpu.errors import InputError

__all__ = ["main"]

_COMMANDS = {
    "train": "train a detector or a classifier on a folder of labelled pictures",
    "eval": "score a trained model, and write a report with its worst pictures",
    "predict": "use a trained model on pictures and videos",
    "run": "train with an existing Chainer script on several devices, with no edit",
    "doctor": "check this machine, say how to fix it, and prove that training is right on it",
    "check-data": "check a data folder before training on it",
    "export": "write a trained model as one ONNX file",
    "checkpoint": "look into checkpoints",
    "compare": "compare runs by their scores and the flags that differ",
    "bench": "measure training speed on this machine's devices",
}
_NEED_CHAINER = ("train", "eval", "predict", "export", "bench")


def main(argv: Sequence[str] | None = None) -> int:
    """Run ``chainer-mgpu`` with these words. Returns 0, 1 for a failure or 2 for bad input."""
    argv = sys.argv[1:] if argv is None else list(argv)
    return run_command(lambda: _dispatch(argv))


def _dispatch(argv: Sequence[str]) -> int:
    name, *words = argv or ["--help"]
    if name in ("-h", "--help"):
        print("usage: chainer-mgpu COMMAND [FLAG...]\n")
        for command, summary in _COMMANDS.items():
            print(f"  {command:<12}{summary}")
        print("\nchainer-mgpu COMMAND --help lists the flags of a command.")
        return 0
    if name == "--version":
        print(f"chainer-mgpu {__version__}")
        return 0
    if name not in _COMMANDS:
        raise InputError(f"There is no command {name!r}. Use one of {', '.join(_COMMANDS)}.")

    if name in _NEED_CHAINER:
        require_chainer()
    # Only the chosen module is imported, so the doctor starts whatever else is broken.
    module = importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
    parser = OneLineParser(f"chainer-mgpu {name}", description=_COMMANDS[name])
    if hasattr(module, "parse_args"):
        return module.run(module.parse_args(parser, words))
    module.add_arguments(parser)
    return module.run(parser.parse_args(words))
