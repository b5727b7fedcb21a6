"""What every batch file runs: ``launch.py TASK [ARGUMENT...]``.

Like run.py, which it starts, it needs only the standard library of Python 3.7 or later.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
from collections.abc import Sequence, Sized
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

import run  # noqa: E402
from windows.launcher import desktop, restarts  # noqa: E402

_PREDICT = ["-m", "chainer_mgpu", "predict", "--also-in", str(ROOT)]
TASKS = {
    "setup": ["--setup"],
    "doctor": ["-m", "chainer_mgpu", "doctor"],
    "run_tests": ["-m", "pytest"],
    "run_script": ["-m", "chainer_mgpu", "run"],
    "train_ssd": ["-m", "chainer_mgpu", "train", "--task", "detect"],
    "train_classifier": ["-m", "chainer_mgpu", "train", "--task", "classify"],
    "predict_ssd": [*_PREDICT, "--or-newest", "detect"],
    "predict_classifier": [*_PREDICT, "--or-newest", "classify"],
    "evaluate": ["-m", "chainer_mgpu", "eval"],
    "check_data": ["-m", "chainer_mgpu", "check-data"],
    "export": ["-m", "chainer_mgpu", "export"],
}
DROPPED = {
    "run_script": "a Chainer script",
    "predict_ssd": "pictures or folders",
    "predict_classifier": "pictures or folders",
    "evaluate": "a result folder",
}
# Tells launch.bat to end cmd, which would run the part of a dropped name after "&" as a command.
CLOSE_WINDOW_EXIT_CODE = 251
TRAINING_HELP = """
added by the batch file:
  --restarts N          after a crash, go on from the last checkpoint, at most N times
"""


class UsageError(Exception):
    """The arguments cannot be used."""


def main(task: str, arguments: list[str]) -> int:
    command_line = os.environ.pop("CHAINER_MGPU_CMD_LINE", "")
    started_for_task = find_own_arguments(command_line, task)
    own_window = started_for_task is not None and desktop.owns_console()
    dropped = recover_dropped(started_for_task or "") if own_window else []
    arguments = dropped or arguments
    # Explorer starts a batch file in whatever folder it likes, C:\Windows\System32 included.
    if task == "run_tests" or (own_window and all(map(os.path.isabs, arguments))):
        os.chdir(home_folder(task, arguments))
    try:
        code = run_task(task, arguments)
    except (UsageError, OSError) as error:
        run.say(f"error: {error}")
        code = run.BAD_INPUT_EXIT_CODE
    if own_window:
        desktop.wait_for_user()
    return CLOSE_WINDOW_EXIT_CODE if dropped else code


def home_folder(task: str, arguments: list[str]) -> Path:
    """A dropped script looks for its data, and puts its results, beside itself."""
    if task == "run_script" and arguments and os.path.isfile(arguments[0]):
        return Path(arguments[0]).parent
    return ROOT


def find_own_arguments(command_line: str, task: str) -> str | None:
    """The raw arguments, if cmd was started just to run this task, as Explorer starts it."""
    match = re.search(rf'(?i) /c +"".*?\b{task}\.bat"(.*)"\s*$', command_line)
    return match.group(1) if match else None


def recover_dropped(raw_arguments: str) -> list[str]:
    """Dropped paths that cmd has cut short: Explorer quotes a name only if it has a space."""
    words = re.findall(r'"[^"]*"|[^ "]+', raw_arguments)
    paths = [word.strip('"') for word in words]
    damaged = any(re.search("[&^]", word) for word in words if not word.startswith('"'))
    return paths if damaged and all(map(os.path.exists, paths)) else []


def run_task(task: str, arguments: list[str]) -> int:
    interrupts = run.leave_interrupts_to_children()
    if arguments:  # in "D:\my data\" the backslash has escaped the quote
        arguments = [*arguments[:-1], re.sub(r'^([^"]*)"$', r"\1", arguments[-1])]
    run_py = [sys.executable, str(ROOT / "run.py")]
    if task == "setup" and arguments[:1] in (["--download"], ["--help"], ["-h"]):
        return subprocess.call([*run_py, *arguments])
    command = [*run_py, *TASKS[task]]
    if task in DROPPED and not arguments:
        raise UsageError(f"Drop {DROPPED[task]} on {task}.bat, or see {task}.bat --help.")
    if task == "run_script":
        return run_script(command, arguments, interrupts)
    if not task.startswith("train"):
        return subprocess.call([*command, *arguments])
    if {"-h", "--help"} & set(arguments):
        code = subprocess.call([*command, "--help"])
        print(TRAINING_HELP)
        return code

    n_restarts, arguments = take_restarts(arguments)
    with desktop.keep_awake():
        return restarts.supervise(
            [*command, *arguments], ROOT / "logs", task, n_restarts, interrupts
        )


def run_script(command: list[str], arguments: list[str], interrupts: Sized) -> int:
    """Nothing is taken out of the arguments, as --help or --restarts may be the script's own."""
    with desktop.keep_awake():
        return restarts.supervise(
            [*command, *arguments], ROOT / "logs", "run_script", 0, interrupts
        )


def take_restarts(arguments: Sequence[str]) -> tuple[int, list[str]]:
    """Split ``--restarts N`` off the script's own arguments."""
    count, rest = 0, []
    words = iter(arguments)
    for word in words:
        name, equals, value = word.partition("=")
        if name != "--restarts":
            rest.append(word)
            continue
        value = value if equals else next(words, "")
        if not value.isdecimal():
            raise UsageError(f"--restarts {value!r}: give a whole number, as in --restarts 5.")
        count = int(value)
    return count, rest


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))
