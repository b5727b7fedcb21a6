"""Worker processes that start afresh, the same way on Windows and Linux.

``multiprocessing`` would run the user's script again in each worker. Here the work travels by
value through cloudpickle, so lambdas, closures and scripts with no main guard all work.
"""

from __future__ import annotations

import contextlib
import io
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import time
import types
import weakref
import zlib
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import cloudpickle

from chainer_mgpu._runtime.child import Crash
from chainer_mgpu._runtime.pipes import resume_interrupted_waits
from chainer_mgpu.errors import InputError, RunError

_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[3:]; from chainer_mgpu._runtime.child import main; "
    "main(int(sys.argv[1]), int(sys.argv[2]))"
)
_LIVENESS_SECONDS = 0.5


class ChildDied(RunError):
    """A worker process ended while it was still needed."""


def thread_variables(n_threads: int) -> dict[str, str]:
    """The variables that limit the BLAS threads of a new process."""
    names = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
    return dict.fromkeys(names, str(n_threads))


def dumps(
    obj: Any,
    what: str,
    buffer_callback: Callable[[Any], bool] | None = None,
    kind: type[Pickler] | None = None,
) -> bytes:
    """Pickle ``obj`` for a worker; ``what`` names it in the error if that cannot be done."""
    file = io.BytesIO()
    _dump(obj, what, (kind or Pickler)(file, buffer_callback=buffer_callback))
    return file.getvalue()


def pickled_size(obj: Any, what: str) -> int:
    """Return how many bytes :func:`dumps` would give, without holding them."""
    sizes = []
    counter = types.SimpleNamespace(write=lambda data: sizes.append(memoryview(data).nbytes))
    _dump(obj, what, Pickler(counter))
    return sum(sizes)


def pickled_checksum(obj: Any, what: str) -> int:
    """Return the CRC-32 of what :func:`dumps` would give, without holding that."""
    checksum = 0

    def write(data: Any) -> None:
        nonlocal checksum
        checksum = zlib.crc32(pickle.PickleBuffer(data).raw(), checksum)

    _dump(obj, what, Pickler(types.SimpleNamespace(write=write)))
    return checksum


