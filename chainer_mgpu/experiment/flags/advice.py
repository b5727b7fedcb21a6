"""The command that goes on from a run whose classes have changed."""

from __future__ import annotations

import itertools
import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from chainer_mgpu._results import outputs
from chainer_mgpu.checkpoint.storage.folder import list_checkpoints
from chainer_mgpu.experiment.flags.remembering import DEVICE_FLAGS, Sources

# A fine-tuning run has a start, and so a schedule, of its own.
_NOT_CARRIED_OVER = ("iteration", "epoch", "lr", "step", "warmup", "freeze")


def fine_tuning_command(
    run: Path, out: Path, settings: Mapping[str, Any], sources: Sources
) -> str | None:
    """This command, changed to start from the weights in ``run``. None if the script cannot."""
    checkpoints = list_checkpoints(run)
    if "pretrained" not in sources.actions or not checkpoints:
        return None
    weights = run if (run / outputs.MODEL).is_file() else run / str(checkpoints[-1])
    names = sources.given | (sources.resumed - set(_NOT_CARRIED_OVER))
    if names & set(DEVICE_FLAGS):
        names.add("devices")
    values = {}
    for name, action in sources.actions.items():
        is_carried_over = name in names and name not in ("folder", "out", "resume", "pretrained")
        if is_carried_over and settings.get(name) != action.default:
            values[name] = settings.get(name)
    values |= {"pretrained": str(weights), "out": str(_free_name(out))}
    if sources.call is not None:
        keywords = ", ".join(f"{name}={value!r}" for name, value in values.items())
        return f"{sources.call}({keywords})"
    words = list(sources.program)
    for name, value in values.items():
        words += sources.words(name, value)
    return _join(words)


def _free_name(out: Path) -> Path:
    out = Path(os.path.abspath(out)) if out.name in ("", "..") else out
    names = (out.with_name(f"{out.name}-{number}") for number in itertools.count(2))
    return next(name for name in names if not name.exists())


def _join(words: Sequence[str]) -> str:
    if sys.platform != "win32":
        return shlex.join(words)
    # list2cmdline leaves & and ^ bare, which cmd would obey.
    return " ".join(w if re.fullmatch(r"[\w.:/\\=-]+", w) else _in_quotes(w) for w in words)


def _in_quotes(word: str) -> str:
    return '"' + re.sub(r"(\\+)$", r"\1\1", word) + '"'
