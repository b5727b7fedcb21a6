"""``chainer-mgpu train``: a detector or a classifier, from a folder of labelled pictures."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from chainer_mgpu._runtime import flag_types
from chainer_mgpu._runtime.entry import OneLineParser
from chainer_mgpu.errors import InputError
from chainer_mgpu.tasks.choosing import TASKS, choose_task
from chainer_mgpu.tasks.trainable import flag_for_folder

_DESCRIPTION = """Train a detector or a classifier. Run the same command again to resume.

These are the flags of --task {task}. The other task has some of its own."""


def parse_args(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    early = _read_before_the_task_is_known(words)
    if early.folder is not None:
        name = flag_for_folder(early.folder)
        if getattr(early, name) is not None:
            raise InputError(f"{early.folder} and --{name} mean the same. Give only one of them.")
        setattr(early, name, early.folder)
        words = [f"--{name}={early.folder}", *words]
    task = choose_task(early)

    own = TASKS[task].make_parser(_DESCRIPTION.format(task=task))
    own.prog, own.usage = parser.prog, "%(prog)s [DATA] [FLAG...]"
    own._program = [sys.executable, "-m", "chainer_mgpu", "train"]
    _add_own_flags(own)
    for flag in (word.partition("=")[0] for word in words):
        if flag in early.flags and flag not in own._option_string_actions:
            raise InputError(f"{flag} is not for --task {task}. Leave it out, or give --task.")
    args = own.parse_args(words)
    del args.folder
    args.task = task
    return args


def run(args: argparse.Namespace) -> int:
    TASKS[args.task].prepare(args).run()
    return 0


def _add_own_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder",
        nargs="?",
        type=flag_types.path,
        metavar="DATA",
        help="a labelled folder, or a result folder to go on with (default: generated shapes)",
    )
    parser.add_argument(
        "--task", choices=list(TASKS), help="what to train (default: what the labels are for)"
    )


def _read_before_the_task_is_known(words: Sequence[str]) -> argparse.Namespace:
    """It takes the flags of every task unchecked, so that no flag's value passes for DATA."""
    parser = OneLineParser(add_help=False, allow_abbrev=False, conflict_handler="resolve")
    _add_own_flags(parser)
    for task in TASKS.values():
        for action in task.make_parser()._actions:
            if action.nargs == 0:
                parser.add_argument(*action.option_strings, action="store_true")
            else:
                kind = flag_types.path if action.type is flag_types.path else str
                parser.add_argument(*action.option_strings, nargs=action.nargs, type=kind)
    parser.set_defaults(flags=set(parser._option_string_actions))
    return parser.parse_args(words)
