"""Set up .venv if that is needed, then run Python there with these arguments.

    python run.py chainer-mgpu train --devices 0,1
    python run.py examples/ssd/train.py
    python run.py -m pytest

    python run.py --setup [EXTRA...]   only install, with any of: cuda12x, cuda13x, mpi, onnx,
                                       test, dev
    python run.py --download           fill wheelhouse/, to set up on a machine with no network

The cuda12x extra is installed by itself where there is an NVIDIA driver, unless cuda13x is.
"""

# Standard library only, and syntax that Python 3.7 reads, so that it can say what to install.
from __future__ import annotations

import contextlib
import ctypes
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent
WINDOWS = sys.platform == "win32"
VENV = Path(os.environ.get("CHAINER_MGPU_VENV") or ROOT / ".venv").absolute()
VENV_PYTHON = VENV / ("Scripts/python.exe" if WINDOWS else "bin/python")
STAMP = VENV / "chainer-mgpu.json"  # written last, so an interrupted set-up has none
WHEELHOUSE = ROOT / "wheelhouse"
WHEELHOUSE_STAMP = WHEELHOUSE / "prepared-for.txt"
PYTHON_VERSIONS = ("3.14", "3.13", "3.12", "3.11", "3.10")
GPU_EXTRAS = {"cuda12x", "cuda13x"}
EXTRAS = ("cuda12x", "cuda13x", "mpi", "onnx", "test", "dev")
BAD_INPUT_EXIT_CODE = 2


class SetupError(Exception):
    """Set-up cannot go on. The message has the cause and the fix."""


def main(arguments: Sequence[str]) -> int:
    if not arguments or arguments[0] in ("-h", "--help"):
        print(__doc__)
        return 0 if arguments else BAD_INPUT_EXIT_CODE
    os.environ.setdefault("PYTHONUTF8", "1")  # or piped Japanese text raises on Windows
    if arguments[0] == "chainer-mgpu":
        arguments = ["-m", "chainer_mgpu", *arguments[1:]]
    try:
        if arguments[0] == "--download":
            download()
            return 0
        if arguments[0] == "--setup":
            set_up(arguments[1:], again=True)
            return 0
        set_up(extras_for(arguments))
    except (SetupError, OSError) as error:
        say(f"error: {error}")
        return BAD_INPUT_EXIT_CODE
    except KeyboardInterrupt:
        say("Set-up was interrupted. The next run finishes it.")
        return 130
    os.environ["PATH"] = os.pathsep.join([str(VENV_PYTHON.parent), *os.get_exec_path()])
    return hand_over([str(VENV_PYTHON), *arguments])


def extras_for(arguments: Sequence[str]) -> list[str]:
    if list(arguments[:2]) == ["-m", "pytest"]:
        return ["test"]
    if list(arguments[:3]) == ["-m", "chainer_mgpu", "export"]:
        return ["onnx"]
    if Path(arguments[0]).name == "on_a_card.py":
        return ["test"]
    return []


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def hand_over(command: list[str]) -> int:
    if sys.platform != "win32":
        os.execv(command[0], command)
    leave_interrupts_to_children()
    return subprocess.call(command)


def leave_interrupts_to_children() -> list[int]:
    """Ctrl-C reaches every process of a console; stay until the child has saved and ended.

    Returns a list that collects the signals.
    """
    received: list[int] = []
    for name in ("SIGINT", "SIGBREAK"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda number, _: received.append(number))
    return received


