"""Turn what went wrong on a replica into one error that names the device and the fix."""

from __future__ import annotations

import traceback
from dataclasses import dataclass
from types import TracebackType
from typing import NamedTuple

import chainer
from chainer.backend import Device
from chainer.backends import cuda

from chainer_mgpu._cuda.devices import describe
from chainer_mgpu._runtime import messages
from chainer_mgpu.errors import DivergenceError, InputError, MgpuError, RunError

_LAUNCH_TIMEOUT = 702  # the same number in CUDA's runtime and driver interfaces


class Location(NamedTuple):
    replica: int
    device: str  # as users know it, such as "GPU 1 (GeForce RTX 3060)"

    @classmethod
    def of(cls, replica: int, device: Device) -> Location:
        return cls(replica, describe(device))

    def __str__(self) -> str:
        return f"Replica {self.replica} on {self.device}"


class OutOfMemory(RunError):
    """A device had no room for its part of the step."""

    location: Location | None = None


class Cancelled(BaseException):
    """Ends a replica's work because another has failed. User code must not catch it."""


class Retry(BaseException):
    """The step must be taken again. User code must not catch it."""


class NeedsInitialising(Retry):
    """Forward reached a lazy parameter, which only the first replica may draw."""


class LateGradient(Retry):
    """A function's own backward pass added to a gradient that was already on its way."""


class NotExact(Retry):
    """The passes over the parts of the batch do not give one device's result.

    The message is the cause as a clause, and then a sentence that says what would mend it.
    """

    @classmethod
    def after(cls, error: Exception) -> NotExact:
        text = messages.shorten(" ".join(f"{type(error).__name__}: {error}".split()), 200)
        return cls(
            f"forward fails on a part of the batch ({text}). To divide the step, let it take any "
            "number of examples, with or without labels."
        )


class WritesWeights(NotExact):
    """Forward sets weights or persistents from the whole batch, which it may do only once."""


class UnequalReport(NotExact):
    """A reported value cannot be merged, though the loss may be."""


class LoneValue(NotExact):
    """A BatchNorm that is not synchronised would take its statistics from one value."""


class TooMuchForOneDevice(Retry):
    """The pass over the whole batch has failed."""


class CannotSynchronise(Retry):
    """The BatchNorm layers cannot take their statistics from all devices."""


class RetriedElsewhere(Retry):
    """Another rank takes the step again."""


class Cancel(chainer.FunctionHook):
    """Put among a thread's hooks from outside, it stops that thread at its next function."""

    name = "chainer_mgpu.Cancel"

    def forward_preprocess(self, *_: object) -> None:
        raise Cancelled

    backward_preprocess = forward_preprocess


@dataclass
class Failure:
    """An exception in a form that can leave its thread or process."""

    kind: type[BaseException]
    message: str
    location: Location | None = None
    frames: TracebackType | None = None

    @classmethod
    def of(cls, error: BaseException, location: Location) -> Failure:
        if isinstance(error, Retry):
            return cls(type(error), str(error))
        kind, text = _explain(error)
        return cls(kind, f"{location}{text}", location, error.__traceback__)

    def as_text(self) -> Failure:
        """With the traceback inside the message, for another process."""
        if issubclass(self.kind, Retry):
            return self
        frames = "".join(traceback.format_tb(self.frames))
        message = f"{self.message}\nIn the replica's process:\n{frames}".rstrip()
        return Failure(self.kind, message, self.location)

    def exception(self) -> BaseException:
        error = self.kind(self.message).with_traceback(self.frames)
        vars(error)["location"] = self.location
        return error


def _explain(error: BaseException) -> tuple[type[MgpuError], str]:
    for kind in (InputError, DivergenceError):
        if isinstance(error, kind):
            return kind, f": {error}"
    if isinstance(error, MgpuError):
        return RunError, f": {error}"
    cause = "".join(traceback.format_exception_only(error)).strip()
    if isinstance(error, MemoryError):  # CuPy's OutOfMemoryError is one
        return OutOfMemory, (
            f' ran out of memory: {cause} Use micro_batch="auto" or a small number (--micro-batch '
            "in the examples), which gives the same step in less memory, or a smaller batch or "
            "model."
        )
    return RunError, f" failed: {cause}\n{_advice(error)}"


def _advice(error: BaseException) -> str:
    if cuda.available and isinstance(
        error, cuda.cupy.cuda.runtime.CUDARuntimeError | cuda.cupy.cuda.driver.CUDADriverError
    ):
        if error.status == _LAUNCH_TIMEOUT:
            return (
                "Windows reset the driver because one kernel ran for over 2 seconds. Use a "
                "smaller micro_batch, and start the program again to resume."
            )
        return (
            "The device is unusable until the program starts again; it resumes from the last "
            "checkpoint. If this repeats, set CUDA_LAUNCH_BLOCKING=1 to find the kernel, check "
            "that labels are in range, try replay=False (--no-replay), and run "
            "`chainer-mgpu doctor`."
        )
    if cuda.cudnn_enabled and isinstance(error, cuda.libcudnn.CuDNNError):
        return (
            "cuDNN failed; start the program again to resume. If this repeats, try a smaller "
            "micro_batch, and run `chainer-mgpu doctor`. With the variable "
            "CHAINER_CUDNN=0, training goes on without cuDNN, more slowly."
        )
    return (
        "Fix the line that the traceback ends in. If it works on one device, look for an array "
        "or link that forward takes from outside the model, and make it an attribute of the model."
    )
