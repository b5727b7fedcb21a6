"""What every batch file runs: ``launch.py TASK [ARGUMENT...]``.

Like run.py, which it starts, it needs only the standard library of Python 3.7 or later.
"""

from __future__ import annotations

import contextlib
import json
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

TASKS = {
    "setup": ["--setup"],
    "doctor": ["-m", "chainer_mgpu", "doctor"],
    "run_tests": ["-m", "pytest"],
    "run_script": ["-m", "chainer_mgpu", "run"],
    "train_ssd": [str(ROOT / "examples/ssd/train.py")],
    "train_classifier": [str(ROOT / "examples/classifier/train.py")],
    "predict_ssd": [str(ROOT / "examples/ssd/predict.py")],
    "predict_classifier": [str(ROOT / "examples/classifier/predict.py")],
    "check_data": ["-m", "chainer_mgpu", "check-data"],
    "evaluate": [str(ROOT / "windows/evaluate.py")],
    "export": ["-m", "chainer_mgpu", "export"],
}
# Tells launch.bat to end cmd, which would run the part of a dropped name after "&" as a command.
CLOSE_WINDOW_EXIT_CODE = 251
TRAINING_HELP = """
added by the batch file:
  DIR                   if first: --data DIR, or --resume DIR for a result folder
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
    if task == "run_script":
        return run_script(command, arguments, interrupts)
    if task.startswith("predict"):
        arguments = add_latest_model(task, arguments)
    if not task.startswith("train"):
        return subprocess.call([*command, *arguments])
    if {"-h", "--help"} & set(arguments):
        code = subprocess.call([*command, "--help"])
        print(TRAINING_HELP)
        return code

    n_restarts, arguments = take_restarts(arguments)
    if arguments and not arguments[0].startswith("-"):
        arguments = [flag_for_folder(arguments[0]), *arguments]
    with desktop.keep_awake():
        return restarts.supervise(
            [*command, *arguments], ROOT / "logs", task, n_restarts, interrupts
        )


def run_script(command: list[str], arguments: list[str], interrupts: Sized) -> int:
    """Nothing is taken out of the arguments, as --help or --restarts may be the script's own."""
    if not arguments:
        raise UsageError("Drop a Chainer script on run_script.bat, or see run_script.bat --help.")
    with desktop.keep_awake():
        return restarts.supervise(
            [*command, *arguments], ROOT / "logs", "run_script", 0, interrupts
        )


def flag_for_folder(folder: str) -> str:
    is_result = os.path.isfile(os.path.join(folder, "settings.json"))
    return "--resume" if is_result and any(Path(folder).glob("*.ckpt")) else "--data"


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


def add_latest_model(task: str, arguments: list[str]) -> list[str]:
    """Dropped pictures name no model, so put the newest result of the right kind before them."""
    if not arguments:
        raise UsageError(f"Drop pictures or folders on {task}.bat, or see {task}.bat --help.")
    first = Path(arguments[0])
    if not first.exists() or first.suffix == ".npz" or (first / "settings.json").exists():
        return arguments
    models = [model for folder in (Path(), ROOT) for model in folder.glob("result/*/model.npz")]
    for model in sorted(models, key=os.path.getmtime, reverse=True):
        with contextlib.suppress(OSError, ValueError, KeyError):
            settings = json.loads(model.with_name("settings.json").read_bytes())
            if "label_names" in settings and settings["model"].startswith("ssd") == ("ssd" in task):
                run.say(f"Using the newest model, in {model.parent}.")
                return [str(model.parent), *arguments]
    raise UsageError(
        f"No trained model is under result. Run {task.replace('predict', 'train')}.bat first, "
        f"or name the result folder: {task}.bat RESULT PICTURES..."
    )


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))
