"""The whole examination, in an order in which each check runs only if it can mean something."""

from __future__ import annotations

import warnings
from collections.abc import Generator, Iterable, Iterator

from chainer_mgpu._cuda.checks import cards, cudnn, libraries, packages
from chainer_mgpu._runtime.findings import Finding, Status
from chainer_mgpu._runtime.installation import PACKAGES, check_import
from chainer_mgpu.doctor import system
from chainer_mgpu.errors import MgpuWarning

_CPU_REPLICAS = "cpu,cpu"


def examine(devices: str | None, with_proof: bool = True) -> Iterator[Finding]:
    """Findings as they are made, so that a crash in a driver leaves the earlier ones on screen.

    `devices` are those to prove; by default every GPU, else two CPU replicas. If it names only
    CPUs, faults on the GPU side are warnings.
    """
    needs_gpu = devices is None or any(
        name.strip().lower() not in ("cpu", "-1", "@numpy") for name in devices.split(",")
    )
    yield from system.check_python()
    yield from system.check_memory()
    has_chainer = yield from _passes(_check_chainer())
    gpu_findings = _check_gpu_side()
    has_gpu = yield from _passes(gpu_findings if needs_gpu else map(_soften, gpu_findings))
    if has_chainer and with_proof:
        yield from _prove(devices or ("auto" if has_gpu else _CPU_REPLICAS))


def _check_chainer() -> Iterator[Finding]:
    """Stops at the first that fails, as each needs those before it."""
    for title in PACKAGES:
        finding = check_import(title)
        yield finding
        if finding.status is Status.FAIL:
            return


def _check_gpu_side() -> Iterator[Finding]:
    yield from packages.check_vc_runtime()
    has_card = yield from _passes(cards.check_driver())
    if (yield from _passes(packages.check_cupy())):
        yield from libraries.check_libraries()
        yield cudnn.check_cudnn()
        yield from libraries.check_optional_libraries()
        if has_card:
            yield system.check_pinned_memory()


def _prove(spec: str) -> Iterator[Finding]:
    from chainer_mgpu._cuda.devices import describe, parse_devices
    from chainer_mgpu.doctor.proof import prove

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", MgpuWarning)  # the findings have said it
        devices = parse_devices(spec, flag="--devices")
    yield Finding(Status.OK, "Proof on", ", ".join(map(describe, devices)))
    yield from prove(devices)


def _passes(findings: Iterable[Finding]) -> Generator[Finding, None, bool]:
    """Pass the findings on, and return whether none was a failure."""
    passed = True
    for finding in findings:
        passed &= finding.status is not Status.FAIL
        yield finding
    return passed


def _soften(finding: Finding) -> Finding:
    return finding._replace(status=Status.WARN) if finding.status is Status.FAIL else finding
