"""The global generators of Python, NumPy and CuPy."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
from chainer.backend import Device
from chainer.backends import cuda

from chainer_mgpu._runtime.seeds import derive_seed
from chainer_mgpu.checkpoint.storage.values import freeze, thaw


class Randomness:
    """CuPy's generator has no state to read, so it is seeded from the iteration before each step.

    Args:
        devices: Where the models are.

    Attributes:
        own_generators: CuPy generators of the user's, which are seeded likewise.
    """

    def __init__(self, devices: list[Device]) -> None:
        self._gpus = list(
            {d.device.id: d for d in devices if isinstance(d, cuda.GpuDevice)}.values()
        )
        self.own_generators: list[Any] = []
        self._gpu_seed: int | None = None
        self._cudnn_dropouts = repr(cuda._dropout_states_count)
        if self._gpus:
            with self._gpus[0].device:
                # Follows the script's cupy.random.seed() without drawing from the generator.
                self._gpu_seed = derive_seed(cuda.cupy.random.get_random_state()._rk_seed)

    def seed_step(self, iteration: int) -> None:
        for index, gpu in enumerate(self._gpus):
            assert self._gpu_seed is not None
            with gpu.device:
                seed = derive_seed(self._gpu_seed, iteration, index)
                cuda.cupy.random.get_random_state().seed(seed)
        for index, generator in enumerate(self.own_generators, len(self._gpus)):
            generator.seed(derive_seed(self._gpu_seed or 0, iteration, index))

    @property
    def used_cudnn_dropout(self) -> bool:
        return repr(cuda._dropout_states_count) != self._cudnn_dropouts

    def capture(self) -> dict[str, Any]:
        return {
            "python": freeze(random.getstate()),
            "numpy": freeze(np.random.get_state(legacy=False)),
            "gpu_seed": self._gpu_seed,
        }

    def restore(self, state: dict[str, Any]) -> None:
        random.setstate(thaw(state["python"]))
        np.random.set_state(thaw(state["numpy"]))
        if state["gpu_seed"] is not None:
            self._gpu_seed = int(state["gpu_seed"])
