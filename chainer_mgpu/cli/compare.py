"""``chainer-mgpu compare``: the scores of several runs, and the flags in which they differ."""

from __future__ import annotations

import argparse
from pathlib import Path

from chainer_mgpu._runtime import flag_types
from chainer_mgpu.cli import comparison


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs",
        nargs="*",
        type=flag_types.path,
        default=["result"],
        metavar="FOLDER",
        help="the --out folder of a run, or a folder of those (default: result)",
    )


def run(args: argparse.Namespace) -> int:
    folders = comparison.find_runs(map(Path, args.runs))
    print(comparison.format_comparison([comparison.read_result(folder) for folder in folders]))
    return 0
