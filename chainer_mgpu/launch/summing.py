"""The step of a script that adds up N devices' gradients, on another number of devices.

That is N times the gradient of a loss that is a mean, and once the gradient of one that is a sum.
"""

from __future__ import annotations

import math
from typing import Any

from chainer_mgpu.errors import InputError
from chainer_mgpu.parallel import ParallelUpdater, sharding
from chainer_mgpu.parallel.replica.held_passes import HeldPasses
from chainer_mgpu.parallel.replica.job import Job

_HOOK = "sum_of_devices"
_TOLERANCE = 0.1  # for noise that cannot be held still


def multiply_gradients(optimizer: Any, factor: int) -> None:
    def sum_of_devices(optimizer: Any) -> None:
        for param in {id(param): param for param in optimizer.target.params(False)}.values():
            if param.grad is not None:
                param.grad *= factor

    optimizer.add_hook(sum_of_devices, _HOOK, "pre")
    optimizer._hookable._pre_update_hooks.move_to_end(_HOOK, last=False)


def stop_multiplying(optimizer: Any) -> None:
    optimizer._hookable._pre_update_hooks.pop(_HOOK, None)  # a resume may have removed it


def is_a_sum(updater: ParallelUpdater, batch: Any, n_devices: int) -> bool | None:
    """Whether some examples, taken twice, double the loss. None if these cannot show it."""
    supervisor = updater.replicas.stepper.supervisor
    examples, converter = sharding.as_examples(batch, updater.converter)
    examples = examples[: max(2, len(examples) // (2 * n_devices))]
    job = Job("backward", updater.loss_func or supervisor.model, converter)
    passes = HeldPasses(supervisor.watch(), supervisor.device, job, None)
    once, twice = (passes.run(supervisor.device, {}, examples * n).report.loss for n in (1, 2))
    if not once or twice is None or not math.isfinite(twice / once):
        return None
    if abs(twice / once - 1) < _TOLERANCE:
        return False
    if abs(twice / once - 2) < _TOLERANCE:
        return True
    raise InputError(
        f"The script adds up the gradients of {n_devices} devices, and its loss is neither a mean "
        f"nor a sum, so no other number takes its step. Name {n_devices} in --devices (a card may "
        "come twice), or change the script's number."
    )
