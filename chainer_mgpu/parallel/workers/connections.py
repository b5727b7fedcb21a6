"""The first replica's end of the line to a worker thread or a worker process."""

from __future__ import annotations

import abc
import contextlib
import pickle
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import chainer
import numpy as np

from chainer_mgpu._runtime import module_settings
from chainer_mgpu._runtime.shared_pickles import Slot, Ticket, load
from chainer_mgpu._runtime.spawn import Child, ChildDied, Pickler, dumps, thread_variables
from chainer_mgpu.errors import RunError
from chainer_mgpu.parallel.exchange.host_threads import POLL_SECONDS
from chainer_mgpu.parallel.failures import Cancel, Cancelled, Failure
from chainer_mgpu.parallel.workers.loop import serve
from chainer_mgpu.parallel.workers.messages import (
    FromWorker,
    GradientsReady,
    Order,
    ToWorker,
    expect,
)

_JOIN_SECONDS = 5.0
_CLOSE = object()

T = TypeVar("T")
OnFailure = Callable[[Failure], None]
OnGradients = Callable[[GradientsReady], None]


class Connection(abc.ABC):
    """The two callbacks run on another thread, as soon as their messages arrive."""

    def __init__(self, on_failure: OnFailure, on_gradients: OnGradients) -> None:
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._on_failure = on_failure
        self._on_gradients = on_gradients

    @abc.abstractmethod
    def send(self, message: ToWorker) -> None: ...

    @abc.abstractmethod
    def close(self) -> None:
        """Stop the worker, also in the middle of a step."""

    def receive(self, kind: type[T]) -> T:
        while True:
            with contextlib.suppress(queue.Empty):
                message = self._inbox.get(timeout=POLL_SECONDS)
                if message is _CLOSE:
                    raise Cancelled
                return expect(kind, message)

    def interrupt(self) -> None:
        """Make :meth:`receive` raise ``Cancelled`` rather than wait."""
        self._inbox.put(_CLOSE)

    def _deliver(self, message: FromWorker) -> None:
        if isinstance(message, Failure):
            self._on_failure(message)
        elif isinstance(message, GradientsReady):
            self._on_gradients(message)
        else:
            self._inbox.put(message)


class ThreadConnection(Connection):
    def __init__(self, name: str, on_failure: OnFailure, on_gradients: OnGradients) -> None:
        super().__init__(on_failure, on_gradients)
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._hooks: dict[str, Any] = {}
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def send(self, message: ToWorker) -> None:
        self._outbox.put(message)

    def close(self) -> None:
        self._hooks[Cancel.name] = Cancel()
        self._outbox.put(_CLOSE)
        if self._thread is not threading.current_thread():  # a finalizer may run anywhere
            self._thread.join(_JOIN_SECONDS)

    def _run(self) -> None:
        self._hooks = chainer.get_function_hooks()
        serve(_QueueChannel(self._outbox, self._deliver))


class _QueueChannel:
    def __init__(self, incoming: queue.SimpleQueue[Any], deliver: Callable[[Any], None]) -> None:
        self._incoming = incoming
        self._deliver = deliver

    def send(self, message: FromWorker) -> None:
        self._deliver(message)

    def receive(self) -> Any:
        message = self._incoming.get()
        if message is _CLOSE:
            raise Cancelled
        return message


class ProcessConnection(Connection):
    """Orders, with their examples, travel through shared memory, and the rest through a pipe."""

    def __init__(
        self,
        name: str,
        on_failure: OnFailure,
        on_gradients: OnGradients,
        cuda: bool,
        blas_threads: int,
    ) -> None:
        super().__init__(on_failure, on_gradients)
        env = thread_variables(blas_threads)
        env["PYTHONUNBUFFERED"] = "1"  # it is killed, not asked to leave
        env["CHAINER_CUDNN"] = str(int(chainer.backends.cuda.cudnn_enabled))
        work = module_settings.run_with, module_settings.capture(), _serve_in_process
        self._worker = Child(*work, name=name, cuda=cuda, env=env)
        self._slot = Slot(_OrderPickler)
        self._sending = threading.Lock()
        self._is_closing = False
        self._listener = threading.Thread(target=self._listen, name=name, daemon=True)
        self._listener.start()

    def send(self, message: ToWorker) -> None:
        # Only orders: the worker has read one before it gets the next.
        note = self._slot.write(message, "the batch") if isinstance(message, Order) else message
        data = dumps(note, "the model")
        # The exchange thread sends too. If the worker has died, the listener reports it.
        with self._sending, contextlib.suppress(OSError):
            self._worker.connection.send_bytes(data)

    def close(self) -> None:
        self._is_closing = True
        # Killing it ends the listener's read, after which the pipe can be closed safely.
        self._worker.kill()
        if self._listener is not threading.current_thread():
            self._listener.join(_JOIN_SECONDS)
        self._worker.close()
        self._slot.close()

    def _listen(self) -> None:
        try:
            while True:
                self._deliver(self._worker.recv())
        except Exception as error:
            if not self._is_closing:
                cause = str(error) if isinstance(error, ChildDied) else repr(error)
                self._deliver(Failure(RunError, f"Lost {self._worker.name}. {cause}"))


class _OrderPickler(Pickler):
    """Keeps the order of an array's axes in memory, by which a thread's sums would be rounded."""

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is np.ndarray and not obj.flags.c_contiguous:
            axes = sorted(range(obj.ndim), key=lambda axis: -abs(obj.strides[axis]))
            return np.transpose, (np.ascontiguousarray(obj.transpose(axes)), np.argsort(axes))
        return super().reducer_override(obj)


class _PipeChannel:
    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self._slot = Slot()

    def send(self, message: FromWorker) -> None:
        if isinstance(message, Failure):
            message = message.as_text()
        self._connection.send_bytes(dumps(message, "a replica's result"))

    def receive(self) -> Any:
        try:
            data = self._connection.recv_bytes()
        except (EOFError, OSError):
            raise Cancelled from None
        note = pickle.loads(data)
        return load(self._slot.open(note), copy=True) if isinstance(note, Ticket) else note


def _serve_in_process(connection: Any) -> None:
    serve(_PipeChannel(connection))
