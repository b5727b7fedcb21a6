"""A loader process."""

from __future__ import annotations

import collections
import pickle
from multiprocessing.connection import Connection

from chainer_mgpu._runtime.shared_pickles import Slot
from chainer_mgpu.data.prefetch.reader import Reader
from chainer_mgpu.errors import MgpuError


def serve(connection: Connection, n_substitutes: int) -> None:
    """A loader's life: write each task's examples, or its error, to the slot that it names.

    Replies stay a few bytes long, so the loader never blocks on a full pipe.
    """
    reader = Reader(pickle.loads(connection.recv_bytes()), n_substitutes)
    slots: dict[int, Slot] = collections.defaultdict(Slot)
    what = "an example of the data set"
    while True:
        slot, draws = connection.recv()
        try:
            examples = [reader.read(*draw) for draw in draws]
            ticket = slots[slot].write(examples, what)
        except MgpuError as error:
            ticket = slots[slot].write(error, what)
        connection.send(ticket)
