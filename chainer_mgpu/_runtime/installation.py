"""Whether the Chainer that Python imports is the repaired one, and works."""

from __future__ import annotations

import importlib
import importlib.util
from importlib import metadata
from pathlib import Path

from chainer_mgpu._runtime.findings import (
    Finding,
    Status,
    describe_error,
    how_to_unblock,
    pip_command,
)
from chainer_mgpu.errors import InputError

PACKAGES = {"NumPy": "numpy", "OpenCV": "cv2", "Chainer": "chainer", "ChainerCV": "chainercv"}
_REPAIRED_FOLDER = "chainer_mgpu_stack"


def require_chainer() -> None:
    """Raise :class:`InputError`, with the cause and the fix, if Chainer cannot be imported."""
    finding = check_import("Chainer")
    if finding.status is Status.FAIL:
        raise InputError(f"{finding.text} {finding.fix}") from None


def check_import(title: str) -> Finding:
    """Import one of ``PACKAGES``, and tell another copy of Chainer from the repaired one."""
    name = PACKAGES[title]
    other = _find_other_copy(name)
    try:
        version = importlib.import_module(name).__version__
    except Exception as error:
        problem = f"cannot be imported ({describe_error(error)})."
        if other:
            text = f"Another {title}, at {other}, comes before the repaired one and {problem}"
            return Finding(Status.FAIL, title, text, _how_to_remove(name, other))
        again = pip_command("install", "--force-reinstall", "SOURCE")
        fix = f"With the folder, wheel or URL that chainer-mgpu came from as SOURCE, run: {again}"
        return Finding(Status.FAIL, title, f"{title} {problem}", how_to_unblock(error) or fix)
    if other:
        text = f"Another {title} ({version}), at {other}, comes before the repaired one."
        return Finding(Status.WARN, title, text, _how_to_remove(name, other))
    return Finding(Status.OK, title, version)


def _find_other_copy(name: str) -> Path | None:
    spec = importlib.util.find_spec(name) if name.startswith("chainer") else None
    if spec is None or spec.origin is None:
        return None
    path = Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)
    return None if path.parent.name == _REPAIRED_FOLDER else path


def _how_to_remove(name: str, path: Path) -> str:
    if any(metadata.distributions(name=name, path=[str(path.parent)])):
        return f"Run: {pip_command('uninstall', '-y', name)}"
    return f"Rename {path}, or keep {path.parent} off PYTHONPATH and run from another folder."
