"""Checks of Python, Chainer and CuPy."""

from __future__ import annotations

import importlib
import importlib.util
import platform
import re
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from chainer_mgpu import __version__, _nvidia_libraries
from chainer_mgpu.doctor.findings import (
    Finding,
    Status,
    cuda_requirements,
    describe_error,
    pip_command,
)
from chainer_mgpu.doctor.system import check_vc_runtime

_REPAIRED_FOLDER = "chainer_mgpu_stack"


def check_python() -> Iterator[Finding]:
    yield Finding(Status.OK, "chainer-mgpu", __version__)
    yield Finding(Status.OK, "Python", f"{platform.python_version()} at {sys.executable}")
    yield Finding(Status.OK, "System", platform.platform())


def check_chainer() -> Iterator[Finding]:
    """Stops at the first that fails, as each needs those before it."""
    for title in ("NumPy", "Chainer", "ChainerCV"):
        finding = check_import(title)
        yield finding
        if finding.status is Status.FAIL:
            return


def check_import(title: str) -> Finding:
    """Import NumPy, Chainer or ChainerCV, and tell another copy of it from the repaired one."""
    name = title.lower()
    other = _find_other_copy(name)
    try:
        version = importlib.import_module(name).__version__
    except Exception as error:
        problem = f"cannot be imported ({describe_error(error)})."
        if other:
            text = f"Another {title}, at {other}, comes before the repaired one and {problem}"
            return Finding(Status.FAIL, title, text, _how_to_remove(name, other))
        fix = f"In the chainer-mgpu folder, run: {pip_command('install', '--force-reinstall', '.')}"
        return Finding(Status.FAIL, title, f"{title} {problem}", fix)
    if other:
        text = f"Another {title} ({version}), at {other}, comes before the repaired one."
        return Finding(Status.WARN, title, text, _how_to_remove(name, other))
    return Finding(Status.OK, title, version)


def _find_other_copy(name: str) -> Path | None:
    spec = importlib.util.find_spec(name) if name != "numpy" else None
    if spec is None or spec.origin is None:
        return None
    path = Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)
    return None if path.parent.name == _REPAIRED_FOLDER else path


def _how_to_remove(name: str, path: Path) -> str:
    if any(metadata.distributions(name=name, path=[str(path.parent)])):
        return f"Run: {pip_command('uninstall', '-y', name)}"
    return f"Rename {path}, or keep {path.parent} off PYTHONPATH and run from another folder."


def check_cupy() -> Iterator[Finding]:
    names = {distribution.name or "" for distribution in metadata.distributions()}
    packages = sorted(name for name in names if re.fullmatch(r"cupy([-_](cuda|rocm).*)?", name))
    install = pip_command("install", *cuda_requirements())
    replace = f"Run: {pip_command('uninstall', '-y', *packages)}   and then: {install}"
    if len(packages) > 1:
        text = f"Several CuPy packages have overwritten each other: {', '.join(packages)}."
        yield Finding(Status.FAIL, "CuPy", text, replace)
        return
    if importlib.util.find_spec("cupy") is None:
        yield Finding(Status.FAIL, "CuPy", "CuPy is not installed.", f"Run: {install}")
        return
    try:
        _nvidia_libraries.expose()
        import cupy
    except Exception as error:
        missing_runtime = [found for found in check_vc_runtime() if found.status is Status.FAIL]
        text = f"CuPy cannot be imported ({describe_error(error)})."
        fix = (
            missing_runtime[0].fix
            if missing_runtime
            else replace
            if packages
            else f"Run: {install}"
        )
        yield Finding(Status.FAIL, "CuPy", text, fix)
        return
    yield Finding(Status.OK, "CuPy", f"{cupy.__version__} ({', '.join(packages)})")