def set_up(extras: Iterable[str], again: bool = False) -> None:
    """Install into the environment, unless it is up to date and `again` is false."""
    wanted = set(extras)
    for_gpus = (wanted | set(read_stamp().get("extras", ()))) & GPU_EXTRAS
    if len(for_gpus) > 1:
        raise SetupError(
            "cuda12x and cuda13x would overwrite each other's files. "
            f"Delete {VENV}, and set up with one of them."
        )
    if has_nvidia_driver() and not for_gpus:
        wanted.add("cuda12x")
    unknown = sorted(wanted - set(EXTRAS))
    if unknown:
        raise SetupError(f"There is no extra {unknown[0]!r}. Choose from {', '.join(EXTRAS)}.")
    if not again and is_ready(wanted):
        return
    with setup_lock():
        if not again and is_ready(wanted):  # another window has just done it
            return
        wanted |= set(read_stamp().get("extras", ()))
        say(f"Setting up {VENV}. This is done once and takes a few minutes.")
        create_venv()
        with contextlib.suppress(FileNotFoundError):
            STAMP.unlink()
        forget_half_installed_packages()
        install(sorted(wanted))
        stamp = {"fingerprint": fingerprint(), "extras": sorted(wanted)}
        STAMP.write_text(json.dumps(stamp), encoding="utf-8")
        say("Set-up is complete.")


def has_nvidia_driver() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if WINDOWS else "libcuda.so.1")
    except OSError:
        return False
    return True


