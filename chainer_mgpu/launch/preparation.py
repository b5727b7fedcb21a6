"""All that ``run`` does to a process before the script's first line."""

from __future__ import annotations

from chainer.backend import Device
from chainer.backends import cuda

from chainer_mgpu._cuda import memory
from chainer_mgpu._cuda.checks.cudnn import prepare_gpus
from chainer_mgpu._cuda.devices import describe, is_gpu, parse_devices
from chainer_mgpu._runtime.power import keep_full_speed
from chainer_mgpu.launch import context, old_numpy, randomness, trainers
from chainer_mgpu.launch.one_process import mode as one_process
from chainer_mgpu.launch.per_device import mode as per_device
from chainer_mgpu.launch.processes.communicator import LocalCommunicator


def prepare(spec: str, comm: LocalCommunicator | None, seed: int) -> None:
    """``spec`` is the value of ``--devices``. ``comm`` is None without ``--per-device``."""
    devices = parse_devices(spec, "--devices")
    own = devices if comm is None else [devices[comm.rank]]
    keep_full_speed()
    if gpus := sorted({device.device.id for device in own if is_gpu(device)}):
        prepare_gpus(gpus)

    context.current = current = context.Context(own, comm)
    if comm is None:
        one_process.install(current)
    else:
        current.tell(f"One process runs on each of {', '.join(map(describe, devices))}.")
        per_device.install(current, comm)
    trainers.add_checkpointers(current)
    trainers.send_evaluation_to_the_model(current)
    _redirect_gpu_numbers(own)
    old_numpy.restore_here_and_in_children()
    # Every process, and every restart, must split the data and draw the first weights alike.
    randomness.seed_all(seed, own)
    randomness.seed_random_splits(seed)
    own[0].use()
    memory.cap(own[0])  # for all that the script computes outside our replicas


def _redirect_gpu_numbers(devices: list[Device]) -> None:
    """A GPU among ``devices`` stays itself. Any other becomes the first of them, or the CPU."""
    gpus = {device.device.id: device for device in devices if is_gpu(device)}
    other = next(iter(gpus.values()), devices[0])
    cuda.choose_device = lambda number: gpus.get(number, other)
