"""How this package's own losses state a divisor, as ``repairs/divisors.py`` has Chainer's do."""

from __future__ import annotations

from typing import Any

import chainer


def divide(total: Any, divisor: Any, least: float = 1) -> chainer.Variable:
    """Return ``total / max(divisor, least)``, in a form that several devices add up exactly.

    Args:
        total: A sum over the examples, as a 0-d variable or array. Not float16, which is too
            coarse for a count.
        divisor: A number or a 0-d array on ``total``'s device, which is a sum over the examples
            too. It gets no gradient, and the host never waits for it.
    """
    total = chainer.as_variable(total)
    if isinstance(divisor, chainer.get_array_types()):
        quotient = total / total.xp.asarray(total.xp.maximum(divisor, least))
    else:
        quotient = total / max(divisor, least)
    if quotient.creator_node is not None:
        quotient.creator_node.stated_divisor = divisor, least
    return quotient
