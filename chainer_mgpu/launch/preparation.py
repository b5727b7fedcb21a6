"""All that ``run`` does to a process before the script's first line."""

from __future__ import annotations

from chainer_mgpu._cuda import memory
from chainer_mgpu._cuda.checks.cudnn import prepare_gpus
from chainer_mgpu._cuda.devices import is_gpu, parse_devices
from chainer_mgpu._runtime.power import keep_full_speed
from chainer_mgpu.launch import (
    context,
    evaluators,
    old_names,
    own_steps,
    placement,
    randomness,
    trainers,
    updaters,
)
from chainer_mgpu.launch.command import Command
from chainer_mgpu.launch.processes.communicator import LocalCommunicator
from chainer_mgpu.launch.resuming.history import History


def prepare(command: Command, comm: LocalCommunicator | None) -> History | None:
    """``comm`` is None without ``--per-device``. Only the first process gets a history."""
    devices = parse_devices(command.devices, "--devices")
    own = devices if comm is None or comm.rank == 0 else [devices[comm.rank]]
    keep_full_speed()
    if is_gpu(own[0]):
        prepare_gpus([own[0].device.id])

    context.current = current = context.Context(own, comm, command.workers, command.replay)
    updaters.install()
    evaluators.install(current)
    placement.install(own)
    old_names.restore_here_and_in_children()
    # Every process, and every restart, must split the data and draw the first weights alike.
    randomness.seed_all(command.seed, own)
    randomness.seed_random_splits(command.seed)
    own[0].use()
    memory.cap(own[0])  # for all that the script computes outside our replicas
    history = History(command) if comm is None or comm.rank == 0 else None
    trainers.add_checkpointers(current, history)
    own_steps.install(current)
    return history
