"""Openings for the checkpointer: hooks in ``Trainer.run``, and iterators that save quietly."""

from __future__ import annotations

from repairs.kinds import Repair

_TRAINER = "chainer/training/trainer.py"
_THREADS = "chainer/iterators/multithread_iterator.py"
_PROCESSES = "chainer/iterators/multiprocess_iterator.py"
_DRAWS_AGAIN = "A prefetch draws orders ahead of training, and a resumed one would draw others."
_DISTURBS = "Saving throws the prefetched batches away, so it changes the run."

_RUN = """
        if self._checkpointer is None:
            self._run(None, show_loop_exception_msg)
        else:
            with self._checkpointer._running(self) as hooks:
                self._run(hooks, show_loop_exception_msg)

    def _run(self, hooks, show_loop_exception_msg):
        is_resumed = hooks is not None and hooks.resumed_from is not None
"""

_ORDERS_AHEAD = '''

def sampler_for(epoch, order_sampler, orders_ahead):
    """Draws the order of an epoch once. ``orders_ahead`` holds them by epoch."""
    def sample(order, position):
        if epoch not in orders_ahead:
            orders_ahead[epoch] = order_sampler(order, position)
        return orders_ahead[epoch]
    return order_sampler if orders_ahead is None else sample


def forget_orders(orders_ahead, reached):
    for epoch in list(orders_ahead or ()):
        if epoch <= reached:
            del orders_ahead[epoch]
'''

REPAIRS = (
    Repair(
        "A checkpointer loads before the extensions are initialized, and cleans up after the run.",
        _TRAINER,
        r"(?s)(        self\._done = False\n)(.*)(        extension\.name = modified_name\n)"
        r"(.*'cannot run training loop multiple times'\)\n)",
        r"\1        self._checkpointer = None\n\2"
        r"        if self._checkpointer is None and hasattr(type(extension), '_running'):\n"
        r"            self._checkpointer = extension\n\3\4" + _RUN,
    ),
    Repair(
        "A resumed run initializes every extension, and repeats no call from before training.",
        _TRAINER,
        r"(?s)if initializer and not finished:\n(.*?)\n(        update = .*?)"
        r"if self\.is_before_training:",
        r"if initializer and (is_resumed or not finished):\n\1"
        r"        if hooks is not None:\n"
        r"            hooks.after_initialize()\n\n\2"
        r"if self.is_before_training and not is_resumed:",
    ),
    Repair(
        "A checkpointer saves between two steps, and must know which extensions a step has called.",
        _TRAINER,
        r"(?s)while not stop_trigger\(self\):(.*?)if entry\.trigger\(self\):",
        r"while not (hooks.between_steps() if hooks else stop_trigger(self)):\1"
        r"if hooks.is_due(name, entry.trigger) if hooks else entry.trigger(self):",
    ),
    Repair(
        _DRAWS_AGAIN,
        "chainer/iterators/_statemachine.py",
        r"(?s)(dataset_len)(\):\n.*new_order = )order_sampler(.*)",
        r"\1, orders_ahead=None\2sampler_for(epoch + 1, order_sampler, orders_ahead)\3"
        + _ORDERS_AHEAD,
    ),
    Repair(
        _DRAWS_AGAIN,
        _THREADS,
        r"(?s)    (def reset\(self\):\n)(.*def __next__\(self\):\n)(.*len\(self\.dataset\))\)\n\n",
        r"    _orders_ahead = None\n\n    \1        self._orders_ahead = {}\n"
        r"\2        _statemachine.forget_orders(self._orders_ahead, self.epoch)\n"
        r"\3, self._orders_ahead)\n\n",
    ),
    Repair(
        _DISTURBS,
        _THREADS,
        r"(?s)(import numpy\n\n)(.*def serialize\(self, serializer\):\n)(.*?)"
        r"        order = serializer\('_order', self\._state\.order\)\n(.*?)"
        r"        self\._next = None\n",
        r"\1import chainer\n\2\3"
        r"        order = self._state.order\n"
        r"        try:\n"
        r"            serializer('_order', order)\n"
        r"        except KeyError:\n"
        r"            if order is not None:\n"
        r"                serializer('order', order)\n\4"
        r"        if isinstance(serializer, chainer.Deserializer):\n"
        r"            self._next, self._orders_ahead = None, {}\n",
    ),
    Repair(
        _DRAWS_AGAIN,
        _PROCESSES,
        r"(?s)(    def __next__\(self\):\n)(.*        self\._reset_count = 0\n)"
        r"(.*def reset\(self, prefetch_state\):\n        with self\._lock:\n)",
        r"\1        if self._comm is not None:\n"
        r"            _statemachine.forget_orders(self._comm.orders_ahead, self.epoch)\n"
        r"\2        self.orders_ahead = {}\n"
        r"        self.drawing = threading.RLock()\n"
        r"\3            self.orders_ahead = {}\n",
    ),
    Repair(
        _DRAWS_AGAIN,
        _PROCESSES,
        r"        (self\.prefetch_state, indices = .*\n)(.*\n)(.*len\(self\.dataset\))\)\n",
        r"        with self._comm.drawing:\n"
        r"            \1    \2    \3, self._comm.orders_ahead)\n",
        edits=2,
    ),
    Repair(
        "A trainer that was interrupted cannot run again, as its iterators have been finalized.",
        _PROCESSES,
        r"raise NotImplementedError\(\n +'Reset of finalized.*\n.*\)\n",
        "self._finalized = False\n            self._initialize_loop()\n",
    ),
    Repair(
        _DISTURBS,
        _PROCESSES,
        r"(?s)(import six\n\n)(.*)        order = self\._state\.order\.copy\(\)\n.*?"
        r"        (self\._reset_state\(current_position, epoch, is_new_epoch, order\)\n)",
        r"\1import chainer\n\2"
        r"        order = self._state.order\n"
        r"        if order is not None:\n"
        r"            order = order.copy()\n"
        r"            try:\n"
        r"                serializer('order', order)\n"
        r"            except KeyError:\n"
        r"                serializer('_order', order)\n"
        r"        if isinstance(serializer, chainer.Deserializer):\n"
        r"            \3",
    ),
)
