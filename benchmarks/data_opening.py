"""Time and memory of opening a data set, and one ten times as large, in every format.

    python benchmarks/data_opening.py [--images 1000]

Each figure is the best of three fresh processes, and leaves out Python's start and the imports.
"""

from __future__ import annotations

import argparse
import io
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from PIL import Image

from chainer_mgpu import datasets

BOXES = 5
READERS = {
    "VOC": datasets.DetectionDataset,
    "COCO": datasets.DetectionDataset,
    "YOLO": datasets.DetectionDataset,
    "folders": datasets.ClassificationDataset,
    "CSV": datasets.ClassificationDataset,
}


def peak_megabytes() -> float:
    """The most memory that this process has held so far."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 1e6
    # getrusage would report the parent's peak, which a child inherits.
    status = Path("/proc/self/status").read_text(encoding="utf-8")
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def write_set(root: Path, kind: str, count: int) -> None:
    jpeg = io.BytesIO()
    Image.new("RGB", (64, 64)).save(jpeg, "JPEG")
    names = [f"class{i % 10}/{i:07}.jpg" for i in range(count)]
    for name in names:
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(jpeg.getvalue())
        if kind == "VOC":
            box = "<bndbox><xmin>9</xmin><ymin>9</ymin><xmax>40</xmax><ymax>40</ymax></bndbox>"
            text = f"<annotation>{f'<object><name>cat</name>{box}</object>' * BOXES}</annotation>"
            path.with_suffix(".xml").write_text(text, encoding="utf-8")
        elif kind == "YOLO":
            path.with_suffix(".txt").write_text("0 0.5 0.5 0.2 0.2\n" * BOXES, encoding="utf-8")
    if kind == "YOLO":
        (root / "classes.txt").write_text("cat\n", encoding="utf-8")
    elif kind == "CSV":
        (root / "labels.csv").write_text("".join(f"{n},{n[:6]}\n" for n in names), encoding="utf-8")
    elif kind == "COCO":
        content = {
            "images": [{"id": i, "file_name": name} for i, name in enumerate(names)],
            "annotations": [
                {"image_id": i // BOXES, "category_id": 1, "bbox": [8, 8, 30, 30]}
                for i in range(count * BOXES)
            ],
            "categories": [{"id": 1, "name": "cat"}],
        }
        (root / "coco.json").write_text(json.dumps(content), encoding="utf-8")


def open_here(kind: str, root: str) -> None:
    memory, start = peak_megabytes(), time.perf_counter()
    size = len(READERS[kind](root))
    print(json.dumps([size, time.perf_counter() - start, peak_megabytes() - memory]))


def measure(kind: str, count: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as root:
        write_set(Path(root), kind, count)
        command = [sys.executable, __file__, "--open", kind, root]
        runs = [json.loads(subprocess.check_output(command)) for _ in range(3)]
    size, seconds, megabytes = map(min, zip(*runs, strict=True))
    assert size == count
    return seconds, megabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--images", type=int, default=1000, help="size of the smaller set")
    parser.add_argument("--open", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.open:
        return open_here(*args.open)
    print(f"{args.images:,} images, then {10 * args.images:,}; {BOXES} boxes an image")
    for kind in READERS:
        (t1, m1), (t10, m10) = measure(kind, args.images), measure(kind, 10 * args.images)
        print(
            f"{kind:8}{t1:6.2f} s{t10:6.2f} s{t10 / t1:6.1f}x"
            f"{m1:8.1f} MB{m10:6.1f} MB{m10 / m1:6.1f}x"
        )


if __name__ == "__main__":
    main()
