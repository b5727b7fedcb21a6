"""What a detector and a classifier share: their result folder, their device and their input."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import chainer
import numpy as np

from chainer_mgpu._cuda import memory
from chainer_mgpu._cuda.devices import parse_devices
from chainer_mgpu._results import outputs, trained
from chainer_mgpu._runtime.sizes import shape_of
from chainer_mgpu.data.files.depth import check_range
from chainer_mgpu.errors import InputError
from chainer_mgpu.inference.pictures import to_pixels

Self = TypeVar("Self", bound="TrainedModel")

_KINDS = {"detect": "detector", "classify": "classifier"}
_PIXELS_AT_ONCE = 2**20  # at the network's input, which bounds the memory that a long list takes


class TrainedModel:
    task: ClassVar[str]
    batchsize: ClassVar[int]  # for scoring and for files
    _load_model: ClassVar[Callable[..., tuple[Any, dict[str, Any]]]]

    def __init__(self, model: Any, settings: dict[str, Any], path: Path) -> None:
        self.model = model
        self.settings = settings
        self.path = path
        self.label_names: list[str] = settings["label_names"]
        self.pixel_range = check_range(settings.get("pixel_range"))

    @classmethod
    def load(
        cls: type[Self],
        result: str | os.PathLike[str],
        *,
        best: bool = False,
        device: Any = "auto",
        network: trained.Network | None = None,
    ) -> Self:
        """Load what a training run left.

        Args:
            result: The ``--out`` folder of a training run, or a model or checkpoint in it.
            best: Take the folder's best model, not its last.
            device: ``"cpu"``, a GPU's number, or ``"auto"`` for the first GPU if there is one.
            network: For a run with ``--network``, that function.
        """
        if not isinstance(result, (str, os.PathLike)):
            raise InputError(
                f"result is a {type(result).__name__}. Pass the --out folder of a training run."
            )
        result = Path(result).expanduser()
        if (task := _KINDS[outputs.task_of(result)]) != cls.task:
            raise InputError(f"{result} holds a {task}, not a {cls.task}. Use {task.title()}.load.")
        chosen, *others = parse_devices(device, flag="device")
        if others and str(device).strip().lower() != "auto":
            raise InputError(
                f"device={device!r} names several. Name one, and load a model on each."
            )
        with chainer.using_config("dtype", np.dtype(np.float32)):
            model, settings = cls._load_model(result, best, network=network)
        model.to_device(chosen)
        loaded = cls(model, settings, outputs.find_weights(result, best))
        loaded._check_outputs()
        return loaded

    def export_onnx(self, path: str | os.PathLike[str], network_only: bool = False) -> None:
        """Write one ONNX file from a picture to results, once ONNX Runtime has agreed with it.

        With ``network_only`` it holds the network alone, for OpenCV, TensorRT and OpenVINO.
        """
        from chainer_mgpu.inference.onnx import export

        export(self, Path(path).expanduser(), network_only)

    def _check_outputs(self) -> None:
        """Finite weights can still overflow, and a detector would then just find nothing."""
        found = trained.run_on_blank(self.model, self.settings["size"], np.float32)
        for output in found if isinstance(found, tuple) else [found]:
            if not np.isfinite(chainer.backends.cuda.to_cpu(output.array)).all():
                raise trained.broken_model(self.path, "its outputs are not finite")

    def _for_each(self, picture: Any, predict: Callable[[list[np.ndarray]], list[Any]]) -> Any:
        """One result for a picture, and a list of results for a list."""
        if not isinstance(picture, (list, tuple)):
            return self._for_each([picture], predict)[0]
        height, width = shape_of(self.settings["size"])
        at_once = int(np.clip(_PIXELS_AT_ONCE // (height * width), 1, 32))
        results = []
        for first in range(0, len(picture), at_once):
            batch = picture[first : first + at_once]
            with memory.predicting(self.model.device):
                found = predict([to_pixels(item, self.pixel_range) for item in batch])
            for item, result in zip(batch, found, strict=True):
                if isinstance(item, (str, os.PathLike)):
                    item = os.path.abspath(item)
                read = functools.partial(to_pixels, item, self.pixel_range)
                results.append(dataclasses.replace(result, _read_pixels=read))
        return results
