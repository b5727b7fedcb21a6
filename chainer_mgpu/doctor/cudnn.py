"""Go on without cuDNN where it is absent or cannot serve the cards."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable

from chainer_mgpu.doctor.driver import Card, query_driver
from chainer_mgpu.doctor.findings import Status
from chainer_mgpu.doctor.libraries import check_cudnn
from chainer_mgpu.errors import MgpuWarning

_NEWEST_SERVED = (9, 0)


def explain_unserved(card: Card) -> str:
    """Why cuDNN cannot run on `card`, or an empty string if it can."""
    if card.capability <= _NEWEST_SERVED:
        return ""
    return "cuDNN 8, the last that Chainer can use, has no code for cards after capability 9.0"


def prepare_gpus(ids: Iterable[int]) -> None:
    """Turn cuDNN off, with one warning, unless it works on every one of these GPUs.

    It stays off in this process and in those that it starts. ``CHAINER_CUDNN=0`` turns it
    off without the warning.
    """
    from chainer.backends import cuda

    if not cuda.available or os.environ.get("CHAINER_CUDNN") == "0":
        return
    problem = _find_problem(ids)
    if not problem:
        return
    # The state in which CHAINER_CUDNN=0 at import leaves Chainer.
    cuda.cudnn_enabled, cuda._cudnn_version = False, -1
    os.environ["CHAINER_CUDNN"] = "0"
    message = f"Training goes on without cuDNN, so convolutions are slower. {problem}"
    warnings.warn(message, MgpuWarning, stacklevel=2)


def _find_problem(ids: Iterable[int]) -> str:
    driver = query_driver()
    cards = dict(enumerate(driver.cards if driver else ()))
    for index in sorted(cards.keys() & set(ids)):
        if reason := explain_unserved(cards[index]):
            return f"GPU {index} is a {cards[index].name}, and {reason}."
    finding = check_cudnn()
    return "" if finding.status is Status.OK else f"{finding.text} {finding.fix}"
