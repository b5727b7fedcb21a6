import errno
import signal
import threading
import time

import pytest

from chainer_mgpu._runtime import pipes
from chainer_mgpu._runtime.spawn import Child

pytestmark = pytest.mark.windows

MORE_THAN_A_PIPE_HOLDS = 5_000_000


def interrupted_once(error, timeouts):
    def wait(handles, for_all, milliseconds):
        timeouts.append(milliseconds)
        if len(timeouts) == 1:
            time.sleep(0.1)
            raise error
        return 7

    return pipes.resuming(wait)


@pytest.mark.parametrize(
    ("timeout", "least", "most"),
    [(pipes.INFINITE, pipes.INFINITE, pipes.INFINITE), (60_000, 1, 59_950), (10, 0, 0)],
)
def test_a_wait_goes_on_for_the_time_that_is_left(timeout, least, most):
    timeouts = []
    wait = interrupted_once(OSError(errno.EINTR, "Interrupted function call"), timeouts)
    assert wait([1], False, timeout) == 7
    assert least <= timeouts[1] <= most


@pytest.mark.parametrize("kind", [KeyboardInterrupt, InterruptedError])
def test_what_a_handler_raises_ends_the_wait(kind):
    with pytest.raises(kind):
        interrupted_once(kind(), [])([1], False)


def test_a_handled_ctrl_c_loses_no_message_and_no_worker():
    def press_soon():
        timer = threading.Timer(0.1, signal.raise_signal, [signal.SIGINT])
        timer.start()
        return timer

    def serve(connection):
        signal.signal(signal.SIGINT, lambda *_: None)
        connection.send("ready")
        time.sleep(0.4)
        size = len(connection.recv_bytes())
        time.sleep(0.4)
        connection.send(size)
        press_soon()
        connection.send(bytes(size))

    presses, timers = [], []
    worker = Child(serve, name="worker")
    previous = signal.signal(signal.SIGINT, lambda number, _: presses.append(number))
    try:
        assert worker.recv(60) == "ready"
        timers.append(press_soon())
        worker.send_bytes(bytes(MORE_THAN_A_PIPE_HOLDS))
        timers.append(press_soon())
        assert worker.recv(60) == MORE_THAN_A_PIPE_HOLDS
        time.sleep(0.4)
        assert len(worker.recv(60)) == MORE_THAN_A_PIPE_HOLDS
    finally:
        for timer in timers:
            timer.join()
        signal.signal(signal.SIGINT, previous)
        worker.close()
    assert presses
