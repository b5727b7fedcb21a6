"""Show on the user's own devices that a parallel step and a resumed run are right."""

from __future__ import annotations

import contextlib
import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

import chainer
import numpy as np
from chainer.backend import CpuDevice, Device
from chainer.backends import cuda

from chainer_mgpu._cuda.checks.libraries import wheel_of
from chainer_mgpu._cuda.cudnn import GENEROUS_WORKSPACE
from chainer_mgpu._cuda.cudnn_fallback import SlowPathWarning
from chainer_mgpu._cuda.devices import is_gpu
from chainer_mgpu._cuda.libraries import CUDNN
from chainer_mgpu._runtime.findings import Finding, Status, describe_error, pip_command
from chainer_mgpu.doctor import runs
from chainer_mgpu.doctor.network import Network
from chainer_mgpu.doctor.runs import Weights
from chainer_mgpu.errors import MgpuWarning

# Relative to the size of the update. cuDNN computes in TF32, with 10 bits, on recent cards.
_TOLERANCE, _CUDNN_TOLERANCE = 1e-3, 2e-2
_REPORT = "Do not train on these devices until this passes. Report it with this whole output."
_WITHOUT_CUB = f"Set the variable CUPY_ACCELERATORS to a comma, which turns CUB off. {_REPORT}"


class _Claim(NamedTuple):
    """That two trainings end with the same weights."""

    text: str
    run: Callable[[], Weights]
    reference: Callable[[], Weights]
    cudnn: bool
    is_exact: bool = False

    @property
    def tolerance(self) -> float:
        if self.is_exact:
            return 0
        return _CUDNN_TOLERANCE if self.cudnn else _TOLERANCE


def prove(devices: Sequence[Device]) -> Iterator[Finding]:
    """One finding for each claim. A single device is given two replicas."""
    devices = list(devices) * 2 if len(devices) == 1 else list(devices)
    cuda.set_max_workspace_size(GENEROUS_WORKSPACE)  # CuPy 13's own leaves too few algorithms
    if any(map(is_gpu, devices)):
        yield from map(_judge, _claims_on_gpus(devices))
        yield _judge_reductions(list(filter(is_gpu, devices)))
    else:
        yield from map(_judge, _claims_on_cpus(devices))


def _claims_on_cpus(devices: list[Device]) -> Iterator[_Claim]:
    in_threads = partial(runs.step_parallel, devices, "thread")
    text = f"a step on {len(devices)} devices equals one device's"
    yield _Claim(text, in_threads, partial(runs.step_stock, devices[0]), cudnn=False)
    yield from _exact_claims(devices, cudnn=False)


def _claims_on_gpus(devices: list[Device]) -> Iterator[_Claim]:
    on_cpu = cache(partial(runs.step_stock, CpuDevice()))
    in_threads = partial(runs.step_parallel, devices, "thread")
    equal_step = f"a step on {len(devices)} devices equals one device's"
    for cudnn in (False, True) if cuda.cudnn_enabled else (False,):
        mode = "with cuDNN" if cudnn else "without cuDNN"
        on_one = cache(partial(runs.step_stock, devices[0]))
        yield _Claim(f"a step on the first GPU equals the CPU's, {mode}", on_one, on_cpu, cudnn)
        yield _Claim(f"{equal_step}, {mode}", in_threads, on_one, cudnn)
    # Processes pin memory that they share, which is another path through the driver.
    in_processes = partial(runs.step_parallel, devices, "process")
    yield _Claim(f"{equal_step}, in processes", in_processes, on_one, cudnn)
    if all(map(is_gpu, devices)) and not (cudnn and cuda.has_cupy_cudnn):  # which refuses a capture
        replayed, eager = (partial(runs.train_unsynchronised, devices, on) for on in (True, False))
        yield _Claim("a replayed run equals an eager one", replayed, eager, cudnn, is_exact=True)
    yield from _exact_claims(devices, cudnn)


def _exact_claims(devices: list[Device], cudnn: bool) -> Iterator[_Claim]:
    unbroken = cache(partial(runs.train, devices))
    in_turn = partial(runs.train, devices, overlap=False)
    resumed = partial(runs.train_with_a_crash, devices)
    yield _Claim("a run with overlap equals one without", unbroken, in_turn, cudnn, is_exact=True)
    yield _Claim("a resumed run equals an unbroken one", resumed, unbroken, cudnn, is_exact=True)


def _judge(claim: _Claim) -> Finding:
    try:
        with (
            contextlib.redirect_stderr(io.StringIO()),  # the trial runs' own notes
            warnings.catch_warnings(record=True) as caught,
            chainer.using_config("use_cudnn", "always" if claim.cudnn else "never"),
            chainer.using_config("cudnn_deterministic", True),
        ):
            warnings.simplefilter("ignore", MgpuWarning)  # the report has said it
            warnings.simplefilter("always", SlowPathWarning)
            difference = _relative_difference(claim.run(), claim.reference())
    except runs.NotReplayed as reason:
        text = f"{reason} Training is right without replay, but slower on fast cards."
        return Finding(Status.WARN, "Proof", text, "Update the driver, and run the doctor again.")
    except Exception as error:
        text = f"Could not show that {claim.text} ({describe_error(error)})."
        return Finding(Status.FAIL, "Proof", text, _REPORT)
    if not difference <= claim.tolerance:  # NaN fails too
        measure = f"off by {difference:.1e}, limit {claim.tolerance:g}"
        text = f"It is not true that {claim.text}: {measure}."
        return Finding(Status.FAIL, "Proof", text, _REPORT)
    if any(found.category is SlowPathWarning for found in caught):
        text = f"{claim.text}, but cuDNN refused ordinary layers, so training will be slow."
        command = pip_command("install", "--force-reinstall", "--no-deps", wheel_of(CUDNN))
        return Finding(Status.WARN, "Proof", text, f"Update the driver, and run: {command}")
    measure = f"off by {difference:.0e}" if difference else "bit for bit"
    return Finding(Status.OK, "Proof", f"{claim.text} ({measure})")


def _judge_reductions(gpus: list[Device]) -> Finding:
    """From 128 values on, CuPy compiles its sums from CUB's headers. SSD's loss needs those."""
    text = "long sums on each GPU are right"
    try:
        for gpu in gpus:
            with chainer.using_device(gpu):
                is_odd = gpu.xp.arange(1000) % 2 == 1
                rows = is_odd.astype(np.float16).reshape(2, 500).sum(1, np.float32)
                found = is_odd.sum().item(), is_odd.all().item(), rows.tolist()
            if found != (500, False, [250, 250]):
                return Finding(Status.FAIL, "Proof", f"It is not true that {text}.", _WITHOUT_CUB)
    except Exception as error:
        text = f"Could not show that {text} ({describe_error(error)[:300]})."
        return Finding(Status.FAIL, "Proof", text, _WITHOUT_CUB)
    return Finding(Status.OK, "Proof", text)


def _relative_difference(actual: Weights, expected: Weights) -> float:
    """The worst array's error, as a share of how far training moved that array."""
    start = _initial_weights()
    errors = [0.0]
    for name, array in expected.items():
        if error := np.linalg.norm(actual[name] - array):
            errors.append(float(error / np.linalg.norm(array - start[name])))
    return float(np.max(errors))


@cache
def _initial_weights() -> Weights:
    """Both forms of the network start alike, and this one has all the arrays."""
    return runs.read_weights(Network(with_noise=True))