def read_stamp() -> dict:
    try:
        return json.loads(STAMP.read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return {}


def fingerprint() -> str:
    """Changes when the folder moves or when anything that the build reads does."""
    digest = hashlib.sha256(os.fsencode(ROOT))
    for path in [ROOT / "pyproject.toml", ROOT / "setup.py", *sorted(ROOT.glob("repairs/**/*.py"))]:
        digest.update(path.read_bytes())
    return digest.hexdigest()


def is_ready(extras: set[str]) -> bool:
    stamp = read_stamp()
    return (
        stamp.get("fingerprint") == fingerprint()
        and extras <= set(stamp["extras"])
        and bool(output_of([str(VENV_PYTHON), "-S", "-V"]))  # its base may have been removed
    )


def output_of(command: Sequence[str]) -> str:
    """What a command prints, or nothing if it fails."""
    try:
        output = subprocess.check_output(
            command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
    except (OSError, subprocess.CalledProcessError):
        return ""
    return output.decode(errors="replace").strip()


@contextlib.contextmanager
def setup_lock() -> Iterator[None]:
    """One set-up at a time. The system releases the lock however the process ends."""
    VENV.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{VENV}.lock", "wb") as file:
        if not try_lock(file.fileno()):
            say("Waiting for the set-up that runs in another window.")
            while not try_lock(file.fileno()):
                time.sleep(0.5)
        yield


def try_lock(descriptor: int) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


def describe_python(python: Sequence[str]) -> str:
    """Such as ``3.12 win-amd64``: what decides which wheels fit."""
    code = "import sysconfig as s; print(s.get_python_version() + ' ' + s.get_platform())"
    return output_of([*python, "-c", code])


def find_python(versions: Sequence[str] = PYTHON_VERSIONS) -> list[str]:
    """The command for this Python if it will do, else for the newest installed one that will."""
    others = (["py", f"-{version}"] if WINDOWS else [f"python{version}"] for version in versions)
    for python in ([sys.executable], *others):
        version, _, platform = describe_python(python).partition(" ")
        if version in versions and platform not in ("win32", "win-arm64"):
            return python
    needed = versions[0] if len(versions) == 1 else f"{versions[-1]} to {versions[0]}"
    raise SetupError(
        f"This is Python {sysconfig.get_python_version()} ({sysconfig.get_platform()}), and "
        f"64-bit Python {needed} is needed. Install Python {versions[0]} from "
        "https://www.python.org/downloads/ (with Windows' install manager: "
        f"py install {versions[0]}) and run this again. Both can stay installed."
    )


def create_venv() -> None:
    if output_of([str(VENV_PYTHON), "-m", "pip", "--version"]):
        return
    # It is about to be emptied, so it must be a broken environment of this system's and no more.
    contents = {path.name for path in VENV.iterdir()} if VENV.exists() else set()
    ours = {"Include", "Lib", "Scripts"} if WINDOWS else {"bin", "include", "lib", "lib64"}
    if contents - ours - {"pyvenv.cfg", ".gitignore", "share", "etc", "Library", STAMP.name}:
        raise SetupError(
            f"{VENV} is not a working environment for this system. "
            "Delete it, or name another folder in CHAINER_MGPU_VENV."
        )
    prepared_for = read_wheelhouse_stamp()
    python = find_python(prepared_for.split()[:1] or PYTHON_VERSIONS)
    if subprocess.call([*python, "-m", "venv", "--clear", str(VENV)], stdout=sys.stderr):
        raise SetupError(f"Python could not create {VENV}; its message is above.")


def forget_half_installed_packages() -> None:
    """Clear up after a pip that was killed.

    It writes INSTALLER after a package's files, yet takes the package as installed without it.
    What it was removing is left under a name that starts with a tilde.
    """
    site = "Lib/site-packages" if WINDOWS else "lib/*/site-packages"
    for folder in list(VENV.glob(f"{site}/*/")):
        unfinished = folder.suffix == ".dist-info" and not (folder / "INSTALLER").exists()
        if unfinished or (folder.name.startswith("~") and folder.is_dir()):
            shutil.rmtree(folder)


def read_wheelhouse_stamp() -> str:
    return (
        WHEELHOUSE_STAMP.read_text(encoding="utf-8-sig").strip()
        if WHEELHOUSE_STAMP.exists()
        else ""
    )


def install(extras: Sequence[str]) -> None:
    python = [str(VENV_PYTHON)]
    options = ["--no-compile", "--editable", f".[{','.join(extras)}]" if extras else "."]
    if GPU_EXTRAS & set(extras):
        say("CuPy and NVIDIA's libraries are a download of about 2.5 GB.")
    prepared_for = read_wheelhouse_stamp()
    if prepared_for:
        if prepared_for != describe_python(python):
            raise SetupError(
                f"{WHEELHOUSE} is for Python {prepared_for}, not {describe_python(python)}. "
                "Prepare it again with this Python, or delete it to install from the network."
            )
        say(f"Installing from {WHEELHOUSE}, with no network. Delete it to use the network.")
        # Variables, as the build fetches Chainer itself and cannot see pip's arguments.
        run_pip(python, "install", *options, PIP_NO_INDEX="1", PIP_FIND_LINKS=WHEELHOUSE.as_uri())
    else:
        run_pip(python, "install", *options)


def run_pip(python: Sequence[str], *arguments: str, **variables: str) -> None:
    command = [*python, "-m", "pip", "--disable-pip-version-check", *arguments]
    if subprocess.call(command, cwd=ROOT, env={**os.environ, **variables}, stdout=sys.stderr):
        raise SetupError(
            "pip failed; its message is above. Run the same command again to go on from here. "
            "For a proxy or a machine with no network, see docs/install.rst."
        )


def download() -> None:
    """Fetch all that set-up needs, for this system and Python version, GPU or not."""
    with setup_lock():
        with contextlib.suppress(FileNotFoundError):
            WHEELHOUSE_STAMP.unlink()
        create_venv()
        python = [str(VENV_PYTHON)]
        requirements = [".[cuda12x,mpi,onnx,test]", "setuptools", "pip"]
        run_pip(python, "download", "--dest", str(WHEELHOUSE), *requirements)
        fetch = [*python, "-m", "repairs.sdists", str(WHEELHOUSE)]
        if subprocess.call(fetch, cwd=ROOT):
            raise SetupError("Chainer could not be downloaded; the reason is above.")
        WHEELHOUSE_STAMP.write_text(describe_python(python), encoding="utf-8")
    say(
        f"Copy {ROOT}, without {VENV.name}, to a machine with Python {read_wheelhouse_stamp()}. "
        f"Set-up there installs from {WHEELHOUSE.name}."
    )


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
