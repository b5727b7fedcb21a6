"""Checks of the driver and of each card."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Iterator

from chainer_mgpu._cuda import stack
from chainer_mgpu._cuda.checks.packages import how_to_replace
from chainer_mgpu._cuda.driver import DRIVER_FILE, Card, query_driver
from chainer_mgpu._runtime.findings import Finding, Status, format_size

_OLDEST_CAPABILITY = {12: (5, 0), 13: (7, 5)}  # by release of CUDA
_LAST_DRIVER = "For GTX 900 and 10 cards, the newest driver is of branch 580"
_INSTALL_DRIVER = (
    f"Install your card's driver from https://www.nvidia.com/drivers and restart. {_LAST_DRIVER}."
)
_COUNT_CARDS = "from chainer_mgpu._cuda import driver; print(len(driver.query_driver().cards))"


def check_driver() -> Iterator[Finding]:
    driver = query_driver()
    if driver is None:
        text = f"No NVIDIA driver is installed ({DRIVER_FILE} was not found)."
        yield Finding(Status.FAIL, "Driver", text, _INSTALL_DRIVER)
        return
    version = "CUDA {}.{}".format(*driver.cuda_version)
    cuda = stack.cuda_release()
    if 0 < driver.cuda_version[0] < cuda:
        text = f"The NVIDIA driver is too old: it runs up to {version}, and CUDA {cuda} is needed."
        fix = _INSTALL_DRIVER
        if driver.cuda_version[0] == stack.DEFAULT_CUDA:
            fix += f" Or use CuPy for CUDA 12. {how_to_replace(stack.DEFAULT_CUDA)}"
        yield Finding(Status.FAIL, "Driver", text, fix)
        return
    if driver.error:
        text = f"The NVIDIA driver does not start ({driver.error})."
        fix = f"Restart the machine, as a driver update needs. If that fails: {_INSTALL_DRIVER}"
        yield Finding(Status.FAIL, "Driver", text, fix)
        return

    yield Finding(Status.OK, "Driver", f"runs up to {version}")
    for index, card in enumerate(driver.cards):
        yield _check_card(index, card)
    if hidden := _check_hidden_cards(len(driver.cards)):
        yield hidden
    elif not driver.cards:
        text = "The NVIDIA driver is installed but finds no card."
        fix = (
            "Run nvidia-smi. A card that it does not list is too old for this driver, disabled, "
            f"unpowered or unseated. {_LAST_DRIVER}."
        )
        yield Finding(Status.FAIL, "GPU", text, fix)


def _check_card(index: int, card: Card) -> Finding:
    topic = f"GPU {index}"
    text = "{}, {}, compute capability {}.{}".format(
        card.name, format_size(card.memory), *card.capability
    )
    if card.capability < _OLDEST_CAPABILITY[12]:
        text += ", is too old for CUDA 12, which needs 5.0."
        return Finding(Status.WARN, topic, text, "Leave it out of --devices.")
    if card.capability < _OLDEST_CAPABILITY[stack.cuda_release()]:
        text += ", is too old for CUDA 13, which needs 7.5."
        return Finding(Status.WARN, topic, text, f"Use CuPy for CUDA 12. {how_to_replace(12)}")
    return Finding(Status.OK, topic, text)


def _check_hidden_cards(n_visible: int) -> Finding | None:
    value = os.environ.get("CUDA_VISIBLE_DEVICES")
    if value is None:
        return None
    # The driver reads the variable once in a process, so another process must count.
    environment = {key: text for key, text in os.environ.items() if key != "CUDA_VISIBLE_DEVICES"}
    count = subprocess.run(
        [sys.executable, "-c", _COUNT_CARDS], env=environment, capture_output=True
    ).stdout.strip()
    if not count.isdigit() or int(count) <= n_visible:
        return None
    n_cards = int(count)
    if sys.platform == "win32":
        # Last on the line, and quoted: cmd takes whatever follows the sign as the value.
        fix = (
            "delete it under Edit environment variables. For this window, run "
            '`$env:CUDA_VISIBLE_DEVICES=$null` in PowerShell; in cmd: set "CUDA_VISIBLE_DEVICES="'
        )
    else:
        fix = "run: unset CUDA_VISIBLE_DEVICES"
    return Finding(
        Status.WARN if n_visible else Status.FAIL,
        "GPU",
        f"CUDA_VISIBLE_DEVICES={value!r} hides {n_cards - n_visible} of {n_cards} cards.",
        f"To use all, {fix}",
    )
