"""How long train, eval, predict, check-data and export take, as commands and as Python calls.

Each is timed in a new process, from its start to its end, on a small and a large folder. Training
takes few steps, so its time is mostly what a run costs beside them.
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image, ImageDraw

WIDTH, HEIGHT = 640, 480
STEPS = 10
PREAMBLE = """
import sys
import chainer_mgpu as mgpu
data, out, model, devices = sys.argv[1:]
load = lambda: mgpu.Detector.load(out, device=devices.split(",")[0])
"""
# For each job, the words of its command and the same as a call.
JOBS = {
    "train": (
        f"{{data}} --out {{out}} --model {{model}} --pretrained none --iteration {STEPS}",
        "mgpu.Detector.train(data, out=out, model=model, pretrained='none', "
        f"iteration={STEPS}, devices=devices)",
    ),
    "eval": ("{out}", "load().evaluate(devices=devices)"),
    "predict": (
        "{out} {data}",
        "from chainer_mgpu.experiment import find_images; load().predict(find_images([data]))",
    ),
    "check-data": (
        "{data} --out {out}/check",
        "from chainer_mgpu.datasets import DetectionDataset, check_for_training; "
        "check_for_training(DetectionDataset(data, 'train'), DetectionDataset(data, 'val'))",
    ),
    "export": ("{out}", "load().export_onnx(f'{out}/model.onnx')"),
}


def write_photos(root, count):
    """JPEGs with the grain of photographs, and YOLO labels of their discs and squares."""
    generator = np.random.default_rng(count)
    grain = generator.integers(0, 24, (HEIGHT, WIDTH, 3), np.uint8)
    root.mkdir()
    (root / "classes.txt").write_text("disc\nsquare\n")
    for number in range(count):
        blotches = Image.fromarray(generator.integers(0, 128, (6, 8, 3), np.uint8))
        photo = Image.fromarray(np.asarray(blotches.resize((WIDTH, HEIGHT))) + grain)
        draw, lines = ImageDraw.Draw(photo), []
        for label in generator.integers(0, 2, 4):
            x, y, half = generator.integers((90, 90, 30), (WIDTH - 90, HEIGHT - 90, 90))
            shape = draw.rectangle if label else draw.ellipse
            shape((x - half, y - half, x + half, y + half), "yellow")
            fractions = x / WIDTH, y / HEIGHT, 2 * half / WIDTH, 2 * half / HEIGHT
            lines.append(" ".join(map(str, [label, *fractions])))
        photo.save(root / f"{number}.jpg", quality=90)
        (root / f"{number}.txt").write_text("\n".join(lines))


def measure(words, deadline):
    """The seconds of a process, and the most memory that it and its children held together."""
    began, peak = time.monotonic(), 0
    if began > deadline:
        return "out of time"
    with tempfile.TemporaryFile() as output:
        process = psutil.Popen([sys.executable, *words], stdout=output, stderr=output)
        while process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
                process.wait(0.2)
        if process.poll() is None:
            process.kill()  # its loaders end with it
            process.wait()
            return "out of time"
        if process.returncode:
            output.seek(0)
            raise subprocess.SubprocessError(output.read().decode(errors="replace"))
    return f"{time.monotonic() - began:.1f} s, {peak / 1e6:.0f} MB"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pictures", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--model", default="ssd-tiny")
    parser.add_argument("--devices", default="cpu")
    parser.add_argument("--seconds", type=float, default=240, help="the limit (%(default)s)")
    args = parser.parse_args()
    deadline = time.monotonic() + args.seconds

    print(f"{'':12}{'pictures':>8}{'command':>20}{'call':>20}")
    bare = ["-m", "chainer_mgpu", "train", "--help"], ["-c", "from chainer_mgpu import Detector"]
    print(f"{'start-up':20}", *(f"{measure(words, deadline):>19}" for words in bare), flush=True)
    for count in args.pictures:
        with tempfile.TemporaryDirectory() as folder:
            data, out = Path(folder, "photos"), Path(folder, "out")
            write_photos(data, count)
            for name, (flags, call) in JOBS.items():
                words = [
                    word.format(data=data, out=out, model=args.model) for word in flags.split()
                ]
                if name in ("train", "eval", "predict"):
                    words += ["--devices", args.devices]
                times = [
                    measure(["-m", "chainer_mgpu", name, *words], deadline),
                    measure(
                        ["-c", PREAMBLE + call, data, f"{out}2", args.model, args.devices], deadline
                    ),
                ]
                print(f"{name:12}{count:>8}", *(f"{each:>19}" for each in times), flush=True)


if __name__ == "__main__":
    main()
