"""Everything that only a real GPU can show, in one table and at most 8 minutes.

    python run.py benchmarks/on_a_card.py [--devices 0,1] [--data FOLDER]

It needs no network, and goes on after a failure. The checks of correctness run side by side; then
the speeds are measured one at a time, beside PyTorch's if that is installed. Send the folder that
it names with a bug report.
"""

import argparse
import concurrent.futures
import contextlib
import importlib.util
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

ROOT = Path(__file__).resolve().parents[1]
SECONDS = 465  # leaves time to stop the last process
SECONDS_FOR_CHECKS = 240
SECONDS_FOR_A_WARM_SPEED = 15
AIM = 1.2  # times eager PyTorch's pictures a second
BCCD_PLACES = (".kit/bccd", "../bccd", "../shared/data/bccd")
TESTS = (
    "tests/cuda/test_one_card.py",
    "tests/parallel/test_replay.py",
    "tests/cuda/test_half_kernels.py",
    "tests/cuda/test_channel_sums.py",
    "tests/cuda/test_memory.py",
    "tests/detection",
)


class Row(NamedTuple):
    status: str  # "ok", "warn", "slow" or "FAIL"
    check: str
    result: str


class Outcome(NamedTuple):
    lines: list[str]
    problem: str  # empty if the program ended well

    def records(self):
        return [json.loads(line) for line in self.lines if line.startswith('{"')]


def run_python(log, deadline, *arguments):
    """Run Python until it ends or ``deadline`` comes. Its output is kept in the file ``log``."""
    with log.open("wb") as file:
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=ROOT,
            env={**os.environ, "PYTHONUTF8": "1", "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"},
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=subprocess.STDOUT,
        )
        try:
            code = process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            code = None
            kill_with_children(process)
    lines = log.read_text(encoding="utf-8", errors="replace").strip().splitlines()
    if code is None:
        return Outcome(lines, f"out of time; see {log.name}")
    if code:
        last_line = "".join(lines[-1:])[:160]
        return Outcome(lines, f"exit code {code}: {last_line}; see {log.name}")
    return Outcome(lines, "")


