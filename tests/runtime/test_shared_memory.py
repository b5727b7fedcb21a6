import mmap

import pytest

from chainer_mgpu._runtime.shared_memory import SharedBlock
from chainer_mgpu._runtime.spawn import Child
from chainer_mgpu.errors import RunError

pytestmark = pytest.mark.windows


def test_two_processes_see_the_same_bytes():
    def double(connection, name):
        SharedBlock.attach(name, 5).array[:] *= 2
        connection.send("done")

    block = SharedBlock.create(5)
    assert block.array.ctypes.data % mmap.PAGESIZE == 0
    block.array[1:] = [1, 2, 3, 4]
    worker = Child(double, block.name, name="worker")
    worker.recv()
    worker.close()
    view = block.array[:]
    block.close()
    assert view.tolist() == [0, 2, 4, 6, 8]


def test_a_closed_block_is_not_confused_with_a_newer_one():
    old = SharedBlock.create(8)
    old.close()
    new = SharedBlock.create(8)
    with pytest.raises(RunError, match="closed it"):
        SharedBlock.attach(old.name, 8)
    new.close()


def test_a_block_may_be_empty():
    block = SharedBlock.create(0)
    assert SharedBlock.attach(block.name, 0).array.shape == (0,)
