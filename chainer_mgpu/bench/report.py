"""Run the measurements, print each as it ends, and say what to pass to the updater."""

from __future__ import annotations

from typing import Any

from chainer.backend import Device

from chainer_mgpu._cuda.devices import describe, is_gpu
from chainer_mgpu.bench import trials
from chainer_mgpu.errors import RunError

_BATCH_A_DEVICE = 8
_SLOW_IMAGES_A_SECOND = 2  # such a device would take minutes over a full batch
_GAIN_WORTH_A_SETTING = 1.02
_GAIN_WORTH_SHARES = 1.1


def print_bus(devices: list[Device]) -> None:
    for device in filter(is_gpu, dict.fromkeys(devices)):
        up, down = trials.isolated(trials.bus_speeds, device.name)
        print(f"Bus of {describe(device)}: {up:.1f} GB/s up, {down:.1f} GB/s down", flush=True)


def print_model(model: str, devices: list[Device], each: int | None, seconds: float) -> bool:
    """Returns whether every measurement of our updater worked."""
    names = [device.name for device in devices]
    if each is None:
        probe = trials.isolated(trials.images_a_second, model, names[:1], 1, 0, None)
        each = 1 if probe < _SLOW_IMAGES_A_SECOND else _BATCH_A_DEVICE
    print(f"\n{model}, images a second at {each} for each device", flush=True)

    def measure(title: str, on: list[str], options: Any, base: float | None) -> float | None:
        try:
            rate = trials.isolated(
                trials.images_a_second, model, on, each * len(on), seconds, options
            )
        except RunError as error:
            print(f"  {title:<52} failed: {error}", flush=True)
            return None
        print(f"  {title:<52}{rate:9.2f}{f'  {rate / base:.2f}x' if base else ''}", flush=True)
        return float(rate)

    alone = {
        device.name: measure(f"StandardUpdater on {describe(device)}", [device.name], None, None)
        for device in dict.fromkeys(devices)
    }
    speeds = [alone[name] or 0.0 for name in names]
    if not all(speeds):
        print("  Try a smaller --batchsize, and `chainer-mgpu doctor`.")
        return False
    if len(devices) == 1:
        return measure("ours", names, {}, speeds[0]) is not None

    measure("Chainer's ParallelUpdater", names, None, speeds[0])
    shares = None
    if max(speeds) > _GAIN_WORTH_SHARES * min(speeds):
        shares = tuple(round(speed / min(speeds), 2) for speed in speeds)
    modes: list[dict[str, Any]] = [{"workers": "thread"}, {"workers": "process"}]
    if any(map(is_gpu, devices)):
        modes += [{**mode, "overlap": False} for mode in modes]
    rates = [
        measure(f"ours, {_spell(mode)}", names, {**mode, "shares": shares}, speeds[0]) or 0.0
        for mode in modes
    ]
    if any(rates):
        print(_advice(modes, rates, shares))
    return all(rates)


def _advice(
    modes: list[dict[str, Any]], rates: list[float], shares: tuple[float, ...] | None
) -> str:
    """Name the first of ``modes`` that is about as fast as any."""
    enough = max(rates) / _GAIN_WORTH_A_SETTING
    best = next(mode for mode, rate in zip(modes, rates, strict=True) if rate >= enough)
    flags = f"--workers {best['workers']}"
    if "overlap" in best:
        flags += " --no-overlap"
    if shares:
        best = {**best, "shares": shares}
        flags += f" --shares {','.join(map(str, shares))}"
    return f"  Pass {_spell(best)}; in the examples, {flags}"


def _spell(options: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in options.items()).replace("'", '"')