def kill_with_children(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for child in psutil.Process(process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
    process.kill()
    process.wait()


def check_doctor(args, deadline):
    command = "-m", "chainer_mgpu", "doctor", "--devices", args.devices
    outcome = run_python(args.out / "doctor.log", deadline, *command)
    rows = []
    for line in outcome.lines:
        status, topic, text = line[:5].strip(), line[5:20].strip(), line[20:].strip()
        is_of_interest = topic.startswith(("GPU", "Driver", "CuPy", "cuDNN", "Proof"))
        if status == "FAIL" or (status in ("ok", "warn") and is_of_interest):
            rows.append(Row(status, f"doctor: {topic}", text))
    if outcome.problem:
        rows.append(Row("FAIL", "doctor", outcome.problem))
    return rows


def check_cudnn_calls(args, deadline):
    command = ["-m", "benchmarks.on_a_card_cudnn", args.first_card]
    if args.short:
        command += ["convolution", "BatchNorm", "max pooling"]
    outcome = run_python(args.out / "cudnn.log", deadline, *command)
    rows = [Row(**record) for record in outcome.records()]
    if outcome.problem:
        rows.append(Row("FAIL", "cuDNN's calls", outcome.problem))
    return rows


def check_tests(args, deadline):
    command = ["-m", "pytest", "-m", "gpu", "-v", "-p", "no:cacheprovider"]
    command += [TESTS[0], "--sample", 100] if args.short else TESTS
    outcome = run_python(args.out / "tests.log", deadline, *command)
    n_passed = sum(" PASSED" in line for line in outcome.lines)
    n_skipped = sum(" SKIPPED" in line for line in outcome.lines)
    counts = f"{n_passed} passed, {n_skipped} skipped"
    rows = []
    for line in outcome.lines:
        if failure := re.match(r"(\S+::.*) (?:FAILED|ERROR)", line):
            rows.append(Row("FAIL", "GPU test", failure[1]))
    if outcome.problem or not n_passed:
        return [*rows, Row("FAIL", "GPU tests", f"{counts}. {outcome.problem}")]
    return [Row("ok", "GPU tests", counts)]


def check_resume(args, deadline):
    devices = args.devices if "," in args.devices else f"{args.devices},{args.devices}"
    length, size = (2, 64) if args.short else (40, 160)
    check = f"SSD on {args.data.name if args.data else 'generated shapes'}, GPUs {devices}"
    command = ["examples/ssd/train.py", "--model", "ssd-tiny", "--size", size]
    command += ["--devices", devices, "--deterministic", "--warmup", 0, "--step", length]
    if args.data:
        command += ["--data", args.data]
    if args.short:
        command += ["--workers", 0]
    for name, end in (("unbroken", length), ("resumed", length // 2), ("resumed", length)):
        flags = "--out", args.out / name, "--iteration", end
        outcome = run_python(args.out / f"{name}-{end}.log", deadline, *command, *flags)
        if outcome.problem:
            return [Row("FAIL", check, outcome.problem)]

    if not any("Resuming from" in line for line in outcome.lines):
        return [Row("FAIL", check, "the last run did not resume")]
    with (
        np.load(args.out / "unbroken/model.npz") as a,
        np.load(args.out / "resumed/model.npz") as b,
    ):
        different = [name for name in a.files if not np.array_equal(a[name], b[name])]
    if different:
        return [Row("FAIL", check, f"after a resume, {len(different)} arrays differ or hold NaN")]
    return [Row("ok", check, f"{length} steps; the resumed run is the same, bit for bit")]


def measure_speeds(args, deadline):
    frameworks = ["chainer", "eager"]
    if importlib.util.find_spec("torch") and not args.short:
        frameworks.append("torch")
    models = ["ssd-tiny"] if args.short else ["ssd300", "resnet50"]
    n_left = 2 * len(models) * len(frameworks)
    for model in models:
        for precision in ("float32", "mixed"):
            outcomes = []
            for framework in frameworks:
                command = ["-m", "benchmarks.on_a_card_speed", framework, model, precision]
                command += [args.first_card, args.batchsize, 0 if args.short else 3]
                n_left -= 1
                # The first run compiles most kernels, so each gets all but the later ones' need.
                limit = deadline - n_left * SECONDS_FOR_A_WARM_SPEED
                log = args.out / f"{model}-{precision}-{framework}.log"
                outcomes.append(run_python(log, limit, *command))
            check, (ours, eager, *torch) = f"{model}, {precision}, batch {args.batchsize}", outcomes
            yield compare_speeds(check, ours, *torch)
            if not ours.problem:
                yield compare_with_eager(f"{check}, replay", ours, eager)


def compare_with_eager(check, ours, eager):
    if eager.problem:
        return Row("FAIL", check, eager.problem)
    (our,), (without,) = ours.records(), eager.records()
    if "were replayed" not in our["replay"]:
        return Row("warn", check, our["replay"])
    gain = our["rate"] / without["rate"]
    return Row("ok" if gain >= 0.98 else "slow", check, f"{gain:.2f} times the eager speed")


def compare_speeds(check, ours, torch=None):
    if ours.problem:
        return Row("FAIL", check, ours.problem)
    (our,) = ours.records()
    result = f"{our['rate']:.1f} images/s"
    if torch is None:
        return Row("ok", check, f"{result}; not compared with PyTorch")
    if torch.problem:
        return Row("ok", check, f"{result}; PyTorch failed ({torch.problem})")
    (their,) = torch.records()
    if our["parameters"] != their["parameters"]:
        return Row("FAIL", check, f"{result}; PyTorch's network has other parameters")
    share = our["rate"] / their["rate"]
    result += f", {share:.2f} of PyTorch's {their['rate']:.1f}"
    return Row("ok" if share >= AIM else "slow", check, result)


def rows_of(check, args, deadline):
    rows = []
    try:
        rows.extend(check(args, deadline))
    except Exception as error:
        rows.append(Row("FAIL", check.__name__, f"{type(error).__name__}: {error}"))
    return rows


def parse_args():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--devices", default="0", help="GPUs to check; the first is timed (default: 0)")
    add("--data", type=Path, help="a detection set (default: BCCD if it is near, else shapes)")
    add("--batchsize", type=int, metavar="N", help="for the speeds (default: 32)")
    add("--out", type=Path, default=Path("result"), help="where to make the folder of logs")
    add("--short", action="store_true", help="a little of each, on small networks")
    args = parser.parse_args()
    if not re.fullmatch(r"\d+(,\d+)*", args.devices):
        parser.error(f"--devices {args.devices}: name GPUs by number, as in 0,1")
    args.first_card = args.devices.partition(",")[0]
    args.batchsize = args.batchsize or (2 if args.short else 32)
    if args.data is None:
        args.data = next((ROOT / p for p in BCCD_PLACES if (ROOT / p).is_dir()), None)
    if args.data is not None:
        args.data = args.data.resolve()
    args.out = args.out.resolve() / time.strftime("on-a-card-%Y%m%d-%H%M%S")
    return args


def main():
    start = time.monotonic()
    args = parse_args()
    args.out.mkdir(parents=True)
    print(f"Checking, for 8 minutes at most. The logs grow in {args.out}", file=sys.stderr)
    checks = check_doctor, check_cudnn_calls, check_tests, check_resume
    with concurrent.futures.ThreadPoolExecutor(len(checks)) as pool:
        results = [pool.submit(rows_of, c, args, start + SECONDS_FOR_CHECKS) for c in checks]
    rows = [row for result in results for row in result.result()]
    rows += rows_of(measure_speeds, args, start + SECONDS)

    width = max(len(row.check) for row in rows)
    table = "\n".join(f"{row.status:<5}{row.check:<{width}}  {row.result}" for row in rows)
    (args.out / "table.txt").write_text(table + "\n", encoding="utf-8")
    print(f"{table}\n\nTook {time.monotonic() - start:.0f} s. Table and logs: {args.out}")
    return int(any(row.status == "FAIL" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
