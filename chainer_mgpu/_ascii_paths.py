"""On Windows, NVRTC cannot open a file whose path has a character outside ASCII.

Under ``C:\\Users\\山田`` no kernel would compile. So CuPy is given other folders.
"""

from __future__ import annotations

import atexit
import hashlib
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path


def redirect_cupy(cuda_root: Path) -> None:
    """Import CuPy and move what NVRTC must open to ASCII paths, where that is needed."""
    import cupy

    places = (os.environ.get(name, "") for name in ("LOCALAPPDATA", "PROGRAMDATA"))
    base = next((place for place in places if place and place.isascii()), None)
    if base is None:
        return
    if not tempfile.gettempdir().isascii():  # CuPy compiles each kernel from a temporary file
        tempfile.tempdir = tempfile.mkdtemp(prefix="chainer-mgpu-temp-", dir=base)
        atexit.register(shutil.rmtree, tempfile.tempdir, ignore_errors=True)
    include = Path(cupy.__file__).parent / "_core" / "include"
    if not f"{include}{cuda_root}".isascii():
        bundled = (path for path in include.glob("cupy/_cccl/*") if path.is_dir())
        folders = [cuda_root / "include", include, *sorted(bundled)]
        # CuPy also searches the Toolkit's include folder, so let the copy pass for a Toolkit.
        cupy._environment._cuda_path = str(merge_once(folders, Path(base)))


def merge_once(folders: Sequence[Path], base: Path) -> Path:
    """A folder under `base` whose ``include`` holds the contents of all `folders`.

    It is made anew when one of them has been reinstalled, and appears whole or not at all.
    """
    identity = repr([(folder, folder.stat().st_mtime_ns) for folder in folders])
    target = base / f"chainer-mgpu-headers-{hashlib.sha256(identity.encode()).hexdigest()[:12]}"
    if target.is_dir():
        return target
    staging = Path(tempfile.mkdtemp(prefix=f"{target.name}-", dir=base))
    try:
        for folder in folders:
            shutil.copytree(
                folder,
                staging / "include",
                ignore=shutil.ignore_patterns("_cccl", "__pycache__"),
                copy_function=shutil.copyfile,
                dirs_exist_ok=True,
            )
        staging.rename(target)
    except OSError:
        if not target.is_dir():  # else another process was first
            raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return target
