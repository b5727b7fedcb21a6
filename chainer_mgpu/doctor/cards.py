"""Checks of the driver and of each card."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Iterator

from chainer_mgpu.doctor.cudnn import explain_unserved
from chainer_mgpu.doctor.driver import DRIVER_FILE, Card, query_driver
from chainer_mgpu.doctor.findings import Finding, Status, format_size

_OLDEST_CUDA = (12, 0)
_OLDEST_CAPABILITY = (5, 0)  # CUDA 12 has dropped Kepler
_INSTALL_DRIVER = "Install the current driver from https://www.nvidia.com/drivers and restart."
_COUNT_CARDS = (
    "from chainer_mgpu.doctor.driver import query_driver; print(len(query_driver().cards))"
)


def check_driver() -> Iterator[Finding]:
    driver = query_driver()
    if driver is None:
        text = f"No NVIDIA driver is installed ({DRIVER_FILE} was not found)."
        yield Finding(Status.FAIL, "Driver", text, _INSTALL_DRIVER)
        return
    version = "CUDA {}.{}".format(*driver.cuda_version)
    if (0, 0) < driver.cuda_version < _OLDEST_CUDA:
        text = f"The NVIDIA driver is too old: it runs up to {version}, and CUDA 12 is needed."
        yield Finding(Status.FAIL, "Driver", text, _INSTALL_DRIVER)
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
        fix = "Run nvidia-smi. A card that it does not list is disabled, unpowered or unseated."
        yield Finding(Status.FAIL, "GPU", text, fix)


def _check_card(index: int, card: Card) -> Finding:
    topic = f"GPU {index}"
    text = "{}, {}, compute capability {}.{}".format(
        card.name, format_size(card.memory), *card.capability
    )
    if card.capability < _OLDEST_CAPABILITY:
        text += ", is too old for CUDA 12, which needs 5.0."
        return Finding(Status.WARN, topic, text, "Leave it out of --devices.")
    if reason := explain_unserved(card):
        fix = (
            "Training on it goes on without cuDNN, more slowly. CHAINER_CUDNN=0 hides the warning."
        )
        return Finding(Status.WARN, topic, f"{text}. {reason}.", fix)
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
