"""Several runs side by side: their scores, and the flags in which they differ."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from chainer_mgpu._drawing.tables import format_table
from chainer_mgpu._results import outputs
from chainer_mgpu._runtime.messages import printable, warn
from chainer_mgpu.errors import InputError
from chainer_mgpu.experiment.flags.remembering import flag_of, spell

# For a folder whose best model does not name its score, in the order of preference.
_USUAL_SCORES = ("validation/main/map", "validation/main/accuracy")
_NOT_COMPARED = (
    "pace",
    "out",
    "resume",
    "no_check",
    "tensorboard",
    "label_names",
    "alphabet",
    "task",
    "default_model",
)
_NOT_FLAGS = ("crop", "count_empty")  # a run works them out
_LONGEST_VALUE = 40


@dataclasses.dataclass
class Result:
    """What one output folder says. A score that it lacks is NaN."""

    folder: Path
    settings: dict[str, Any]
    key: str = ""
    best: float = math.nan
    best_iteration: int | None = None
    last: float = math.nan
    iteration: int = 0
    validation: str | None = None


def find_runs(paths: Iterable[Path]) -> list[Path]:
    """Each path is a run's folder, or a folder of those."""
    found: dict[Path, Path] = {}
    for path in paths:
        runs = [file.parent for file in sorted(path.glob(f"*/{outputs.SETTINGS}"))]
        if (path / outputs.SETTINGS).is_file():
            runs = [path]
        if not runs:
            raise InputError(
                f"{path} holds no run. Name the --out folders of training runs, or the folder "
                "that they are in."
            )
        for run in runs:
            found.setdefault(run.resolve(), run)
    return list(found.values())


def read_result(folder: Path) -> Result:
    result = Result(folder, outputs.read_settings(folder))
    rows = _read_log(folder / outputs.LOG)
    note = outputs.read_model_note(folder / outputs.BEST_MODEL)
    logged = [key for key in _USUAL_SCORES if any(key in row for row in rows)]
    result.key = note.get("key") or next(iter(logged), "")
    result.iteration = rows[-1]["iteration"] if rows else 0
    scored = [row for row in rows if math.isfinite(row.get(result.key, math.nan))]
    if scored:
        highest = max(scored, key=lambda row: row[result.key])
        result.best, result.best_iteration = highest[result.key], highest["iteration"]
        result.last = scored[-1][result.key]
    if "score" in note:  # the log may also hold scores of an earlier validation set
        result.best, result.best_iteration = note["score"], note["iteration"]
        result.validation = note["validation"]
    return result


def _read_log(path: Path) -> list[dict[str, Any]]:
    if not path.exists():
        return []
    try:
        rows = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        rows = None
    if isinstance(rows, list) and all(map(_is_row, rows)):
        return rows
    warn(f"{path} is not a log that can be read. Resuming that run writes it again.")
    return []


def _is_row(row: Any) -> bool:
    has_iteration = isinstance(row, dict) and "iteration" in row
    return has_iteration and all(isinstance(value, int | float) for value in row.values())


def format_comparison(results: Sequence[Result]) -> str:
    """A row for each run. Those whose scores compete stand together, the best first."""
    sets = list(dict.fromkeys((result.key, result.validation) for result in results))

    def rank(result: Result) -> tuple[int, float]:
        best = -math.inf if math.isnan(result.best) else result.best
        return sets.index((result.key, result.validation)), -best

    marks = list(dict.fromkeys(result.validation for result in results if result.validation))
    flags = _differing_flags(results)
    headings = [name if name in _NOT_FLAGS else flag_of(name) for name in flags]
    rows = [["run", "score", "best", "at", "last", "iterations", *headings]]
    for result in sorted(results, key=rank):
        score = result.key.removeprefix("validation/main/") or "-"
        if len(marks) > 1 and result.validation:
            score += f" (set {marks.index(result.validation) + 1})"
        row = [str(result.folder), score, _number(result.best), str(result.best_iteration or "-")]
        row += [_number(result.last), str(result.iteration)]
        row += [_end_of(_as_typed(flag, result.settings.get(flag))) for flag in flags]
        rows.append(row)
    texts = [[printable(cell) for cell in row] for row in rows]
    lines = [format_table("<<>>>>" + "<" * len(flags), texts)]
    if len(marks) > 1:
        lines.append("\nThe runs have different validation sets. Compare scores within one set.")
    return "\n".join(lines)


def _differing_flags(results: Sequence[Result]) -> list[str]:
    names: dict[str, Any] = {}
    for result in results:
        names |= result.settings
    differing = []
    for name in names:
        # A flag that an older run lacks was off.
        values = {json.dumps(_or_none(result.settings.get(name))) for result in results}
        if len(values) > 1 and name not in _NOT_COMPARED:
            differing.append(name)
    return differing


def _or_none(value: Any) -> Any:
    return None if value in (False, 0) else value


def _as_typed(flag: str, value: Any) -> str:
    """The settings hold Chainer's names of the devices."""
    text = spell(value)
    return text.replace("@numpy", "cpu").replace("@cupy:", "") if flag == "devices" else text


def _number(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:.4f}"


def _end_of(text: str) -> str:
    """Long values are paths, which differ at the end."""
    return text if len(text) <= _LONGEST_VALUE else f"...{text[3 - _LONGEST_VALUE :]}"
