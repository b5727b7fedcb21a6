"""A training run that is set up and has not started."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, TypeVar

import chainer
import numpy as np
from PIL import Image, ImageOps

from chainer_mgpu._drawing.boxes import save_drawing
from chainer_mgpu._runtime.messages import tell
from chainer_mgpu.errors import InputError
from chainer_mgpu.experiment.run import Run
from chainer_mgpu.inference.trained_model import TrainedModel

Loaded = TypeVar("Loaded", bound=TrainedModel)

PREVIEW = "preview.jpg"
_COLUMNS, _ROWS = 3, 2
_CELL = 512, 384  # pixels
_GAP = 4


class Training(Generic[Loaded]):
    """What ``prepare`` returns. Extend ``trainer``, and then call :meth:`run`.

    Attributes:
        model: The network, without its loss.
        trainer: The Chainer ``Trainer``.
    """

    def __init__(
        self,
        run: Run,
        model: chainer.Link,
        trainer: chainer.training.Trainer,
        val: Any,
        load: Callable[..., Loaded],
    ) -> None:
        self.model = model
        self.trainer = trainer
        self._run = run
        self._val = val
        self._load = load

    def run(self) -> Loaded | None:
        """Train or resume, and return the loaded model. Further MPI ranks get None."""
        with contextlib.ExitStack() as unless_started:
            unless_started.callback(self.trainer.updater.finalize)
            self._run.add_checkpointer(self.trainer)
            unless_started.pop_all()
        self._run.train(self.trainer)
        if not self._run.is_main:
            return None
        loaded = self._load(self.trainer.out, device=self._run.devices[0])
        path = Path(self.trainer.out, PREVIEW)
        save_drawing(path, _draw_preview(loaded, self._val))
        tell(f"Its results on some validation pictures are drawn in {path}.")
        return loaded


def _draw_preview(loaded: Any, val: Any) -> Image.Image:
    count = min(len(val), _COLUMNS * _ROWS)
    width, height = _CELL
    sheet = Image.new(
        "RGB", (min(count, _COLUMNS) * width, -(-count // _COLUMNS) * height), "white"
    )
    for place, index in enumerate(np.linspace(0, len(val) - 1, count).astype(int).tolist()):
        with contextlib.suppress(InputError):  # training has warned of an unreadable picture
            pixels = val.read_pixels(index)
            small = ImageOps.contain(Image.fromarray(pixels), (width - _GAP, height - _GAP))
            drawing = loaded.predict(pixels)._draw(np.asarray(small), small.height / len(pixels))
            row, column = divmod(place, _COLUMNS)
            sheet.paste(drawing, (column * width, row * height))
    return sheet