class Pickler(cloudpickle.Pickler):
    """cloudpickle's, with file names for tracebacks, and right for links and CuPy's arrays."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, types.CodeType):
            return _rebuild_code, (*self.dispatch_table[types.CodeType](obj), obj.co_filename)
        link = getattr(sys.modules.get("chainer"), "Link", None)
        if link is not None and obj is type(link):  # made at run time, so it would be copied
            return type, (link,)
        cuda = sys.modules.get("chainer.backends.cuda")
        if cuda is not None and isinstance(obj, cuda.ndarray):  # or it lands on the current card
            return cuda.to_gpu, (cuda.to_cpu(obj), obj.device.id)
        return super().reducer_override(obj)


def _rebuild_code(build: Any, arguments: tuple[Any, ...], filename: str) -> types.CodeType:
    return build(*arguments).replace(co_filename=filename)


def _dump(obj: Any, what: str, pickler: Pickler) -> None:
    try:
        pickler.dump(obj)
    except MemoryError:
        raise
    except Exception as error:
        raise InputError(
            f"Cannot send {what} to a worker process ({type(error).__name__}: {error}). "
            "Open files, locks and connections on first use instead of keeping them in it."
        ) from error


class Child:
    """Runs ``target(connection, *args)`` in a new process, which ends when this one does.

    The target may simply let ``EOFError`` escape when the parent closes the connection. Any other
    exception reaches the parent as :class:`ChildDied`, with its traceback.

    Args:
        name: What messages call the worker, such as ``"loader 2"``.
        cuda: If false, CuPy cannot be imported there.
        env: Variables to add to this process's environment.
    """

    # ``run`` sets these for its script: what each child calls first, and whether all get CuPy.
    prepare: ClassVar[Callable[[], object] | None] = None
    needs_cupy: ClassVar[Callable[[], bool]] = lambda: False

    def __init__(
        self,
        target: Callable[..., object],
        *args: Any,
        name: str,
        cuda: bool = False,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.name = name
        work = dumps((target, args), f"the work of {name}")
        resume_interrupted_waits()
        self.connection, far_end = multiprocessing.Pipe()
        with far_end:
            try:
                self._process = _start(far_end.fileno(), {**os.environ, **(env or {})})
            except OSError as error:
                self.connection.close()
                raise RunError(f"Cannot start {name} ({error}). Use fewer workers.") from error
        self.pid = self._process.pid
        self._kill = weakref.finalize(self, _kill, self._process, self.connection, os.getpid())
        self.send((sys.argv, cuda or Child.needs_cupy()))
        self.send(Child.prepare)
        self.send_bytes(work)

    def send(self, obj: Any) -> None:
        self.send_bytes(dumps(obj, f"a message for {self.name}"))

    def send_bytes(self, data: Any) -> None:
        try:
            self.connection.send_bytes(data)
        except OSError:
            raise self._died() from None

    def recv(self, timeout: float | None = None) -> Any:
        """Return the next message. Raises ``TimeoutError`` or :class:`ChildDied`."""
        try:
            data = self.connection.recv_bytes() if self._wait(timeout) else None
        except (EOFError, OSError):
            raise self._died() from None
        if data is None:
            raise TimeoutError(f"No answer from {self.name} in {timeout:g} s.")
        message = cloudpickle.loads(data)
        if isinstance(message, Crash):
            raise self._died(message)
        return message

    def kill(self) -> None:
        """End the process but keep the connection, so that a thread in :meth:`recv` wakes up."""
        self._process.kill()

    def close(self, grace: float = 2.0) -> None:
        """Hang up, give the worker ``grace`` seconds to end, then kill it. Safe to repeat."""
        if not self._kill.alive:  # also at exit, when a __del__ may find the modules gone
            return
        self.connection.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(grace)
        self._kill()

    def _wait(self, timeout: float | None) -> bool:
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while not self.connection.poll(max(0, min(_LIVENESS_SECONDS, deadline - time.monotonic()))):
            # Waiting for the end of the pipe is not enough: the worker's children may hold it.
            if self._process.poll() is not None and not self.connection.poll():
                raise EOFError
            if time.monotonic() >= deadline:
                return False
        return True

    def _died(self, crash: Crash | None = None) -> ChildDied:
        with contextlib.suppress(Exception):  # unread messages may be raw bytes or cut short
            while crash is None and self.connection.poll():
                message = self.connection.recv()
                crash = message if isinstance(message, Crash) else None
        self.close()
        who = f"{self.name[:1].upper()}{self.name[1:]} (process {self.pid})"
        if crash is not None:
            return ChildDied(f"{who} failed:\n{crash.traceback.rstrip()}")
        return ChildDied(
            f"{who} ended unexpectedly ({_describe_exit(self._process.returncode)}). It was "
            "killed, ran out of memory or crashed in native code. If memory is short, use fewer "
            "workers or a smaller batch."
        )


def _start(handle: int, env: dict[str, str]) -> subprocess.Popen[bytes]:
    executable = sys.executable
    options: dict[str, Any]
    if sys.platform == "win32":
        # A venv's python.exe only launches the real one, which must be our own child.
        executable = getattr(sys, "_base_executable", executable)
        if executable != sys.executable:
            env["__PYVENV_LAUNCHER__"] = sys.executable
        os.set_handle_inheritable(handle, True)
        options = {
            "startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": [handle]}),
            "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP,
        }
    elif sys.version_info >= (3, 11):
        # Not a session, which Linux would schedule apart from the parent and its ``nice``.
        options = {"pass_fds": [handle], "process_group": 0}
    else:
        options = {"pass_fds": [handle], "start_new_session": True}
    # Its own group or session keeps Ctrl-C away even while the interpreter starts.
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    arguments = [str(handle), str(os.getpid()), *map(str, sys.path)]
    command = [executable, *flags, "-c", _BOOTSTRAP, *arguments]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, env=env, **options)


def _kill(process: subprocess.Popen[bytes], connection: Any, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a forked copy of the parent must leave the worker alone
        process.kill()
        process.wait()
        connection.close()


def _describe_exit(code: int) -> str:
    if code < 0:
        return f"signal {-code}, {signal.strsignal(-code)}"
    return f"exit code {code:#x}" if code > 0xFFFF else f"exit code {code}"
