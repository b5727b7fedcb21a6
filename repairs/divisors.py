"""Losses and scores state what they divide by, so that devices can add up their divisors.

A function's ``stated_divisor`` is a pair: the count, which may be on the device, and the least
number that is divided by in its place. ``parallel/replica/terms.py`` reads it.
"""

from __future__ import annotations

from repairs.kinds import Repair

_REASON = "A mean over a part of a batch does not say how much of the whole it stands for."

_DIVIDE = """

def _divide(total, count, least, xp):
    quotient = total / xp.maximum(count, least)
    if quotient.creator_node is not None:
        quotient.creator_node.stated_divisor = count, least
    return quotient
"""


def _state_before(file: str, line: str, divisor: str, edits: int = 1) -> Repair:
    """Insert the statement before each line that begins with the pattern ``line``."""
    return Repair(
        _REASON,
        f"chainer/functions/{file}.py",
        rf"(?m)^( +)(?={line})",
        rf"\1self.stated_divisor = {divisor}\n\1",
        edits,
    )


_SOFTMAX = "loss/softmax_cross_entropy"

REPAIRS = (
    Repair(
        "The graph keeps no scalars, and an evaluation builds no graph.",
        "chainer/function_node.py",
        r"(?m)^(?=            if configuration\.config\.enable_backprop:\n +# Topological)",
        "            if ret and getattr(outputs[0], 'ndim', None) == 0:\n"
        "                hook = configuration.config._scalar_hook\n"
        "                if hook is not None:\n"
        "                    hook(self, input_vars, ret)\n\n",
    ),
    _state_before(_SOFTMAX, r"self\._coeff = 1\.0 / max\(count", "count, 1"),
    _state_before(_SOFTMAX, r"count = cupy\.maximum\(1, count", "count, 1"),
    _state_before(_SOFTMAX, r"coeff = cupy\.array\(1\. / max\(1, len", "len(t), 1"),
    _state_before(_SOFTMAX, r"self\._coeff = 1\.0 / \(x\.size", "x.size / x.shape[1], 0"),
    Repair(
        _REASON,
        f"chainer/functions/{_SOFTMAX}.py",
        r"(?m)^( +)loss = F\.sum\(loss / count\)\n",
        r"\g<0>\1if loss.creator_node is not None:\n"
        r"\1    loss.creator_node.stated_divisor = stated, 1\n",
        edits=2,
    ),
    Repair(
        _REASON,
        f"chainer/functions/{_SOFTMAX}.py",
        r"count = max\(count, 1\.\)",
        "stated, count = count, max(count, 1.)",
    ),
    Repair(
        _REASON,
        "chainer/functions/loss/sigmoid_cross_entropy.py",
        r"(?m)^( +)count = (xp\.maximum|max)\(1, (.*)\)$",
        r"\1self.stated_divisor = \3, 1\n\1count = \2(1, self.stated_divisor[0])",
        edits=2,
    ),
    Repair(
        _REASON,
        "chainer/functions/evaluation/binary_accuracy.py",
        r"(?m)^( +)count = xp\.maximum\(1, (.*)\)$",
        r"\1self.stated_divisor = \2, 1\n\1count = xp.maximum(1, self.stated_divisor[0])",
    ),
    _state_before("evaluation/accuracy", r"if xp is numpy:", "total, 1"),
    _state_before("evaluation/accuracy", r"pred = y\.argmax", "t.size, 0"),
    _state_before("loss/mean_squared_error", r"diff = \(inputs", "inputs[0].size, 0", 2),
    _state_before("loss/mean_absolute_error", r"self\.diff = x0 - x1", "x0.size, 0", 2),
    _state_before("loss/hinge", r"loss = loss\.sum\(\) / num", "len(x), 0", 2),
    _state_before("loss/contrastive", r"loss = xp\.sum\(loss\) /", "len(x0), 0"),
    _state_before("loss/triplet", r"loss = xp\.sum\(self\.dist_hinge\) /", "N, 0"),
    _state_before("math/average", r"ret = utils\.force_array", "round(1 / self.multiplier), 0"),
    Repair(
        "With no positives the loss has no graph, which costs a wait for the GPU to find out.",
        "chainercv/links/model/ssd/multibox_loss.py",
        r"        if n_positive == 0:\n.*\n +return z, z\n",
        "        least = 1 / comm.size if comm else 1\n",
    ),
    Repair(
        _REASON,
        "chainercv/links/model/ssd/multibox_loss.py",
        r"(F\.sum\(\w+\)) / n_positive",
        r"_divide(\1, n_positive, least, np if comm else xp)",
        edits=2,
    ),
    Repair(_REASON, "chainercv/links/model/ssd/multibox_loss.py", r"\Z", _DIVIDE),
)
